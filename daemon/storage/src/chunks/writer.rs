//! Changes to the chunks that this node owns: writes, truncation, deletion and repair.

use std::cmp::Ordering;
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::{Error, Result};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Errno, Ino};
use rkyv::{Archive, Deserialize, Serialize};

use super::cached::CachedBlocks;
use super::client::ClientSlot;
use super::extent::{Content, Extent, Patch};
use super::files::BackingFiles;
use super::stored::StoredChunks;
use super::sums::{BlockRange, Checksummed, Sums};
use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::device::BackingFile;
use crate::metadata::{Batch, MetadataStore, Record, Side, Table};

/// A backing file with this many chunks is freed on another thread.
const SLOW_FREE_CHUNKS: usize = 8;

/// Under a file's id: writes with an older truncate sequence are refused.
#[derive(Archive, Serialize, Deserialize)]
struct Fence(u32);

impl Record for Fence {
    const TABLE: Table = Table::Fence;
}

/// For a write or a commit from before the file's truncate sequence.
pub fn fenced() -> Error {
    Error::new(Errno::EAGAIN, "the file was truncated while its writer was cut off")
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
    stored: Rc<StoredChunks>,
    cached: Rc<CachedBlocks>,
    client: ClientSlot,
}

impl ChunkWriter {
    pub(super) fn new(
        metadata: &Rc<MetadataStore>,
        files: &Rc<BackingFiles>,
        stored: &Rc<StoredChunks>,
        cached: &Rc<CachedBlocks>,
        client: &ClientSlot,
    ) -> ChunkWriter {
        let (metadata, files) = (metadata.clone(), files.clone());
        ChunkWriter {
            metadata,
            files,
            stored: stored.clone(),
            cached: cached.clone(),
            client: client.clone(),
        }
    }

    /// Refuses a truncate sequence that is older than the file's newest here. A newer one takes
    /// its place, so that a writer that was cut off cannot overwrite what came after it.
    pub fn raise_fence(&self, ino: Ino, truncate_seq: u32) -> Result<()> {
        let Fence(newest) = self.metadata.get(Side::Own, ino.0, 0)?.unwrap_or(Fence(0));
        match truncate_seq.cmp(&newest) {
            Ordering::Less => Err(fenced()),
            Ordering::Equal => Ok(()),
            Ordering::Greater => {
                self.metadata.commit(Batch::default().put(ino.0, 0, &Fence(truncate_seq)))
            }
        }
    }

