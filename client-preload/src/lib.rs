//! The Mayfly shim: serves a program's file calls from inside its own process.
#![no_std]

mod runtime;

use core::ffi::{c_char, c_int};

use mayfly_patcher::{Hooks, Verdict};

static HOOKS: Hooks = Hooks { wanted: |_| false, handle: |_| Verdict::Pass, unpatched: |_, _| {} };

#[used]
#[cfg_attr(not(test), unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: Constructor = start;

type Constructor = extern "C" fn(c_int, *const *const c_char, *const *const c_char);

/// Runs before every other constructor, libc's included, so `environ` is not set yet.
extern "C" fn start(_argc: c_int, _argv: *const *const c_char, _envp: *const *const c_char) {
    // SAFETY: this is the shim's constructor, and it runs once.
    unsafe { mayfly_patcher::install(&HOOKS, None) };
}
