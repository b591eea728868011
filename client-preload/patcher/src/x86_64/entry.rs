//! The way from a stub into Rust and back. The code itself is in `entry.s`.

use core::sync::atomic::{AtomicBool, Ordering};

use super::stub::{PASS_OFFSET, RETURN_ADDRESS_OFFSET, STUB_BYTES};
use crate::numbers::Numbers;
use crate::stub_area::RESERVE_BYTES;

/// Whether a call may be of interest, by the low byte of its number. A byte can index a table with
/// no test of its range, and a test would change the flags.
static FILTER: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];

core::arch::global_asm!(
    include_str!("entry.s"),
    filter = sym FILTER,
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

/// Lets these calls through to `hook::enter`, and a few others that share a low byte with them.
pub(crate) fn admit(numbers: &Numbers) {
    for number in numbers.iter() {
        FILTER[usize::from(number as u8)].store(true, Ordering::Relaxed);
    }
}

pub(crate) fn entry_address() -> usize {
    &raw const mayfly_entry as usize
}

/// The start of `RESERVE_BYTES` of zeroed pages in which stubs can be unwound through.
pub(crate) fn reserve_address() -> usize {
    &raw const mayfly_stubs as usize
}
