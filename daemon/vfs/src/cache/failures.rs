//! A lost write's error is journalled while it sticks, since its program may ask only after a kill.

use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_rpc::expelled;
use mayfly_server::api::Loss;
use mayfly_storage::metadata::{Batch, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};

use super::table::Cache;
use super::writes::{ANYWHERE, WriteQueue};

/// Under the file's id.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct SavedFailure {
    loss: Loss,
    was_expelled: bool,
}

impl Record for SavedFailure {
    const TABLE: Table = Table::Failure;
}

impl SavedFailure {
    pub(super) fn resume(self, writes: &mut WriteQueue) {
        writes.error = Some(if self.was_expelled { expelled() } else { self.loss.errno.into() });
        writes.lost.push(self.loss.start..ANYWHERE.end);
    }
}

impl Cache {
    /// Journals the error of `writes`, with which bytes from `start` on have been dropped.
    pub(crate) fn save_failure(&self, ino: Ino, writes: &WriteQueue, start: u64) -> Result<()> {
        let earlier = self.metadata.get::<SavedFailure>(ino.0, 0)?.map(|saved| saved.loss);
        let saved = writes.error.as_ref().map(|error| SavedFailure {
            loss: Loss { errno: error.errno, start }.after(earlier),
            was_expelled: *error == expelled(),
        });
        self.metadata.commit(Batch::default().set(ino.0, 0, saved.as_ref()))
    }

    pub(crate) fn forget_failure(&self, ino: Ino) {
        _ = self.metadata.commit(Batch::default().delete::<SavedFailure>(ino.0, 0));
    }
}
