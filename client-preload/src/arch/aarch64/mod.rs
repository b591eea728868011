//! The shim on aarch64, which never had the older forms of calls.

use mayfly_patcher::{Handler, Shortcut};

#[cfg(all(not(test), feature = "standalone"))]
core::arch::global_asm!(include_str!("memory.s"));

pub(crate) fn legacy_handler(_: i64) -> Option<Handler> {
    None
}

pub(crate) fn shortcut(_: i64) -> Option<Shortcut> {
    None
}
