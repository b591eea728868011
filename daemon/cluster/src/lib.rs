//! Where things are, as any node can compute it. No I/O.
//!
//! [`Placement`] hashes names and chunks to partitions. The [`ClusterMap`] says which nodes hold
//! each partition.

mod layout;
mod map;
mod placement;

pub use layout::{ChunkMap, Layout};
pub use map::{ClusterMap, Epoch};
pub use placement::{
    FIRST_NAME_HASH, Placement, imported_id, in_dataset, is_imported, name_hash, next_dataset_id,
};
