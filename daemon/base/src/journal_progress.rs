//! How far the journal has got.
//!
//! A batch of records takes effect in memory at once, and another thread appends it. Whatever would
//! outlast a kill waits for that first: a reply, a call that changes another node, a change of a file.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;

use tokio::sync::Notify;

use crate::error::{Error, Result};

/// It counts batches.
#[derive(Default)]
pub struct JournalProgress {
    committed: Cell<u64>,
    written: Cell<u64>,
    /// The latest that the work which is being polled has committed or read.
    seen: Cell<u64>,
    failure: RefCell<Option<Error>>,
    /// A probe is a trial append after an error of a disk.
    begun_probes: Cell<u64>,
    ended_probes: Cell<u64>,
    moved: Notify,
}

impl JournalProgress {
    /// Numbers a new batch.
    pub fn note_committed(&self) -> u64 {
        self.committed.update(|count| count + 1);
        self.seen.set(self.committed.get());
        self.committed.get()
    }

    pub fn committed(&self) -> u64 {
        self.committed.get()
    }

    pub fn note_seen(&self, batch: u64) {
        self.seen.update(|seen| seen.max(batch));
    }

    pub fn note_written(&self, batch: u64) {
        self.written.set(batch);
        self.moved.notify_waiters();
    }

    /// Why the journal gets no further, if that is so.
    pub fn failure(&self) -> Option<Error> {
        self.failure.borrow().clone()
    }

    pub fn set_failure(&self, failure: Option<Error>) {
        self.failure.replace(failure);
        self.moved.notify_waiters();
    }

    pub fn begin_probe(&self) {
        self.begun_probes.update(|count| count + 1);
    }

    pub fn begun_probes(&self) -> u64 {
        self.begun_probes.get()
    }

    pub fn end_probes(&self, count: u64) {
        if self.ended_probes.replace(count) != count {
            self.moved.notify_waiters();
        }
    }

    /// Returns once it is known whether a disk's error has hit the journal too. If it has, the daemon
    /// may end instead, and its callers then turn to a successor, where they would have failed.
    pub async fn await_probes(&self) {
        let begun = self.begun_probes();
        while self.ended_probes.get() < begun && self.failure().is_none() {
            self.moved.notified().await;
        }
    }

    /// Returns once no kill can undo what has been committed so far.
    pub async fn catch_up(&self) -> Result<()> {
        let batch = self.committed.get();
        self.await_probes().await;
        self.reach(batch).await
    }

    /// Does `work`, and then waits for only those batches that it has committed or read.
    pub async fn cover<T>(&self, work: impl Future<Output = T>) -> (T, Result<()>) {
        let (mut work, mut needed) = (pin!(work), 0);
        let outcome = poll_fn(|context| {
            let outer = self.seen.replace(0);
            let polled = work.as_mut().poll(context);
            needed = needed.max(self.seen.replace(outer));
            polled
        });
        (outcome.await, self.reach(needed).await)
    }

    async fn reach(&self, batch: u64) -> Result<()> {
        while self.written.get() < batch {
            self.failure().map_or(Ok(()), Err)?;
            self.moved.notified().await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_probe_is_waited_for_and_fails_nothing() {
        let journal = JournalProgress::default();
        journal.begin_probe();
        let mut caught_up = Box::pin(journal.catch_up());
        assert!((&mut caught_up).now_or_never().is_none());
        journal.end_probes(journal.begun_probes());
        assert_eq!(caught_up.now_or_never(), Some(Ok(())));
        journal.begin_probe();
        journal.set_failure(Some(Error::io("the disk has failed")));
        assert_eq!(journal.catch_up().now_or_never(), Some(Ok(())));
    }

    #[test]
    fn work_waits_only_for_what_it_has_seen() {
        let journal = JournalProgress::default();
        let batches = [journal.note_committed(), journal.note_committed()];
        journal.note_written(batches[0]);
        let progress = &journal;
        let read = |batch| Box::pin(progress.cover(async move { progress.note_seen(batch) }));
        assert_eq!(read(batches[0]).now_or_never(), Some(((), Ok(()))));
        let (mut later, mut all) = (read(batches[1]), Box::pin(journal.catch_up()));
        assert!((&mut later).now_or_never().is_none() && (&mut all).now_or_never().is_none());
        journal.set_failure(Some(Error::io("the disk has failed")));
        assert!(all.now_or_never().unwrap().is_err());
        journal.note_written(batches[1]);
        assert_eq!(later.now_or_never(), Some(((), Ok(()))));
    }
}
