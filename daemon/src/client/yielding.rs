//! Yielding the processor, for as long as [`Polling`] finds that it pays.

use std::time::{Duration, Instant};

use mayfly_protocol::Polling;

/// A yield this long has gone to a thread that computes, not to one that is between two calls.
const SLOW_YIELD_US: u64 = 700;

pub(super) struct Yielding {
    polling: Polling<SLOW_YIELD_US>,
    started: Instant,
}

impl Yielding {
    pub(super) fn new() -> Yielding {
        Yielding { polling: Polling::default(), started: Instant::now() }
    }

    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns whether it has yielded.
    pub(super) fn yield_if_it_pays(&self, now: Duration) -> bool {
        let pays = self.polling.pays(now);
        if pays {
            std::thread::yield_now();
            self.polling.note_yield(now, self.now());
        }
        pays
    }
}
