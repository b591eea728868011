//! Redirects the `syscall` instructions of a running program to one function.
#![no_std]

use core::ffi::CStr;

/// A system call that the program is about to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Call {
    pub number: i64,
    pub args: [usize; 6],
}

/// What becomes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The original call runs, unchanged, on the caller's stack.
    Pass,
    /// The call is over, with this result in the kernel's style: an error is `-errno`.
    Done(isize),
}

/// What the patcher calls.
pub struct Hooks {
    /// Asked once per number, by `install`. Other numbers never reach `handle`.
    pub wanted: fn(number: i64) -> bool,
    /// May be entered from any thread, a signal handler, or the child of a fork or vfork.
    pub handle: fn(&Call) -> Verdict,
    /// Told of each site that could not be patched.
    pub unpatched: fn(object: &[u8], offset: usize),
}

/// What `survey` found in a program or library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Survey {
    /// False for a static program, which never loads the shim.
    pub dynamic: bool,
    /// Its `syscall` instructions.
    pub sites: usize,
    /// How many of those cannot be patched.
    pub unpatchable: usize,
}

/// Why a file could not be surveyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SurveyError {
    /// It could not be read; this is the errno.
    Unreadable(i32),
    /// It is not an ELF program or library for this processor: a script, for one.
    NotElf,
}

/// Patches every loaded object but the shim and the vDSO, and later ones as they arrive.
///
/// # Safety
/// Call it once, from the shim's constructor.
pub unsafe fn install(_hooks: &'static Hooks, _plan_folder: Option<&CStr>) {}

/// Tells how well the shim would serve a program or library.
pub fn survey(_path: &CStr) -> Result<Survey, SurveyError> {
    Err(SurveyError::NotElf)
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
        core::arch::asm!("syscall", inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}
