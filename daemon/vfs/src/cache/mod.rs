//! The cache: the inodes, names and blocks that this node holds until their owners recall them.

mod blocks;
mod eviction;
mod failures;
mod holds;
mod imports;
mod inode;
mod lockers;
mod lookups;
mod pins;
mod streams;
mod table;
mod writes;

pub(crate) use blocks::{BlockCache, Fetcher, publish_sums};
pub(crate) use eviction::Evictor;
pub(crate) use holds::Holds;
pub(crate) use imports::Imports;
pub(crate) use inode::{CachedInode, State};
pub(crate) use lookups::{CheckMapping, Lookups, Resolved};
pub(crate) use pins::Mapping;
pub(crate) use table::Cache;
pub use writes::Origin;
pub(crate) use writes::{ANYWHERE, FLUSH_BYTES, WriteQueue};
