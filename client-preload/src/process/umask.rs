//! The process's umask, which the shim applies since the daemon cannot.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::fork;
use crate::sys::kernel;

static UMASK: AtomicU32 = AtomicU32::new(0);

/// Call from the constructor.
pub(crate) fn start() {
    UMASK.store(kernel_umask(), Relaxed);
}

/// Reading the mask changes it for a moment, so this is only for a process with one thread.
fn kernel_umask() -> u32 {
    let mask = kernel::swap_umask(0);
    kernel::swap_umask(mask);
    mask
}

pub(crate) fn get() -> u32 {
    if fork::is_vfork_child() { kernel_umask() } else { UMASK.load(Relaxed) }
}

pub(crate) fn note(mask: u32) {
    if !fork::is_vfork_child() {
        UMASK.store(mask & 0o777, Relaxed);
    }
}
