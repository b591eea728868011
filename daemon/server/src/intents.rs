//! Intents: changes that span daemons, journalled before their first step and rolled forward.
//!
//! Every step is harmless to repeat. An intent that a kill or a silent peer has interrupted is
//! *deferred*, and tried again until it is done.

use std::cell::RefCell;
use std::rc::Rc;

use mayfly_base::{Background, Result};
use mayfly_protocol::{Ino, Partition};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, MetadataStore, Op, OpId, Record, Side, Table};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;

use crate::api::{ChangeLink, Discard, Install, Name, Rename};
use crate::replication::Replicator;

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum Intent {
    /// Inodes have to follow an entry that has changed.
    Links(Vec<ChangeLink>),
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
}

impl Intents {
    /// Those that a killed daemon has left are deferred.
    pub(crate) fn load(
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        replicator: &Rc<Replicator>,
        background: &Background,
    ) -> Result<Rc<Intents>> {
        let left =
            metadata.all()?.into_iter().map(|(key, intent)| (OpId(key.major, key.minor), intent));
        let (rpc, metadata, replicator) = (rpc.clone(), metadata.clone(), replicator.clone());
        Ok(Rc::new(Intents {
            rpc,
            metadata,
            replicator,
            background: background.clone(),
            deferred: RefCell::new(left.collect()),
        }))
    }

    pub(crate) fn begin(&self, id: OpId, intent: &Intent) -> Result<()> {
        self.metadata.commit(intent.add_to(Batch::default(), id))
    }

    pub(crate) fn get(&self, id: OpId) -> Result<Option<Intent>> {
        self.metadata.get(Side::Own, id.0, id.1)
    }

    pub(crate) fn defer(&self, id: OpId) {
        if let Ok(Some(intent)) = self.get(id) {
            self.deferred.borrow_mut().insert(id, intent);
            self.background.wake();
        }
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
        if let Some(intent) = self.get(id)? {
            let done =
                carry_out(intent).await.and_then(|()| self.metadata.commit(Intent::settled(id)));
            done.inspect_err(|_| self.defer(id))?;
        }
        self.deferred.borrow_mut().remove(&id);
        Ok(())
    }

    /// Settles an intent of the kinds that [`Intents::follow_up`] knows.
    pub(crate) async fn complete(&self, id: OpId) -> Result<()> {
        self.settle(id, async |intent| self.follow_up(intent).await).await
    }

    /// Carries out an intent that only has to tell other servers.
    pub(crate) async fn follow_up(&self, intent: Intent) -> Result<()> {
        match intent {
            Intent::Links(changes) => {
                // An inode must not go while the second copy still has the entry that names it.
                self.replicator.sync().await?;
                for change in changes {
                    self.rpc.call(change.ino.partition(), change).await??;
                }
                Ok(())
            }
            Intent::Discard { ino, owners } => {
                self.rpc.call_each(owners, Discard { ino }).await.map(drop)
            }
            _ => Err(mayfly_base::Error::io("a change of a name is not settled yet")),
        }
    }
}
