//! Buffers: writable views of a source, whose changes go back to it.
//!
//! A buffer's names are ordinary entries. Each old one is *imported* when it is first used, as a
//! stub whose bytes are read as a dataset's are. A drain follows the changes, deletions too.

mod attach;
mod import;

pub(crate) use self::attach::Buffers;
