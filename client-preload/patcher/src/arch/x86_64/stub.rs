//! The code that a patched site jumps to, and the jump itself.
//!
//! ```text
//!        <instructions moved from before the syscall>
//!        lea  r11, [done]          ; `syscall` overwrites rcx and r11, so both are free
//!        jmp  entry                ; comes back to r11, or to r11 + 5
//! done:  jmp  <after the syscall>
//! pass:  jmp  <the syscall>        ; or the syscall itself and what was moved from after it
//! ```
//!
//! A stub leaves the stack as it is at the site. One unwind rule therefore fits all of them: the
//! caller is the site, whose address each stub holds in its last word.

use core::sync::atomic::{Ordering, compiler_fence};

use super::decode::{Kind, Reference};
use super::function::steps;
use super::site::{Form, JUMP_BYTES, SYSCALL, Site, cancellable};
use crate::elf::Object;

/// How far a jump or an operand reaches, in either direction.
pub(crate) const REACH_BYTES: usize = i32::MAX as usize;
/// How far around its sites an object should be in reach, for the sake of moved operands.
pub(crate) const OPERAND_MARGIN_BYTES: usize = REACH_BYTES / 4;
/// The size and the alignment of a stub.
pub(crate) const STUB_BYTES: usize = 64;
pub(super) const RETURN_ADDRESS_OFFSET: usize = STUB_BYTES - 8;
const ENTRY_OFFSET: usize = STUB_BYTES - 16;
/// From `done` to `pass`.
pub(super) const PASS_OFFSET: usize = JUMP_BYTES;

const JUMP: [u8; 1] = [0xe9];
const SHORT_JUMP: u8 = 0xeb;
const BREAKPOINT: u8 = 0xcc;
/// `mov r11, [rsp + 8]`
const RELOAD_FLAG_ADDRESS: [u8; 5] = [0x4c, 0x8b, 0x5c, 0x24, 0x08];

/// Builds the stub that will lie at `place`. `None` if something is out of a jump's reach.
pub(crate) fn build_stub(
    object: Object,
    bias: usize,
    site: Site,
    place: usize,
    entry: usize,
) -> Option<[u8; STUB_BYTES]> {
    let window = site.window();
    let (before, after) = object.bytes(window.clone())?.split_at(site.address - window.start);
    let after = after.strip_prefix(&SYSCALL)?;
    let [start, syscall, resume, end] =
        [window.start, site.address, site.end(), window.end].map(|at| bias.wrapping_add(at));
    distance(bias.wrapping_add(site.jump().end), place)?;

    let mut stub = Stub { bytes: [BREAKPOINT; STUB_BYTES], length: 0, place, same_frame: true };
    stub.relocate(before, start)?;
    stub.relative(&[0x4c, 0x8d, 0x1d], stub.here() + 13)?; // lea r11, [done]
    // A direct jump is better predicted. Its prefix does nothing, and gives both one length.
    match distance(stub.here() + 6, entry) {
        Some(_) => stub.relative(&[0x2e, 0xe9], entry)?, // cs jmp entry
        None => stub.relative(&[0xff, 0x25], place + ENTRY_OFFSET)?, // jmp [entry]
    }
    match site.form {
        Form::Before(_) => {
            stub.relative(&JUMP, resume)?;
            stub.relative(&JUMP, syscall)?;
        }
        Form::Cancellable => {
            stub.relative(&JUMP, resume)?;
            stub.emit(&RELOAD_FLAG_ADDRESS)?;
            stub.relative(&JUMP, start + JUMP_BYTES)?;
        }
        Form::Around { .. } | Form::Hop(_) => {
            stub.relative(&JUMP, stub.here() + PASS_OFFSET + SYSCALL.len())?;
            stub.emit(&SYSCALL)?;
            stub.relocate(after, resume)?;
            stub.relative(&JUMP, end)?;
        }
        Form::Unpatchable => return None,
    }
    // An unwinder looks one byte before a return address, and stops at zero.
    let return_address = if stub.same_frame { syscall + 1 } else { 0 };
    stub.bytes[ENTRY_OFFSET..RETURN_ADDRESS_OFFSET].copy_from_slice(&entry.to_le_bytes());
    stub.bytes[RETURN_ADDRESS_OFFSET..].copy_from_slice(&return_address.to_le_bytes());
    Some(stub.bytes)
}

