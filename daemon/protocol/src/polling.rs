//! Tells when it pays to poll, yielding the processor, rather than sleep.
//!
//! On a processor that nobody else wants, a yield is far cheaper than a wake. On a shared one, the
//! scheduler gives a thread that yields as much time as one that works, and makes it wait out that
//! one's slice, where a sleeper would have been woken at once. So yields that keep taking long turn
//! polling off, for long enough that trying again costs a few percent.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

/// A slow yield adds this much doubt, and a quick one takes one away.
const DOUBT_PER_SLOW_YIELD: u64 = 32;
const DOUBT_MAX: u64 = 256;
const PAUSE_PER_DOUBT_NS: u64 = 1_000_000;

/// A yield of `SLOW_US` microseconds is a slow one.
///
/// Times count from any one moment. Threads may share it: a lost update only blurs the estimate.
#[derive(Default)]
pub struct Polling<const SLOW_US: u64> {
    doubt: AtomicU64,
    resume_ns: AtomicU64,
}

impl<const SLOW_US: u64> Polling<SLOW_US> {
    pub fn pays(&self, now: Duration) -> bool {
        now.as_nanos() as u64 >= self.resume_ns.load(Relaxed)
    }

    pub fn note_yield(&self, before: Duration, after: Duration) {
        let doubt = self.doubt.load(Relaxed);
        if after.saturating_sub(before) >= Duration::from_micros(SLOW_US) {
            self.doubt.store((doubt + DOUBT_PER_SLOW_YIELD).min(DOUBT_MAX), Relaxed);
            self.resume_ns.store(after.as_nanos() as u64 + doubt * PAUSE_PER_DOUBT_NS, Relaxed);
        } else if doubt > 0 {
            self.doubt.store(doubt - 1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_slow_yields_pause_polling() {
        let (polling, ms) = (Polling::<700>::default(), Duration::from_millis);
        polling.note_yield(ms(0), ms(3));
        assert!(polling.pays(ms(3)));
        polling.note_yield(ms(3), ms(6));
        assert!(!polling.pays(ms(7)));
        assert!(polling.pays(ms(1000)));

        (0..DOUBT_MAX).for_each(|_| polling.note_yield(ms(1000), ms(1000)));
        polling.note_yield(ms(1000), ms(1003));
        assert!(polling.pays(ms(1003)));
    }
}
