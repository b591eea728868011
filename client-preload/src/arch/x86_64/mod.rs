//! The shim on x86-64.

mod legacy;
mod shortcuts;

pub(crate) use legacy::handler as legacy_handler;
pub(crate) use shortcuts::shortcut;

#[cfg(all(not(test), feature = "standalone"))]
core::arch::global_asm!(include_str!("memory.s"));
