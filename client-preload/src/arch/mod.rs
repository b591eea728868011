//! What only one processor has. Each has a directory that exports:
//!
//! - `legacy_handler`, for calls that are not in the table of `dispatch`;
//! - `shortcut`, which may say `None` of every call;
//! - `memcpy` and its kin as hidden symbols, since a program may replace libc's.
//!
//! The page size, the numbers of calls and the call instruction are in `mayfly_patcher::arch`.

#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod native;

pub(crate) use native::{legacy_handler, shortcut};
