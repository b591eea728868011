//! Stored chunks: those of one copy of a partition.
//!
//! Checksums are journalled before the bytes are written, with a note of the range. If a kill comes
//! in between, recovery computes that range's checksums anew, and the writer, who has had no answer,
//! sends the bytes again.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::TryFutureExt;
use mayfly_base::{Result, ThreadPool, ensure};
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino};
use rkyv::{Archive, Deserialize, Serialize};

use super::allocator::Allocator;
use super::client::ClientSlot;
use super::drives::Place;
use super::files::{BackingFiles, FileLock};
use super::space::{Account, Role};
use super::sums::{BlockRange, Checksummed, Sums};
use super::twin::Twin;
use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::device::{BackingFile, Operation};
use crate::metadata::{
    Batch, CHUNKS_PER_ITEM, Key, MetadataStore, Page, Position, Record, Resident, Table,
};

/// A search for data or for a hole reads the records of so many chunks at a time.
const SEARCHED_AT_ONCE: usize = 64;

/// Under the file's id.
#[derive(Archive, Serialize, Deserialize)]
struct WriteInFlight(BlockRange);

impl Record for WriteInFlight {
    const TABLE: Table = Table::WriteInFlight;
}

pub struct StoredChunks {
    pub metadata: Rc<MetadataStore>,
    pub(super) place: Place,
    pub(super) account: Rc<Account>,
    pub(super) files: Rc<BackingFiles>,
    pub(super) allocator: Allocator,
    /// Empty unless the chunks lie in backing files.
    pub(super) client: ClientSlot,
}

impl StoredChunks {
    /// Counts the chunks, and mends a write that a kill has torn.
    pub(super) fn load(self) -> Result<Rc<StoredChunks>> {
        self.metadata.visit_at_start(|sums: Sums| {
            self.account.bytes.add(sums.data().bytes());
            true
        })?;
        // The note stays until this is done, however often the daemon is killed meanwhile.
        for (key, WriteInFlight(range)) in self.metadata.all()? {
            // On a device that has failed, the range then counts as corrupt.
            if let Err(error) = self.mend(&range) {
                tracing::warn!("cannot mend a write to inode {}: {error}", range.ino);
            }
            self.metadata.delete_soon::<WriteInFlight>(key.major, key.minor);
        }
        Ok(Rc::new(self))
    }

    pub fn bytes(&self) -> u64 {
        self.account.bytes.get()
    }

    pub fn role(&self) -> Role {
        self.account.role.get()
    }

    pub fn promote(&self) {
        self.account.role.set(Role::Primary);
    }

    /// Whoever changes a file's chunks holds this.
    pub async fn lock(&self, ino: Ino) -> FileLock {
        self.files.lock(self.place, ino).await
    }

    /// Whether a program's mapping changes the bytes at any moment.
    pub fn is_mapped(&self, ino: Ino) -> bool {
        self.place == Place::Backing && self.files.is_mapped_for_writing(ino)
    }

    /// The keys of the pair that a chunk belongs to, whose records are paged in together.
    pub fn pair_keys(ino: Ino, chunk: u64) -> Range<Key> {
        Key::new(Table::Chunk, ino.0, chunk & !1)..Key::new(Table::Chunk, ino.0, chunk | 1).next()
    }

    pub async fn page_in(&self, ino: Ino, chunk: u64) -> Result<Resident> {
        self.metadata.page_in([StoredChunks::pair_keys(ino, chunk)]).await
    }

    fn resident_sums(&self, ino: Ino, chunk: u64) -> Result<Sums> {
        Ok(self.metadata.get(ino.0, chunk)?.unwrap_or_default())
    }

    pub(super) async fn sums(&self, ino: Ino, chunk: u64) -> Result<Sums> {
        let _resident = self.page_in(ino, chunk).await?;
        self.resident_sums(ino, chunk)
    }

    /// The blocks of a chunk that are no holes.
    pub async fn data(&self, ino: Ino, chunk: u64) -> Result<BlockSet> {
        Ok(self.sums(ino, chunk).await?.data())
    }