    /// Tells the device if the first of `extents`, which are about to be written, fill a new pair
    /// of chunks. Not under a writable mapping, where the file's length counts as the program's doing.
    pub fn expect<'a>(
        &self,
        ino: Ino,
        extents: impl IntoIterator<Item = &'a Extent>,
    ) -> Result<()> {
        let Some(pair) = filled_pair(extents) else { return Ok(()) };
        let is_new =
            |chunk| self.stored.data(Side::Own, ino, chunk).is_ok_and(|data| data.is_empty());
        if (pair.start / CHUNK_BYTES..pair.end / CHUNK_BYTES).all(is_new)
            && !self.stored.is_mapped_for_writing(ino)
            && self.stored.allocator.make_space_to_own(PAIR_BYTES).is_ok()
        {
            self.client.get().storing(ino, &pair);
            self.files.open(ino)?.expect_pair(pair.start);
        }
        Ok(())
    }

    /// Applies an extent that lies within one chunk, whose fragments' checksums may be known.
    ///
    /// `None` means that it leaves a part of a corrupt block as it is, and has done nothing: a new
    /// checksum must not make that look sound.
    pub fn write(
        &self,
        ino: Ino,
        extent: &Extent,
        fragment_sums: Option<&[u32]>,
    ) -> Result<Option<Written>> {
        if let Content::Patch(patch) = &extent.content {
            return self.write_patch(ino, extent, patch);
        }
        let range = BlockRange::around(ino, &extent.range());
        let mut sums = fragment_sums.map_or_else(|| extent.fragment_sums(), Vec::from);
        let old = self.stored.sums(Side::Own, ino, range.chunk)?;
        if !self.merge_edges(&range, extent, &old, &mut sums)? {
            return Ok(None);
        }
        self.client.get().storing(ino, &extent.range());
        let write = |file: &BackingFile| match &extent.content {
            Content::Data(bytes) => self.files.write(ino, extent.offset, bytes),
            Content::Zeros(_) => self.files.punch(ino, extent.range()),
            _ => extent.write_to(file).map(drop),
        };
        let freed_bytes = self.stored.change(Side::Own, &range, old, &sums, write)?;
        if extent.bytes().is_none() {
            self.remove_if_unused(ino)?;
        }
        Ok(Some(Written { freed_bytes, collided: false }))
    }

    /// A patch is applied to whole blocks that have been verified, which get new checksums.
    fn write_patch(&self, ino: Ino, extent: &Extent, patch: &Patch) -> Result<Option<Written>> {
        let range = BlockRange::around(ino, &extent.range());
        let Some(sound) = self.stored.read(Side::Own, &range)?.verified() else { return Ok(None) };
        let mut bytes = Vec::from(sound);
        bytes.resize(range.blocks.len() * BLOCK, 0);
        let place = blocks::place(&extent.range(), range.bytes().start);
        let collided = patch.apply(&mut bytes[place.clone()]);
        let sums: Vec<u32> = bytes.chunks(BLOCK).map(blocks::checksum).collect();
        let client = self.client.get();
        client.storing(ino, &extent.range());
        let write = |file: &BackingFile| match client.is_mapper(ino) {
            true => extent.write_to(file).map(drop),
            false => self.files.write(ino, extent.offset, &bytes[place]),
        };
        let old = self.stored.sums(Side::Own, ino, range.chunk)?;
        self.stored.change(Side::Own, &range, old, &sums, write)?;
        Ok(Some(Written { freed_bytes: 0, collided }))
    }

    /// Turns the checksums of the blocks that `extent` covers in part into those of whole blocks.
    /// Returns false if what they held is corrupt.
    fn merge_edges(
        &self,
        range: &BlockRange,
        extent: &Extent,
        old: &Sums,
        sums: &mut [u32],
    ) -> Result<bool> {
        let (written, mapped) = (extent.range(), self.client.get().is_mapper(range.ino));
        for block in [range.blocks.start, range.blocks.end - 1].into_iter().take(range.blocks.len())
        {
            let whole = blocks::byte_range(range.chunk, &(block..block + 1));
            let part = whole.start.max(written.start)..whole.end.min(written.end);
            let was_hole = old.get(block) == HOLE && !mapped;
            if part == whole
                || (was_hole && (part.start == whole.start || extent.bytes().is_none()))
            {
                continue;
            }
            let mut bytes = if was_hole {
                vec![0; BLOCK]
            } else {
                self.files.read(Side::Own, range.ino, whole.clone())?
            };
            if !mapped && !blocks::matches(&bytes, old.get(block)) {
                return Ok(false);
            }
            let place = &mut bytes[blocks::place(&part, whole.start)];
            match extent.part(&part).bytes() {
                Some(new) => place.copy_from_slice(new),
                None => place.fill(0),
            }
            // No commit announces a block that only zeros were written to, so it must stay a hole.
            let is_hole = extent.bytes().is_none()
                && (old.get(block) == HOLE || blocks::matches(&bytes, HOLE));
            sums[block - range.blocks.start] =
                if is_hole { HOLE } else { blocks::checksum(&bytes) };
        }
        Ok(true)
    }

    /// Drops what is cached past `size`. The caller writes the zeros that this may return, over the
    /// rest of the last chunk, and then calls [`ChunkWriter::finish_truncate`].
    pub fn begin_truncate(&self, ino: Ino, size: u64) -> Result<Option<Extent>> {
        self.client.get().truncating(ino, size);
        self.cached.truncate(ino, size);
        let tail = size..size.next_multiple_of(CHUNK_BYTES);
        let has_tail =
            !tail.is_empty() && !self.stored.data(Side::Own, ino, size / CHUNK_BYTES)?.is_empty();
        // The last block has yet to be verified, before the rest of it is zeroed.
        let kept = if has_tail { size.next_multiple_of(BLOCK_BYTES) } else { size };
        if let Some(Err(error)) = self.files.twin(ino).map(|twin| twin.bytes.truncate(kept)) {
            tracing::warn!("cannot truncate the twin of inode {ino}: {error}");
        }
        Ok(has_tail.then(|| Extent::zeros(tail)))
    }

    pub fn finish_truncate(&self, ino: Ino, size: u64) -> Result<()> {
        // The bytes first: after a kill in between, the inode's owner asks again.
        if let Some(file) = self.files.find(Side::Own, ino)? {
            file.truncate(size)?;
        }
        self.stored.delete_from(Batch::default(), ino, size.div_ceil(CHUNK_BYTES))?;
        self.remove_if_unused(ino)
    }

    /// Frees all that this node has of a deleted file, and commits `batch` with that.
    pub async fn discard(&self, ino: Ino, batch: Batch) -> Result<()> {
        let batch = self.metadata.delete_under(batch, Table::Fence, ino.0)?;
        let is_large = self.stored.delete_from(batch, ino, 0)? >= SLOW_FREE_CHUNKS;
        self.client.get().deleted(ino);
        let last_use = if is_large { self.files.find(Side::Own, ino)? } else { None };
        self.files.remove(Side::Own, ino);
        if let Some(file) = last_use.and_then(Rc::into_inner).map(|backing| backing.file) {
            _ = tokio::task::spawn_blocking(move || drop(file)).await;
        }
        Ok(())
    }

    /// Removes a backing file in which nothing is stored any more, which no deletion would look for.
    fn remove_if_unused(&self, ino: Ino) -> Result<()> {
        if !self.client.get().holds(ino) && !self.stored.has_any(Side::Own, ino)? {
            self.files.remove(Side::Own, ino);
        }
        Ok(())
    }

    /// Makes a chunk sound whose mapper could not commit what had been stored to it. Those stores
    /// stay, unless they are in a hole: the inode's owner does not know that this node has bytes there.
    pub fn reconcile(&self, ino: Ino, chunk: u64) -> Result<()> {
        let Some(file) = self.files.find(Side::Own, ino)? else { return Ok(()) };
        let data = self.stored.data(Side::Own, ino, chunk)?;
        for blocks in BlockSet::ALL.without(data).runs() {
            file.punch(blocks::byte_range(chunk, &blocks))?;
        }
        data.runs().try_for_each(|blocks| {
            self.stored.recompute_sums(Side::Own, &BlockRange { ino, chunk, blocks })
        })
    }

    /// Takes from `copy` each block that is corrupt here and matches its checksum there.
    pub fn repair(&self, range: &BlockRange, copy: &[u8]) -> Result<()> {
        let Checksummed { sums, bytes } = self.stored.read(Side::Own, range)?;
        let length = self.files.open(range.ino)?.length()?;
        for (index, (block, sum)) in bytes.chunks(BLOCK).zip(sums).enumerate() {
            let good = copy.chunks(BLOCK).nth(index).unwrap_or(&[0; BLOCK]);
            if !blocks::matches(block, sum) && blocks::matches(good, sum) {
                let (ino, offset) = (range.ino, range.first_bytes(index).end);
                // The backing file must not outgrow the file for the sake of a last block's padding.
                let used = good.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                let kept = used.max(length.saturating_sub(offset).min(BLOCK_BYTES) as usize);
                self.files.write(ino, offset, &good[..kept])?;
                tracing::warn!(
                    "repaired the block at {offset} of inode {ino} from its second copy"
                );
            }
        }
        Ok(())
    }
}

