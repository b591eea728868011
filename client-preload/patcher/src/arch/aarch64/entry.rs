//! The way from a stub into Rust and back. The code itself is in `entry.s`.

use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::abi::PAGE_BYTES_MAX;
use super::stub::{CALL_OFFSET, DONE_OFFSET, PUSHED_WORDS, RETURN_ADDRESS_OFFSET, STUB_BYTES};
use crate::interface::{Call, Shortcut, Verdict};
use crate::numbers::NUMBERS;

pub(crate) const RESERVE_BYTES: usize = 128 * PAGE_BYTES_MAX;

static WANTED: [AtomicBool; NUMBERS] = [const { AtomicBool::new(false) }; _];
static HOOK: AtomicUsize = AtomicUsize::new(0);

core::arch::global_asm!(
    include_str!("entry.s"),
    wanted = sym WANTED,
    number_bits = const NUMBERS.ilog2(),
    hook = sym HOOK,
    passed = const Verdict::PASS.0,
    done_to_call = const CALL_OFFSET - DONE_OFFSET,
    done_to_return_address = const RETURN_ADDRESS_OFFSET - DONE_OFFSET,
    return_address = const RETURN_ADDRESS_OFFSET,
    stub_mask = const 256 - STUB_BYTES,
    pushed_words = const PUSHED_WORDS,
    clone = const libc::SYS_clone,
    clone3 = const libc::SYS_clone3,
    sigreturn = const libc::SYS_rt_sigreturn,
    reserve_bytes = const RESERVE_BYTES,
);

unsafe extern "C" {
    static mayfly_entry: u8;
    static mut mayfly_stubs: u8;
}

/// Call before the first [`admit`]. `hook` gets the call, and the `done` label of its stub.
pub(crate) fn set_hook(hook: extern "C" fn(&Call, usize) -> Verdict) {
    HOOK.store(hook as usize, Ordering::Relaxed);
}

/// Lets a call through to the hook. This back end has no shortcuts.
pub(crate) fn admit(number: i64, _: Option<Shortcut>) {
    WANTED[number as usize].store(true, Ordering::Relaxed);
}

pub(crate) fn entry_address() -> usize {
    &raw const mayfly_entry as usize
}

/// The start of `RESERVE_BYTES` of zeroed pages in which stubs can be unwound through.
pub(crate) fn reserve_address() -> usize {
    &raw const mayfly_stubs as usize
}