    pub(super) async fn has_any(&self, ino: Ino) -> Result<bool> {
        self.metadata.has_any(Table::Chunk.under(ino.0, 0)).await
    }

    /// Up to `limit` chunks from `from` on.
    pub async fn page(&self, from: Position, limit: usize) -> Result<Page<BlockRange>> {
        let (records, next) = self.metadata.page::<Sums>(from, limit).await?;
        Ok((
            records.iter().map(|(key, _)| BlockRange::whole(Ino(key.major), key.minor)).collect(),
            next,
        ))
    }

    /// Reads blocks, and leaves their verification to whoever uses them.
    pub async fn read(&self, range: &BlockRange) -> Result<Checksummed> {
        self.read_locked(&self.files.share(self.place, range.ino).await, range).await
    }

    pub(super) async fn read_locked(
        &self,
        lock: &FileLock,
        range: &BlockRange,
    ) -> Result<Checksummed> {
        range.check()?;
        debug_assert_eq!(lock.key(), (self.place, range.ino));
        let mut sums = self.sums(range.ino, range.chunk).await?.of(&range.blocks);
        // A mapper's bytes change at any moment; checksums catch up when it commits.
        let mapped = self.client.get().is_mapper(range.ino);
        if mapped {
            sums.resize(range.blocks.len(), HOLE);
        }
        if sums.is_empty() {
            return Ok(Checksummed::default());
        }
        let bytes = self.files.read(self.place, range.ino, range.first_bytes(sums.len())).await?;
        let each = sums.iter_mut().zip(bytes.chunks(BLOCK)).zip(range.blocks.clone());
        for ((sum, block), index) in each.filter(|_| mapped) {
            if !blocks::matches(block, *sum) {
                *sum = blocks::checksum(block);
                let shown = blocks::byte_range(range.chunk, &(index..index + 1));
                self.client.get().showing(range.ino, shown);
            }
        }
        Ok(Checksummed { sums, bytes })
    }

    /// Stands in for blocks that cannot be read: they are corrupt wherever this is stored.
    pub async fn as_corrupt(&self, range: &BlockRange) -> Result<Checksummed> {
        let sums = self.sums(range.ino, range.chunk).await?.of(&range.blocks);
        Ok(Checksummed { bytes: vec![0; sums.len() * BLOCK].into(), sums })
    }

    /// Where the last block of each file with chunks in `from..` begins, for up to `limit` chunks.
    pub async fn last_blocks(&self, from: Position, limit: usize) -> Result<Page<(Ino, u64)>> {
        let (records, next) = self.metadata.page::<Sums>(from, limit).await?;
        let files =
            records.chunk_by(|one, other| one.0.major == other.0.major).filter_map(<[_]>::last);
        let start = |(key, sums): &(Key, Sums)| {
            (
                Ino(key.major),
                key.minor * CHUNK_BYTES + (sums.0.len() as u64).saturating_sub(1) * BLOCK_BYTES,
            )
        };
        Ok((files.map(start).collect(), next))
    }

    /// The blocks of a chunk that do not match their checksums, or cannot be read.
    pub async fn find_corruption(
        &self,
        workers: &ThreadPool,
        (ino, chunk): (Ino, u64),
    ) -> Result<BlockSet> {
        match self.read(&BlockRange::whole(ino, chunk)).await {
            Ok(content) => {
                Ok(workers.run_on(content.bytes.len(), move || content.mismatches()).await)
            }
            Err(_) => self.data(ino, chunk).await,
        }
    }

    /// The first data in `range`.
    pub async fn find_data(&self, ino: Ino, range: Range<u64>) -> Result<Option<u64>> {
        // Only the first may have none from the start on.
        let chunks = self.metadata.scan::<Sums>(ino.0, range.start / CHUNK_BYTES, 2).await?;
        let found = chunks.iter().find_map(|(at, sums)| first_of(sums.data(), *at, range.start));
        Ok(found.filter(|found| *found < range.end))
    }

