//! Locks, as a front asks for them. Giving one up commits, and taking one refreshes.

use std::time::Duration;

use mayfly_protocol::{Errno, Ino, LockMode, LockRange};

use crate::error::{Result, ensure};
use crate::home::{Lock, LockOwner, SetLock, TestLock};
use crate::node::Node;

const KERNEL_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub(crate) struct LockRequest {
    pub(crate) owner: LockOwner,
    pub(crate) mode: LockMode,
    pub(crate) range: LockRange,
    pub(crate) pid: i32,
}

/// A lock that is in the way. `pid` is 0 if its holder is on another node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conflict {
    pub(crate) mode: LockMode,
    pub(crate) range: LockRange,
    pub(crate) pid: i32,
}

impl Node {
    /// Takes, changes or releases a lock; `EAGAIN` if another is in the way. With `wait` that
    /// answer comes only after a short while, and the caller asks again unless it is interrupted.
    pub(crate) async fn lock(&self, ino: Ino, request: LockRequest, wait: bool) -> Result<()> {
        let lock = self.lock_here(request)?;
        // The lock goes even if a write was lost; close and fsync report that.
        let committed =
            if lock.mode == LockMode::Exclusive { Ok(()) } else { self.commit(ino).await };
        let stored = self.has_mapped_stores(ino);
        let is_first = self
            .call(ino.owner(), SetLock { ino, lock, wait, stored, expiry: Default::default() })
            .await?;
        if is_first {
            self.forget_mapped_stores(ino);
        }
        if lock.mode == LockMode::Unlocked { committed } else { self.refresh_view(ino).await }
    }

    /// As [`Node::lock`], for a `flock` on a directory on the shim. FUSE is never asked for those,
    /// so the kernel has to agree too.
    pub(crate) async fn lock_directory(
        &self,
        ino: Ino,
        request: LockRequest,
        wait: bool,
    ) -> Result<()> {
        let (Some(kernel), LockOwner::Description { token, .. }) =
            (self.kernel_locks(), request.owner)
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

    pub(crate) async fn test_lock(
        &self,
        ino: Ino,
        request: LockRequest,
    ) -> Result<Option<Conflict>> {
        let conflict =
            self.call(ino.owner(), TestLock { ino, lock: self.lock_here(request)? }).await?;
        Ok(conflict.map(|Lock { rank, mode, range, pid, .. }| Conflict {
            mode,
            range,
            pid: if rank == self.rank() { pid } else { 0 },
        }))
    }

    fn lock_here(&self, LockRequest { owner, mode, range, pid }: LockRequest) -> Result<Lock> {
        ensure(range.first <= range.last, Errno::EINVAL)?;
        let incarnation =
            if let LockOwner::Front { .. } = owner { self.identity.incarnation } else { 0 };
        Ok(Lock { rank: self.rank(), incarnation, owner, mode, range, pid, guards_memory: false })
    }
}
