//! System calls and memory as the hook may use them: with no libc state, no heap and no lock.

pub(crate) mod dirent;
pub(crate) mod kernel;
pub(crate) mod memory;
mod runtime;
pub(crate) mod signals;
pub(crate) mod temp_buffer;
pub(crate) mod text;
pub(crate) mod unix_address;

/// Marks the branch that calls it as the rare one.
#[cold]
#[inline]
pub(crate) fn cold_path() {}
