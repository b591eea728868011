//! Cached blocks: which of other nodes' blocks a backing file holds.
//!
//! Outdated blocks are only marked absent, and refilled in place, so a program that has the file
//! mapped sees old bytes or new ones but never zeros. None of this is journalled.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures::FutureExt;
use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use rustc_hash::{FxHashMap, FxHashSet};

use super::allocator::Allocator;
use super::dataset::DatasetChunks;
use super::drives::{Length, Place};
use super::extent::Extent;
use super::files::{BackingFiles, FileLock, Freed};
use super::native::NativeChunks;
use super::sums::BlockRange;
use crate::blocks::{self, BLOCK, BlockSet};
use crate::device::{BackingFile, Operation};

/// The clock may name this many files in vain, beyond one for each that has blocks.
const STALE_MAX: usize = 256;

pub struct CachedBlocks {
    files: Rc<BackingFiles>,
    allocator: Allocator,
    stored: Stored,
    /// No file is here with no chunk.
    by_file: RefCell<FxHashMap<Ino, BTreeMap<u64, Chunk>>>,
    /// Those files, in the order in which they face eviction.
    clock: RefCell<VecDeque<Ino>>,
}

#[derive(Clone, Copy, Default)]
struct Chunk {
    present: BlockSet,
    /// Takes space, present or not.
    occupied: BlockSet,
    drive: usize,
}

/// What a backing file has apart from cached blocks. If that cannot be read, it counts as there.
#[derive(Clone)]
struct Stored {
    native: Rc<NativeChunks>,
    datasets: Rc<DatasetChunks>,
}

impl Stored {
    async fn has_any(&self, ino: Ino) -> bool {
        self.native.has_any(ino).await != Ok(false) || self.datasets.has_any(ino).await != Ok(false)
    }

    async fn others(&self, ino: Ino, chunks: Vec<u64>) -> Freed {
        let mut others = Vec::new();
        for chunk in chunks {
            if self.native.checksums(ino, chunk).await.is_ok_and(|sums| sums.is_empty())
                && self.datasets.has(ino, chunk).await == Ok(false)
            {
                others.push(chunk);
            }
        }
        Freed::Chunks(others)
    }
}

impl CachedBlocks {
    pub(super) fn new(
        files: &Rc<BackingFiles>,
        allocator: &Allocator,
        native: &Rc<NativeChunks>,
        datasets: &Rc<DatasetChunks>,
    ) -> CachedBlocks {
        let (files, allocator, (by_file, clock)) =
            (files.clone(), allocator.clone(), Default::default());
        let stored = Stored { native: native.clone(), datasets: datasets.clone() };
        CachedBlocks { files, allocator, stored, by_file, clock }
    }

    fn chunk(&self, ino: Ino, chunk: u64) -> Option<Chunk> {
        self.by_file.borrow().get(&ino)?.get(&chunk).copied()
    }

    fn drive_of(&self, ino: Ino) -> Option<usize> {
        Some(self.by_file.borrow().get(&ino)?.values().next()?.drive)
    }

    pub fn present(&self, ino: Ino, chunk: u64) -> BlockSet {
        self.chunk(ino, chunk).unwrap_or_default().present
    }

    /// Whether any of a chunk takes space here, present or not.
    pub fn has_chunk(&self, ino: Ino, chunk: u64) -> bool {
        self.chunk(ino, chunk).is_some()
    }

    pub fn has_any(&self, ino: Ino) -> bool {
        self.by_file.borrow().contains_key(&ino)
    }

    /// The first `limit` of a file's chunks that could be evicted, among those that are `wanted`.
    pub fn chunks(&self, ino: Ino, limit: usize, wanted: impl Fn(&u64) -> bool) -> Vec<u64> {
        let by_file = self.by_file.borrow();
        by_file
            .get(&ino)
            .into_iter()
            .flat_map(BTreeMap::keys)
            .copied()
            .filter(|chunk| self.files.arriving(ino) != Some(*chunk) && wanted(chunk))
            .take(limit)
            .collect()
    }

