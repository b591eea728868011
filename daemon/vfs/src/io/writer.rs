//! Writes, appends and commits, as fronts and staging ask for them.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use mayfly_base::{Error, Result, ThreadPool, ensure};
use mayfly_protocol::limits::FILE_BYTES_MAX;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Router, Rpc, expelled};
use mayfly_server::api::{Append, Committed, WriteBatch};
use mayfly_server::client::Ops;
use mayfly_storage::chunks::{Content, Extent};
use mayfly_storage::metadata::{Batch, Op};

use super::flusher::Flusher;
use super::mappings::Mappings;
use super::refresher::Refresher;
use super::sender::WriteMapped;
use crate::buffers::Buffers;
use crate::cache::{Cache, CachedInode, FLUSH_BYTES, Holds, Origin, WriteQueue};

/// A writer whose bytes lie in this process waits while a file, or the node, has this much queued.
const BUFFERED_BYTES_PER_FILE_MAX: u64 = 8 << 20;
const BUFFERED_BYTES_MAX: u64 = 64 << 20;

pub struct Writer {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) flusher: Rc<Flusher>,
    pub(crate) refresher: Rc<Refresher>,
    pub(crate) mappings: Rc<Mappings>,
    pub(crate) buffers: Rc<Buffers>,
}

impl Writer {
    pub(crate) fn serve(self, router: &Router) -> Rc<Writer> {
        let this = Rc::new(self);
        router.add(&this, async |this, call, _| this.write_as_mapper(call).await);
        this
    }

    /// Queues a write, and never waits. It shows on this node at once.
    pub fn queue(&self, ino: Ino, extent: Extent, origin: Origin) {
        self.flusher.queue(ino, extent, origin);
    }

    /// Writes behind the caller, which waits only if too much is queued.
    pub async fn write(&self, ino: Ino, offset: u64, bytes: Bytes) -> Result<()> {
        self.write_extent(ino, Extent::data(offset, bytes)).await
    }

    /// As [`Writer::write`], for what a mapping has changed in the kernel's page cache.
    pub async fn write_mapped(&self, ino: Ino, offset: u64, content: Content) -> Result<()> {
        self.holds.entry(ino).state_mut().writes.mapped_stores = true;
        self.write_extent(ino, Extent { offset, content }).await
    }

    async fn write_extent(&self, ino: Ino, extent: Extent) -> Result<()> {
        ensure(extent.offset.saturating_add(extent.byte_count()) <= FILE_BYTES_MAX, Errno::EFBIG)?;
        let file = self.holds.entry(ino);
        self.check(ino)?;
        extent.split(FLUSH_BYTES).for_each(|part| self.flusher.queue(ino, part, Origin::Daemon));
        let crowded = file.state().writes.queued_bytes > BUFFERED_BYTES_PER_FILE_MAX
            || self.flusher.buffered_bytes.get() > BUFFERED_BYTES_MAX;
        if crowded || file.is_pinned() { self.settle(&file).await } else { Ok(()) }
    }

    pub(crate) fn with_queue<T>(
        &self,
        ino: Ino,
        visit: impl FnOnce(&mut WriteQueue) -> T,
    ) -> Option<T> {
        self.cache.get(ino).map(|file| visit(&mut file.state_mut().writes))
    }

    /// Gives the writes that are queued this time, which spares a copy a change of attributes.
    pub fn date_queued(&self, ino: Ino, mtime_ns: i64) {
        self.with_queue(ino, |writes| {
            writes.queued.as_mut().map(|queued| queued.written_ns = mtime_ns)
        });
    }

    /// Whether this node has writes to the file that are not committed.
    pub fn is_dirty(&self, ino: Ino) -> bool {
        self.with_queue(ino, |writes| writes.is_dirty()).unwrap_or(false)
    }

    /// Fails if one of this node's writes to the file was lost.
    pub fn check(&self, ino: Ino) -> Result<()> {
        self.with_queue(ino, |writes| writes.error.clone()).flatten().map_or(Ok(()), Err)
    }

