//! The types that the patcher's users see.

/// A system call that the program is about to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Call {
    pub number: i64,
    pub args: [usize; 6],
}

/// What becomes of a call: its result in the kernel's style, where an error is `-errno`, or
/// [`Verdict::PASS`]. It is one word so that the hook's functions can end in jumps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verdict(pub isize);

impl Verdict {
    /// The original call runs, unchanged, on the caller's stack.
    pub const PASS: Verdict = Verdict(isize::MIN);
}

/// Serves the calls of one number. It may be entered from any thread, a signal handler, or the
/// child of a fork or vfork. A signal handler or `pthread_cancel` can abandon it wherever it does
/// not block signals.
pub type Handler = fn(&Call) -> Verdict;

/// On x86-64, a routine in assembly that can spare a call its handler, and the saving of registers for that.
/// It finds the call's arguments where the kernel would, and sets `al` if the call is to pass. It
/// may change only `rax`, `rcx`, `r11` and the arithmetic flags, and may be entered wherever a
/// handler may.
pub type Shortcut = unsafe extern "C" fn();

/// What the patcher calls.
pub struct Hooks {
    /// Asked once per number, by `install`. Calls without a handler go to the kernel.
    pub handler: fn(number: i64) -> Option<Handler>,
    /// Asked likewise. The calls by which ld.so loads and unloads take no shortcut.
    pub shortcut: fn(number: i64) -> Option<Shortcut>,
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
