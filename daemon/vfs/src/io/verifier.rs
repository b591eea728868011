//! Verifies what programs get from a backing file on a disk, which may return other bytes than it took.
//!
//! The shim checks its own reads against the shared cache. A block that this node only caches has
//! its checksum nowhere else, and is fetched again once that is lost.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_base::Result;
use mayfly_cluster::in_dataset;
use mayfly_protocol::block_sums::ROW_BYTES;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_server::client::repair;
use mayfly_storage::blocks;
use mayfly_storage::chunks::BlockRange;

use crate::cache::{BlockCache, Cache, CachedInode, publish_sums};

/// The checksums of so many chunks are published at a time, so that a reader seldom has to ask.
const PUBLISHED_CHUNKS: u64 = 8;
const CHUNKS_IN_FLIGHT: usize = 16;

pub(crate) struct Verifier {
    pub(crate) cache: Rc<Cache>,
    pub(crate) blocks: Rc<BlockCache>,
}

impl Verifier {
    /// Not where a program's own mapping changes the bytes.
    fn is_needed(&self, file: &CachedInode) -> bool {
        self.cache.shared.block_sums.is_required() && !self.cache.is_mapped_for_writing(file)
    }

    /// Shows clients the checksums of the chunks that are stored here, from that at `offset` on.
    pub(super) async fn publish_stored(
        &self,
        file: &CachedInode,
        offset: u64,
        is_long: bool,
    ) -> Result<()> {
        let (ino, store, size) = (file.ino, &self.cache.chunks, file.state().flushed_size());
        let count = if is_long { PUBLISHED_CHUNKS } else { 1 } * u64::from(self.is_needed(file));
        let start = offset / CHUNK_BYTES * CHUNK_BYTES;
        for part in blocks::split(start..size.min(start + count * CHUNK_BYTES), CHUNK_BYTES) {
            let chunk = part.start / CHUNK_BYTES;
            if self.cache.is_stored_here(&file.state(), chunk) {
                let sums = match in_dataset(ino) {
                    true => store.datasets.checksums(ino, chunk).await?,
                    false => store.native.checksums(ino, chunk).await?,
                };
                let blocks = part.start / BLOCK_BYTES..part.end.div_ceil(BLOCK_BYTES);
                self.cache.shared.block_sums.publish(ino, blocks, &sums);
            }
        }
        Ok(())
    }

    /// Reads a part of one chunk that the backing file has, or asks its owner if that fails.
    pub(super) async fn read(&self, file: &CachedInode, part: Range<u64>) -> Result<Bytes> {
        if self.cache.is_mapped_for_writing(file) {
            return self.cache.chunks.files.read_shown(file.ino, part).await;
        }
        let range = BlockRange::around(file.ino, &part);
        let bytes = match self.read_sound(file, &range).await {
            Some(bytes) => bytes,
            None => {
                let bytes = self.blocks.fetch(file, &range).await?;
                publish_sums(&self.cache, file, &range, &bytes).await;
                bytes
            }
        };
        Ok(blocks::slice_padded(&bytes, range.bytes().start, &part))
    }

    /// `None` if the blocks have gone meanwhile, cannot be read, or are not known to be right.
    async fn read_sound(&self, file: &CachedInode, range: &BlockRange) -> Option<Bytes> {
        let (ino, shared, generation) =
            (file.ino, self.cache.shared.clone(), file.state().blocks.generation);
        let whole = range.bytes().start..range.bytes().end.min(file.state().flushed_size());
        let bytes = self
            .cache
            .chunks
            .files
            .read_shown(ino, whole.start..whole.end.max(whole.start))
            .await
            .ok()?;
        if file.state().blocks.generation != generation {
            return None;
        } else if !self.is_needed(file) {
            return Some(bytes);
        }
        let length = bytes.len();
        let verify = move || {
            let is_sound = |part: Range<u64>| {
                let row = shared.block_sums.row(ino, part.start);
                row.is_some_and(|row| {
                    row.vouches_for(part.start, &bytes[blocks::place(&part, whole.start)])
                })
            };
            blocks::split(whole.clone(), ROW_BYTES).all(is_sound).then_some(bytes)
        };
        self.cache.rpc.workers().run_on(length, verify).await
    }

    /// Before a range is mapped, after which the kernel reads it unseen: repairs what is stored here,
    /// and marks the cached blocks absent unless all are sound.
    pub(super) async fn prepare_mapping(
        &self,
        file: &CachedInode,
        range: Range<u64>,
    ) -> Result<()> {
        if !self.is_needed(file) {
            return Ok(());
        }
        let parts =
            blocks::split(range.start..range.end.min(file.state().flushed_size()), CHUNK_BYTES);
        let check = |part| self.check(file, BlockRange::around(file.ino, &part));
        stream::iter(parts).map(check).buffer_unordered(CHUNKS_IN_FLIGHT).try_collect().await
    }

    async fn check(&self, file: &CachedInode, range: BlockRange) -> Result<()> {
        if in_dataset(file.ino) && self.cache.is_stored_here(&file.state(), range.chunk) {
            // That loads a corrupt chunk again.
            return self.blocks.fetch(file, &range).await.map(drop);
        } else if self.cache.is_stored_here(&file.state(), range.chunk) {
            return repair(&self.cache.rpc, &range).await;
        }
        let present = self.cache.present(&file.state(), range.chunk).within(range.blocks.clone());
        for blocks in present.runs() {
            if self.read_sound(file, &BlockRange { blocks, ..range }).await.is_none() {
                self.cache.invalidate_blocks(&mut file.state_mut());
                self.cache.publish(file);
                break;
            }
        }
        Ok(())
    }
}
