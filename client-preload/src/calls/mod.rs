//! What the shim does for each kind of system call. It only translates: the daemon decides.

pub(crate) mod aio;
pub(crate) mod attributes;
pub(crate) mod closing;
pub(crate) mod control;
pub(crate) mod copy;
pub(crate) mod directories;
pub(crate) mod exec;
pub(crate) mod link_rename;
pub(crate) mod locks;
pub(crate) mod mapping;
pub(crate) mod names;
pub(crate) mod open;
pub(crate) mod read;
mod ring_request;
pub(crate) mod sockets;
pub(crate) mod spawning;
pub(crate) mod statfs;
pub(crate) mod status;
pub(crate) mod table;
pub(crate) mod through_fuse;
pub(crate) mod uring;
pub(crate) mod write;
pub(crate) mod xattrs;
