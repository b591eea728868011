//! The world outside the file system: a tree in a POSIX file system, or a prefix in S3.
//!
//! Nothing reached through a tree lies outside it, and no call blocks its caller's thread.

mod draft;
mod file;
mod folder;
mod paths;
mod place;
mod posix;
mod s3;
mod s3_keys;
mod s3_listing;
mod s3_retry;
mod s3_transport;
mod threads;
mod transient;

pub(crate) use draft::{LargeFile, hidden_name, put, replace, write_extents};
pub(crate) use file::{Extent, Fetched, Found, Listed, Stat, changed, copied_mode, flatten};
pub(crate) use folder::{Folder, Leaf, Listing};
pub(crate) use paths::{below, components, join, relative, split};
pub(crate) use place::{Place, Source, Witness};
pub(crate) use posix::Directory;
pub(crate) use s3::Bucket;
pub(crate) use threads::{block_on, blocking, detach};
pub(crate) use transient::{failure, is_transient};

pub(crate) use super::location::is_key_segment;
