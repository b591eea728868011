//! The process's way to its daemon: the node's shared cache, and a session of its own.

mod arena;
pub(crate) mod attach;
mod link;
mod lookup;
mod requests;
mod session;
mod target;
mod timeout;
mod totals;
mod write_buffer;

pub(crate) use link::{Link, start, totals};
pub(crate) use lookup::{attr_at, check_not_missing, held_file, whole_file};
pub(crate) use requests::{ask, ask_at, attr_in, offset_in, path_of};
pub(crate) use session::{Client, Exchange};
pub(crate) use target::{Stop, Target};
pub(crate) use write_buffer::WriteBuffer;
