//! Yielding the processor, for as long as [`Polling`] finds that it pays.

use std::time::{Duration, Instant};

use mayfly_protocol::Polling;

/// A yield this long has gone to a thread that computes, not to one that is between two calls.
const SLOW_YIELD_US: u64 = 700;

pub(crate) struct Yielding {
    polling: Polling<SLOW_YIELD_US>,
    born: Instant,
}

impl Yielding {
    pub(crate) fn new() -> Yielding {
        Yielding { polling: Polling::default(), born: Instant::now() }
    }

    pub(crate) fn now(&self) -> Duration {
        self.born.elapsed()
    }

    /// Returns whether it has yielded.
    pub(crate) fn yield_if_it_pays(&self, now: Duration) -> bool {
        let pays = self.polling.pays(now);
        if pays {
            std::thread::yield_now();
            self.polling.note_yield(now, self.now());
        }
        pays
    }
}
