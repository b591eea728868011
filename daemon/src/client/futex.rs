//! Waits and wakes on words in shared memory.

use std::sync::atomic::AtomicU32;

/// Sleeps until `word` is woken, unless it differs from `expected`.
pub(super) fn wait(word: &AtomicU32, expected: u32) {
    // SAFETY: the word outlives the call, and a null timeout means none.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, 0usize) };
}

pub(super) fn wake(word: &AtomicU32) {
    // SAFETY: the word outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
