//! Unpacking: a stage-in of what is in a tar or zip archive.
//!
//! A thread reads the archive once, from start to end, and the daemon that was asked stores its
//! entries. Like all staged files, they are hashed over the nodes.

mod archive;
mod pieces;
mod store;

pub(crate) use self::store::run;
