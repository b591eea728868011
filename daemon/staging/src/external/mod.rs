//! Sources and destinations: a tree in a POSIX file system, or a prefix in S3.
//!
//! Nothing reached through a tree lies outside it, and no call blocks its caller's thread.

mod address;
mod dir;
mod errors;
mod file;
mod pace;
mod posix;
mod s3;
mod symlinks;
mod threads;

pub(crate) use mayfly_server::api::Stat;

pub(crate) use self::address::{DirAddress, Sentinel, Source};
pub(crate) use self::dir::Dir;
pub(crate) use self::errors::{changed, failure, is_transient};
pub(crate) use self::file::{
    DirEntry, EntryKind, Extent, Fetched, FileEntry, copied_mode, flatten, hidden_name,
};
pub use self::pace::limit_source_rate;
pub use self::posix::PosixDir;
pub use self::s3::print_keys;
pub(crate) use self::s3::{Bucket, Credentials, part_bytes};
pub(crate) use self::symlinks::{Import, import_symlink, locate, open_origin, stays_by_its_form};
pub(crate) use self::threads::{begin, block_on, detach, on_one_thread};
pub use self::threads::{blocking, run_blocking_calls_inline};
