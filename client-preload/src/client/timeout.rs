//! Decides when to give up on the daemon.
//!
//! A wait outlasts a restart of the daemon, since the session does. It ends with `EIO` once the
//! daemon's pulse has stood still for the deadline; calls then fail at once until it moves again.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use mayfly_protocol::Errno;
use mayfly_protocol::shared_cache::SharedCache;

use crate::sys::kernel::{self, Result};
use crate::sys::signals::HeldSignals;

/// How often a sleeping caller rings again and looks for signals.
pub(super) const NAP_TIME: Duration = Duration::from_millis(100);

/// The pulse at which the daemon was given up on, plus one.
static SILENT_AT: AtomicU64 = AtomicU64::new(0);

fn pulse(shared_cache: &SharedCache) -> u64 {
    shared_cache.doorbell.pulse.load(Relaxed).into()
}

/// Whether the instance is gone, or its daemon was given up on and has shown no life since.
pub(super) fn has_given_up(shared_cache: &SharedCache) -> bool {
    let silent = SILENT_AT.load(Relaxed);
    shared_cache.closed.load(Relaxed) != 0 || silent != 0 && silent == pulse(shared_cache) + 1
}

/// Watches the daemon's pulse during one wait.
pub(super) struct Timeout {
    pulse: u64,
    moved: Duration,
    /// When the doorbell was last rung.
    pub(super) rung: Duration,
}

impl Timeout {
    pub(crate) fn new(shared_cache: &SharedCache) -> Timeout {
        let now = kernel::now();
        Timeout { pulse: pulse(shared_cache), moved: now, rung: now }
    }

    /// Rings now and then, and fails once waiting is of no more use.
    pub(crate) fn check(
        &mut self,
        shared_cache: &SharedCache,
        signals: &HeldSignals,
        session_index: usize,
    ) -> Result<()> {
        let now = kernel::now();
        if shared_cache.closed.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        if now - self.rung < NAP_TIME {
            return Ok(());
        }
        let deadline = Duration::from_millis(shared_cache.deadline_ms.load(Relaxed).into());
        // A long gap means that this process was stopped, and did not ring meanwhile.
        if pulse(shared_cache) != self.pulse || now - self.rung > deadline.max(10 * NAP_TIME) {
            (self.pulse, self.moved) = (pulse(shared_cache), now);
        } else if now - self.moved >= deadline {
            SILENT_AT.store(self.pulse + 1, Relaxed);
            return Err(Errno::EIO);
        }
        self.rung = now;
        // A daemon that was killed may have left any value in the word that says it sleeps.
        let _ = shared_cache.doorbell.ring(session_index);
        kernel::futex_wake(&shared_cache.doorbell.asleep);
        signals.admit_unhandled();
        Ok(())
    }
}
