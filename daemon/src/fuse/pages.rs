//! The kernel's page cache: it is kept from open to open, until the VFS calls it out of date.
//!
//! To drop a page the kernel locks it and writes it back, which takes requests to this daemon. So
//! that happens on other threads, and a request that holds a page never waits for it to happen. A
//! file that nobody has open for reading is only marked, and is emptied by its next open.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use fuser::INodeNo;
use futures::future::LocalBoxFuture;
use mayfly_base::{KeyedLock, Result};
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::{Attr, Ino};
use mayfly_storage::blocks::Ranges;
use mayfly_vfs::{PageUse, Vfs};
use tokio::sync::Notify;
use tokio::task::spawn_local;

use super::bases::Bases;
use super::inodes::{Content, FilePages, Inodes};
use super::kernel::Kernel;
use super::standby::OpenFiles;

pub(super) const WHOLE: Range<u64> = 0..FILE_BYTES_MAX;

pub(super) struct Pages {
    pub(super) vfs: Rc<Vfs>,
    pub(super) kernel: Rc<Kernel>,
    pub(super) inodes: Rc<Inodes>,
    pub(super) open_files: Rc<OpenFiles>,
    /// Held by an open while it empties a file.
    pub(super) opens: KeyedLock<Ino>,
    /// Some file's `emptying` or `stuck` has been raised.
    pub(super) raised: Notify,
    /// The memory of all files' bases.
    pub(super) bases_bytes: Cell<u64>,
}

impl Pages {
    pub(super) fn holds(&self, ino: Ino) -> bool {
        self.with(ino, |pages| pages.content == Content::Current)
    }

    pub(super) fn usage(&self, ino: Ino) -> PageUse {
        self.with(ino, |pages| match (pages.readers, pages.mappers) {
            (0, _) => PageUse::Closed,
            (_, 0) => PageUse::Read,
            _ => PageUse::Written,
        })
    }

    pub(super) fn note_overwritten(&self, ino: Ino, bytes: Range<u64>) {
        if !self.outdate_if_unread(ino) {
            self.bases(ino, |bases| bases.note_overwritten(bytes));
        }
    }

    pub(super) async fn drop_overwritten(&self, ino: Ino) -> Result<()> {
        let mut ranges = Ranges::default();
        self.bases(ino, |bases| bases.overwritten())
            .into_iter()
            .for_each(|bytes| ranges.add(bytes));
        for bytes in ranges.0 {
            self.refresh(ino, bytes).await?;
        }
        Ok(())
    }