    /// Fails if the file is being used as memory that is shared with another node or front. That
    /// lasts until every program here has closed it.
    pub fn check_no_collision(&self, ino: Ino) -> Result<()> {
        if self.with_queue(ino, |writes| writes.collided) == Some(true) {
            let cause = format!(
                "mappings on two nodes or fronts have changed the same byte of inode {ino} with \
                 no commit in between, and one of the changes is lost"
            );
            return Err(Error::new(Errno::EBUSY, cause));
        }
        Ok(())
    }

    /// Whether a mapping is left from before this node was out. It hides what others have written.
    pub(crate) fn has_outlived_mapping(&self, file: &CachedInode) -> bool {
        self.cache.is_mapped_for_writing(file) && file.state().writes.error == Some(expelled())
    }

    /// Lets writing begin anew after a failure: when every writer has gone, or when the file has
    /// been `truncated` to a size that no lost write lies below.
    pub(crate) async fn clear_error(&self, file: &CachedInode, truncated: Option<u64>) {
        let failed = file.state().writes.error.is_some() || file.state().writes.collided;
        let is_mended =
            |size| file.state().writes.lost.iter().all(|it| it.end == 0 || it.start >= size);
        let is_unused = async || {
            !self.cache.is_open(file).await
                && !self.has_outlived_mapping(file)
                && !file.state().writes.is_relaying()
        };
        if failed && (truncated.is_some_and(is_mended) || truncated.is_none() && is_unused().await)
        {
            // A mapping may have hidden changes, or made some that went nowhere.
            self.cache.invalidate_blocks(&mut file.state_mut());
            self.with_queue(file.ino, |writes| {
                (writes.error, writes.lost, writes.collided) = (None, Vec::new(), false);
            });
            self.cache.forget_failure(file.ino);
            _ = self.cache.metadata.journal().catch_up().await;
        }
    }

    /// Flushes what is queued, and shows it in this node's mappings.
    async fn settle(&self, file: &Rc<CachedInode>) -> Result<()> {
        self.flusher.flush(file).await?;
        self.check(file.ino)?;
        self.refresher.refresh_pins(file).await
    }

    /// Reports a lost write, and shows the shim's writes wherever programs read without asking.
    pub async fn settle_pinned(&self, ino: Ino) -> Result<()> {
        self.cache.fronts.drop_overwritten_pages(ino).await?;
        match self.cache.get(ino).filter(|file| file.is_pinned()) {
            Some(file) => self.settle(&file).await,
            None => self.check(ino),
        }
    }

    /// Returns once the file's oldest write that is queued or in flight has been flushed.
    pub async fn flush_oldest(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.cache.get(ino) else { return Ok(()) };
        let progress = file.progress.notified();
        let flush = async {
            // A flush that has begun to wait for its turn cannot be called off.
            drop(file.flushing.lock().await);
            self.flusher.flush(&file).await
        };
        tokio::select! {
            biased;
            flushed = flush => flushed,
            () = progress => Ok(()),
        }
    }

    /// Returns once the chunk owners have what is queued now.
    pub async fn flush(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.cache.get(ino) else { return Ok(()) };
        self.flusher.flush(&file).await
    }

    /// Returns once every node sees this node's writes to the file.
    pub async fn commit(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.cache.get(ino) else { return Ok(()) };
        self.mappings.scan(&file).await?;
        self.flusher.commit(&file).await?;
        self.check(ino)
    }

    /// As `fsync`.
    pub async fn sync(&self, ino: Ino) -> Result<()> {
        self.commit(ino).await?;
        self.with_queue(ino, |writes| writes.synced = self.rpc.clock().tick());
        Ok(())
    }

    /// Commits every file that has been written on this node.
    pub async fn commit_all(&self) -> Result<()> {
        self.cache.fronts.take_posted_writes();
        join_all(self.cache.busy_inodes().into_iter().map(|ino| self.commit(ino)))
            .await
            .into_iter()
            .collect()
    }

