//! What an inode's owner does for it.

mod attributes;
mod directories;
mod holders;
mod lifecycle;
mod lock_table;
mod locks;
mod sizes;
mod stubs;
mod table;

pub(crate) use attributes::Attributes;
pub(crate) use directories::Directories;
pub(crate) use holders::Holders;
pub(crate) use lifecycle::Inodes;
pub(crate) use locks::Locks;
pub(crate) use sizes::Sizes;
pub(crate) use stubs::Stubs;
pub(crate) use table::InodeTable;
