//! Whether the deciding thread is held up by its disk.
//!
//! It leaves the disks to other threads, but waits for the standby when that takes over, and the kernel
//! may hold it at a page fault. Other threads then vouch for the daemon, so that it counts as slow and
//! not as dead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::process_table;

static IS_DELEGATED: AtomicBool = AtomicBool::new(false);

/// For a `wait` on another thread, which in turn waits for the disk.
pub fn through<T>(wait: impl FnOnce() -> T) -> T {
    IS_DELEGATED.store(true, Relaxed);
    let result = wait();
    IS_DELEGATED.store(false, Relaxed);
    result
}

/// For any thread of a process whose first one decides.
pub fn is_under_way() -> bool {
    IS_DELEGATED.load(Relaxed) || process_table::is_blocked_in_kernel(std::process::id() as i32)
}
