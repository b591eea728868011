//! The way from a stub into Rust and back. The code itself is in `entry.s`.

use core::sync::atomic::{AtomicUsize, Ordering};

use super::stub::{PASS_OFFSET, RETURN_ADDRESS_OFFSET, STUB_BYTES};
use crate::Shortcut;
use crate::stub_area::RESERVE_BYTES;

/// For each call: zero if it is of no interest, [`STRAIGHT`], or the address of its [`Shortcut`]. Any 16
/// bits can index it with no test of their range, and a test would change the flags.
static ROUTES: [AtomicUsize; 1 << 16] = [const { AtomicUsize::new(0) }; _];
const STRAIGHT: usize = 1;

core::arch::global_asm!(
    include_str!("entry.s"),
    routes = sym ROUTES,
    straight = const STRAIGHT,
    enter = sym crate::hook::enter,
    passed = const crate::Verdict::PASS.0,
    pass = const PASS_OFFSET,
    stub_mask = const 256 - STUB_BYTES,
    return_address = const RETURN_ADDRESS_OFFSET,
    reserve_bytes = const RESERVE_BYTES,
);

unsafe extern "C" {
    static mayfly_entry: u8;
    static mut mayfly_stubs: u8;
}

/// Lets a call through to `hook::enter`, unless its shortcut says that it can pass.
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
