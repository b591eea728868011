//! Strays: chunks that a lost node had written, and not yet told their inode's owner of.
//!
//! A deletion would never find them. So after a loss, a chunk's owner speaks for the files that the
//! node has written lately, or for all of its files if it cannot remember.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use mayfly_base::{Background, Result};
use mayfly_cluster::{Epoch, Tenure};
use mayfly_protocol::Ino;
use mayfly_rpc::Rpc;
use mayfly_storage::chunks::StoredChunks;
use mayfly_storage::metadata::{Batch, Position, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::Instant;

use crate::api::{Discard, NoteBlocks};

/// A node commits within moments, unless the inode's owner is silent.
const MEMORY_IN_DEADLINES: u32 = 10;
const RECENT_MAX: usize = 1 << 14;
const CHUNKS_PER_PAGE: usize = 1024;

/// The copy has been searched since this failover.
#[derive(Archive, Serialize, Deserialize)]
struct Swept(Epoch);

impl Record for Swept {
    const TABLE: Table = Table::Swept;
}

pub(crate) struct Strays {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) background: Background,
    pub(crate) recent: RefCell<BTreeMap<(Tenure, Ino), Instant>>,
    /// Writes before this are not among the recent ones.
    pub(crate) forgotten: Cell<Option<Instant>>,
    pub(crate) is_due: Cell<bool>,
}

impl Strays {
    /// Notes that a write has been stored, and not committed.
    pub(crate) fn note(&self, writer: Tenure, ino: Ino) {
        if !self.rpc.roster().has_failover() {
            return;
        }
        let mut recent = self.recent.borrow_mut();
        if recent.len() >= RECENT_MAX {
            recent.retain(|_, at| self.is_recent(*at));
        }
        if recent.len() >= RECENT_MAX {
            recent.clear();
            self.forgotten.set(Some(Instant::now()));
        }
        recent.insert((writer, ino), Instant::now());
        if !self.rpc.map().has_lasted(writer) {
            self.schedule();
        }
    }

    fn is_recent(&self, at: Instant) -> bool {
        at.elapsed() < self.rpc.deadline() * MEMORY_IN_DEADLINES
    }

    pub(crate) fn schedule(&self) {
        self.is_due.set(true);
        self.background.wake();
    }

    /// It stays due if it fails.
    pub(crate) async fn sweep_if_due(&self) {
        if self.is_due.take() && self.sweep().await.is_err() {
            self.is_due.set(true);
        }
    }

    async fn sweep(&self) -> Result<()> {
        let (map, metadata) = (self.rpc.map(), &self.stored.metadata);
        let Swept(swept) = metadata.get(0, 0)?.unwrap_or(Swept(Epoch::FIRST));
        if swept < map.last_failover() && self.forgotten.get().is_some_and(|at| self.is_recent(at))
        {
            // However long it takes to succeed.
            self.report((0, 0), u64::MAX)
                .await
                .inspect_err(|_| self.forgotten.set(Some(Instant::now())))?;
        }
        let lost = Vec::from_iter(
            self.recent
                .borrow()
                .iter()
                .filter(|((writer, _), _)| !map.has_lasted(*writer))
                .map(|(key, at)| (*key, *at)),
        );
        for (key @ (_, ino), at) in lost {
            if self.is_recent(at) {
                let reported = self.report((ino.0, 0), ino.0).await;
                reported
                    .inspect_err(|_| _ = self.recent.borrow_mut().insert(key, Instant::now()))?;
            }
            self.recent.borrow_mut().remove(&key);
        }
        if swept < map.last_failover() {
            metadata.commit(Batch::default().put(0, 0, &Swept(map.last_failover())))?;
        }
        Ok(())
    }

    /// Tells the owners of the files up to `last` how far they reach here.
    async fn report(&self, first: Position, last: u64) -> Result<()> {
        let mut next = Some(first);
        while let Some(from) = next.filter(|(ino, _)| *ino <= last) {
            let files;
            (files, next) = self.stored.last_blocks(from, CHUNKS_PER_PAGE).await?;
            let files = Vec::from_iter(files.into_iter().filter(|(ino, _)| ino.0 <= last));
            for files in files.chunk_by(|one, other| one.0.partition() == other.0.partition()) {
                for ino in self.rpc.call(files[0].0.partition(), NoteBlocks(files.to_vec())).await?
                {
                    self.rpc.call(self.rpc.partition(), Discard { ino }).await?;
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
