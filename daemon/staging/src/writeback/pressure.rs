//! Tells a writer that has found the pool full whether waiting for a buffer's write-back can help.

use std::cell::Cell;
use std::time::Duration;

use mayfly_base::Counter;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::attempt::{AttemptError, Stats};
use super::leader::WriteBack;
use crate::report::Totals;

/// How long one answer may take. The writer tries again after each, since the job may delete too.
const WAIT: Duration = Duration::from_millis(200);
/// An attempt that copies nothing for this long is not waited for. S3 is given up by then.
const STALL_MAX: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Pressure {
    evictions: Counter,
    /// Finished files are waiting for the next attempt.
    is_behind: Cell<bool>,
    failing_since: Cell<Option<Instant>>,
    /// What the running attempt had copied when a writer first found it there, and when that was.
    seen: Cell<Option<(Totals, Instant)>>,
}

impl Pressure {
    pub(super) fn note_attempt(&self, attempt: &Result<bool, AttemptError>, timeout: Duration) {
        let has_failed = matches!(attempt, Err(AttemptError::Failed { .. }));
        let since = self.failing_since.take().unwrap_or_else(Instant::now);
        self.failing_since.set(has_failed.then_some(since));
        self.is_behind.set(match attempt {
            Ok(_) => false,
            Err(AttemptError::Failed { is_transient, .. }) => {
                *is_transient && since.elapsed() < timeout
            }
            Err(AttemptError::Held | AttemptError::Changed(_)) => true,
        });
        self.seen.take();
    }

    /// Evicts `bytes`, or waits a moment. Returns false if nothing is saved or on its way.
    pub(super) async fn relieve(
        &self,
        write_back: &Mutex<WriteBack>,
        stats: &Stats,
        bytes: u64,
    ) -> bool {
        let evictions = self.evictions.get();
        let Ok(mut write_back) = timeout(WAIT, write_back.lock()).await else {
            let done = stats.progress.get().done;
            let seen =
                self.seen.get().filter(|(seen, _)| *seen == done).unwrap_or((done, Instant::now()));
            self.seen.set(Some(seen));
            return seen.1.elapsed() < STALL_MAX;
        };
        // What was evicted for another writer meanwhile may be enough for this one too.
        if self.evictions.get() != evictions {
            return true;
        } else if write_back.evict(bytes).await {
            self.evictions.add(1);
            return true;
        }
        drop(write_back);
        if self.is_behind.get() {
            sleep(WAIT).await;
        }
        self.is_behind.get()
    }
}
