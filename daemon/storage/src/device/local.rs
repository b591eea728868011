//! The device in production: a directory on one of the node's disks, or on tmpfs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use mayfly_base::{INLINE_BYTES_MAX, ThreadPool};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::statvfs;

use super::file::{BackingFile, Operation};
use super::huge_pages::{self, HugePages};
use super::interface::{Chore, Device, DiskUsage};

pub struct LocalDevice {
    dir: PathBuf,
    /// Each has its own, so that writers whom the kernel holds back take no reader's thread.
    readers: ThreadPool,
    writers: ThreadPool,
    /// By [`Chore`].
    chores: [ThreadPool; 4],
    /// Only on tmpfs.
    huge_pages: Option<Arc<HugePages>>,
}

impl LocalDevice {
    /// Up to `threads` reads, and as many changes, are under way at once. With none, the caller's
    /// thread does the work. A directory that is missing shows when it is used.
    pub fn open(dir: &Path, threads: usize) -> io::Result<LocalDevice> {
        // Clients compare it with what the kernel says of their descriptors.
        let dir = dir.canonicalize().unwrap_or_else(|_| dir.into());
        let huge_pages =
            statfs(&dir).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC).then(Arc::default);
        let readers = ThreadPool::new("mayfly-read", threads)?;
        let writers = ThreadPool::new("mayfly-write", threads)?;
        let chores = [
            ThreadPool::new("mayfly-files", threads)?,
            ThreadPool::new("mayfly-journal", threads.min(1))?,
            ThreadPool::new("mayfly-records", threads.min(1))?,
            ThreadPool::new("mayfly-lookup", threads)?,
        ];
        Ok(LocalDevice { dir, readers, writers, chores, huge_pages })
    }
}

impl Device for LocalDevice {
    fn dir(&self) -> &Path {
        &self.dir
    }

    fn is_memory(&self) -> bool {
        self.huge_pages.is_some()
    }

    fn read(&self, file: BackingFile, range: Range<u64>) -> LocalBoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            let is_short = range.end - range.start <= INLINE_BYTES_MAX as u64;
            let bytes = match is_short {
                true if self.is_memory() => Some(file.read_padded(&range)?),
                true => file.read_from_page_cache(&range),
                false => None,
            };
            match bytes {
                Some(bytes) => Ok(bytes.into()),
                None => self.readers.run(move || file.read_padded(&range).map(Bytes::from)).await,
            }
        })
    }

    fn change(
        &self,
        file: BackingFile,
        operations: Vec<Operation>,
    ) -> LocalBoxFuture<'_, io::Result<()>> {
        let bytes = |operation: &Operation| match operation {
            Operation::Write(_, bytes) => bytes.len(),
            Operation::Punch(_) => 0,
            _ => INLINE_BYTES_MAX + 1,
        };
        let is_quick =
            self.is_memory() && operations.iter().map(bytes).sum::<usize>() <= INLINE_BYTES_MAX;
        let pages = self.huge_pages.clone();
        let work = move || {
            let _changing = file.begin_change();
            operations.iter().try_for_each(|operation| {
                if let (Operation::ExpectPair(offset), Some(pages)) = (operation, &pages) {
                    pages.try_if_due(|| huge_pages::allocate(file.as_file(), *offset));
                }
                file.apply(operation)
            })
        };
        Box::pin(async move { if is_quick { work() } else { self.writers.run(work).await } })
    }

    fn run(&self, chore: Chore, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'_, ()> {
        Box::pin(self.chores[chore as usize].run(work))
    }

    /// It takes Linux 5.12.
    fn open_if_cached(&self, dir: &File, name: &[u8], mode: OFlag) -> Option<nix::Result<File>> {
        let how = OpenHow::new()
            .flags(mode | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW)
            .resolve(ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED));
        let opened = (!self.is_memory()).then(|| openat2(dir, name, how).map(File::from));
        opened.filter(|it| matches!(it, Ok(_) | Err(nix::Error::ENOENT | nix::Error::ELOOP)))
    }

    fn usage(&self) -> io::Result<Option<DiskUsage>> {
        let disk = statvfs(&self.dir)?;
        let [total_bytes, free_bytes] =
            [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
        Ok((total_bytes > 0).then_some(DiskUsage { total_bytes, free_bytes }))
    }
}