    /// Marks all of a file's blocks absent.
    pub fn invalidate(&self, ino: Ino) {
        if let Some(chunks) = self.by_file.borrow_mut().get_mut(&ino) {
            chunks.values_mut().for_each(|chunk| chunk.present = BlockSet::default());
        }
    }

    /// Takes space for some blocks, which may evict others of the same file.
    pub async fn reserve(&self, ino: Ino, chunk: u64, blocks: BlockSet) -> Result<()> {
        let drive = match self.drive_of(ino) {
            Some(drive) => drive,
            None => self.files.drive_for(Place::Backing, ino).await,
        };
        let added = || blocks.without(self.chunk(ino, chunk).unwrap_or_default().occupied).bytes();
        if added() > 0 && !self.allocator.make_space((Place::Backing, ino), added()).await {
            return Err(self.allocator.space.full("has no room for a copy of the file"));
        }
        self.allocator.space.cached.add(added());
        let (mut by_file, mut clock) = (self.by_file.borrow_mut(), self.clock.borrow_mut());
        if clock.len() > 2 * by_file.len() + STALE_MAX {
            let mut seen = FxHashSet::default();
            clock.retain(|ino| by_file.contains_key(ino) && seen.insert(*ino));
        }
        if !by_file.contains_key(&ino) {
            clock.push_back(ino);
        }
        let chunk = by_file.entry(ino).or_default().entry(chunk).or_default();
        (chunk.occupied, chunk.drive) = (chunk.occupied.with(blocks), drive);
        Ok(())
    }

    /// Puts the absent blocks of a range into the backing file, apart from those that are `mapped`.
    /// `bytes` lack the holes at their end. They count as present if they are still current then.
    ///
    /// Nothing past `size` is kept: what an owner has there is not committed, and not for this node yet.
    pub async fn fill(
        &self,
        lock: &FileLock,
        (range, bytes): (&BlockRange, &Bytes),
        size: u64,
        mapped: BlockSet,
        is_current: impl Fn() -> bool,
    ) -> Result<()> {
        let BlockRange { ino, chunk, ref blocks } = *range;
        self.files.place(ino, Length::Short).await?;
        self.reserve(
            ino,
            chunk,
            BlockSet::of(blocks.start..blocks.start + bytes.len().div_ceil(BLOCK)),
        )
        .await?;
        let below_size =
            size.saturating_sub(chunk * CHUNK_BYTES).min(CHUNK_BYTES).div_ceil(BLOCK_BYTES)
                as usize;
        let missing = BlockSet::of(blocks.clone())
            .within(0..below_size)
            .without(self.present(ino, chunk).with(mapped));
        let (start, mut operations) = (range.bytes().start, Vec::new());
        for part in missing.runs().map(|blocks| blocks::byte_range(chunk, &blocks)) {
            let data_end = part.end.min(size).min(start + bytes.len() as u64).max(part.start);
            if part.start < data_end {
                let data = bytes.slice(blocks::place(&(part.start..data_end), start));
                operations.push(Operation::Write(part.start, data));
            }
            if data_end < part.end.min(size) {
                operations.push(Operation::Punch(data_end..part.end));
            }
        }
        self.files.bring_in(lock, chunk, operations).await?;
        if is_current()
            && let Some(chunk) =
                self.by_file.borrow_mut().get_mut(&ino).and_then(|it| it.get_mut(&chunk))
        {
            chunk.present = chunk.present.with(missing);
        }
        Ok(())
    }

    /// The parts of a write within one chunk that fall on blocks which are present or `mapped`.
    pub fn parts_to_show(&self, ino: Ino, extent: &Extent, mapped: BlockSet) -> Vec<Extent> {
        let written = extent.range();
        let (chunk, blocks) = blocks::locate(&written);
        // Where there is a twin, the backing file got the write before its owner did.
        let twinned =
            self.files.twin(ino).map(|twin| twin.ranges().blocks_in(chunk)).unwrap_or_default();
        let shown = self.present(ino, chunk).with(mapped).without(twinned).within(blocks);
        let parts = shown.runs().map(|blocks| blocks::byte_range(chunk, &blocks));
        parts
            .map(|it| extent.part(&(it.start.max(written.start)..it.end.min(written.end))))
            .collect()
    }

