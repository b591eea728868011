//! Changes to the chunks of a partition at its primary: writes, truncation, deletion and repair.

use std::cmp::Ordering;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{Error, Result, assemble};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Errno, Ino};
use rkyv::{Archive, Deserialize, Serialize};

use super::cached::CachedBlocks;
use super::client::ClientSlot;
use super::drives::Place;
use super::extent::{Content, Extent, Patch};
use super::files::{BackingFiles, FileLock};
use super::run::Run;
use super::stored::StoredChunks;
use super::sums::BlockRange;
use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::device::{BackingFile, Operation};
use crate::metadata::{Batch, CHUNKS_PER_ITEM, Key, MetadataStore, Record, Table};

/// A backing file with this many chunks is freed by the device.
const SLOW_FREE_CHUNKS: usize = 8;

/// Under a file's id: writes with an older truncate sequence are refused.
#[derive(Archive, Serialize, Deserialize)]
struct Fence(u32);

impl Record for Fence {
    const TABLE: Table = Table::Fence;
}

/// For a write or a commit from before the file's truncate sequence.
pub fn fenced() -> Error {
    Error::new(Errno::EAGAIN, "the file was truncated or mapped while its writer was cut off")
}

#[derive(Clone, Copy, Default)]
pub struct Written {
    pub freed_bytes: u64,
    /// A patch has changed a byte that another writer had changed too.
    pub collided: bool,
}

pub struct ChunkWriter {
    metadata: Rc<MetadataStore>,
    files: Rc<BackingFiles>,
    place: Place,
    stored: Rc<StoredChunks>,
    cached: Rc<CachedBlocks>,
    client: ClientSlot,
}

impl ChunkWriter {
    pub(super) fn new(stored: &Rc<StoredChunks>, cached: &Rc<CachedBlocks>) -> ChunkWriter {
        let StoredChunks { metadata, files, client, place, .. } = &**stored;
        assemble!(ChunkWriter { metadata, files, place, stored, cached, client })
    }

    /// Refuses a truncate sequence that is older than the file's newest here. A newer one takes
    /// its place, so that a writer that was cut off cannot overwrite what came after it.
    pub async fn raise_fence(&self, lock: &FileLock, truncate_seq: u32) -> Result<()> {
        let (_, ino) = lock.key();
        let Fence(newest) = self.metadata.fetch(ino.0, 0).await?.unwrap_or(Fence(0));
        match truncate_seq.cmp(&newest) {
            Ordering::Less => Err(fenced()),
            Ordering::Equal => Ok(()),
            Ordering::Greater => {
                self.metadata.commit(Batch::default().put(ino.0, 0, &Fence(truncate_seq)))
            }
        }
    }

    /// Applies a run to the locked file.
    ///
    /// `None` means that it leaves a part of a corrupt block as it is, and has done nothing: a new
    /// checksum must not make that look sound.
    pub async fn write(&self, lock: &FileLock, run: &Run) -> Result<Option<Written>> {
        let (_, ino) = lock.key();
        let range = BlockRange::around(ino, &run.range());
        let _resident = self.stored.page_in(ino, range.chunk).await?;
        self.files.prepare_write(lock, range.chunk).await?;
        if let [extent @ Extent { content: Content::Patch(patch), .. }] = &run.extents[..] {
            return self.write_patch(lock, extent, patch).await;
        }
        let Some(sums) = self.block_sums(&range, run).await? else { return Ok(None) };
        let pair = self.new_pair(ino, run).await;
        self.client.get().storing(ino, pair.as_ref().unwrap_or(&run.range()));
        let hint = pair.map(|pair| Operation::ExpectPair(pair.start));
        let write = self.files.change(lock, hint.into_iter().chain(run.operations()).collect());
        let freed_bytes = self.stored.change(lock, &range, &sums, write).await?;
        if run.is_hole() {
            self.remove_if_unused(ino).await?;
        }
        Ok(Some(Written { freed_bytes, collided: false }))
    }

