//! The file-system API: every behaviour, written once, for the shim, FUSE and staging.
//!
//! This layer checks names and permissions and chooses calls; the cache and the homes do the
//! work. `read`, `write`, `append`, `commit`, `pin` and `get_attr` come straight from the cache.

mod attributes;
mod caller;
mod files;
mod listing;
mod locks;
mod names;
mod series;
mod walk;

pub(crate) use caller::Caller;
pub(crate) use files::OpenFile;
pub(crate) use listing::{Page, SourceListings};
pub(crate) use locks::{Conflict, LockRequest};
pub(crate) use names::NewInode;
pub(crate) use series::Series;
pub(crate) use walk::{Walk, WalkError};

pub(crate) use crate::cache::{Change, KernelLocks, PageCache, PageUse, Watchers, scan_interval};
pub(crate) use crate::home::{Content, Listed, LockOwner};
pub(crate) use crate::images::Patch;