    /// Puts such parts into the locked backing file. Returns whether a patch among them has met
    /// another writer's change.
    pub async fn show(&self, lock: &FileLock, parts: Vec<Extent>) -> Result<bool> {
        if parts.is_empty() {
            return Ok(false);
        }
        let show = move |file: &BackingFile| {
            parts.iter().try_fold(false, |collided, part| Ok(part.write_to(file)? | collided))
        };
        self.files.work_on(lock.key(), show).await
    }

    /// Offers `evict` the files with cached blocks on a drive or on any, each up to twice, until it
    /// says that it has freed some. Returns whether it has.
    pub fn sweep(&self, drive: Option<usize>, evict: impl Fn(Ino) -> bool) -> bool {
        let turns = 2 * self.clock.borrow().len();
        for _ in 0..turns {
            let Some(ino) = self.clock.borrow_mut().pop_front() else { break };
            let helps = |its| drive.is_none_or(|drive| drive == its);
            let freed = self.drive_of(ino).is_some_and(helps) && evict(ino);
            if self.has_any(ino) {
                self.clock.borrow_mut().push_back(ino);
            }
            if freed {
                return true;
            }
        }
        false
    }

    /// Takes chunks out of a backing file. No client may still take them for present.
    pub fn evict(&self, ino: Ino, chunks: Vec<u64>) {
        self.free(ino, chunks, false);
    }

    /// Frees all that is cached of a file that nobody has open, and its backing file unless chunks
    /// are stored in that.
    pub fn release(&self, ino: Ino) {
        self.stored.datasets.forget(ino);
        if self.has_any(ino) || self.stores_any(ino).now_or_never() != Some(true) {
            self.free(ino, self.chunks(ino, usize::MAX, |_| true), true);
        }
    }

    /// As [`CachedBlocks::release`], after a kill, when it is not known what was cached.
    pub fn release_unknown(&self, ino: Ino) -> Result<()> {
        let length =
            self.files.find_now(Place::Backing, ino)?.map_or(Ok(0), |file| file.length())?;
        let is_unused = self.stores_any(ino).now_or_never() == Some(false);
        let chunks = 0..if is_unused { 0 } else { length.div_ceil(CHUNK_BYTES) };
        self.free(ino, chunks.collect(), true);
        Ok(())
    }

    pub(super) fn truncate(&self, ino: Ino, size: u64) {
        self.forget(ino, size.div_ceil(CHUNK_BYTES)..u64::MAX);
    }

    /// Stops counting chunks whose bytes somebody else frees.
    pub fn forget(&self, ino: Ino, range: Range<u64>) {
        let mut by_file = self.by_file.borrow_mut();
        let Some(chunks) = by_file.get_mut(&ino) else { return };
        let freed = chunks.extract_if(range, |_, _| true).map(|(_, chunk)| chunk.occupied.bytes());
        self.allocator.space.cached.subtract(freed.sum());
        if chunks.is_empty() {
            by_file.remove(&ino);
        }
    }

    pub(super) async fn stores_any(&self, ino: Ino) -> bool {
        self.files.arriving(ino).is_some()
            || self.stored.has_any(ino).await
            || self.files.arriving(ino).is_some()
    }

    /// Spares what is stored here when the file's turn comes. Whatever gets its record after that
    /// is also written after that, apart from the chunk that is arriving now.
    fn free(&self, ino: Ino, mut chunks: Vec<u64>, with_file: bool) {
        let occupied = |chunk: &u64| self.chunk(ino, *chunk).unwrap_or_default().occupied.bytes();
        let freed = (self.drive_of(ino).unwrap_or(0), chunks.iter().map(occupied).sum());
        chunks.iter().for_each(|chunk| self.forget(ino, *chunk..*chunk + 1));
        let (stored, arriving) = (self.stored.clone(), self.files.arriving(ino));
        chunks.retain(|chunk| arriving != Some(*chunk));
        self.files.free_soon(ino, freed, async move {
            match with_file && arriving.is_none() && !stored.has_any(ino).await {
                true => Freed::File,
                false => stored.others(ino, chunks).await,
            }
        });
    }
}
