//! A detour for reads that the processor would copy slowly.
//!
//! AMD's Zen 3 and 4 take several times as long over `rep movsb`, with which the kernel copies, if
//! the bytes go to a place 1 to 31 bytes further into its page. A large buffer from `malloc` starts
//! 16 bytes in. Two copies, by way of a place half a page off, take a third of that time.

use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use mayfly_protocol::Errno;

use crate::kernel::{self, PAGE_BYTES, Result, sys};
use crate::scratch::Scratch;

/// Below this, the detour's system calls cost what it saves.
const BYTES_MIN: usize = 16 << 10;
/// Stays in the core's own cache between the two copies.
const PIECE_BYTES: usize = 128 << 10;

/// Whether a read from `offset` of an image should take the detour.
#[inline]
pub(crate) fn pays(address: usize, length: usize, offset: u64) -> bool {
    let lead = address.wrapping_sub(offset as usize) % PAGE_BYTES;
    (1..32).contains(&lead) && length >= BYTES_MIN && suits_this_machine()
}

/// Asked once, since `cpuid` is slow in a virtual machine.
fn suits_this_machine() -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        ANSWER.store((copies_slowly() && make_writable(0, 0)).into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

#[cfg(not(target_arch = "x86_64"))]
fn copies_slowly() -> bool {
    false
}

#[cfg(target_arch = "x86_64")]
fn copies_slowly() -> bool {
    use core::arch::x86_64::{__cpuid, __cpuid_count};

    const FAMILY_BITS: u32 = 0x0ff0_0f00;
    const FAMILY_19H: u32 = 0x00a0_0f00;
    const FAST_SHORT_REP_MOVSB: u32 = 1 << 4;
    __cpuid(0).ebx.to_le_bytes() == *b"Auth"
        && __cpuid(1).eax & FAMILY_BITS == FAMILY_19H
        && __cpuid_count(7, 0).edx & FAST_SHORT_REP_MOVSB != 0
}

/// False if a store to any of these bytes would fault, and before Linux 5.14.
fn make_writable(address: usize, length: usize) -> bool {
    let before = address % PAGE_BYTES;
    // SAFETY: no byte changes.
    unsafe { sys!(SYS_madvise, address - before, before + length, libc::MADV_POPULATE_WRITE) }
        .is_ok()
}

/// `pread`, with the same result for a bad buffer.
///
/// # Safety
/// The buffer must have been given to be filled.
pub(crate) unsafe fn read_at(fd: i32, address: usize, length: usize, offset: u64) -> Result<usize> {
    let mut done = 0;
    if let Ok(mut scratch) = Scratch::take(PAGE_BYTES + PIECE_BYTES) {
        let skip = address.wrapping_sub(scratch.as_ptr() as usize + PAGE_BYTES / 2) % PAGE_BYTES;
        loop {
            let piece = &mut scratch[skip..][..PIECE_BYTES.min(length - done)];
            let Ok(count) = kernel::read_at(fd, piece, offset + done as u64) else { break };
            if count > 0 && !make_writable(address + done, count) {
                break;
            }
            // SAFETY: the bytes can be written, and are not the shim's scratch.
            unsafe { piece.as_ptr().copy_to_nonoverlapping((address + done) as *mut u8, count) };
            done += count;
            if done == length || count < piece.len() {
                return Ok(done);
            }
        }
    }
    // SAFETY: the kernel checks the buffer.
    match unsafe { sys!(SYS_pread64, fd, address + done, length - done, offset + done as u64) } {
        Err(Errno::EFAULT) if done > 0 => Ok(done),
        rest => Ok(done + rest?),
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;
    use crate::kernel::Fd;

    const FILE_BYTES: usize = 2 * PIECE_BYTES + 5000;
    const BUFFER_BYTES: usize = 3 * PIECE_BYTES;

    /// The result and the whole buffer, of which only `writable` bytes could be written.
    fn outcome(writable: usize, read: impl Fn(usize) -> Result<usize>) -> (Result<usize>, Vec<u8>) {
        let buffer = kernel::map(None, BUFFER_BYTES).unwrap();
        // SAFETY: the mapping is this function's own.
        unsafe {
            buffer.write_bytes(0xff, BUFFER_BYTES);
            let rest = buffer.add(writable);
            sys!(SYS_mprotect, rest, BUFFER_BYTES - writable, libc::PROT_READ).unwrap();
            let result = read(buffer as usize + 16);
            let bytes = core::slice::from_raw_parts(buffer, BUFFER_BYTES).to_vec();
            sys!(SYS_munmap, buffer, BUFFER_BYTES).unwrap();
            (result, bytes)
        }
    }

    #[test]
    fn the_detour_does_what_the_kernel_does() {
        // SAFETY: the kernel only reads the name.
        let file = Fd(unsafe { sys!(SYS_memfd_create, c"image".as_ptr(), 0) }.unwrap() as i32);
        let bytes: Vec<u8> = (0..FILE_BYTES).map(|index| (index % 251) as u8).collect();
        assert_eq!(kernel::write(file.0, &bytes), Ok(FILE_BYTES));
        for writable in [0, PAGE_BYTES, PIECE_BYTES + PAGE_BYTES, BUFFER_BYTES] {
            for length in [BYTES_MIN, PIECE_BYTES, PIECE_BYTES + 1, BUFFER_BYTES - 16] {
                for offset in [0, 7, 5000, FILE_BYTES as u64, 1 << 40] {
                    // SAFETY: the buffer is there to be filled.
                    let (ours, kernels) = unsafe {
                        (
                            outcome(writable, |to| read_at(file.0, to, length, offset)),
                            outcome(writable, |to| sys!(SYS_pread64, file.0, to, length, offset)),
                        )
                    };
                    assert!(ours == kernels, "{writable} {length} {offset}: {:?}", ours.0);
                }
            }
        }
    }
}
