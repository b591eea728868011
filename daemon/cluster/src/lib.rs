//! Where things are, as any node can compute it. No I/O.
//!
//! [`Placement`] hashes names and chunks to partitions. The [`ClusterMap`] says which nodes hold
//! each partition.

mod change;
mod layout;
mod map;
mod placement;

pub use change::MapChange;
pub use layout::{ChunkMap, Layout};
pub use map::{
    ClusterMap, Copies, CopyId, Epoch, PartitionCopy, Replacement, Tenure, VoterId, rank_of_voter,
};
pub use placement::{
    FIRST_NAME_HASH, Placement, imported_id, in_dataset, is_imported, name_hash, next_dataset_id,
};
