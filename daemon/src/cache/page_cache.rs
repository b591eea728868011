//! How the shim's reads and writes stay coherent with the pages that the kernel keeps for FUSE.
//!
//! While FUSE has a file open for reading, a write on the shim waits until its pages are dropped.
//! While FUSE could have it mapped for writing, a read on the shim asks, and has them written back.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Ino;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::node::Node;

/// The kernel may be waiting, with a page locked, for the very call that waits for it here.
const INVALIDATION_PATIENCE: Duration = Duration::from_secs(1);

/// How far the descriptions that FUSE has open on a file can use the kernel's pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PageUse {
    #[default]
    Closed,
    Read,
    /// A mapping may have changed pages that the kernel has not written back.
    Written,
}

/// The kernel's cache of the bytes that FUSE has served.
pub(crate) trait PageCache {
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

impl Node {
    pub(crate) fn set_page_cache(&self, page_cache: Rc<dyn PageCache>) {
        _ = self.cache.page_cache.set(page_cache);
    }

    fn page_cache_of(&self, ino: Ino) -> Option<&Rc<dyn PageCache>> {
        self.cache.page_cache.get().filter(|cache| cache.holds(ino))
    }

    pub(crate) fn page_use(&self, ino: Ino) -> PageUse {
        self.cache.page_cache.get().map(|cache| cache.usage(ino)).unwrap_or_default()
    }

    /// Call when [`PageCache::usage`] has risen. Writers on the shim see that from here on, and the
    /// writes of those who did not are noted.
    pub(crate) fn announce_page_use(&self, ino: Ino) {
        self.file(ino).inspect(|file| self.publish(file));
        self.take_posted_writes();
    }

    pub(super) fn note_unpaged_write(&self, ino: Ino, bytes: Range<u64>) {
        self.watchers().inspect(|watchers| watchers.note_writer(ino, true));
        self.page_cache_of(ino).inspect(|cache| cache.note_overwritten(ino, bytes));
    }

    pub(super) async fn drop_overwritten_pages(&self, ino: Ino) -> Result<()> {
        match self.page_cache_of(ino) {
            Some(cache) => self.wait_for_kernel(cache.drop_overwritten(ino)).await,
            None => Ok(()),
        }
    }

    /// Returns once FUSE shows these bytes as the shim has just changed them.
    pub(crate) async fn drop_pages(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        self.note_unpaged_write(ino, bytes);
        self.drop_overwritten_pages(ino).await
    }

    /// Takes in what mappings through FUSE have changed. Not for a request of the kernel's own.
    pub(crate) async fn collect_pages(&self, ino: Ino, bytes: Range<u64>) -> Result<()> {
        match self.page_cache_of(ino).filter(|cache| cache.usage(ino) == PageUse::Written) {
            Some(cache) => self.wait_for_kernel(cache.collect(ino, bytes)).await,
            None => Ok(()),
        }
    }

    async fn wait_for_kernel(&self, work: LocalBoxFuture<'static, Result<()>>) -> Result<()> {
        let done = timeout(2 * self.settings.deadline, crate::task::finish(work)).await;
        done.unwrap_or_else(|_| Err(Error::io("the kernel does not give up the file's pages")))
    }

    /// This node may not hear of the file's changes, so the kernel must not trust its pages.
    pub(super) fn abandon_page_cache(&self, ino: Ino) {
        drop(self.page_cache_of(ino).map(|cache| cache.invalidate(ino)));
    }

    pub(super) async fn invalidate_page_cache(&self, ino: Ino) {
        if let Some(cache) = self.page_cache_of(ino) {
            _ = timeout(INVALIDATION_PATIENCE, cache.invalidate(ino)).await;
        }
    }
}
