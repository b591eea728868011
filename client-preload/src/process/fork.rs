//! What belongs to one process and must not pass to its children.
//!
//! The kernel zeroes this state in the child of any fork, even a raw `clone`. The child of a
//! `vfork` shares it instead, and everything else in memory, but has its own descriptors, working
//! directory and umask: it must neither trust nor change what the shim remembers of those.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use mayfly_patcher::arch::PageAligned;
use mayfly_protocol::shared_cache::set_bits;

use super::locked_files::LockedFiles;
use crate::sys::kernel::{self, sys};

/// The bit of `Process::spawning` that stays set once a child cannot be accounted for.
const FOR_EVER: usize = 63;

#[repr(C)]
pub(crate) struct Process {
    _pages: PageAligned,
    pub(crate) locked_files: LockedFiles,
    /// This process's id, once it has called `vfork`.
    id: AtomicU32,
    /// A bit for each of `spawners` that may be suspended in `vfork`.
    spawning: AtomicU64,
    spawners: [AtomicU32; FOR_EVER],
}

pub(crate) const SPAWNING_OFFSET: usize = core::mem::offset_of!(Process, spawning);

// SAFETY: the state is made of atomic numbers and pointers, for which zero means "none yet".
pub(crate) static PROCESS: Process = unsafe { core::mem::zeroed() };
static FORK_SAFE: AtomicBool = AtomicBool::new(true);

/// Call from the constructor.
pub(crate) fn start() {
    // SAFETY: the state is aligned to pages, and all zeros is its starting value.
    unsafe { wipe_on_fork(&PROCESS) };
}

/// Has the kernel zero `state` in the child of every fork.
///
/// # Safety
/// It must fill whole pages of its own, and all zeros must be a valid value.
pub(crate) unsafe fn wipe_on_fork<T>(state: &'static T) {
    // SAFETY: the caller's.
    let wiped =
        unsafe { sys!(SYS_madvise, state as *const T, size_of::<T>(), libc::MADV_WIPEONFORK) };
    FORK_SAFE.fetch_and(wiped.is_ok(), Relaxed);
}

/// False on a kernel before 4.14, where a child would take its parent's session for its own.
pub(crate) fn is_fork_safe() -> bool {
    FORK_SAFE.load(Relaxed)
}

/// Call before a `clone` with these flags.
pub(crate) fn note_clone(flags: u64) {
    let has = |flag: i32| flags & flag as u64 != 0;
    if !has(libc::CLONE_VM) || has(libc::CLONE_THREAD) || is_vfork_child() {
        return;
    }
    PROCESS.id.store(kernel::query(libc::SYS_getpid), SeqCst);
    let thread = kernel::query(libc::SYS_gettid);
    let claim = |place: &AtomicU32| place.compare_exchange(0, thread, SeqCst, SeqCst).is_ok();
    let place = has(libc::CLONE_VFORK).then(|| PROCESS.spawners.iter().position(claim));
    PROCESS.spawning.fetch_or(1 << place.flatten().unwrap_or(FOR_EVER), SeqCst);
}

/// Whether this is the child of a `vfork`. It costs one load unless such a child may exist.
#[inline]
pub(crate) fn is_vfork_child() -> bool {
    PROCESS.spawning.load(Relaxed) != 0 && ask_if_vfork_child()
}

#[cold]
fn ask_if_vfork_child() -> bool {
    if kernel::query(libc::SYS_getpid) != PROCESS.id.load(SeqCst) {
        return true;
    }
    // This thread runs, so any child that it was waiting for has left.
    let thread = kernel::query(libc::SYS_gettid);
    for place in set_bits(PROCESS.spawning.load(SeqCst) & !(1 << FOR_EVER)) {
        if PROCESS.spawners[place].load(SeqCst) == thread {
            PROCESS.spawning.fetch_and(!(1 << place), SeqCst);
            PROCESS.spawners[place].store(0, SeqCst);
        }
    }
    false
}
