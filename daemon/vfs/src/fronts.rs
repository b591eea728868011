//! What only the fronts know: the shim's posted writes, and the kernel's pages, locks and watches
//! for FUSE. A daemon may run with either front or none.
//!
//! While FUSE has a file open for reading, a write on the shim waits until its pages are dropped.
//! While FUSE could have it mapped for writing, a read on the shim asks, and has them written back.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_base::{Error, Result, task};
use mayfly_protocol::{Attr, Ino, LockMode};
use mayfly_server::api::Name;
use rustc_hash::FxHashSet;
use tokio::time::timeout;

/// The kernel may be waiting, with a page locked, for the very call that waits for it here.
const INVALIDATION_TIMEOUT: Duration = Duration::from_secs(1);

/// The processes on the shim.
pub trait Clients {
    /// Queues the writes that they have posted, and this daemon has not seen yet.
    fn take_posted_writes(&self);

    /// Reports those that were killed, and returns the files that the others have yet to close.
    fn unclosed_files(&self) -> FxHashSet<Ino>;
}

/// How far the descriptions that FUSE has open on a file can use the kernel's pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PageUse {
    #[default]
    Closed,
    Read,
    /// A mapping may have changed pages that the kernel has not written back.
    Written,
}

/// The kernel's cache of the bytes that FUSE has served.
pub trait PageCache {
    /// Whether the kernel may show the file's bytes without asking.
    fn holds(&self, ino: Ino) -> bool;

    fn usage(&self, ino: Ino) -> PageUse;

    /// Starts at once, whether or not the result is awaited.
    fn invalidate(&self, ino: Ino) -> LocalBoxFuture<'static, ()>;

    /// These bytes have been written without the pages.
    fn note_overwritten(&self, ino: Ino, bytes: Range<u64>);

    /// Drops the pages of all such bytes.
    fn drop_overwritten(&self, ino: Ino) -> LocalBoxFuture<'static, Result<()>>;

    /// Has the kernel write back what mappings have changed of these bytes.
    fn collect(&self, ino: Ino, bytes: Range<u64>) -> LocalBoxFuture<'static, Result<()>>;
}

/// What the kernel knows of locks through FUSE, and the servers do not.
pub trait KernelLocks {
    /// Returns once the locks of every description of the file that has been closed are released.
    fn finish_closes(&self, ino: Ino) -> LocalBoxFuture<'static, ()>;

    /// Sets the kernel's `flock` on a directory for a description on the shim; `EAGAIN` if another
    /// is in the way, which leaves it with none.
    fn lock_directory(
        &self,
        ino: Ino,
        token: i64,
        mode: LockMode,
    ) -> LocalBoxFuture<'static, Result<()>>;

    /// Gives up those locks for the descriptions that have gone.
    fn release_closed(&self);
}

/// A change that has been made on the shim. Attributes are from before it, unless it made the inode.
pub enum Change {
    Made(Name, Attr),
    Removed(Name, Attr),
    Renamed { from: Name, to: Name, moved: Attr, replaced: Option<Attr> },
    Attributes(Ino),
}

/// The inotify watches that programs have set through FUSE.
pub trait Watchers {
    /// Counts an inode as watched for as long as `lasts` says so.
    fn add(&self, ino: Ino, lasts: Box<dyn Fn() -> bool>);

    fn is_empty(&self) -> bool;

    /// Raises the events of a change, if it concerns a watched inode.
    fn raise(&self, change: Change) -> LocalBoxFuture<'static, ()>;

    /// A file has been opened for writing, or `modified`. Its events follow soon.
    fn note_writer(&self, ino: Ino, modified: bool);
}

pub struct Fronts {
    /// How long the kernel may take to give up pages.
    timeout: Duration,
    clients: OnceCell<Rc<dyn Clients>>,
    page_cache: OnceCell<Rc<dyn PageCache>>,
    kernel_locks: OnceCell<Rc<dyn KernelLocks>>,
    watchers: OnceCell<Rc<dyn Watchers>>,
}

