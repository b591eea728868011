//! The copies in and out that this daemon has been asked for: those under way, and the latest.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use mayfly_base::Counter;
use mayfly_staging::{Location, Outcome, Progress, Totals, shown};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::timeline::Timeline;

const REMEMBERED_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransferKind {
    StageIn,
    StageOut,
    /// The last round of a drain.
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransferState {
    Running,
    Complete,
    Failed,
}

/// One copy, over all nodes. The field names are a promise to users.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferStatus {
    pub kind: TransferKind,
    pub path: String,
    pub location: String,
    pub state: TransferState,
    pub done: Totals,
    pub found: Totals,
    pub elapsed_seconds: f64,
}

#[derive(Default)]
pub(super) struct Transfers {
    latest: RefCell<VecDeque<Rc<RefCell<TransferStatus>>>>,
    pub(super) staged_in: Cell<Totals>,
    pub(super) staged_out: Cell<Totals>,
    /// Grows while a copy runs.
    pub(super) moved_bytes: Counter,
}

/// A copy under way. One that is dropped without [`Watch::finish`] was cancelled.
pub(crate) struct Watch<'a> {
    transfers: &'a Transfers,
    timeline: &'a Timeline,
    status: Rc<RefCell<TransferStatus>>,
    began: Instant,
}

impl Transfers {
    pub(super) fn watch<'a>(
        &'a self,
        timeline: &'a Timeline,
        kind: TransferKind,
        path: &[u8],
        location: &Location,
    ) -> Watch<'a> {
        let status = Rc::new(RefCell::new(TransferStatus {
            kind,
            path: shown(path),
            location: location.to_string(),
            state: TransferState::Running,
            done: Totals::default(),
            found: Totals::default(),
            elapsed_seconds: 0.0,
        }));
        let mut latest = self.latest.borrow_mut();
        if latest.len() == REMEMBERED_MAX {
            latest.pop_front();
        }
        latest.push_back(status.clone());
        timeline.stir();
        Watch { transfers: self, timeline, status, began: Instant::now() }
    }

    pub(super) fn latest(&self) -> Vec<TransferStatus> {
        self.latest.borrow().iter().map(|status| status.borrow().clone()).collect()
    }
}

impl Watch<'_> {
    pub(crate) fn advance(&self, progress: &Progress) {
        let mut status = self.status.borrow_mut();
        // The last round of a drain mostly passes over what earlier ones have copied.
        if status.kind != TransferKind::Drain {
            let more_bytes = progress.done.bytes.saturating_sub(status.done.bytes);
            self.transfers.moved_bytes.add(more_bytes);
        }
        (status.done, status.found) = (progress.done, progress.found);
        status.elapsed_seconds = self.began.elapsed().as_secs_f64();
        self.timeline.stir();
    }

    pub(crate) fn finish(self, outcome: &Outcome) {
        let mut done = outcome.copied;
        done += outcome.unchanged;
        let found = if outcome.is_complete() { done } else { self.status.borrow().found };
        self.advance(&Progress { done, found, surveyed: true, waits_for_s3: false });

        let (transfers, mut status) = (self.transfers, self.status.borrow_mut());
        let (sum, more) = match status.kind {
            TransferKind::StageIn => (&transfers.staged_in, outcome.copied),
            TransferKind::StageOut => (&transfers.staged_out, outcome.copied),
            TransferKind::Drain => (&transfers.staged_out, done),
        };
        sum.update(|mut sum| {
            sum += more;
            sum
        });
        if outcome.is_complete() {
            status.state = TransferState::Complete;
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut status = self.status.borrow_mut();
        if status.state == TransferState::Running {
            status.state = TransferState::Failed;
        }
    }
}
