//! The device number that `stat` shows for the mount's files.
//!
//! A link from outside can lead to a file through FUSE. Programs such as `cp` must see that it is
//! the one that the shim serves, or they would empty it by copying it onto itself. So the number is
//! FUSE's. But it never changes within a process, where SQLite, for one, keeps its locks by it.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::client::attach;

/// The last minor number of the devices with no hardware, which the kernel hands out from 1.
const MINOR_WITHOUT_FUSE: u32 = (1 << 20) - 1;

/// Zero until the process has been shown a file.
static SHOWN_MINOR: AtomicU32 = AtomicU32::new(0);

/// The major number is zero.
pub(crate) fn minor() -> u32 {
    if SHOWN_MINOR.load(Relaxed) == 0 {
        let minor = match attach::shared_cache()
            .map(|shared_cache| shared_cache.fuse_minor.load(Relaxed))
        {
            Ok(minor @ 1..MINOR_WITHOUT_FUSE) => minor,
            _ => MINOR_WITHOUT_FUSE,
        };
        let _ = SHOWN_MINOR.compare_exchange(0, minor, Relaxed, Relaxed);
    }
    SHOWN_MINOR.load(Relaxed)
}

/// Whether `device` is that of a FUSE mount that a restarted daemon has made under a new number.
#[inline(always)]
pub(crate) fn is_renumbered(device: u64) -> bool {
    let shown = SHOWN_MINOR.load(Relaxed);
    shown != 0
        && attach::mapped_shared_cache().is_some_and(|shared_cache| {
            let minor = shared_cache.fuse_minor.load(Relaxed);
            minor != shown && device == libc::makedev(0, minor)
        })
}