    /// Appends atomically, and commits. Returns the end of the bytes.
    pub async fn append(&self, ino: Ino, bytes: Bytes) -> Result<u64> {
        let op = self.ops.begin();
        self.append_once(*op, ino, bytes).await
    }

    /// As [`Writer::append`], for a caller that may repeat it after this daemon has restarted.
    pub async fn append_once(&self, op: Op, ino: Ino, bytes: Bytes) -> Result<u64> {
        let file = self.holds.entry(ino);
        self.flusher.commit(&file).await?;
        self.check(ino)?;
        let digest = xxhash_rust::xxh3::xxh3_64(&bytes);
        let append = async || {
            let call = Append { op, ino, digest, bytes: Bulk::of(bytes.clone()) };
            self.rpc.call(ino.partition(), call).await
        };
        let (Committed { inode, exposed }, end) = self.buffers.with_space(append).await?;
        if let Some(end) = end {
            self.refresher.refresh_exposed(&file, exposed).await;
            return Ok(end);
        }
        let end = bytes.len() as u64;
        let batch = WriteBatch::remote(self.rpc.workers(), &[Extent::data(0, bytes.clone())]).await;
        let call = WriteMapped { ino, batch, end, commit: true, append: Some(op) };
        match self.rpc.call_unless_lost(inode.mapper.ok_or(Errno::EIO)?, call).await? {
            Some((end, _)) => Ok(end),
            None if self.holds.revalidate(ino).await?.attr().size == inode.attr.size => {
                Box::pin(self.append_once(op, ino, bytes)).await
            }
            None => Err(Error::io("the node that had mapped the file was lost during an append")),
        }
    }

    async fn write_as_mapper(
        &self,
        WriteMapped { ino, batch, end, commit, append }: WriteMapped,
    ) -> Result<(u64, Vec<Rank>)> {
        let tenure = self.rpc.roster().tenure();
        // Not on the workers, where a later call could overtake it.
        let extents = batch.unpack(&ThreadPool::default()).await?;
        let extents = Vec::from_iter(extents.into_iter().map(|(extent, _)| extent));
        let file = self.holds.current(ino).await?;
        let (lock, mapper) = (self.mappings.locks.lock(ino).await, &self.mappings.mapper);
        let mut base = 0;
        if let Some(op) = append {
            if let Some(end) = self.cache.metadata.saved_reply(op)? {
                return Ok((end, Vec::new()));
            }
            if !file.is_mapper() {
                mapper.resign(&file).await?;
                drop(lock);
                let bytes: Vec<Bytes> = extents.iter().filter_map(Extent::bytes).cloned().collect();
                return Ok((self.append_once(op, ino, bytes.concat().into()).await?, Vec::new()));
            }
            mapper.follow_length(&file).await?;
            base = file.attr().size;
        }
        if self.rpc.roster().tenure() != tenure {
            return Err(expelled());
        }
        let _relay = file.state().writes.relays.clone();
        file.state_mut().writes.behind_page_cache = true;
        for extent in extents.into_iter().chain([Extent::zeros(end..end)]) {
            self.flusher.queue(
                ino,
                Extent { offset: base + extent.offset, ..extent },
                Origin::Daemon,
            );
        }
        if let Some(op) = append {
            self.flusher.commit(&file).await?;
            self.check(ino)?;
            self.cache.metadata.commit(Batch::default().save_reply(op, base + end))?;
        } else {
            // A mapping that has just ended may send these on to the next mapper.
            drop(lock);
            self.flusher.flush(&file).await?;
            if commit {
                self.flusher.commit_without_refresh(&file).await?;
            }
            self.check(ino)?;
        }
        // Another commit may have taken the bytes, or they may have gone on to the next mapper.
        let writes = &file.state().writes;
        Ok((
            base + end,
            writes
                .last_exposed
                .iter()
                .chain(writes.unrefreshed.iter().flatten())
                .copied()
                .collect(),
        ))
    }
}
