//! This process's side of its session, which the kernel zeroes in a forked child.

use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicU64};

use mayfly_patcher::arch::PageAligned;
use mayfly_protocol::Polling;
use mayfly_protocol::session::{SLOTS, Session};

use super::arena::Arena;
use super::totals::Totals;
use crate::process::fork;

/// A yield this long has gone to another thread, which may well be the daemon.
const SLOW_YIELD_US: u64 = 4;

#[repr(C)]
struct State {
    _pages: PageAligned,
    link: Link,
    /// Serves the children of `vfork`, which the daemon must not take for this process.
    vfork_link: Link,
    totals: Totals,
    polling: Polling<SLOW_YIELD_US>,
}

// SAFETY: the state is made of atomic numbers and pointers, for which zero means "none yet".
static STATE: State = unsafe { core::mem::zeroed() };

/// Call from the constructor.
pub(crate) fn start() {
    // SAFETY: the state is aligned to pages, and all zeros is its starting value.
    unsafe { fork::wipe_on_fork(&STATE) };
}

pub(crate) fn totals() -> &'static Totals {
    &STATE.totals
}

pub(super) fn polling() -> &'static Polling<SLOW_YIELD_US> {
    &STATE.polling
}

pub(crate) struct Link {
    pub(super) session: AtomicPtr<Session>,
    /// A bit for each slot whose caller gave up waiting.
    pub(super) abandoned: AtomicU64,
    /// For each such slot, the record of the arena that its request names, plus one.
    pub(super) abandoned_writes: [AtomicU16; SLOTS],
    /// Set by the first write.
    pub(crate) has_written: AtomicBool,
    /// Set by the first mark in [`Session::unclosed`].
    pub(crate) has_marked: AtomicBool,
    pub(super) arena: Arena,
}

impl Link {
    pub(crate) fn current() -> &'static Link {
        if fork::is_vfork_child() { &STATE.vfork_link } else { &STATE.link }
    }

    pub(crate) fn session(&self) -> Option<&'static Session> {
        // SAFETY: a published session is never unmapped.
        unsafe { self.session.load(Acquire).as_ref() }
    }
}
