//! How Linux and glibc look to a program on x86-64.

use crate::elf::Object;

/// Where glibc's ld.so is as a rule.
pub const GLIBC_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
pub(crate) const ELF_MACHINE: u16 = libc::EM_X86_64;
/// The calls that open a path, and can wait for ever if it is a FIFO.
pub(crate) const OPENING: [i64; 3] = [libc::SYS_open, libc::SYS_openat, libc::SYS_creat];

/// The smallest page that a kernel for this processor can have.
pub const PAGE_BYTES_MIN: usize = 4096;
/// The largest.
pub(crate) const PAGE_BYTES_MAX: usize = align_of::<PageAligned>();

/// As a field, it makes a structure fill whole pages on any kernel.
#[repr(align(4096))]
pub struct PageAligned;

/// The running kernel's page size.
#[inline]
pub fn page_bytes() -> usize {
    PAGE_BYTES_MIN
}

/// How ld.so has protected the code of an object.
pub(crate) fn text_protection(_: Object) -> i32 {
    libc::PROT_READ | libc::PROT_EXEC
}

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