    /// The first hole in `range`, among the chunks that `is_here` picks.
    pub async fn find_hole(
        &self,
        ino: Ino,
        range: Range<u64>,
        is_here: impl Fn(&u64) -> bool,
    ) -> Result<Option<u64>> {
        let mut ahead = Vec::new().into_iter();
        for chunk in (range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES)).filter(is_here) {
            let mut next = ahead.find(|(at, _)| *at >= chunk);
            if next.is_none() {
                ahead =
                    self.metadata.scan::<Sums>(ino.0, chunk, SEARCHED_AT_ONCE).await?.into_iter();
                next = ahead.next();
            }
            let data = next.filter(|(at, _)| *at == chunk).map(|(_, sums)| sums.data());
            let holes = BlockSet::ALL.without(data.unwrap_or_default());
            if let Some(found) = first_of(holes, chunk, range.start) {
                return Ok(Some(found).filter(|found| *found < range.end));
            }
        }
        Ok(None)
    }

    /// Stores whole blocks of the second copy, with the checksums that they came with.
    pub async fn write_replica(
        &self,
        lock: &FileLock,
        range: &BlockRange,
        Checksummed { sums, bytes }: &Checksummed,
    ) -> Result<()> {
        range.check()?;
        ensure(
            sums.len() <= range.blocks.len() && bytes.len() == sums.len() * BLOCK,
            Errno::EINVAL,
        )?;
        self.files.prepare_write(lock, range.chunk).await?;
        let mut padded = sums.clone();
        padded.resize(range.blocks.len(), HOLE);
        let data: BlockSet = range
            .blocks
            .clone()
            .filter(|block| padded[block - range.blocks.start] != HOLE)
            .collect();
        let old = self.sums(range.ino, range.chunk).await?;
        let emptied = old.data().within(range.blocks.clone()).without(data);
        let bytes_of = |blocks: Range<usize>| blocks::byte_range(range.chunk, &blocks);
        let write = |part: Range<u64>| {
            Operation::Write(part.start, bytes.slice(blocks::place(&part, range.bytes().start)))
        };
        let holes = emptied.runs().map(bytes_of).map(Operation::Punch);
        let operations = data.runs().map(bytes_of).map(write).chain(holes).collect();
        // Nobody sends a deletion again, so its record goes whatever becomes of the bytes.
        let write = async {
            self.files
                .change(lock, operations)
                .await
                .or_else(|error| if sums.is_empty() { Ok(()) } else { Err(error) })
        };
        self.change(lock, range, &padded, write).await?;
        if sums.is_empty() && !self.has_any(range.ino).await? {
            self.files.remove(self.place, range.ino).await;
        }
        Ok(())
    }

    /// Gives a range new checksums, and has `write` make the file match, which exists. Returns the bytes freed.
    pub(super) async fn change(
        &self,
        lock: &FileLock,
        range: &BlockRange,
        sums: &[u32],
        write: impl Future<Output = Result<()>>,
    ) -> Result<u64> {
        let (_, ino) = lock.key();
        let _resident = self.page_in(ino, range.chunk).await?;
        let before = self.resident_sums(ino, range.chunk)?.data();
        let is_filled = |(block, sum): &(usize, &u32)| **sum != HOLE && !before.contains(*block);
        let filled_bytes =
            range.blocks.clone().zip(sums).filter(is_filled).count() as u64 * BLOCK_BYTES;
        match self.role() {
            Role::Primary => {
                self.allocator
                    .make_space_to_own(self.account.partition, lock.key(), filled_bytes)
                    .await?
            }
            _ => _ = self.allocator.make_space(lock.key(), filled_bytes).await,
        }
        let old = self.resident_sums(ino, range.chunk)?;
        let batch = Batch::default().put(ino.0, 0, &WriteInFlight(range.clone()));
        let after = self.save_sums(batch, range, old, sums)?;
        let written = self.metadata.journal().catch_up().and_then(|()| write).await;
        if written.is_err() {
            self.recompute_sums(lock, range).await?;
        }
        self.metadata.delete_soon::<WriteInFlight>(ino.0, 0);
        written.map(|()| before.without(after).bytes())
    }

    /// Returns the chunk's blocks that now hold data.
    fn save_sums(
        &self,
        batch: Batch,
        range: &BlockRange,
        mut all: Sums,
        sums: &[u32],
    ) -> Result<BlockSet> {
        let before = all.data();
        all.replace(&range.blocks, sums);
        let batch = batch.set(range.ino.0, range.chunk, Some(&all).filter(|all| !all.0.is_empty()));
        self.metadata.commit(Batch { blocks: BlockSet::of(range.blocks.clone()), ..batch })?;
        let (after, counter) = (all.data(), &self.account.bytes);
        counter.add(after.bytes());
        counter.subtract(before.bytes());
        Ok(after)
    }

    /// Makes a range's checksums fit whatever a write that did not finish has left.
    pub(super) async fn recompute_sums(&self, lock: &FileLock, range: &BlockRange) -> Result<()> {
        let (twin, bytes) = (self.files.twin_of(lock.key()), range.bytes());
        let read = self.files.work_on(lock.key(), move |file| read_sent(file, twin, bytes));
        let _resident = self.page_in(range.ino, range.chunk).await?;
        self.fit_sums(range, &read.await?)
    }

    /// As [`StoredChunks::recompute_sums`], at the start.
    fn mend(&self, range: &BlockRange) -> Result<()> {
        let Some(file) = self.files.find_now(self.place, range.ino)? else { return Ok(()) };
        let twin = self.files.twin_of((self.place, range.ino));
        self.fit_sums(range, &read_sent(&file, twin, range.bytes())?)
    }

    fn fit_sums(&self, range: &BlockRange, bytes: &[u8]) -> Result<()> {
        let old = self.resident_sums(range.ino, range.chunk)?;
        let sum = |(index, block): (usize, &[u8])| match old.get(index) {
            sum if blocks::matches(block, sum) => sum,
            _ if blocks::matches(block, HOLE) => HOLE,
            _ => blocks::checksum(block),
        };
        let sums: Vec<u32> = range.blocks.clone().zip(bytes.chunks(BLOCK)).map(sum).collect();
        self.save_sums(Batch::default(), range, old, &sums).map(drop)
    }

    /// Deletes the records of some chunks, which are resident, with `batch`. Returns how many.
    pub(super) fn delete(&self, mut batch: Batch, keys: Range<Key>) -> Result<usize> {
        let records = self.metadata.range::<Sums>(keys)?;
        batch.changes.extend(records.iter().map(|(key, _)| (*key, None)));
        self.metadata.commit(Batch { blocks: BlockSet::ALL, ..batch })?;
        self.account.bytes.subtract(records.iter().map(|(_, sums)| sums.data().bytes()).sum());
        Ok(records.len())
    }

    /// Deletes the records of a locked file's chunks from `first_chunk` on. Returns how many.
    pub(super) async fn delete_from(&self, lock: &FileLock, first_chunk: u64) -> Result<usize> {
        let (keys, mut count) = (Table::Chunk.under(lock.key().1.0, first_chunk), 0);
        let mut from = keys.start;
        loop {
            let page =
                self.metadata.first(from..keys.end, CHUNKS_PER_ITEM, |key, _| Ok(key)).await?;
            let Some(last) = page.last() else { return Ok(count) };
            let _resident = self.metadata.page_in([from..last.next()]).await?;
            count += self.delete(Batch::default(), from..last.next())?;
            from = if page.len() < CHUNKS_PER_ITEM { keys.end } else { last.next() };
        }
    }
}

fn read_sent(file: &BackingFile, twin: Option<Arc<Twin>>, range: Range<u64>) -> Result<Vec<u8>> {
    match twin {
        Some(twin) => twin.read(file, range),
        None => Ok(file.read_padded(&range)?),
    }
}

/// The first byte from `offset` on that lies in these blocks of a chunk.
fn first_of(blocks: BlockSet, chunk: u64, offset: u64) -> Option<u64> {
    let first = (offset.saturating_sub(chunk * CHUNK_BYTES) / BLOCK_BYTES) as usize;
    let run = blocks.within(first..BLOCKS_PER_CHUNK).runs().next()?;
    Some(offset.max(blocks::byte_range(chunk, &run).start))
}
