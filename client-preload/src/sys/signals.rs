//! Holds a thread's signals back while it uses the memory that it shares with the daemon.
//!
//! A handler could otherwise jump away, or a cancellation end the thread, with a slot or a part of
//! the arena claimed for ever. As in a local file system, a wait can still be killed or stopped.

use core::mem::zeroed;
use core::ptr::null;
use core::time::Duration;

use mayfly_protocol::shared_cache::set_bits;

use super::kernel::{self, sys};

const SET_BYTES: usize = size_of::<u64>();
/// Faults come from the thread itself, and would kill it if they were blocked.
const FAULTS: u64 = bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGTRAP) | bit(libc::SIGSYS);

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

#[derive(Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

impl Action {
    fn of(signal: usize) -> Action {
        let mut action = Action::default();
        // SAFETY: the kernel fills its own structure and changes nothing.
        let _ = unsafe { sys!(SYS_rt_sigaction, signal, 0, &raw mut action, SET_BYTES) };
        action
    }

    fn has_handler(&self) -> bool {
        self.handler != libc::SIG_DFL && self.handler != libc::SIG_IGN
    }
}

fn change_mask(how: i32, set: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: the kernel reads one set and fills the other.
    let _ = unsafe { sys!(SYS_rt_sigprocmask, how, &raw const set, &raw mut before, SET_BYTES) };
    before
}

unsafe extern "C" {
    fn pthread_setcanceltype(kind: i32, previous: *mut i32) -> i32;
}

/// Lets `pthread_cancel` end the thread during `wait`. Since 2.41, glibc would not by itself.
///
/// Nothing is dropped then, so the caller must hold nothing that another thread could wait for.
pub(crate) fn cancellable<T>(wait: impl FnOnce() -> T) -> T {
    const ASYNCHRONOUS: i32 = 1;
    let mut previous = 0;
    // SAFETY: libc changes a word of the thread, or unwinds frames that have no cleanup.
    unsafe { pthread_setcanceltype(ASYNCHRONOUS, &raw mut previous) };
    let result = wait();
    // SAFETY: likewise.
    unsafe { pthread_setcanceltype(previous, &raw mut previous) };
    result
}

/// While this lives, no handler runs on the thread.
pub(crate) struct HeldSignals {
    program_mask: u64,
}

impl HeldSignals {
    pub(crate) fn hold() -> HeldSignals {
        HeldSignals { program_mask: change_mask(libc::SIG_BLOCK, !FAULTS) }
    }

    /// The signals that would have been delivered by now.
    fn waiting(&self) -> impl Iterator<Item = usize> {
        let mut pending = 0u64;
        // SAFETY: the kernel fills the set.
        let _ = unsafe { sys!(SYS_rt_sigpending, &raw mut pending, SET_BYTES) };
        set_bits(pending & !self.program_mask).map(|position| position + 1)
    }

    /// Lets through the signals that need no handler: those that kill or stop the process.
    pub(crate) fn admit_unhandled(&self) {
        for signal in self.waiting().filter(|&signal| !Action::of(signal).has_handler()) {
            change_mask(libc::SIG_UNBLOCK, bit(signal as i32));
            change_mask(libc::SIG_BLOCK, bit(signal as i32));
        }
    }

    /// Whether a waiting signal would have ended a blocking call with `EINTR`.
    pub(crate) fn would_interrupt(&self) -> bool {
        let mut actions = self.waiting().map(Action::of);
        actions.any(|action| action.has_handler() && action.flags & libc::SA_RESTART as u64 == 0)
    }

    /// Sleeps as a thread that can take the process's signals, and keeps one that comes waiting.
    ///
    /// The kernel would otherwise give an alarm or a Ctrl-C to some other thread.
    pub(crate) fn listen(&self, limit: Duration) -> bool {
        let (wanted, limit) = (!self.program_mask & !FAULTS, kernel::timespec(limit));
        // SAFETY: the kernel fills `info`, and queues the same bytes again for this thread.
        unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let info = &raw mut info;
            let Ok(signal) =
                sys!(SYS_rt_sigtimedwait, &raw const wanted, info, &raw const limit, SET_BYTES)
            else {
                return false;
            };
            let (pid, tid) = (kernel::query(libc::SYS_getpid), kernel::query(libc::SYS_gettid));
            let _ = sys!(SYS_rt_tgsigqueueinfo, pid, tid, signal, info);
        }
        true
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        let mask = &raw const self.program_mask;
        // SAFETY: the kernel only reads the set.
        let _ =
            unsafe { sys!(SYS_rt_sigprocmask, libc::SIG_SETMASK, mask, null::<u64>(), SET_BYTES) };
    }
}
