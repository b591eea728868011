//! Locks, as a front asks for them. Giving one up commits, and taking one refreshes.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Result, ensure, process_table};
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Errno, Ino, LockMode, LockRange};
use mayfly_rpc::{Router, Rpc};
use mayfly_server::api::{Lock, LockOwner, ProbeLock, SetLock, TestLock};

use crate::cache::Cache;
use crate::io::{Refresher, Writer};

const KERNEL_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct LockRequest {
    pub owner: LockOwner,
    pub mode: LockMode,
    pub range: LockRange,
    pub pid: i32,
}

/// A lock that is in the way. `pid` is 0 if its holder is on another node.
#[derive(Clone, Copy, Debug)]
pub struct Conflict {
    pub mode: LockMode,
    pub range: LockRange,
    pub pid: i32,
}

pub struct Locks {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) writer: Rc<Writer>,
    pub(crate) refresher: Rc<Refresher>,
}

impl Locks {
    pub(crate) fn serve(self, router: &Router) -> Rc<Locks> {
        let this = Rc::new(self);
        router.add(&this, async |this, call, _| Ok(this.probe(call).await));
        this
    }

    async fn probe(&self, ProbeLock { ino, lock }: ProbeLock) -> bool {
        let alive = match lock.owner {
            LockOwner::Process { pid, started } => process_table::start_time(pid) == Some(started),
            LockOwner::Description { token, .. } => {
                let is_locked = |it| self.cache.chunks.files.is_locked(it, ino, token);
                is_locked(Placeholder::BackingFile).await
                    || is_locked(Placeholder::WholeFile).await
                    || is_locked(Placeholder::Directory).await
            }
            LockOwner::Front { .. } => {
                // A lock that a close has freed is then gone from the server, which looks again.
                if let Some(locks) = self.cache.fronts.kernel_locks() {
                    locks.finish_closes(ino).await;
                }
                lock.incarnation == self.rpc.incarnation()
            }
        };
        if !alive {
            self.cache.fronts.take_posted_writes();
            // A database's journal must show no later than the file whose lock guards both.
            _ = match lock.owner {
                LockOwner::Process { .. } => self.writer.commit_all().await,
                _ => self.writer.commit(ino).await,
            };
        }
        alive
    }

    /// Takes, changes or releases a lock; `EAGAIN` if another is in the way. With `wait` that
    /// answer comes only after a short while, and the caller asks again unless it is interrupted.
    pub async fn lock(&self, ino: Ino, request: LockRequest, wait: bool) -> Result<()> {
        let lock = self.lock_here(request)?;
        // The lock goes even if a write was lost; close and fsync report that.
        let committed =
            if lock.mode == LockMode::Exclusive { Ok(()) } else { self.writer.commit(ino).await };
        let stored = self.writer.with_queue(ino, |writes| writes.mapped_stores) == Some(true);
        let is_first = self
            .rpc
            .call(ino.partition(), SetLock { ino, lock, wait, stored, expiry: Default::default() })
            .await?;
        if let Some(file) = self.cache.get(ino) {
            file.state_mut().hold.lockers.note(lock.owner, lock.mode, lock.range);
        }
        if is_first {
            self.writer.with_queue(ino, |writes| writes.mapped_stores = false);
        }
        match self.cache.get(ino) {
            _ if lock.mode == LockMode::Unlocked => committed,
            Some(file) => self.refresher.refresh_pins(&file).await,
            None => Ok(()),
        }
    }

    /// As [`Locks::lock`], for a `flock` on a directory on the shim. FUSE is never asked for those,
    /// so the kernel has to agree too.
    pub async fn lock_directory(&self, ino: Ino, request: LockRequest, wait: bool) -> Result<()> {
        let (Some(kernel), LockOwner::Description { token, .. }) =
            (self.cache.fronts.kernel_locks(), request.owner)
        else {
            return self.lock(ino, request, wait).await;
        };
        if let Err(error) = kernel.lock_directory(ino, token, request.mode).await {
            self.lock(ino, LockRequest { mode: LockMode::Unlocked, ..request }, false).await?;
            if wait {
                tokio::time::sleep(KERNEL_RETRY).await;
            }
            return Err(error);
        }
        let locked = self.lock(ino, request, wait).await;
        if locked.is_err() {
            kernel.lock_directory(ino, token, LockMode::Unlocked).await?;
        }
        locked
    }

    pub async fn test(&self, ino: Ino, request: LockRequest) -> Result<Option<Conflict>> {
        let conflict = self
            .rpc
            .call(ino.partition(), TestLock { ino, lock: self.lock_here(request)? })
            .await?;
        Ok(conflict.map(|Lock { rank, mode, range, pid, .. }| Conflict {
            mode,
            range,
            pid: if rank == self.rpc.rank() { pid } else { 0 },
        }))
    }

    fn lock_here(&self, LockRequest { owner, mode, range, pid }: LockRequest) -> Result<Lock> {
        ensure(range.first <= range.last, Errno::EINVAL)?;
        let incarnation =
            if let LockOwner::Front { .. } = owner { self.rpc.incarnation() } else { 0 };
        Ok(Lock {
            rank: self.rpc.rank(),
            since: self.rpc.roster().tenure().since,
            incarnation,
            owner,
            mode,
            range,
            pid,
            guards_memory: false,
        })
    }
}
