//! Intents: changes that span daemons, journalled before their first step and rolled forward.
//!
//! Every step is harmless to repeat. An intent that a kill or a silent peer has interrupted is
//! *deferred*, and tried again until it is done.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;

use super::entries::Name;
use super::freeing::Discard;
use super::inode::{ChangeLink, Describe, Hold, Inode};
use super::rename::{Install, Rename};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Mirrored;
use crate::store::{Batch, Op, OpId, Record, Side, Table};
use crate::task;

/// How long a deletion waits for its space to be free before it returns anyway.
const DISCARD_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) enum Intent {
    /// Inodes have to follow an entry that has changed.
    Links(Vec<ChangeLink>),
    /// A directory may have been removed, while its entry is still here. If so, `op` is done.
    Sweep { name: Name, op: Option<Op> },
    /// The entry `from` has been offered to the home of its new name.
    Rename { from: Name, install: Install },
    /// A directory is moving to another parent; no other may until that is settled.
    Move(Rename),
    /// An inode is gone, and its chunks have to follow.
    Discard { ino: Ino, owners: Vec<Rank> },
}

impl Record for Intent {
    const TABLE: Table = Table::Intent;
}

#[derive(Default)]
pub(super) struct Intents {
    deferred: RefCell<FxHashMap<OpId, Intent>>,
    retrying: Cell<bool>,
}

impl Node {
    pub(super) fn save_intent(&self, batch: Batch, op: OpId, intent: &Intent) -> Result<()> {
        self.save(batch.put(op.0, op.1, intent))
    }

    pub(super) fn intent(&self, op: OpId) -> Result<Option<Intent>> {
        self.store.get(Side::Own, op.0, op.1)
    }

    pub(super) fn defer(&self, op: OpId) {
        if let Ok(Some(intent)) = self.intent(op) {
            self.home.intents.deferred.borrow_mut().insert(op, intent);
            self.schedule_chores();
        }
    }

    /// The deferred intents that `wanted` picks.
    pub(super) fn deferred(&self, wanted: impl Fn(&Intent) -> bool) -> Vec<OpId> {
        let deferred = self.home.intents.deferred.borrow();
        deferred.iter().filter(|(_, intent)| wanted(intent)).map(|(op, _)| *op).collect()
    }

    /// A name whose rename is unsettled can be read, but not changed.
    pub(super) fn check_not_stuck(&self, name: &Name) -> Result<()> {
        if self
            .deferred(|intent| matches!(intent, Intent::Rename { from, .. } if from == name))
            .is_empty()
        {
            return Ok(());
        }
        Err(Error::io("an earlier rename of this name is waiting for a node that is down"))
    }

    /// Carries out the intent of `op`, if there is one. On failure it is deferred.
    pub(super) async fn complete(&self, op: OpId) -> Result<()> {
        if let Some(intent) = self.intent(op)? {
            let done = async {
                self.carry_out(intent).await?;
                self.store.commit(Batch::default().delete::<Intent>(op.0, op.1))
            };
            done.await.inspect_err(|_| self.defer(op))?;
        }
        self.home.intents.deferred.borrow_mut().remove(&op);
        Ok(())
    }

    /// As [`Node::complete`], for an intent that the caller need not wait out.
    pub(super) async fn complete_soon(&self, op: OpId) {
        let node = self.clone();
        let completion = task::finish(Box::pin(async move { Box::pin(node.complete(op)).await }));
        _ = tokio::time::timeout(DISCARD_PATIENCE, completion).await;
    }

    async fn carry_out(&self, intent: Intent) -> Result<()> {
        match intent {
            Intent::Links(changes) => {
                // An inode must not go while the second copy still has the entry that names it.
                self.mirror_changes().await?;
                for change in changes {
                    self.call(change.ino.owner(), change).await??;
                }
                Ok(())
            }
            Intent::Sweep { name, op } => self.sweep(&name, op).await,
            Intent::Rename { from, install } => self.resume_rename(&from, install).await,
            Intent::Move(rename) => self.resume_move(rename).await,
            Intent::Discard { ino, owners } => {
                self.call_each(owners, Discard { ino }).await.map(drop)
            }
        }
    }

    pub(super) fn retry_intents(&self) -> bool {
        let ops = self.deferred(|_| true);
        let any = !ops.is_empty();
        if any && !self.home.intents.retrying.replace(true) {
            let node = self.clone();
            task::start(async move {
                futures::future::join_all(ops.into_iter().map(|op| node.complete(op))).await;
                node.home.intents.retrying.set(false);
            });
        }
        any
    }

    /// An inode as its home has it now, or `None` if it is gone.
    pub(super) async fn fetch_inode(&self, ino: Ino) -> Result<Option<Inode>> {
        match self.call(ino.owner(), Describe { ino, hold: Hold::Never, poll: false }).await {
            Err(error) if error.errno == mayfly_protocol::Errno::ESTALE => Ok(None),
            described => Ok(Some(described?.inode)),
        }
    }
}
