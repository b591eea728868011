//! Fetching other nodes' blocks, and keeping them in the backing file.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{Counter, KeyedLock, Result, task};
use mayfly_cluster::in_dataset;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Ino, Partition};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Blocks, Stub};
use mayfly_server::client;
use mayfly_storage::blocks::{self, BlockSet};
use mayfly_storage::chunks::{
    BlockRange, Checksummed, ChunkStore, Content, Extent, FileLock, Place,
};

use super::inode::{CachedInode, State};
use super::table::Cache;
use crate::datasets::Datasets;

/// It does not refer to the cache, in which streams keep it.
#[derive(Clone)]
pub(crate) struct Fetcher {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) datasets: Rc<Datasets>,
}

impl Fetcher {
    /// A range's bytes, verified, without the holes at their end.
    async fn fetch(&self, whence: Whence, range: &BlockRange) -> Result<Bytes> {
        match whence {
            _ if in_dataset(range.ino) => self.datasets.source()?.fetch(range.clone()).await,
            Whence::Owner(owner) => client::fetch(&self.rpc, owner, range).await,
            Whence::Source(stub) => Box::pin(client::fetch_stub(&self.rpc, *stub, range)).await,
        }
    }
}

/// Where a chunk's bytes are.
enum Whence {
    Owner(Partition),
    Source(Box<Stub>),
}

pub(crate) struct BlockCache {
    pub(crate) cache: Rc<Cache>,
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) fetcher: Fetcher,
    /// Held while a chunk is fetched into a backing file.
    pub(crate) fills: KeyedLock<(Ino, u64)>,
    /// File data from other daemons, for this node's programs.
    pub(crate) fetched_bytes: Counter,
}

impl BlockCache {
    /// A range's bytes from their owner, verified, without the holes at their end.
    pub(crate) async fn fetch(&self, file: &CachedInode, range: &BlockRange) -> Result<Bytes> {
        self.fetcher.fetch(self.whence(file, range.chunk), range).await
    }

    fn whence(&self, file: &CachedInode, chunk: u64) -> Whence {
        let state = file.state();
        let owner = || Whence::Owner(self.cache.owner_of(&state, chunk));
        state.inode.stub.clone().map_or_else(owner, Whence::Source)
    }

    pub(crate) fn begin_stream(&self, file: &CachedInode, chunk: u64) {
        let (ino, whence, fetcher) = (file.ino, self.whence(file, chunk), self.fetcher.clone());
        self.cache.background.wake();
        self.cache.streams.begin(ino, chunk, async move {
            fetcher.fetch(whence, &BlockRange::whole(ino, chunk)).await
        });
    }

    /// Counts bytes of a chunk that were fetched for a program, without a last block's padding.
    pub(crate) fn count_fetched(&self, file: &CachedInode, start: u64, bytes: u64) {
        if !self.cache.rpc.is_local(self.cache.owner_of(&file.state(), start / CHUNK_BYTES)) {
            self.fetched_bytes.add(bytes.min(file.attr().size.saturating_sub(start)));
        }
    }

    /// Fetches what the backing file lacks of `part`, which lies within one chunk.
    ///
    /// Fails with `ENOSPC` if there is no space. A recall can outdate the bytes at any time, so the
    /// caller checks what is present.
    pub(crate) async fn fill(&self, file: &CachedInode, part: Range<u64>) -> Result<()> {
        let chunk = part.start / CHUNK_BYTES;
        let _lock = self.fills.lock((file.ino, chunk)).await;
        let _traffic = file.traffic.read().await;
        let missing = self.cache.missing(file, &part);
        let (Some(first), Some(last)) = (missing.runs().next(), missing.runs().last()) else {
            return Ok(());
        };
        let range = BlockRange { ino: file.ino, chunk, blocks: first.start..last.end };
        let invalidations = file.state().blocks.invalidations;
        let bytes = self.fetch(file, &range).await?;
        self.count_fetched(file, range.bytes().start, bytes.len() as u64);
        let Some(file) = self.cache.get(file.ino) else { return Ok(()) };
        // If this is dropped, a write may overtake the bytes while the device still has them.
        let (cache, waiter) = (self.cache.clone(), Rc::new(()));
        let waiting = Rc::downgrade(&waiter);
        task::finish(Box::pin(async move {
            let is_current =
                || waiting.strong_count() > 0 && file.state().blocks.invalidations == invalidations;
            keep(&cache, &file, (&range, &bytes), is_current).await
        }))
        .await
    }

    /// Keeps the bytes that came with a file's first description, if they are sound and fit.
    pub(super) fn keep_small_file(&self, file: &Rc<CachedInode>, blocks: Blocks) {
        if let Some(range) =
            BlockRange::of_small_file(&file.attr()).filter(|_| file.state().hold.fresh)
            && let Some(bytes) = blocks.unverified().verified()
            && let Some(lock) = self.fills.try_lock((file.ino, 0))
        {
            self.count_fetched(file, 0, bytes.len() as u64);
            let (cache, file) = (self.cache.clone(), file.clone());
            task::start(async move {
                let (_lock, Ok(_traffic)) = (lock, file.traffic.try_read()) else { return };
                let invalidations = file.state().blocks.invalidations;
                let is_current = || file.state().blocks.invalidations == invalidations;
                _ = keep(&cache, &file, (&range, &bytes), is_current).await;
            });
        }
    }

