//! What the shim does for each kind of system call. It only translates: the daemon decides.

pub(crate) mod asynchronous;
pub(crate) mod attributes;
pub(crate) mod closing;
pub(crate) mod control;
pub(crate) mod copy;
pub(crate) mod directories;
pub(crate) mod exec;
pub(crate) mod locks;
pub(crate) mod mapping;
pub(crate) mod names;
pub(crate) mod open;
pub(crate) mod pairs;
pub(crate) mod read;
mod ring_requests;
pub(crate) mod sockets;
pub(crate) mod spawning;
pub(crate) mod status;
pub(crate) mod through_fuse;
mod unclosed;
pub(crate) mod uring;
pub(crate) mod write;
pub(crate) mod xattrs;
