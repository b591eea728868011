//! What an attempt is given, and how it can fail.

use mayfly_base::Error;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::Name;
use rkyv::{Archive, Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::time::Duration;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::checkpoints::Checkpoints;
use crate::external::{Dir, DirAddress};
use crate::report::{Outcome, Progress, Totals};

/// What goes where.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Route {
    pub path: Vec<u8>,
    pub address: DirAddress,
    /// The destination, for people.
    pub label: String,
    /// What the job deletes is removed there too.
    pub deletes: bool,
    pub is_drain: bool,
    /// Present if the destination is the source of this buffer.
    pub buffer: Option<BufferTop>,
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct BufferTop {
    pub id: Ino,
    /// It need not exist, and no path may lead to it.
    pub name: Name,
}

impl Route {
    pub(crate) fn buffer_id(&self) -> Option<Ino> {
        self.buffer.as_ref().map(|buffer| buffer.id)
    }

    pub(crate) fn is_same(&self, other: &Route) -> bool {
        (&self.path, &self.label) == (&other.path, &other.label)
    }

    /// The same for every try at this transfer, over restarts too, and different in another job.
    pub(crate) fn tag(&self, store_id: u64) -> u64 {
        let parts = [&self.path, &[0, self.is_drain.into()][..], self.label.as_bytes()];
        xxh3_64_with_seed(&parts.concat(), store_id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Background,
    /// Somebody waits for all that is finished.
    Awaited,
    /// Takes open files too, trusts nothing that the ledger says of the destination, and gives
    /// directories their modes and times.
    Last,
}

/// Why an attempt has not brought the destination up to its cut.
pub(crate) enum AttemptError {
    /// A directory is being rewritten.
    Held,
    /// Files of the cut were changed or removed before they could be copied.
    Changed(Vec<Vec<u8>>),
    Failed {
        outcome: Box<Outcome>,
        is_transient: bool,
    },
}

impl AttemptError {
    pub(crate) fn failed(outcome: Outcome, is_transient: bool) -> AttemptError {
        AttemptError::Failed { outcome: Box::new(outcome), is_transient }
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> AttemptError {
        let is_transient = error.errno == Errno::EAGAIN;
        AttemptError::failed(Outcome::refused(error), is_transient)
    }
}

/// What can be read of a write-back while it is at work.
#[derive(Default)]
pub(crate) struct Stats {
    pub published: Cell<Totals>,
    pub pending: Cell<Totals>,
    pub progress: Cell<Progress>,
    pub checkpoints: RefCell<Checkpoints>,
    /// The destination, during an attempt.
    pub top: RefCell<Option<Dir>>,
}

/// How long failed attempts have brought a copy no nearer to its end.
pub(super) struct Stall {
    timeout: Duration,
    /// When it began, and the fewest steps that have been left.
    began: Option<(Instant, u64)>,
}

impl Stall {
    pub(crate) fn new(timeout: Duration) -> Stall {
        Stall { timeout, began: None }
    }

    /// Counts a failed attempt that has achieved nothing `since`, and has left `steps_left`.
    ///
    /// Only a new low is progress, so a job that keeps adding files cannot put the end off.
    pub(super) fn is_too_long(&mut self, since: Instant, steps_left: u64) -> bool {
        self.began.take_if(|(_, fewest)| steps_left < *fewest);
        self.began.get_or_insert((since, steps_left)).0.elapsed() >= self.timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_copy_that_makes_no_progress_times_out() {
        let mut stall = Stall::new(Duration::from_secs(60));
        for (steps_left, is_over) in [(9, false), (8, false), (7, false), (9, false), (7, true)] {
            tokio::time::advance(Duration::from_secs(40)).await;
            assert_eq!(stall.is_too_long(Instant::now(), steps_left), is_over);
        }
    }
}
