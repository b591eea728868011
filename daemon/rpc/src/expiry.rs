//! Expiry: why no request is served after its caller has given up on it.
//!
//! A request can linger in a socket for any time, and would then undo what was done since. So it
//! carries the moment from which the server refuses it, and the caller reports no failure before
//! that moment. One that is refused while its caller still waits is sent again.
//!
//! The moment is on the server's clock, of which every reply has a reading. The two clocks need not
//! agree, only run at nearly the same rate, as leases assume too.

use std::cell::Cell;
use std::rc::Weak;
use std::time::Duration;

use tokio::time::Instant;

use crate::reply_cache::ReplyCache;
use mayfly_base::{Error, Result};

/// Clocks differ by less than a part in so many. NTP slews each by half of that at most.
const DRIFT_PARTS: u32 = 500;

/// Until when a request may begin to take effect. The default is for ever.
#[derive(Clone, Debug, Default)]
pub struct Expiry {
    pub(crate) at: Option<Instant>,
    /// Is dropped when the caller turns out to have restarted.
    pub(crate) caller: Option<Weak<ReplyCache>>,
}

impl Expiry {
    /// Fails if the caller may have given up. The request must then change nothing more.
    pub fn check(&self) -> Result<()> {
        let is_over = self.at.is_some_and(|at| at <= Instant::now())
            || self.caller.as_ref().is_some_and(|caller| caller.strong_count() == 0);
        if is_over { Err(Error::expired()) } else { Ok(()) }
    }
}

/// The best reading of a server's clock, and when it arrived.
#[derive(Clone)]
pub(crate) struct ServerClock(Cell<(u64, Instant)>);

impl ServerClock {
    pub(crate) fn new(reading_us: u64) -> ServerClock {
        ServerClock(Cell::new((reading_us, Instant::now())))
    }

    pub(crate) fn note(&self, reading_us: u64, now: Instant) {
        if reading_us > self.least_at(now) {
            self.0.set((reading_us, now));
        }
    }

    /// The least that it will show at `moment`.
    pub(crate) fn least_at(&self, moment: Instant) -> u64 {
        let (reading_us, arrived) = self.0.get();
        let least = |later: Duration| reading_us + (later - later / DRIFT_PARTS).as_micros() as u64;
        moment.checked_duration_since(arrived).map_or(0, least)
    }
}
