//! File locks. They live at the inode's owner, in the journal, so they outlast a restart.
//!
//! Nobody reports that a holder has died: when a lock is in the way, the server asks the holder's
//! node, which asks its kernel. A lock on a silent node ends if that is expelled; until then whoever needs it waits, or gets `EIO`.

use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::{Errno, Ino, LockMode};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, Resident, Table};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::lock_table::LockTable;
use super::table::InodeTable;
use crate::api::{Lock, ProbeLock, SetLock, TestLock};
use crate::routes::Routes;

/// How long a blocking request waits before the program gets a chance to be interrupted.
const WAIT: Duration = Duration::from_millis(100);
const LOCKS_PER_FILE_MAX: usize = 1 << 16;
/// Each time a file gains this many locks, those of dead holders are cleared out.
const PURGE_INTERVAL: usize = 256;

pub(crate) struct Locks {
    rpc: Rc<Rpc>,
    inodes: Rc<InodeTable>,
    /// Wakes blocked requests when any lock changes.
    changed: Notify,
}

impl Locks {
    pub(crate) fn serve(routes: &Routes, rpc: &Rc<Rpc>, inodes: &Rc<InodeTable>) {
        let this =
            Rc::new(Locks { rpc: rpc.clone(), inodes: inodes.clone(), changed: Notify::new() });
        routes.add(&this, async |this, call: SetLock, _| {
            let call = SetLock { lock: this.dated(call.lock), ..call };
            let _resident = this.page_in(call.ino).await?;
            this.set(call).await
        });
        routes.add(&this, async |this, TestLock { ino, lock }, _| {
            let (lock, _resident) = (this.dated(lock), this.page_in(ino).await?);
            this.conflict(ino, &lock).await
        });
    }

    async fn page_in(&self, ino: Ino) -> Result<Resident> {
        self.inodes.page_in_with(ino, [Table::Locks.at(ino.0, 0)]).await
    }

    fn dated(&self, lock: Lock) -> Lock {
        Lock { since: self.rpc.map().tenure(lock.rank).since, ..lock }
    }

    async fn set(&self, SetLock { ino, lock, wait, stored, expiry }: SetLock) -> Result<bool> {
        let give_up = Instant::now() + WAIT;
        while self.conflict(ino, &lock).await?.is_some() {
            expiry.check()?;
            if lock.is_flock() {
                // As on Linux, a conversion gives up the old lock, or two readers would deadlock.
                self.change(ino, |table| table.set(Lock { mode: LockMode::Unlocked, ..lock }))?;
            }
            ensure(
                wait && timeout_at(give_up, self.changed.notified()).await.is_ok(),
                Errno::EAGAIN,
            )?;
        }
        expiry.check()?;
        let mut is_first = false;
        let count = self.change(ino, |table| {
            is_first = table.grant(lock, stored, || self.is_named_as_memory(ino))
        })?;
        if count > 0 && count % PURGE_INTERVAL == 0 {
            join_all(self.table(ino)?.0.into_iter().map(|lock| self.probe(ino, lock))).await;
        }
        Ok(is_first)
    }

    fn table(&self, ino: Ino) -> Result<LockTable> {
        Ok(self.inodes.metadata.get(ino.0, 0)?.unwrap_or_default())
    }

    /// Returns how many locks the file has now.
    fn change(&self, ino: Ino, change: impl FnOnce(&mut LockTable)) -> Result<usize> {
        let mut table = self.table(ino)?;
        let before = table.0.clone();
        change(&mut table);
        ensure(table.0.len() <= LOCKS_PER_FILE_MAX, Errno::ENOLCK)?;
        if table.0 != before {
            let record = Some(&table).filter(|table| !table.0.is_empty());
            self.inodes.metadata.commit(Batch::default().set(ino.0, 0, record))?;
            self.changed.notify_waiters();
        }
        Ok(table.0.len())
    }

    /// SQLite takes a refusal for a passing state once it has its first lock on its `-shm` file, and
    /// then tries for ten seconds in each statement.
    fn is_named_as_memory(&self, ino: Ino) -> bool {
        let links = self.inodes.get(ino).map(|inode| inode.links).unwrap_or_default();
        links.iter().any(|link| link.name.bytes.ends_with(b"-shm"))
    }

    /// Drops the locks of `lock`'s holder if it is dead. Returns whether it lives.
    async fn probe(&self, ino: Ino, lock: Lock) -> Result<bool> {
        let has_lasted = || self.rpc.map().has_lasted(lock.node());
        let alive = has_lasted()
            && match self.rpc.call(lock.rank, ProbeLock { ino, lock }).await {
                Err(_) if !has_lasted() => false,
                alive => alive?,
            };
        if !alive {
            self.change(ino, |table| table.0.retain(|other| !other.has_owner_of(&lock)))?;
        }
        Ok(alive)
    }

    /// A living holder's lock that is in the way. `None` holds until the caller next awaits.
    async fn conflict(&self, ino: Ino, wanted: &Lock) -> Result<Option<Lock>> {
        while let Some(lock) = self.table(ino)?.obstacle(wanted) {
            if self.probe(ino, lock).await? && self.table(ino)?.0.contains(&lock) {
                if lock.shuts_out(wanted) {
                    let cause = format!(
                        "programs on node {} use inode {ino} as shared memory, which works only \
                         on one node and through one front",
                        lock.rank
                    );
                    return Err(Error::new(Errno::EBUSY, cause));
                }
                return Ok(Some(lock));
            }
        }
        Ok(None)
    }
}
