//! How Linux and glibc look to a program on aarch64.

use core::sync::atomic::{AtomicUsize, Ordering};

use crate::elf::{Object, Reader};

/// Where glibc's ld.so is as a rule.
pub const GLIBC_LOADER: &str = "/lib/ld-linux-aarch64.so.1";
pub(crate) const ELF_MACHINE: u16 = libc::EM_AARCH64;
/// The calls that open a path, and can wait for ever if it is a FIFO.
pub(crate) const OPENING: [i64; 1] = [libc::SYS_openat];

/// The smallest page that a kernel for this processor can have.
pub const PAGE_BYTES_MIN: usize = 4096;
/// The largest.
pub(crate) const PAGE_BYTES_MAX: usize = align_of::<PageAligned>();

/// As a field, it makes a structure fill whole pages on any kernel.
#[repr(align(65536))]
pub struct PageAligned;

/// The running kernel's page size.
#[inline]
pub fn page_bytes() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    if KNOWN.load(Ordering::Relaxed) == 0 {
        // SAFETY: every kernel gives this entry, so not even `errno` is touched.
        KNOWN.store(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize, Ordering::Relaxed);
    }
    KNOWN.load(Ordering::Relaxed)
}

/// How ld.so has protected the code of an object. Patching must not switch its BTI off.
pub(crate) fn text_protection(object: Object) -> i32 {
    const HWCAP2_BTI: u64 = 1 << 17;
    // SAFETY: it only reads what the kernel has given the process.
    let is_guarded = asks_for_bti(object) == Some(true)
        && unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_BTI != 0;
    libc::PROT_READ | libc::PROT_EXEC | if is_guarded { libc::PROT_BTI } else { 0 }
}

fn asks_for_bti(object: Object) -> Option<bool> {
    const PT_GNU_PROPERTY: u32 = 0x6474_e553;
    const FEATURES: u32 = 0xc000_0000;
    let mut note = Reader(object.contents(object.find(PT_GNU_PROPERTY).next()?)?);
    let _sizes_type_and_name = note.take(16)?;
    loop {
        let (kind, bytes) = (note.u32()?, note.u32()?);
        let value = note.take((bytes as usize).next_multiple_of(8))?;
        if kind == FEATURES {
            return Some(value.first()? & 1 != 0);
        }
    }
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
            "svc 0",
            in("x8") number, inlateout("x0") args[0] => result,
            in("x1") args[1], in("x2") args[2], in("x3") args[3], in("x4") args[4], in("x5") args[5],
            options(nostack, preserves_flags),
        );
    }
    result
}
