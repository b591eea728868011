//! Locks: waiting for one until interrupted, and knowing when each ends.
//!
//! The kernel does not unlock for a process that closes a file or dies. It sends `flush` with the
//! process, which ends its `fcntl` locks, and later `release` with the description, which ends
//! whatever else was locked through that. It does not wait for `release`, so requests that come
//! after one wait for it here, and so does an owner that finds such a lock in the way.

use std::cell::RefCell;
use std::rc::Rc;

use fuser::RequestId;
use futures::future::join_all;
use mayfly_base::{KeyedLock, Result, ensure};
use mayfly_protocol::{Errno, Ino, LockMode, LockRange};
use mayfly_server::api::LockOwner;
use mayfly_vfs::{Conflict, LockRequest, Vfs};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Mutex;

use super::handles::Handles;
use super::kernel::Kernel;
use super::mapped::Mapped;
use super::pages::{Pages, WHOLE};
use super::sender::Sender;

pub(super) struct Locks {
    pub(super) vfs: Rc<Vfs>,
    pub(super) kernel: Rc<Kernel>,
    pub(super) handles: Rc<Handles>,
    pub(super) pages: Rc<Pages>,
    pub(super) mapped: Rc<Mapped>,
    /// The owners that may hold a lock, each with a description that it was taken through.
    pub(super) holders: RefCell<FxHashMap<Ino, Vec<(LockOwner, u64)>>>,
    /// The requests that wait for a lock, and whether each has been interrupted.
    pub(super) waiting: RefCell<FxHashMap<RequestId, bool>>,
    /// Held while the locks of a closed file are given up.
    pub(super) closing: KeyedLock<Ino>,
    /// The files that have been written since the last unlock, and not closed since.
    pub(super) guarded: RefCell<FxHashSet<Ino>>,
    pub(super) committing: Mutex<()>,
}

pub(super) fn request(
    owner: fuser::LockOwner,
    flock: bool,
    kind: i32,
    range: LockRange,
    pid: u32,
) -> LockRequest {
    let mode = match kind {
        libc::F_RDLCK => LockMode::Shared,
        libc::F_WRLCK => LockMode::Exclusive,
        _ => LockMode::Unlocked,
    };
    LockRequest { owner: LockOwner::Front { id: owner.0, flock }, mode, range, pid: pid as i32 }
}

impl Locks {
    pub(super) fn interrupt(&self, request: RequestId) {
        self.waiting.borrow_mut().entry(request).and_modify(|interrupted| *interrupted = true);
    }

    fn add_holder(&self, ino: Ino, holder: (LockOwner, u64)) {
        let mut holders = self.holders.borrow_mut();
        let holders = holders.entry(ino).or_default();
        if !holders.contains(&holder) {
            holders.push(holder);
        }
    }

    fn take_holders(&self, ino: Ino, ended: impl Fn(LockOwner, u64) -> bool) -> Vec<LockOwner> {
        let mut by_inode = self.holders.borrow_mut();
        let Some(holders) = by_inode.get_mut(&ino) else { return Vec::new() };
        let taken = holders.extract_if(.., |(owner, handle)| ended(*owner, *handle));
        let taken = taken.map(|(owner, _)| owner).collect();
        if holders.is_empty() {
            by_inode.remove(&ino);
        }
        taken
    }

    /// Returns once the locks of every description of the file that has been closed are released.
    pub(super) async fn finish_closes(&self, ino: Ino) {
        self.kernel.take_queued_requests().await;
        let holders = self.holders.borrow().get(&ino).cloned().unwrap_or_default();
        let reads = holders.into_iter().map(|(_, handle)| self.handles.finish_reads(handle));
        if join_all(reads).await.contains(&true) {
            self.kernel.take_queued_requests().await;
        }
        drop(self.closing.lock(ino).await);
    }

    /// What a lock guards may be in any file, so all of them are committed before it is released.
    /// An error sticks to its file and is reported there.
    async fn commit_guarded(&self) {
        // An unlock must not overtake the commits that an earlier one has taken on.
        let _turn = self.committing.lock().await;
        join_all(self.guarded.take().into_iter().map(|ino| self.vfs.writer.commit(ino))).await;
    }

    pub(super) async fn lock(
        &self,
        sender: Sender,
        ino: Ino,
        handle: u64,
        wanted: LockRequest,
        wait: bool,
    ) -> Result<()> {
        self.waiting.borrow_mut().insert(sender.request, false);
        let locked = self.keep_asking(sender, ino, wanted, wait).await;
        self.waiting.borrow_mut().remove(&sender.request);
        // After any other failure, the owner may have granted the lock all the same.
        let refused = |errno| errno == Errno::EAGAIN || errno == Errno::EINTR;
        if wanted.mode != LockMode::Unlocked
            && !locked.as_ref().is_err_and(|error| refused(error.errno))
        {
            self.add_holder(ino, (wanted.owner, handle));
        }
        locked
    }

    async fn keep_asking(
        &self,
        sender: Sender,
        ino: Ino,
        wanted: LockRequest,
        wait: bool,
    ) -> Result<()> {
        drop(self.closing.lock(ino).await);
        if wanted.mode != LockMode::Exclusive {
            self.pages.collect_mapped(ino, WHOLE).await?;
        }
        if wanted.mode == LockMode::Unlocked {
            self.mapped.collect_mapped_by(sender.pid, ino).await;
            self.commit_guarded().await;
        }
        loop {
            match self.vfs.locks.lock(ino, wanted, wait).await {
                Err(error) if wait && error.errno == Errno::EAGAIN => {}
                locked => return locked,
            }
            ensure(!self.waiting.borrow()[&sender.request], Errno::EINTR)?;
        }
    }

    pub(super) async fn test_lock(
        &self,
        ino: Ino,
        wanted: LockRequest,
    ) -> Result<Option<Conflict>> {
        drop(self.closing.lock(ino).await);
        self.vfs.locks.test(ino, wanted).await
    }

    pub(super) async fn unlock_process(&self, ino: Ino, process: fuser::LockOwner) -> Result<()> {
        let process = LockOwner::Front { id: process.0, flock: false };
        self.unlock(ino, self.take_holders(ino, |owner, _| owner == process)).await
    }

    pub(super) async fn unlock_description(&self, ino: Ino, released: u64) -> Result<()> {
        self.unlock(ino, self.take_holders(ino, |_, handle| handle == released)).await
    }

    async fn unlock(&self, ino: Ino, owners: Vec<LockOwner>) -> Result<()> {
        if owners.is_empty() {
            return Ok(());
        }
        let _guard = self.closing.lock(ino).await;
        self.commit_guarded().await;
        let mut unlocked = Ok(());
        for owner in owners {
            let all =
                LockRequest { owner, mode: LockMode::Unlocked, range: LockRange::WHOLE, pid: 0 };
            unlocked = unlocked.and(self.vfs.locks.lock(ino, all, false).await);
        }
        unlocked
    }
}
