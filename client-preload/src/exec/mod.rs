//! Prepares an exec: the program to run, and the environment that brings the shim along.

pub(crate) mod auditor;
mod elf;
pub(crate) mod environment;
pub(crate) mod invocation;
pub(crate) mod launch;
pub(crate) mod namespace;
pub(crate) mod program;