    /// Waits until the device is not changing the backing file, and keeps it so.
    pub(crate) async fn hold_still(&self, file: &CachedInode) -> FileLock {
        self.chunks.files.share(Place::Backing, file.ino).await
    }

    /// Lets the backing file reach the file's size, and notes whether it is complete.
    pub(crate) async fn fit_backing_file(
        &self,
        file: &CachedInode,
        _still: &FileLock,
    ) -> Result<()> {
        let size = file.state().flushed_size();
        if file.state().blocks.complete_size == Some(size) {
            return Ok(());
        }
        let length = self.chunks.files.extend(file.ino, size).await?;
        let mut state = file.state_mut();
        let (last_chunk, last_blocks) = blocks::locate(&(size / CHUNK_BYTES * CHUNK_BYTES..size));
        while state.blocks.complete_chunks < last_chunk
            && self.cache.present(&state, state.blocks.complete_chunks) == BlockSet::ALL
        {
            state.blocks.complete_chunks += 1;
        }
        let whole = state.blocks.complete_chunks >= last_chunk
            && BlockSet::of(last_blocks).without(self.cache.present(&state, last_chunk)).is_empty();
        state.blocks.complete_size =
            (whole && length <= size && size == state.flushed_size()).then_some(size);
        if let Some(mapping) = state.mapping_mut() {
            mapping.length = mapping.length.max(size);
        }
        Ok(())
    }

    /// Shows writes that their owners have taken in the blocks of the backing file that are present.
    pub(crate) async fn write_through(&self, file: &CachedInode, extents: &[Extent]) -> Result<()> {
        if !self.chunks.cached.has_any(file.ino) && !file.is_pinned() {
            return Ok(());
        }
        let lock = self.chunks.files.lock(Place::Backing, file.ino).await;
        if let Some(mapping) = file.state_mut().mapping_mut() {
            extents.iter().for_each(|extent| mapping.note_written(extent));
        }
        let parts = extents.iter().flat_map(|it| self.parts_to_show(&file.state(), it)).collect();
        let collided = self.chunks.cached.show(&lock, parts).await?;
        file.state_mut().writes.collided |= collided;
        let grows = |it: &&Extent| !matches!(it.content, Content::Mapped(_) | Content::Zeros(_));
        let end = extents.iter().filter(grows).map(|extent| extent.range().end).max();
        if let Some(end) = end.filter(|_| file.is_mapper()) {
            // Only as far as the backing file has grown: the rest would pass for a truncation.
            let length = self.chunks.files.length(&lock).await?.min(end);
            if let Some(mapping) = file.state_mut().mapping_mut() {
                mapping.length = mapping.length.max(length);
            }
        }
        Ok(())
    }

    /// It withdraws their checksums.
    fn parts_to_show(&self, state: &State, extent: &Extent) -> Vec<Extent> {
        let (ino, mut parts) = (state.inode.attr.ino, Vec::new());
        for part in extent.split(CHUNK_BYTES) {
            let chunk = part.offset / CHUNK_BYTES;
            if !self.cache.is_stored_here(state, chunk) {
                self.cache.shared.block_sums.withdraw(ino, &part.range());
                parts.extend(self.chunks.cached.parts_to_show(
                    ino,
                    &part,
                    state.mapped_blocks(chunk),
                ));
            }
        }
        parts
    }
}

/// Shows clients the checksums of fetched bytes, as far as the file goes.
pub(crate) async fn publish_sums(
    cache: &Cache,
    file: &CachedInode,
    range: &BlockRange,
    bytes: &Bytes,
) {
    if cache.shared.block_sums.is_required() {
        let Range { start, end } = range.bytes();
        let length = file.state().flushed_size().saturating_sub(start).min(bytes.len() as u64);
        let sums = Checksummed::of(cache.rpc.workers(), bytes.slice(..length as usize)).await.sums;
        cache.shared.block_sums.publish(file.ino, start / BLOCK_BYTES..end / BLOCK_BYTES, &sums);
    }
}

/// Puts fetched bytes into the backing file. It must be awaited to its end.
async fn keep(
    cache: &Cache,
    file: &CachedInode,
    content: (&BlockRange, &Bytes),
    is_current: impl Fn() -> bool,
) -> Result<()> {
    publish_sums(cache, file, content.0, content.1).await;
    let (lock, chunk) = (cache.chunks.files.lock(Place::Backing, file.ino).await, content.0.chunk);
    // Fetching a dataset's chunk may have stored it here.
    if in_dataset(file.ino) && cache.chunks.datasets.has(file.ino, chunk).await? {
        return Ok(());
    }
    // A stub may have been loaded since, and its chunks here have been written.
    let is_trusted = |state: &State| state.hold.fresh && cache.rpc.has_lease(file.ino.partition());
    if file.state().inode.stub.is_some() && !is_trusted(&file.state()) {
        return Ok(());
    }
    if !is_current() || cache.is_stored_here(&file.state(), chunk) {
        return Ok(());
    }
    let (size, mapped) = (file.state().flushed_size(), file.state().mapped_blocks(chunk));
    cache.chunks.cached.fill(&lock, content, size, mapped, is_current).await
}