/// Whether a stub serves the site where glibc 2.41 makes its cancellable calls.
///
/// # Safety
/// `done` must be that label of a stub.
pub(crate) unsafe fn is_cancellation_point(done: usize) -> bool {
    // SAFETY: every stub has five bytes at `pass`.
    unsafe { *((done + PASS_OFFSET) as *const [u8; 5]) == RELOAD_FLAG_ADDRESS }
}

/// Sends the site to its stub.
///
/// # Safety
/// The site's text must be writable, and `build_stub`'s result for it executable at `place`.
pub(crate) unsafe fn redirect(bias: usize, site: Site, place: usize) {
    let start = bias.wrapping_add(site.jump().start);
    let mut patch = Stub { bytes: [0; STUB_BYTES], length: 0, place: start, same_frame: true };
    patch.relative(&JUMP, place);
    if site.form == Form::Cancellable {
        // A request that came while the thread was in the hook was not acted on. Test again,
        // inside the range that glibc's handler knows, so that no gap is left before the call.
        let syscall = bias.wrapping_add(site.address);
        // SAFETY: these bytes are in the site's extent.
        let code = unsafe { *((syscall - cancellable::BYTES) as *const [u8; cancellable::BYTES]) };
        let Some(cancel) = cancellable::cancel_distance(&code) else { return };
        patch.emit(&[0x41, 0xf6, 0x03, 0x08]); // test byte [r11], 8
        patch.relative(&[0x0f, 0x85], syscall.wrapping_add_signed(cancel as isize)); // jne
    }
    // SAFETY: the planner chose these bytes, and the caller made them writable.
    unsafe {
        overwrite(start, &patch.bytes[..patch.length]);
        if let Form::Hop(distance) = site.form {
            overwrite(bias.wrapping_add(site.address), &[SHORT_JUMP, distance as u8]);
        }
    }
}

/// Replaces code so that a thread which arrives meanwhile never runs half of the new bytes: it
/// spins on a jump to itself until the rest is in place.
unsafe fn overwrite(address: usize, code: &[u8]) {
    let Some((head, tail)) = code.split_first_chunk::<2>() else { return };
    let store_head = |bytes| {
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the caller's. In assembly, because it has to be a single store.
        unsafe {
            core::arch::asm!("mov [{}], {:x}", in(reg) address, in(reg) u16::from_le_bytes(bytes));
        }
    };
    store_head([SHORT_JUMP, -2i8 as u8]);
    // SAFETY: the caller's.
    unsafe { tail.as_ptr().copy_to_nonoverlapping((address + 2) as *mut u8, tail.len()) };
    store_head(*head);
}

fn distance(from: usize, to: usize) -> Option<[u8; 4]> {
    Some(i32::try_from(to.wrapping_sub(from) as isize).ok()?.to_le_bytes())
}

struct Stub {
    bytes: [u8; STUB_BYTES],
    length: usize,
    place: usize,
    /// No moved instruction changes how the site's caller is found.
    same_frame: bool,
}

impl Stub {
    fn here(&self) -> usize {
        self.place + self.length
    }

    fn emit(&mut self, code: &[u8]) -> Option<()> {
        let end = self.length + code.len();
        self.bytes[..ENTRY_OFFSET].get_mut(self.length..end)?.copy_from_slice(code);
        self.length = end;
        Some(())
    }

    /// Emits an instruction that ends in the 32-bit distance to `target`.
    fn relative(&mut self, opcode: &[u8], target: usize) -> Option<()> {
        self.emit(opcode)?;
        self.emit(&distance(self.here() + 4, target)?)
    }

    /// Emits instructions that do here what `code` does at `address`.
    fn relocate(&mut self, code: &[u8], address: usize) -> Option<()> {
        let mut end = address;
        for step in steps(code, address) {
            let original = &code[step.address - address..step.end() - address];
            match (step.instruction.kind, step.instruction.reference) {
                (Kind::Branch(condition), _) => {
                    self.relative(&[0x0f, 0x80 | condition], step.target()?)?;
                }
                (Kind::Jump, _) => self.relative(&JUMP, step.target()?)?,
                (_, Reference::Operand { field, .. }) => {
                    let field = self.length + usize::from(field);
                    self.emit(original)?;
                    let moved = distance(self.here(), step.operand()?)?;
                    self.bytes[field..field + 4].copy_from_slice(&moved);
                }
                _ => self.emit(original)?,
            }
            self.same_frame &= !step.instruction.effect.changes_frame();
            end = step.end();
        }
        (end == address + code.len()).then_some(())
    }
}
