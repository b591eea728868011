//! The mount as staging uses it: whatever the modes say, and as far as it goes with nodes down.

mod access;
mod bindings;
mod facts;
mod symlinks;

pub(crate) use self::access::{Mount, stale};
pub(crate) use self::bindings::{Part, PartPage, Scope};
pub(crate) use self::symlinks::{Export, export_symlink, follow_symlinks, real_path};