    /// The pair of chunks that begins with `run`, if it is new and about to be filled. Not under a
    /// writable mapping, where the file's length counts as the program's doing.
    async fn new_pair(&self, ino: Ino, run: &Run) -> Option<Range<u64>> {
        let pair = run.begins_pair.then(|| run.range().start..run.range().start + PAIR_BYTES)?;
        let keys = Table::Chunk.between(ino.0, pair.start / CHUNK_BYTES..pair.end / CHUNK_BYTES);
        (self.metadata.has_any(keys).await == Ok(false)
            && !self.stored.is_mapped(ino)
            && self
                .stored
                .allocator
                .make_space_to_own(self.stored.account.partition, (self.place, ino), PAIR_BYTES)
                .await
                .is_ok())
        .then_some(pair)
    }

    /// A patch is applied to whole blocks that have been verified, which get new checksums.
    async fn write_patch(
        &self,
        lock: &FileLock,
        extent: &Extent,
        patch: &Patch,
    ) -> Result<Option<Written>> {
        let (_, ino) = lock.key();
        let range = BlockRange::around(ino, &extent.range());
        let Some(sound) = self.stored.read_locked(lock, &range).await?.verified() else {
            return Ok(None);
        };
        let mut bytes = Vec::from(sound);
        bytes.resize(range.blocks.len() * BLOCK, 0);
        let place = blocks::place(&extent.range(), range.bytes().start);
        let collided = patch.apply(&mut bytes[place.clone()]);
        let sums: Vec<u32> = bytes.chunks(BLOCK).map(blocks::checksum).collect();
        self.client.get().storing(ino, &extent.range());
        let write = async {
            if self.client.get().is_mapper(ino) {
                let extent = extent.clone();
                return self
                    .files
                    .work_on(lock.key(), move |file| extent.write_to(file).map(drop))
                    .await;
            }
            let patched = Operation::Write(extent.offset, Bytes::from(bytes).slice(place));
            self.files.change(lock, vec![patched]).await
        };
        self.stored.change(lock, &range, &sums, write).await?;
        Ok(Some(Written { freed_bytes: 0, collided }))
    }

    /// The checksums that the blocks of `range` will have. `None` if one that the run covers in part
    /// is corrupt.
    async fn block_sums(&self, range: &BlockRange, run: &Run) -> Result<Option<Vec<u32>>> {
        let (ino, written, mut sums) = (range.ino, run.range(), run.sums.clone());
        let old = self.stored.sums(ino, range.chunk).await?;
        let mapped = self.client.get().is_mapper(ino);
        for block in [range.blocks.start, range.blocks.end - 1].into_iter().take(range.blocks.len())
        {
            let whole = blocks::byte_range(range.chunk, &(block..block + 1));
            let part = whole.start.max(written.start)..whole.end.min(written.end);
            let was_hole = old.get(block) == HOLE && !mapped;
            if part == whole || (was_hole && (part.start == whole.start || run.is_hole())) {
                continue;
            }
            let mut bytes = match was_hole {
                true => vec![0; BLOCK],
                false => self.files.read(self.place, ino, whole.clone()).await?.into(),
            };
            if !mapped && !blocks::matches(&bytes, old.get(block)) {
                return Ok(None);
            }
            run.copy_to(&mut bytes, whole.start);
            // No commit announces a block that only zeros were written to, so it must stay a hole.
            let is_hole =
                run.is_hole() && (old.get(block) == HOLE || blocks::matches(&bytes, HOLE));
            sums[block - range.blocks.start] =
                if is_hole { HOLE } else { blocks::checksum(&bytes) };
        }
        Ok(Some(sums))
    }

    /// Drops what is cached past `size`. The caller writes the zeros that this may return, over the
    /// rest of the last chunk, and then calls [`ChunkWriter::finish_truncate`].
    pub async fn begin_truncate(&self, lock: &FileLock, size: u64) -> Result<Option<Run>> {
        let (_, ino) = lock.key();
        let tail = size..size.next_multiple_of(CHUNK_BYTES);
        let has_tail =
            !tail.is_empty() && !self.stored.data(ino, size / CHUNK_BYTES).await?.is_empty();
        if self.place == Place::Backing {
            self.client.get().truncating(ino, size);
            self.cached.truncate(ino, size);
            // The last block has yet to be verified, before the rest of it is zeroed.
            let kept = if has_tail { size.next_multiple_of(BLOCK_BYTES) } else { size };
            if let Some(twin) = self.files.twin(ino)
                && let cut =
                    self.files.work_on(lock.key(), move |_| Ok(twin.bytes.truncate(kept)?))
                && let Err(error) = cut.await
            {
                tracing::warn!("cannot truncate the twin of inode {ino}: {error}");
            }
        }
        Ok(has_tail.then(|| Run::of(Extent::zeros(tail))))
    }

