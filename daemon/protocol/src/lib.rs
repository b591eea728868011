//! What a client and its node's daemon share: ids, messages and shared memory.
//!
//! The crate has no heap, no I/O and no runtime, so that the shim can use it inside a hook.
//! Both sides come from one binary; [`VERSION`] only guards against mixing two builds.

#![cfg_attr(not(test), no_std)]

mod attr;
pub mod block_sums;
pub mod busy_files;
pub mod checksum;
mod ids;
pub mod layout;
pub mod limits;
mod lock;
pub mod message;
pub mod missing_names;
mod polling;
mod seqlock;
pub mod session;
pub mod shared_cache;
mod spread;

pub use attr::{Attr, AttrChange, Kind, SetTime, Space};
pub use ids::{Errno, Ino, Partition, Rank};
pub use lock::{LockMode, LockRange};
pub use polling::Polling;

/// The version of the shared memory layouts and of every message.
pub const VERSION: u32 = 4;