/// The pair of chunks that the first of `extents` fill, one after the other, if they do.
fn filled_pair<'a>(extents: impl IntoIterator<Item = &'a Extent>) -> Option<Range<u64>> {
    let mut ranges = extents.into_iter().map_while(|extent| extent.bytes().map(|_| extent.range()));
    let mut filled = ranges.next().filter(|first| first.start.is_multiple_of(PAIR_BYTES))?;
    while filled.end - filled.start < PAIR_BYTES {
        filled.end = ranges.next().filter(|next| next.start == filled.end)?.end;
    }
    Some(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_without_a_gap_fill_a_pair() {
        let data = |Range { start, end }: Range<u64>| {
            Extent::data(start << 10, vec![1; (end - start) as usize * 1024].into())
        };
        let filled = [2048..2051, 2051..3072, 3072..4096, 4096..5120].map(data);
        assert_eq!(filled_pair(&filled), Some(PAIR_BYTES..2 * PAIR_BYTES));
        assert_eq!(filled_pair(&filled[..2]), None);
        assert_eq!(filled_pair(&filled[2..]), None);
        assert_eq!(filled_pair(&[0..1024, 1025..2048, 2048..3072].map(data)), None);
        assert_eq!(filled_pair(&[data(0..1024), Extent::zeros(CHUNK_BYTES..PAIR_BYTES)]), None);
    }
}
