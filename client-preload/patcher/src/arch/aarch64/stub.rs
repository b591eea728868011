//! The code that a patched site branches to, and the branch itself.
//!
//! ```text
//!        stp  x16, x30, [sp, #-16]!   ; `svc` keeps every register, and there is no red zone
//!        ldr  x16, entry
//!        blr  x16
//! done:  cbz  x16, pass
//!        ldp  x16, x30, [sp], #16
//!        b    <after the svc>
//! pass:  ldp  x16, x30, [sp], #16
//!        svc  0                       ; or, for the cancellable form: mov x8, x1
//!        b    <after the svc>         ;                               b <the test>
//! ```
//!
//! Branches into and out of an object are direct, so BTI asks for no landing pad there. `x30` comes
//! back bit for bit with the same stack pointer, so its authentication still holds.

use super::site::{Form, SVC, Site, WORD, cancellable};
use crate::elf::Object;

/// How far a branch reaches, in either direction.
pub(crate) const REACH_BYTES: usize = (128 << 20) - WORD;
/// No instruction with an operand is moved.
pub(crate) const OPERAND_MARGIN_BYTES: usize = 0;
/// The size and the alignment of a stub.
pub(crate) const STUB_BYTES: usize = 64;
pub(super) const RETURN_ADDRESS_OFFSET: usize = STUB_BYTES - 8;
const ENTRY_OFFSET: usize = STUB_BYTES - 16;
pub(super) const DONE_OFFSET: usize = 3 * WORD;
/// Of the word that tells the two forms apart.
pub(super) const CALL_OFFSET: usize = 7 * WORD;
/// A bit for each word before which the stack has the stub's two registers.
pub(super) const PUSHED_WORDS: u8 = 0b0101_1110;

const PUSH: u32 = 0xa9bf_7bf0;
const LOAD_ENTRY: u32 = 0x5800_0010 | ((ENTRY_OFFSET / WORD - 1) as u32) << 5;
const CALL_ENTRY: u32 = 0xd63f_0200;
const SKIP_IF_PASSED: u32 = 0xb400_0010 | 3 << 5;
const POP: u32 = 0xa8c1_7bf0;

/// Builds the stub that will lie at `place`. `None` if the site is out of a branch's reach.
pub(crate) fn build_stub(
    object: Object,
    bias: usize,
    site: Site,
    place: usize,
    entry: usize,
) -> Option<[u8; STUB_BYTES]> {
    object.bytes(site.extent())?.strip_suffix(&SVC.to_le_bytes())?;
    let (start, resume) =
        (bias.wrapping_add(site.extent().start), bias.wrapping_add(site.extent().end));
    branch(start, place)?;
    let (call, after_pass) = match site.form {
        Form::Plain => (SVC, resume),
        Form::Cancellable => (cancellable::SHUFFLE[0], start + WORD),
        Form::Unpatchable => return None,
    };
    let [answered, passed] =
        [branch(place + 5 * WORD, resume)?, branch(place + 8 * WORD, after_pass)?];
    let code = [PUSH, LOAD_ENTRY, CALL_ENTRY, SKIP_IF_PASSED, POP, answered, POP, call, passed];
    let mut stub = [0; STUB_BYTES];
    stub[..size_of_val(&code)].copy_from_slice(code.map(u32::to_le_bytes).as_flattened());
    stub[ENTRY_OFFSET..RETURN_ADDRESS_OFFSET].copy_from_slice(&entry.to_le_bytes());
    stub[RETURN_ADDRESS_OFFSET..].copy_from_slice(&resume.to_le_bytes());
    Some(stub)
}

/// Whether a stub serves the site where glibc 2.41 makes its cancellable calls.
///
/// # Safety
/// `done` must be that label of a stub.
pub(crate) unsafe fn is_cancellation_point(done: usize) -> bool {
    // SAFETY: every stub has that word.
    unsafe { *((done - DONE_OFFSET + CALL_OFFSET) as *const u32) != SVC }
}

/// Sends the site to its stub.
///
/// # Safety
/// The site's text must be writable, and `build_stub`'s result for it executable at `place`.
pub(crate) unsafe fn redirect(bias: usize, site: Site, place: usize) {
    let start = bias.wrapping_add(site.extent().start);
    let Some(to_stub) = branch(start, place) else { return };
    // SAFETY: the stub and the site's extent are mapped, and the caller made the latter writable.
    unsafe {
        (place..=place + CALL_OFFSET + WORD).step_by(WORD).for_each(|word| show_to_fetches(word));
        if site.form == Form::Cancellable {
            // The test moves into the place of the first move, which the stub makes. No other thread
            // is here: with this glibc, the shim's constructor runs first.
            overwrite(start + 2 * WORD, cancellable::moved_test(*((start + WORD) as *const u32)));
            overwrite(start + WORD, cancellable::LOAD);
        }
        // The architecture lets a branch replace an `svc` under a running thread.
        overwrite(start, to_stub);
    }
}

unsafe fn overwrite(address: usize, instruction: u32) {
    // SAFETY: the caller's.
    unsafe {
        (address as *mut u32).write_volatile(instruction);
        show_to_fetches(address);
    }
}

/// The instruction caches do not follow stores by themselves.
unsafe fn show_to_fetches(address: usize) {
    // SAFETY: the caller's address is readable, and no content changes.
    unsafe {
        core::arch::asm!(
            "dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb",
            in(reg) address, options(nostack, preserves_flags),
        );
    }
}

fn branch(from: usize, to: usize) -> Option<u32> {
    let distance = to.wrapping_sub(from) as isize;
    (distance.unsigned_abs() <= REACH_BYTES)
        .then_some(0x1400_0000 | (distance >> 2) as u32 & 0x03ff_ffff)
}
