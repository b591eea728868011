//! The machine's clocks, for costs and for readings that leave the process. Deadlines use tokio's.
//! The order of changes comes from the [`LogicalClock`].

use std::cell::Cell;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

/// A file's timestamp for this moment.
pub fn now_ns() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}

/// The clock against which clients check leases.
pub fn coarse_ms() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)
        .map_or(0, |now| now.tv_sec() as u64 * 1000 + now.tv_nsec() as u64 / 1_000_000)
}

/// How long this thread has had a processor.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

/// A moment on a [`LogicalClock`], in nanoseconds.
pub type Stamp = u64;

/// Orders changes across nodes whose own clocks do not agree.
///
/// It runs with the node's monotonic clock, and jumps ahead to any later time that a peer's
/// message carries. So an effect is always stamped after its cause. Since a jump is kept, all
/// nodes follow the fastest one within a message's delay, which also orders changes that only
/// something outside the file system connects, such as a barrier in MPI.
pub struct LogicalClock {
    started: Instant,
    ahead: Cell<u64>,
    last_tick: Cell<Stamp>,
}

impl LogicalClock {
    /// A daemon starts it from the time of day, so that it runs on over a restart with no peer to
    /// tell it.
    pub fn starting_at(time: Stamp) -> LogicalClock {
        LogicalClock { started: Instant::now(), ahead: Cell::new(time), last_tick: Cell::new(0) }
    }

    /// No earlier than any stamp given out here.
    pub fn now(&self) -> Stamp {
        let running = self.started.elapsed().as_nanos() as u64;
        running.saturating_add(self.ahead.get()).max(self.last_tick.get())
    }

    /// A stamp that is later than all that this node has given out or observed.
    pub fn tick(&self) -> Stamp {
        self.last_tick.set(self.now().saturating_add(1));
        self.last_tick.get()
    }

    pub fn observe(&self, time: Stamp) {
        let running = self.started.elapsed().as_nanos() as u64;
        self.ahead.update(|ahead| ahead.max(time.saturating_sub(running)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_message_aligns_a_clock_that_is_behind_for_good() {
        let (ahead, behind) = (LogicalClock::starting_at(0), LogicalClock::starting_at(0));
        ahead.observe(Duration::from_secs(3600).as_nanos() as u64);
        let cause = ahead.tick();
        behind.observe(ahead.now());
        assert!(behind.tick() > cause);
        for _ in 0..3 {
            tokio::time::advance(Duration::from_secs(60)).await;
            let shard = ahead.tick();
            tokio::time::advance(Duration::from_micros(1)).await;
            assert!(behind.tick() > shard);
        }
    }
}
