//! Makes a `flock` on a directory hold between the fronts.
//!
//! Linux keeps the locks of a FUSE directory to itself. So for each lock that a program on the shim
//! takes on a directory, the daemon takes the same lock in the kernel, through its own mount, and
//! keeps it until the program's description has gone. A file in the node directory stands for each, so
//! that a restarted daemon takes them again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, Result};
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Errno, Ino, LockMode};
use mayfly_storage::chunks::{ChunkStore, OpenPlaceholder};
use tokio::task::{spawn_blocking, spawn_local};

use super::kernel::Kernel;

pub(super) const RECORD_DIR: &str = "directory-locks";
/// Nobody reports that a holder has ended, and a waiter in the kernel does not ask.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct DirectoryLocks {
    pub(super) kernel: Rc<Kernel>,
    pub(super) chunks: Rc<ChunkStore>,
    pub(super) record_dir: PathBuf,
    /// By the directory, and the token of the description that holds the lock.
    pub(super) held: RefCell<BTreeMap<(Ino, i64), (File, OpenPlaceholder)>>,
    pub(super) is_polled: Cell<bool>,
}

impl DirectoryLocks {
    fn record_of(&self, ino: Ino, token: i64) -> PathBuf {
        self.record_dir.join(format!("{}.{token}", ino.0))
    }

    /// Takes, changes or releases the kernel's lock; `EAGAIN` if another is in the way.
    pub(super) async fn lock(self: &Rc<Self>, ino: Ino, token: i64, mode: LockMode) -> Result<()> {
        self.release_closed();
        let held = self.held.borrow_mut().remove(&(ino, token));
        let record = self.record_of(ino, token);
        _ = fs::remove_file(&record);
        let (directory, placeholder) = match held {
            _ if mode == LockMode::Unlocked => return Ok(()),
            Some(held) => held,
            None => match self.open_directory(ino).await? {
                Some(it) => {
                    (it, self.chunks.files.open_placeholder(Placeholder::Directory, ino).await)
                }
                None => return Ok(()),
            },
        };
        let is_shared = mode == LockMode::Shared;
        match if is_shared { directory.try_lock_shared() } else { directory.try_lock() } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Errno::EAGAIN.into()),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        fs::create_dir_all(&self.record_dir)?;
        fs::write(record, [is_shared.into()])?;
        self.held.borrow_mut().insert((ino, token), (directory, placeholder));
        if !self.is_polled.replace(true) {
            spawn_local(self.clone().poll_holders());
        }
        Ok(())
    }

    /// `None` if no path through the mount leads to it, for any other program either.
    async fn open_directory(&self, ino: Ino) -> Result<Option<File>> {
        let mut tried = None;
        loop {
            let path = match self.kernel.path_on_mount(ino).await {
                Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ESTALE) => {
                    return Ok(None);
                }
                path => path?,
            };
            // Only a rename is a reason to try again.
            if tried.replace(path.clone()).as_ref() == Some(&path) {
                return Ok(None);
            }
            let is_it =
                move |found: &File| found.metadata().is_ok_and(|found| found.ino() == ino.0);
            let open = spawn_blocking(move || File::open(path).ok().filter(is_it));
            if let Some(directory) = open.await.map_err(Error::io)? {
                return Ok(Some(directory));
            }
        }
    }

    pub(super) fn release_closed(&self) {
        self.held.borrow_mut().retain(|&(ino, token), (_, placeholder)| {
            let is_open = placeholder.is_locked(token);
            if !is_open {
                _ = fs::remove_file(self.record_of(ino, token));
            }
            is_open
        });
    }

    async fn poll_holders(self: Rc<Self>) {
        while !self.held.borrow().is_empty() {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.release_closed();
        }
        self.is_polled.set(false);
    }

    /// Takes the locks that an earlier daemon had in its own mount.
    pub(super) async fn resume(self: Rc<Self>) {
        let records = fs::read_dir(&self.record_dir);
        let parse = |record: fs::DirEntry| {
            let name = record.file_name();
            let (ino, token) = name.to_str()?.split_once('.')?;
            let is_shared = fs::read(record.path()).ok()? == [1];
            Some((Ino(ino.parse().ok()?), token.parse().ok()?, is_shared))
        };
        let locks: Vec<_> = records.into_iter().flatten().flatten().filter_map(parse).collect();
        for (ino, token, is_shared) in locks {
            let mode = if is_shared { LockMode::Shared } else { LockMode::Exclusive };
            if let Err(error) = self.lock(ino, token, mode).await {
                tracing::warn!("the lock on directory {ino} no longer holds for FUSE: {error}");
            }
        }
    }
}
