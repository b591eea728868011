//! What an attempt is given, and how it can fail.

use crate::error::Error;
use mayfly_protocol::Errno;
use rkyv::{Archive, Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::staging::external::{Dir, DirAddress};
use crate::staging::report::{Outcome, Progress, Totals};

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
}

impl Route {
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
    /// The destination, during an attempt.
    pub top: RefCell<Option<Dir>>,
}