    /// Starts at once, whether or not the result is awaited.
    pub(super) fn invalidate(self: &Rc<Self>, ino: Ino) -> LocalBoxFuture<'static, ()> {
        if self.outdate_if_unread(ino) {
            return Box::pin(async {});
        }
        let (this, waiter) = (self.clone(), self.clone());
        let refreshed = spawn_local(async move {
            if let Err(error) = this.refresh(ino, WHOLE).await {
                tracing::warn!("inode {ino} may show old bytes through FUSE: {error}");
            }
        });
        Box::pin(async move {
            tokio::select! {
                _ = refreshed => {}
                () = waiter.wait_until(ino, |pages| pages.stuck) => {}
            }
        })
    }

    /// Uses a file's bases, and accounts for their memory.
    pub(super) fn bases<T: Default>(&self, ino: Ino, visit: impl FnOnce(&mut Bases) -> T) -> T {
        self.with(ino, |pages| {
            let others = self.bases_bytes.get() - pages.bases.memory_bytes();
            let result = visit(&mut pages.bases);
            self.bases_bytes.set(others + pages.bases.memory_bytes());
            result
        })
    }

    /// Has the kernel hand over what mappings have changed, which it does as it drops the pages.
    pub(super) async fn collect_mapped(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        if self.bases(ino, |bases| bases.has_any(&bytes)) {
            self.empty(ino, bytes).await
        } else {
            Ok(())
        }
    }

    pub(super) fn with<T: Default>(&self, ino: Ino, visit: impl FnOnce(&mut FilePages) -> T) -> T {
        self.inodes.with(ino, |known| visit(&mut known.pages)).unwrap_or_default()
    }

    async fn wait_until(&self, ino: Ino, condition: impl Fn(&FilePages) -> bool) {
        while !self.with(ino, |pages| condition(pages)) {
            self.raised.notified().await;
        }
    }

    pub(super) fn may_be_mapped(&self, ino: Ino) -> bool {
        self.with(ino, |pages| pages.mappers) > 0
    }

    /// Counts a description that is open for reading, once the pages are current.
    pub(super) async fn add_reader(&self, attr: &Attr, writes: bool) -> Result<()> {
        let ino = attr.ino;
        let _guard = self.opens.lock(ino).await;
        let is_first = self.with(ino, |pages| pages.readers == 0);
        let listed = (is_first && !attr.immutable).then(|| self.open_files.add(ino)).transpose()?;
        let must_empty = self.with(ino, |pages| {
            pages.readers += 1;
            pages.mappers += u32::from(writes);
            pages.listed = pages.listed.or(listed);
            match std::mem::replace(&mut pages.content, Content::Current) {
                Content::Nothing => false,
                // A mapping needs pages that have bases.
                Content::Current => writes && pages.mappers == 1,
                Content::Outdated => true,
            }
        });
        self.vfs.announce_page_use(ino);
        let is_overwritten = is_first && !self.bases(ino, |bases| bases.overwritten()).is_empty();
        if !must_empty && !is_overwritten {
            return Ok(());
        }
        self.empty(ino, WHOLE).await.inspect_err(|_| {
            self.with(ino, |pages| pages.content = Content::Outdated);
            self.remove_reader(ino, writes);
        })
    }

    pub(super) fn remove_reader(&self, ino: Ino, writes: bool) {
        self.with(ino, |pages| {
            pages.readers -= 1;
            pages.mappers -= u32::from(writes);
            pages.listed.take_if(|_| pages.readers == 0).inspect(|at| self.open_files.remove(*at));
        });
        if !self.may_be_mapped(ino) {
            self.bases(ino, |bases| {
                let now = bases.tick();
                bases.free(&WHOLE, now);
            });
        }
    }

    /// Marks the pages of a file that nobody has open for reading. Returns whether nobody has.
    fn outdate_if_unread(&self, ino: Ino) -> bool {
        let is_read = self.with(ino, |pages| {
            if pages.readers == 0 && pages.content == Content::Current {
                pages.content = Content::Outdated;
            }
            pages.readers > 0
        });
        !is_read
    }

    /// Drops the pages of bytes that a write has changed without them.
    pub(super) async fn outdate(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        if self.outdate_if_unread(ino) { Ok(()) } else { self.empty(ino, bytes).await }
    }

    /// Commits pages that the kernel is writing back, as `munmap` sends nothing else. If they are
    /// being dropped, whoever waits for that may be holding up the commit, which then goes on alone.
    pub(super) async fn commit_mapped(&self, ino: Ino) -> Result<()> {
        tokio::select! {
            biased;
            () = self.wait_until(ino, |pages| pages.emptying > 0) => Ok(()),
            committed = self.vfs.writer.commit(ino) => committed,
        }
    }

    /// Runs the work of a request that has a page locked while it waits for other nodes.
    pub(super) async fn with_page_locked<T>(&self, ino: Ino, work: impl Future<Output = T>) -> T {
        self.with(ino, |pages| pages.stuck = true);
        self.raised.notify_waiters();
        let result = work.await;
        self.with(ino, |pages| pages.stuck = false);
        result
    }

    pub(super) async fn empty(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        // The kernel takes a length of 0 for all the rest.
        let (offset, length) = (bytes.start as i64, (bytes.end - bytes.start).max(1) as i64);
        let asked = self.bases(ino, Bases::tick);
        self.with(ino, |pages| pages.emptying += 1);
        self.raised.notify_waiters();
        let emptied = self
            .kernel
            .notify(move |kernel| kernel.inval_inode(INodeNo(ino.0), offset, length))
            .await;
        self.with(ino, |pages| pages.emptying = pages.emptying.saturating_sub(1));
        emptied?;
        self.bases(ino, |bases| bases.note_dropped(&bytes, asked));
        // On older kernels a page can be dropped while a copy of it waits to be written back.
        if self.bases(ino, |bases| bases.has_any(&bytes)) {
            self.kernel.take_queued_requests().await;
            if self.with(ino, |pages| pages.writing_back) == 0 {
                self.bases(ino, |bases| bases.free(&bytes, asked));
            }
        }
        Ok(())
    }

    /// Drops the pages, and tells the kernel if the file has grown. It asks before a `read`, but
    /// `sendfile` would stop at the old end, and a mapping would get `SIGBUS` there. The one way to
    /// tell it is to store the last byte in its cache.
    async fn refresh(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        self.empty(ino, bytes).await?;
        // If the inode's owner or a chunk's fails, so does the file's next use.
        let size = self.vfs.attributes.cached(ino).await.map(|attr| attr.size);
        let Some(size) = size.ok().filter(|size| self.lags(ino, *size)) else { return Ok(()) };
        // Only pages that are read from now on are sure to reach that size.
        let known = self.inodes.with(ino, |known| known.attr.size).unwrap_or(0);
        self.empty(ino, known.saturating_sub(1)..WHOLE.end).await?;
        let last = size - 1;
        // If the kernel has learnt of the byte meanwhile, it may have a newer one.
        if let Ok(byte) = self.vfs.reader.read(ino, last, 1).await
            && self.lags(ino, size)
        {
            self.kernel
                .notify(move |kernel| {
                    kernel.store(INodeNo(ino.0), last, &byte)?;
                    kernel.inval_inode(INodeNo(ino.0), last as i64, 1)
                })
                .await?;
            self.inodes.grow(ino, size);
        }
        Ok(())
    }

    fn lags(&self, ino: Ino, size: u64) -> bool {
        self.inodes.with(ino, |known| known.attr.size < size) == Some(true)
    }

    /// Counts a lookup of the inode, for a reply that gives the kernel these attributes.
    pub(super) async fn introduce(self: &Rc<Self>, attr: Attr) -> Attr {
        self.catch_up(&attr).await;
        self.inodes.introduce(attr)
    }

    /// Call before a reply gives the kernel these attributes. It pads a file's last page with
    /// zeros, and would show them as data if it heard of a greater size first.
    pub(super) async fn catch_up(self: &Rc<Self>, attr: &Attr) {
        if self.holds(attr.ino) && self.lags(attr.ino, attr.size) {
            self.invalidate(attr.ino).await;
        }
    }
}
