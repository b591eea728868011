//! The file system's operations: they check names and permissions, and choose calls.

mod attributes;
mod caller;
mod files;
mod listing;
mod local_paths;
mod locks;
mod names;
mod series;
mod stubs;
mod walk;

pub use attributes::Attributes;
pub use caller::Caller;
pub use files::{Files, OpenFile};
pub use listing::Listings;
pub use local_paths::LocalPaths;
pub use locks::{Conflict, LockRequest, Locks};
pub use names::{Names, NewInode};
pub use series::Series;
pub(crate) use stubs::Stubs;
pub use walk::{Walk, WalkError};
