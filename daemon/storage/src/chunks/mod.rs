//! The chunk store: every byte of a file that this node keeps, with its checksums and its space.
//!
//! A file that is stored or used here has one *backing file*. That holds the chunks of this node's
//! native partitions, those that it keeps of a dataset, and cached blocks of the others. Any other
//! copy of a partition has files of its own. Only this module changes backing
//! files, apart from programs that map them, and only this module counts space.

mod allocator;
mod cached;
mod client;
mod dataset;
mod drives;
mod extent;
mod files;
mod links;
mod mapped;
mod native;
mod open_files;
mod run;
mod space;
mod store;
mod stored;
mod sums;
#[cfg(test)]
mod tests;
mod twin;
mod writer;

pub use client::ChunkClient;
pub use dataset::Holding;
pub use drives::{DEVICES_DIR, DriveReport, Length, Place, Reclaimer};
pub use extent::{Content, Extent, Patch, Summed};
pub use files::{FileLock, OpenPlaceholder};
pub use run::Run;
pub use space::{Limits, Role, Usage};
pub use store::ChunkStore;
pub use stored::StoredChunks;
pub use sums::{BlockRange, Checksummed};
pub use twin::Twin;
pub use writer::{ChunkWriter, Written, fenced};
