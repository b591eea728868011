//! Stage-in: the copy of a source into the mount.
//!
//! A small file is read and stored by the daemon that owns its name, and each chunk of a large one
//! by the daemon that owns that chunk, so no byte crosses between daemons. A large file gets its
//! name only when it is whole. The time is set last, so a file that has the size and the time of
//! its source is complete, and a repeated call leaves it alone.

mod batch;
mod file;
mod hard_links;
mod large;
mod run;
mod tree;

pub(crate) use self::file::set_mode_and_time;
pub(crate) use self::tree::StageIn;