    pub async fn finish_truncate(&self, lock: &FileLock, size: u64) -> Result<()> {
        let (_, ino) = lock.key();
        // The bytes first: after a kill in between, the inode's owner asks again.
        let is_longer = async || self.files.length(lock).await.map(|length| length > size);
        // A device that fails may have done it all the same.
        if is_longer().await?
            && let Err(error) = self.files.change(lock, vec![Operation::Truncate(size)]).await
            && is_longer().await?
        {
            self.files.uncut.borrow_mut().insert(lock.key());
            return Err(error);
        }
        self.files.uncut.borrow_mut().remove(&lock.key());
        self.stored.delete_from(lock, size.div_ceil(CHUNK_BYTES)).await?;
        self.remove_if_unused(ino).await
    }

    /// What has to be resident for [`ChunkWriter::discard`].
    pub fn first_keys(ino: Ino) -> [Range<Key>; 2] {
        [Table::Fence.at(ino.0, 0), Table::Chunk.between(ino.0, 0..CHUNKS_PER_ITEM as u64)]
    }

    /// Frees all that this node has of a deleted file. It commits `batch` at once, with the deletion
    /// of the first [`CHUNKS_PER_ITEM`] chunks.
    pub async fn discard(&self, ino: Ino, batch: Batch) -> Result<()> {
        let ([fence, chunks], metadata) = (ChunkWriter::first_keys(ino), &self.metadata);
        let count = self.stored.delete(metadata.delete_range(batch, fence.clone())?, chunks)?;
        self.client.get().deleted(ino);
        // The writes that came before may store more.
        let lock = self.files.lock(self.place, ino).await;
        metadata.commit(metadata.delete_range(Batch::default(), fence)?)?;
        let is_large = count + self.stored.delete_from(&lock, 0).await? >= SLOW_FREE_CHUNKS;
        match is_large {
            true => self.files.remove_large(self.place, ino).await,
            false => self.files.remove(self.place, ino).await,
        }
        Ok(())
    }

    /// Removes a backing file in which nothing is stored any more, which no deletion would look for.
    async fn remove_if_unused(&self, ino: Ino) -> Result<()> {
        let is_held = || self.client.get().holds(ino);
        if !is_held() && !self.stored.has_any(ino).await? && !is_held() {
            self.files.remove(self.place, ino).await;
        }
        Ok(())
    }

    /// Makes a chunk sound whose mapper could not commit what had been stored to it. Those stores
    /// stay, unless they are in a hole: the inode's owner does not know that this node has bytes there.
    pub async fn reconcile(&self, lock: &FileLock, chunk: u64) -> Result<()> {
        let (_, ino) = lock.key();
        let data = self.stored.data(ino, chunk).await?;
        let punch = move |file: &BackingFile| {
            let mut holes = BlockSet::ALL.without(data).runs();
            Ok(holes.try_for_each(|blocks| file.punch(blocks::byte_range(chunk, &blocks)))?)
        };
        self.files.work_on(lock.key(), punch).await?;
        // The holes too, in which a follower may have got some of the stores.
        self.stored.recompute_sums(lock, &BlockRange::whole(ino, chunk)).await
    }

    /// Takes from `copy` each block that is corrupt here and matches its checksum there.
    pub async fn repair(&self, lock: &FileLock, range: &BlockRange, copy: &[u8]) -> Result<()> {
        let content = self.stored.read_locked(lock, range).await?;
        let (ino, length) = (range.ino, self.files.length(lock).await?);
        for index in content.mismatches().runs().flatten() {
            let good = copy.chunks(BLOCK).nth(index).unwrap_or(&[0; BLOCK]);
            if blocks::matches(good, content.sums[index]) {
                let offset = range.first_bytes(index).end;
                // The backing file must not outgrow the file for the sake of a last block's padding.
                let used = good.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                let kept = used.max(length.saturating_sub(offset).min(BLOCK_BYTES) as usize);
                let write = Operation::Write(offset, Bytes::copy_from_slice(&good[..kept]));
                self.files.change(lock, vec![write]).await?;
                tracing::warn!(
                    "repaired the block at {offset} of inode {ino} from its second copy"
                );
            }
        }
        Ok(())
    }
}
