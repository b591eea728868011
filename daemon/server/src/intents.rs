//! Intents: changes that span daemons, journalled before their first step and rolled forward.
//!
//! Every step is harmless to repeat. An intent that a kill or a silent peer has interrupted is
//! *deferred*, and tried again until it is done.

use std::cell::RefCell;
use std::rc::Rc;

use mayfly_base::{Background, Result, assemble};
use mayfly_protocol::{Ino, Partition};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, MetadataStore, Op, OpId, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::api::{ChangeLink, Discard, Install, Name, Rename};
use crate::replication::Replicator;
use crate::routes::Routes;

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum Intent {
    /// Inodes have to follow an entry that has changed.
    Links { name: Name, changes: Vec<ChangeLink> },
    /// An inode is gone, and its chunks have to follow.
    Discard { ino: Ino, owners: Vec<Partition> },
    /// A directory may have been removed, while its entry is still here. If so, `op` is done.
    RemoveDirectory { name: Name, op: Option<Op> },
    /// The entry `from` has been offered to the owner of its new name.
    Rename { from: Name, install: Install },
    /// A directory is moving to another parent; no other may until that is settled.
    Move(Rename),
}

impl Record for Intent {
    const TABLE: Table = Table::Intent;
}

impl Intent {
    pub(crate) fn add_to(&self, batch: Batch, id: OpId) -> Batch {
        batch.put(id.0, id.1, self)
    }

    /// A batch that ends an intent.
    pub(crate) fn settled(id: OpId) -> Batch {
        Batch::default().delete::<Intent>(id.0, id.1)
    }

    /// The name whose entry is in doubt until the intent is settled.
    fn name(&self) -> Option<&Name> {
        match self {
            Intent::Rename { from: name, .. } | Intent::RemoveDirectory { name, .. } => Some(name),
            _ => None,
        }
    }

    pub(crate) fn is_rename_of(&self, name: &Name) -> bool {
        matches!(self, Intent::Rename { from, .. } if from == name)
    }
}

pub(crate) struct Intents {
    rpc: Rc<Rpc>,
    metadata: Rc<MetadataStore>,
    replicator: Rc<Replicator>,
    background: Background,
    deferred: RefCell<FxHashMap<OpId, Intent>>,
    /// Those among them that no silent peer is known to hold up, each with the name that it leaves in doubt.
    untried: RefCell<FxHashMap<OpId, Name>>,
    tried: Notify,
}

impl Intents {
    /// Those that an earlier primary has left are deferred.
    pub(crate) fn load(
        routes: &Routes,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        background: &Background,
    ) -> Result<Rc<Intents>> {
        let replicator = &routes.replicator;
        let this =
            assemble!(Intents { rpc, metadata, replicator, background; deferred, untried, tried });
        for (key, _) in metadata.all::<Intent>()?.into_iter().filter(|_| routes.is_primary) {
            this.defer_untried(OpId(key.major, key.minor));
        }
        Ok(Rc::new(this))
    }

    pub(crate) fn begin(&self, id: OpId, intent: &Intent) -> Result<()> {
        self.metadata.commit(intent.add_to(Batch::default(), id))
    }

    pub(crate) fn get(&self, id: OpId) -> Result<Option<Intent>> {
        self.metadata.get(id.0, id.1)
    }

    pub(crate) fn defer(&self, id: OpId) {
        if let Ok(Some(intent)) = self.get(id) {
            self.deferred.borrow_mut().insert(id, intent);
            self.background.wake();
        }
    }

    /// As [`Intents::defer`], for one that is likely to succeed at the next try.
    pub(crate) fn defer_untried(&self, id: OpId) {
        self.defer(id);
        let name = self.deferred.borrow().get(&id).and_then(Intent::name).cloned();
        self.untried.borrow_mut().extend(name.map(|name| (id, name)));
    }

    pub(crate) fn has_untried(&self, concerns: impl Fn(&Name) -> bool) -> bool {
        self.untried.borrow().values().any(concerns)
    }

    /// Returns once the intents on some names have had a try, so that no program sees them half done.
    pub(crate) async fn outwait(&self, concerns: impl Fn(&Name) -> bool) -> Result<()> {
        while self.has_untried(&concerns) {
            // A server that has been closed tries nothing more.
            self.metadata.check_open()?;
            _ = timeout(self.rpc.lease_term(), self.tried.notified()).await;
        }
        Ok(())
    }

    /// The deferred intents that `wanted` picks.
    pub(crate) fn deferred(&self, wanted: impl Fn(&Intent) -> bool) -> Vec<OpId> {
        self.deferred
            .borrow()
            .iter()
            .filter(|(_, intent)| wanted(intent))
            .map(|(id, _)| *id)
            .collect()
    }

    /// Has `carry_out` finish an intent, if it is still there. On failure it is deferred.
    pub(crate) async fn settle(
        &self,
        id: OpId,
        carry_out: impl AsyncFnOnce(Intent) -> Result<()>,
    ) -> Result<()> {
        let done = async {
            let Some(intent) = self.get(id)? else { return Ok(()) };
            carry_out(intent).await?;
            self.metadata.commit(Batch { is_redone: true, ..Intent::settled(id) })
        };
        let done = done.await;
        match done {
            Ok(()) => _ = self.deferred.borrow_mut().remove(&id),
            Err(_) => self.defer(id),
        }
        if self.untried.borrow_mut().remove(&id).is_some() {
            self.tried.notify_waiters();
        }
        done
    }

    /// Settles an intent of the kinds that [`Intents::follow_up`] knows.
    pub(crate) async fn complete(&self, id: OpId) -> Result<()> {
        self.settle(id, async |intent| self.follow_up(intent).await).await
    }

    /// Carries out an intent that only has to tell other servers.
    pub(crate) async fn follow_up(&self, intent: Intent) -> Result<()> {
        match intent {
            Intent::Links { changes, .. } => {
                // An inode must not go while the second copy still has the entry that names it.
                self.replicator.sync().await?;
                for change in changes {
                    self.rpc.call(change.ino.partition(), change).await??;
                }
                Ok(())
            }
            Intent::Discard { ino, owners } => {
                // Nor must its bytes go while that still has the inode.
                self.replicator.sync().await?;
                self.rpc.call_each(owners, Discard { ino }).await.map(drop)
            }
            _ => Err(mayfly_base::Error::io("a change of a name is not settled yet")),
        }
    }
}
