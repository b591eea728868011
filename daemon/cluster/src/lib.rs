//! Where things are, as any node can compute it. No I/O.
//!
//! [`Placement`] hashes names and chunks to partitions. The [`ClusterMap`] says which nodes hold
//! each partition.

mod map;
mod placement;

pub use map::{ClusterMap, Epoch};
pub use placement::{
    ChunkMap, FIRST_NAME_HASH, Layout, Placement, in_dataset, name_hash, next_dataset_id,
};
