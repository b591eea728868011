//! All that is specific to x86-64. Another processor needs a module with these exports.

mod call_number;
mod decode;
mod entry;
mod function;
mod planner;
mod site;
mod stub;
#[cfg(test)]
mod tests;

pub(crate) use entry::{admit, entry_address, reserve_address};
pub(crate) use planner::{candidates, find_sites};
pub(crate) use site::Site;
pub(crate) use stub::{STUB_BYTES, build_stub, is_cancellation_point, redirect};

pub(crate) const ELF_MACHINE: u16 = libc::EM_X86_64;
/// The calls that open a path, and can wait for ever if it is a FIFO.
pub(crate) const OPENING: [i64; 3] = [libc::SYS_open, libc::SYS_openat, libc::SYS_creat];
pub(crate) const PAGE_BYTES: usize = 4096;
/// How far a jump or an operand reaches, in either direction.
pub(crate) const REACH_BYTES: usize = i32::MAX as usize;

/// Makes a system call that is never hooked. An error is `-errno`; `errno` itself is untouched.
///
/// # Safety
/// Whatever the call itself requires.
#[inline]
pub unsafe fn syscall(number: i64, args: [usize; 6]) -> isize {
    let result;
    // SAFETY: the kernel's calling convention; the caller answers for the call.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack, preserves_flags),
        );
    }
    result
}
