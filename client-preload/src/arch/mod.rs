//! What only one processor has. Each has a directory that exports:
//!
//! - `legacy_handler`, for calls that are not in the table of `dispatch`;
//! - `shortcut`, which may say `None` of every call;
//! - `memcpy` and its kin as hidden symbols, if libc's use registers that the hook does not save.
//!
//! The page size, the numbers of calls and the call instruction are in `mayfly_patcher::arch`.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::{legacy_handler, shortcut};
