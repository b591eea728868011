//! Keeps the background load out of the job's way on one daemon.
//!
//! A source that is slow to answer has time for both, so many small reads always go on. One whose
//! rate is the limit must not have a queue of the load's bytes in front of a program's.

use std::cell::Cell;
use std::time::Duration;

use mayfly_protocol::limits::CHUNK_BYTES;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

/// These leave most of the threads that wait on sources to the job.
const FILES_AT_ONCE: usize = 16;
const SOURCE_READS_AT_ONCE: u32 = 16;
/// A program that has needed the source this recently is likely to need it again.
const DEMAND_TIME: Duration = Duration::from_millis(500);

pub(super) struct Throttle {
    pub files: Semaphore,
    source_reads: Semaphore,
    turnstile: Mutex<()>,
    latest_demand: Cell<Option<Instant>>,
}

impl Default for Throttle {
    fn default() -> Throttle {
        let [files, source_reads] =
            [FILES_AT_ONCE, SOURCE_READS_AT_ONCE as usize].map(Semaphore::new);
        Throttle {
            files,
            source_reads,
            turnstile: Mutex::default(),
            latest_demand: Cell::new(None),
        }
    }
}

impl Throttle {
    /// Lets one step through for each round of the daemon's scheduler, so that a call of the job
    /// waits for one step and not for all that are ready.
    pub(super) async fn give_way(&self) {
        let _turn = self.turnstile.lock().await;
        tokio::task::yield_now().await;
    }

    /// A program is waiting for the source, or just has been.
    pub(super) fn note_demand(&self) {
        self.latest_demand.set(Some(Instant::now()));
    }

    /// The load's leave to read so many bytes. While there is demand, all its reads together get a chunk.
    pub(super) async fn admit(&self, bytes: u64) -> impl Sized {
        let has_demand = || self.latest_demand.get().is_some_and(|at| at.elapsed() < DEMAND_TIME);
        let share = (bytes * u64::from(SOURCE_READS_AT_ONCE) / CHUNK_BYTES).max(1) as u32;
        let first = self.source_reads.acquire().await;
        if share == 1 || !has_demand() {
            return first;
        }
        drop(first);
        self.source_reads.acquire_many(share).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_long_reads_give_way_and_only_while_there_is_demand() {
        let throttle = Throttle::default();
        let at_once = |bytes| {
            Vec::from_iter(std::iter::from_fn(|| throttle.admit(bytes).now_or_never())).len()
        };
        throttle.note_demand();
        assert_eq!([CHUNK_BYTES, CHUNK_BYTES / 4, 100_000].map(at_once), [1, 4, 16]);
        tokio::time::advance(DEMAND_TIME).await;
        assert_eq!(at_once(CHUNK_BYTES), 16);
    }
}
