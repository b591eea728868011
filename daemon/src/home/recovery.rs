//! Recovery: how a home picks up after a kill.
//!
//! Records come back from the store. Holders do not, so the daemon asks every peer to distrust
//! its cache and to name what it has open, and serves nothing until each has answered. For a
//! silent one, it waits until that one's lease and the killed daemon's requests have run out.

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::Sums;
use super::entries::Bucket;
use super::holders::Outdated;
use super::inode::{Inode, Orphan};
use super::intents::Intent;
use super::tenant::Tenant;
use crate::error::Result;
use crate::node::Node;
use crate::peer::Leaseholder;
use crate::peer::{Call, Effect};
use crate::store::{Batch, OpId, Side};
use crate::task;
use crate::user::USER;

impl Node {
    /// Sets up a new home, or rebuilds what a killed one had in memory.
    pub(crate) fn load_home(&self) -> Result<()> {
        for (key, unmirrored) in self.store.all()? {
            self.queue_unmirrored(key.major, unmirrored);
        }
        for side in [Side::Own, Side::Mirror] {
            self.store.visit(side, (0, 0), |_, sums: Sums| {
                self.stored_counter(side).add(sums.data().bytes());
                true
            })?;
        }
        self.store.visit(Side::Own, (0, 0), |_, bucket: Bucket| {
            self.room.entries.add(bucket.0.len() as u64);
            true
        })?;
        self.mend_last_write()?;
        for (key, _) in self.store.all::<Intent>()? {
            self.defer(OpId(key.major, key.minor));
        }
        self.plant_root()
    }

    /// Makes the top directory, and its second copy, which must be there even if nothing changes.
    fn plant_root(&self) -> Result<()> {
        let home = Ino::ROOT.owner();
        let mirrors = self.has_mirror() && self.placement.mirror(home) == self.rank();
        let Some(side) =
            (self.rank() == home).then_some(Side::Own).or(mirrors.then_some(Side::Mirror))
        else {
            return Ok(());
        };
        if self.store.get::<Inode>(side, Ino::ROOT.0, 0)?.is_none() {
            let mut root = Inode::new(libc::S_IFDIR | 0o755, USER.uid, USER.gid, Vec::new());
            root.attr.ino = Ino::ROOT;
            self.store.commit(Batch::default().set(side, Ino::ROOT.0, 0, Some(&root)))?;
        }
        Ok(())
    }

    /// Tells every peer of the restart, and learns which of this home's inodes they are using.
    pub(crate) async fn rejoin(&self) {
        let until = self.started + self.request_lifetime();
        let calls = self.placement.ranks().map(|rank| async move {
            match self.call_until(rank, Rejoin, until).await {
                Ok(in_use) => {
                    in_use.into_iter().for_each(|ino| _ = self.register(ino, rank, false))
                }
                Err(_) => {
                    self.note_unknown_holders();
                    tokio::time::sleep_until(until).await;
                }
            }
        });
        join_all(calls).await;
    }

    /// Asks again who has the orphans open: a restarted node has forgotten to release them.
    pub(crate) fn recheck_orphans(&self) {
        let node = self.clone();
        task::start(async move {
            node.recovered().await;
            for (key, Orphan) in node.store.all().unwrap_or_default() {
                node.recall(Ino(key.major), Outdated::Existence, None).await;
                _ = node.collect_orphan(Ino(key.major)).await;
                node.watch_orphans();
            }
        });
    }

    /// Looks at the orphans again in a while: a release is lost if its sender was cut off.
    pub(super) fn watch_orphans(&self) {
        if !self.home.orphans_watched.replace(true) {
            let node = self.clone();
            tokio::task::spawn_local(async move {
                tokio::time::sleep(node.settings.deadline).await;
                node.home.orphans_watched.set(false);
                node.recheck_orphans();
            });
        }
    }
}

/// From a restarted daemon. The reply names its inodes that the server is using.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Rejoin;

impl Call for Rejoin {
    type Reply = Vec<Ino>;
    const EFFECT: Effect = Effect::Urgent;

    async fn serve(self, node: &Node, from: Rank) -> Result<Vec<Ino>> {
        node.distrust(from);
        node.signal_changes();
        node.recheck_orphans();
        Ok(node.inodes_in_use(from))
    }
}
