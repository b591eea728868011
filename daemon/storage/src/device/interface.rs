//! What the chunk store needs of a device.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use nix::fcntl::OFlag;
use tokio::sync::oneshot;

use super::file::{BackingFile, Operation};

#[derive(Clone, Copy, Debug)]
pub struct DiskUsage {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// Whether a call has met a limit, which says nothing of the device's health.
pub fn is_limit(error: &io::Error) -> bool {
    use libc::{EDQUOT, EFBIG, EINVAL, EMFILE, ENFILE, ENOMEM, ENOSPC, EOPNOTSUPP};
    let limits = [ENOSPC, EDQUOT, EFBIG, EINVAL, EMFILE, ENFILE, ENOMEM, EOPNOTSUPP];
    error.raw_os_error().is_some_and(|errno| limits.contains(&errno))
}

/// Work that moves no file data. Each kind has threads of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chore {
    /// Opening, making and removing a file, or changing its length.
    File,
    Journal,
    Checkpoint,
    /// Reading records.
    Lookup,
}

/// A directory of real files, since programs get descriptors on them. It may take any time over a
/// call, and finish calls in any order. A change that has been begun must be awaited.
pub trait Device {
    fn dir(&self) -> &Path;

    /// If so, its bytes need no check when they are read.
    fn is_memory(&self) -> bool;

    /// The result has zeros for what lies past the end of the file.
    fn read(&self, file: BackingFile, range: Range<u64>) -> LocalBoxFuture<'_, io::Result<Bytes>>;

    /// Makes the changes in order. After a failure, any part of them may have been made.
    fn change(
        &self,
        file: BackingFile,
        operations: Vec<Operation>,
    ) -> LocalBoxFuture<'_, io::Result<()>>;

    fn run(&self, chore: Chore, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'_, ()>;

    /// Opens a name that is no link, or fails to, if that surely needs no wait.
    fn open_if_cached(&self, _dir: &File, _name: &[u8], _mode: OFlag) -> Option<nix::Result<File>> {
        None
    }

    /// `None` for a tmpfs with no size limit.
    fn usage(&self) -> io::Result<Option<DiskUsage>>;
}

impl dyn Device {
    /// As [`Device::run`], with a result. In memory, only a checkpoint is worth another thread.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        chore: Chore,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if self.is_memory() && chore != Chore::Checkpoint {
            return work();
        }
        let (sender, mut result) = oneshot::channel();
        self.run(chore, Box::new(move || _ = sender.send(work()))).await;
        result.try_recv().expect("a device does its chores")
    }
}
