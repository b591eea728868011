//! Recovery: who a daemon is, and how it picks up after a kill.
//!
//! Records come back from the store. Holders do not, so the daemon asks every peer to distrust
//! its cache and to name what it has open, and serves nothing until each has answered or its
//! lease has run out.

use std::cell::Cell;

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::Sums;
use super::entries::Bucket;
use super::inode::{Inode, Orphan};
use super::intents::Intent;
use crate::cache::Outdated;
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::{Batch, OpId, Record, Side, Store, Table};
use crate::task;

/// Inode ids are set aside in the journal this many at a time.
const IDS_PER_RESERVATION: u64 = 1 << 16;

#[derive(Archive, Serialize, Deserialize)]
struct SavedIdentity {
    birth: u64,
    incarnation: u32,
    reserved_serial: u64,
}

impl Record for SavedIdentity {
    const TABLE: Table = Table::Identity;
}

pub(crate) struct Identity {
    /// Drawn when the store was created.
    pub(crate) birth: u64,
    /// Counts the daemon's starts, from 1.
    pub(crate) incarnation: u32,
    next_serial: Cell<u64>,
    reserved_serial: Cell<u64>,
    ops: Counter,
}

impl Identity {
    /// Begins the daemon's next incarnation.
    pub(crate) fn renew(store: &Store) -> Result<Identity> {
        let saved = match store.get(Side::Own, 0, 0)? {
            Some(saved) => saved,
            None => SavedIdentity {
                birth: getrandom::u64().map_err(Error::io)?,
                incarnation: 0,
                reserved_serial: Ino::ROOT.0 + 1,
            },
        };
        let identity = Identity {
            birth: saved.birth,
            incarnation: saved.incarnation + 1,
            next_serial: Cell::new(saved.reserved_serial),
            reserved_serial: Cell::new(saved.reserved_serial),
            ops: Counter::default(),
        };
        identity.reserve_ids(store)?;
        Ok(identity)
    }

    pub(crate) fn is_restart(&self) -> bool {
        self.incarnation > 1
    }

    fn reserve_ids(&self, store: &Store) -> Result<()> {
        let reserved_serial = self.reserved_serial.get() + IDS_PER_RESERVATION;
        let saved =
            SavedIdentity { birth: self.birth, incarnation: self.incarnation, reserved_serial };
        store.commit(Batch::default().put(0, 0, &saved))?;
        self.reserved_serial.set(reserved_serial);
        Ok(())
    }
}

impl Node {
    pub(super) fn new_ino(&self) -> Result<Ino> {
        let identity = &self.identity;
        if identity.next_serial.get() == identity.reserved_serial.get() {
            identity.reserve_ids(&self.store)?;
        }
        Ok(Ino::new(self.rank(), identity.next_serial.replace(identity.next_serial.get() + 1)))
    }

    /// An id for a change that this daemon starts.
    pub(crate) fn new_op(&self) -> OpId {
        OpId(
            u64::from(self.rank().0) << 48 | u64::from(self.identity.incarnation),
            self.identity.ops.next(),
        )
    }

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
        let home = Ino::ROOT.home();
        let mirrors = self.has_mirror() && self.placement.mirror(home) == self.rank();
        let Some(side) =
            (self.rank() == home).then_some(Side::Own).or(mirrors.then_some(Side::Mirror))
        else {
            return Ok(());
        };
        if self.store.get::<Inode>(side, Ino::ROOT.0, 0)?.is_none() {
            let owner = self.owner();
            let mut root = Inode::new(libc::S_IFDIR | 0o755, owner.uid, owner.gid, Vec::new());
            root.attr.ino = Ino::ROOT;
            self.store.commit(Batch::default().set(side, Ino::ROOT.0, 0, Some(&root)))?;
        }
        Ok(())
    }

    /// Tells every peer of the restart, and learns which of this home's inodes they are using.
    pub(crate) async fn rejoin(&self) {
        let calls = self.placement.ranks().map(|rank| async move {
            let in_use = self.call_holder(rank, Rejoin).await;
            in_use.into_iter().flatten().for_each(|ino| _ = self.register(ino, rank, false));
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
        node.recheck_orphans();
        Ok(node.inodes_in_use(from))
    }
}
