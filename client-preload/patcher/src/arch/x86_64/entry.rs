//! The way from a stub into Rust and back. The code itself is in `entry.s`.

use core::sync::atomic::{AtomicUsize, Ordering};

use super::abi::PAGE_BYTES_MAX;
use super::stub::{PASS_OFFSET, RETURN_ADDRESS_OFFSET, STUB_BYTES};
use crate::interface::{Call, Shortcut, Verdict};

pub(crate) const RESERVE_BYTES: usize = 128 * PAGE_BYTES_MAX;

/// For each call: zero if it is of no interest, [`STRAIGHT`], or the address of its [`Shortcut`].
/// Any 16 bits can index it with no test of their range, and a test would change the flags.
static ROUTES: [AtomicUsize; 1 << 16] = [const { AtomicUsize::new(0) }; _];
const STRAIGHT: usize = 1;
static HOOK: AtomicUsize = AtomicUsize::new(0);

core::arch::global_asm!(
    include_str!("entry.s"),
    routes = sym ROUTES,
    straight = const STRAIGHT,
    hook = sym HOOK,
    passed = const Verdict::PASS.0,
    pass = const PASS_OFFSET,
    stub_mask = const 256 - STUB_BYTES,
    return_address = const RETURN_ADDRESS_OFFSET,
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

/// Lets a call through to the hook, unless its shortcut says that it can pass.
pub(crate) fn admit(number: i64, shortcut: Option<Shortcut>) {
    let route = shortcut.map_or(STRAIGHT, |shortcut| shortcut as usize);
    ROUTES[number as usize].store(route, Ordering::Relaxed);
}

pub(crate) fn entry_address() -> usize {
    &raw const mayfly_entry as usize
}

/// The start of `RESERVE_BYTES` of zeroed pages in which stubs can be unwound through.
pub(crate) fn reserve_address() -> usize {
    &raw const mayfly_stubs as usize
}
