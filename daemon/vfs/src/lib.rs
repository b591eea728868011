//! What a node does for its programs: every behaviour of the file system, written once for the
//! shim, FUSE and staging.
//!
//! From the top down: `ops` checks names and permissions and chooses calls, `io` moves bytes, and
//! `cache` holds inodes, names and blocks until their owners recall them.

mod buffers;
mod cache;
mod datasets;
mod fronts;
mod io;
mod ops;
#[cfg(test)]
mod tests;
mod vfs;

pub use buffers::BufferSource;
pub use cache::Origin;
pub use datasets::{DatasetSource, Page};
pub use fronts::{Change, Clients, Fronts, KernelLocks, PageCache, PageUse, Watchers};
pub use io::{Mappings, OpenWriters, Readable, Reader, Writer, scan_interval};
pub use ops::{
    Attributes, Caller, Conflict, Files, Listings, LocalPaths, LockRequest, Locks, Names, NewInode,
    OpenFile, Series, Walk, WalkError,
};
pub use vfs::Vfs;