impl Fronts {
    pub(crate) fn new(deadline: Duration) -> Fronts {
        let (clients, page_cache, kernel_locks, watchers) = Default::default();
        Fronts { timeout: 2 * deadline, clients, page_cache, kernel_locks, watchers }
    }

    pub fn attach_shim(&self, clients: Rc<dyn Clients>) {
        _ = self.clients.set(clients);
    }

    pub fn attach_fuse(
        &self,
        pages: Rc<dyn PageCache>,
        locks: Rc<dyn KernelLocks>,
        watchers: Rc<dyn Watchers>,
    ) {
        _ = (self.page_cache.set(pages), self.kernel_locks.set(locks), self.watchers.set(watchers));
    }

    pub fn take_posted_writes(&self) {
        self.clients.get().inspect(|clients| clients.take_posted_writes());
    }

    pub(crate) fn unclosed_files(&self) -> FxHashSet<Ino> {
        self.clients.get().map(|clients| clients.unclosed_files()).unwrap_or_default()
    }

    /// `None` without FUSE.
    pub fn kernel_locks(&self) -> Option<&Rc<dyn KernelLocks>> {
        self.kernel_locks.get()
    }

    pub fn add_watch(&self, ino: Ino, lasts: impl Fn() -> bool + 'static) {
        self.watchers.get().inspect(|watchers| watchers.add(ino, Box::new(lasts)));
    }

    /// `None` while nothing is watched.
    pub fn watchers(&self) -> Option<&Rc<dyn Watchers>> {
        self.watchers.get().filter(|watchers| !watchers.is_empty())
    }

    pub async fn raise(&self, change: impl FnOnce() -> Change) {
        if let Some(watchers) = self.watchers() {
            watchers.raise(change()).await;
        }
    }

    /// The page cache, if it may show the file's bytes without asking.
    pub(crate) fn pages_of(&self, ino: Ino) -> Option<&Rc<dyn PageCache>> {
        self.page_cache.get().filter(|cache| cache.holds(ino))
    }

    pub fn page_use(&self, ino: Ino) -> PageUse {
        self.page_cache.get().map(|cache| cache.usage(ino)).unwrap_or_default()
    }

    pub(crate) fn note_unpaged_write(&self, ino: Ino, bytes: Range<u64>) {
        self.watchers().inspect(|watchers| watchers.note_writer(ino, true));
        self.pages_of(ino).inspect(|cache| cache.note_overwritten(ino, bytes));
    }

    pub(crate) async fn drop_overwritten_pages(&self, ino: Ino) -> Result<()> {
        self.wait_for_kernel(self.pages_of(ino).map(|cache| cache.drop_overwritten(ino))).await
    }

    /// Returns once FUSE shows these bytes as the shim has just changed them.
    pub async fn drop_pages(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        self.note_unpaged_write(ino, bytes);
        self.drop_overwritten_pages(ino).await
    }

    /// Takes in what mappings through FUSE have changed. Not for a request of the kernel's own.
    pub async fn collect_pages(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        let written = self.pages_of(ino).filter(|cache| cache.usage(ino) == PageUse::Written);
        self.wait_for_kernel(written.map(|cache| cache.collect(ino, bytes))).await
    }

    async fn wait_for_kernel(
        &self,
        work: Option<LocalBoxFuture<'static, Result<()>>>,
    ) -> Result<()> {
        let Some(work) = work else { return Ok(()) };
        let done = timeout(self.timeout, task::finish(work)).await;
        done.unwrap_or_else(|_| Err(Error::io("the kernel does not give up the file's pages")))
    }

    /// This node may not hear of the file's changes, so the kernel must not trust its pages.
    pub(crate) fn abandon_pages(&self, ino: Ino) {
        drop(self.pages_of(ino).map(|cache| cache.invalidate(ino)));
    }

    pub(crate) async fn invalidate_pages(&self, ino: Ino) {
        if let Some(cache) = self.pages_of(ino) {
            _ = timeout(INVALIDATION_TIMEOUT, cache.invalidate(ino)).await;
        }
    }
}
