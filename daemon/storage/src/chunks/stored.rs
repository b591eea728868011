//! Stored chunks: those that this node owns, and those that it keeps as a replica.
//!
//! Checksums are journalled before the bytes are written, with a note of the range. If a kill comes
//! in between, recovery computes that range's checksums anew, and the writer, who has had no answer,
//! sends the bytes again.

use std::ops::Range;
use std::rc::Rc;

use mayfly_base::{Result, ThreadPool, ensure};
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino};
use rkyv::{Archive, Deserialize, Serialize};

use super::allocator::Allocator;
use super::client::ClientSlot;
use super::files::{BackingFiles, FileLock};
use super::sums::{BlockRange, Checksummed, Sums};
use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::device::Operation;
use crate::metadata::{Batch, MetadataStore, Page, Position, Record, Side, Table};

/// Under the file's id and its side.
#[derive(Archive, Serialize, Deserialize)]
struct WriteInFlight(Side, BlockRange);

impl Record for WriteInFlight {
    const TABLE: Table = Table::WriteInFlight;
}

pub struct StoredChunks {
    metadata: Rc<MetadataStore>,
    files: Rc<BackingFiles>,
    pub(super) allocator: Allocator,
    client: ClientSlot,
}

impl StoredChunks {
    pub(super) fn load(
        metadata: &Rc<MetadataStore>,
        files: &Rc<BackingFiles>,
        allocator: &Allocator,
        client: &ClientSlot,
    ) -> Result<StoredChunks> {
        let (metadata, files) = (metadata.clone(), files.clone());
        let chunks =
            StoredChunks { metadata, files, allocator: allocator.clone(), client: client.clone() };
        for side in [Side::Own, Side::Replica] {
            chunks.metadata.visit(side, (0, 0), |_, sums: Sums| {
                allocator.space.stored(side).add(sums.data().bytes());
                true
            })?;
        }
        // The note stays until this is done, however often the daemon is killed meanwhile.
        for (key, WriteInFlight(side, range)) in chunks.metadata.all()? {
            // On a device that has failed, the range then counts as corrupt.
            if let Err(error) = chunks.recompute_sums(side, &range) {
                tracing::warn!("cannot mend a write to inode {}: {error}", range.ino);
            }
            chunks.metadata.delete_soon::<WriteInFlight>(key.major, key.minor);
        }
        Ok(chunks)
    }

    pub(super) fn sums(&self, side: Side, ino: Ino, chunk: u64) -> Result<Sums> {
        Ok(self.metadata.get(side, ino.0, chunk)?.unwrap_or_default())
    }

    /// The blocks of a chunk that are no holes.
    pub fn data(&self, side: Side, ino: Ino, chunk: u64) -> Result<BlockSet> {
        Ok(self.sums(side, ino, chunk)?.data())
    }

    /// The checksums of a chunk's blocks, without the holes at its end.
    pub fn checksums(&self, ino: Ino, chunk: u64) -> Result<Vec<u32>> {
        Ok(self.sums(Side::Own, ino, chunk)?.0)
    }

    pub(super) fn has_any(&self, side: Side, ino: Ino) -> Result<bool> {
        Ok(!self.metadata.scan::<Sums>(side, ino.0, 0, 1)?.is_empty())
    }

    /// Up to `limit` chunks from `from` on.
    pub fn page(&self, side: Side, from: Position, limit: usize) -> Result<Page<BlockRange>> {
        let (records, next) = self.metadata.page::<Sums>(side, from, limit)?;
        Ok((
            records.iter().map(|(key, _)| BlockRange::whole(Ino(key.major), key.minor)).collect(),
            next,
        ))
    }

    /// Reads blocks, and leaves their verification to whoever uses them.
    pub async fn read(&self, side: Side, range: &BlockRange) -> Result<Checksummed> {
        self.read_locked(&self.files.share(side, range.ino).await, range).await
    }

    pub(super) async fn read_locked(
        &self,
        lock: &FileLock,
        range: &BlockRange,
    ) -> Result<Checksummed> {
        range.check()?;
        let (side, _) = lock.key();
        let mut sums = self.sums(side, range.ino, range.chunk)?.of(&range.blocks);
        // A mapper's bytes change at any moment; checksums catch up when it commits.
        let mapped = side == Side::Own && self.client.get().is_mapper(range.ino);
        if mapped {
            sums.resize(range.blocks.len(), HOLE);
        }
        if sums.is_empty() {
            return Ok(Checksummed::default());
        }
        let bytes = self.files.read(side, range.ino, range.first_bytes(sums.len())).await?;
        for (sum, block) in sums.iter_mut().zip(bytes.chunks(BLOCK)).filter(|_| mapped) {
            if !blocks::matches(block, *sum) {
                *sum = blocks::checksum(block);
            }
        }
        Ok(Checksummed { sums, bytes })
    }

    /// The blocks of a chunk that do not match their checksums, or cannot be read.
    pub async fn find_corruption(
        &self,
        workers: &ThreadPool,
        side: Side,
        (ino, chunk): (Ino, u64),
    ) -> Result<BlockSet> {
        match self.read(side, &BlockRange::whole(ino, chunk)).await {
            Ok(content) => {
                Ok(workers.run_on(content.bytes.len(), move || content.mismatches()).await)
            }
            Err(_) => self.data(side, ino, chunk),
        }
    }

    /// The first data in `range`.
    pub fn find_data(&self, side: Side, ino: Ino, range: Range<u64>) -> Result<Option<u64>> {
        let mut found = None;
        self.metadata.visit(side, (ino.0, range.start / CHUNK_BYTES), |key, sums: Sums| {
            found = (key.major == ino.0)
                .then(|| first_of(sums.data(), key.minor, range.start))
                .flatten();
            key.major == ino.0 && found.is_none()
        })?;
        Ok(found.filter(|found| *found < range.end))
    }

    /// The first hole in `range`, among the chunks that `is_here` picks.
    pub fn find_hole(
        &self,
        side: Side,
        ino: Ino,
        range: Range<u64>,
        is_here: impl Fn(&u64) -> bool,
    ) -> Result<Option<u64>> {
        for chunk in (range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES)).filter(is_here) {
            let holes = BlockSet::ALL.without(self.data(side, ino, chunk)?);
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
        self.files.place_chunk(lock, range.chunk)?;
        let mut padded = sums.clone();
        padded.resize(range.blocks.len(), HOLE);
        let data: BlockSet = range
            .blocks
            .clone()
            .filter(|block| padded[block - range.blocks.start] != HOLE)
            .collect();
        let old = self.sums(Side::Replica, range.ino, range.chunk)?;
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
        if sums.is_empty() && !self.has_any(Side::Replica, range.ino)? {
            self.files.remove(Side::Replica, range.ino);
        }
        Ok(())
    }

    /// Gives a range new checksums, and has `write` make the file match. Returns the bytes freed.
    pub(super) async fn change(
        &self,
        lock: &FileLock,
        range: &BlockRange,
        sums: &[u32],
        write: impl Future<Output = Result<()>>,
    ) -> Result<u64> {
        let (side, ino) = lock.key();
        let old = self.sums(side, ino, range.chunk)?;
        let before = old.data();
        let is_filled = |(block, sum): &(usize, &u32)| **sum != HOLE && !before.contains(*block);
        let filled_bytes =
            range.blocks.clone().zip(sums).filter(is_filled).count() as u64 * BLOCK_BYTES;
        match side {
            Side::Own => self.allocator.make_space_to_own(ino, filled_bytes)?,
            Side::Replica => _ = self.allocator.make_space((side, ino), filled_bytes),
        }
        self.files.open_on(side, ino)?;
        let batch = Batch::default().put(ino.0, side as u64, &WriteInFlight(side, range.clone()));
        let after = self.save_sums(batch, side, range, old, sums)?;
        let written = write.await;
        if written.is_err() {
            self.recompute_sums(side, range)?;
        }
        self.metadata.delete_soon::<WriteInFlight>(ino.0, side as u64);
        written.map(|()| before.without(after).bytes())
    }

    /// Returns the chunk's blocks that now hold data.
    fn save_sums(
        &self,
        batch: Batch,
        side: Side,
        range: &BlockRange,
        mut all: Sums,
        sums: &[u32],
    ) -> Result<BlockSet> {
        let before = all.data();
        all.replace(&range.blocks, sums);
        let batch =
            batch.set(side, range.ino.0, range.chunk, Some(&all).filter(|all| !all.0.is_empty()));
        self.metadata.commit(Batch { blocks: BlockSet::of(range.blocks.clone()), ..batch })?;
        let (after, counter) = (all.data(), self.allocator.space.stored(side));
        counter.add(after.bytes());
        counter.subtract(before.bytes());
        Ok(after)
    }

    /// Makes a range's checksums fit whatever a write that did not finish has left.
    pub(super) fn recompute_sums(&self, side: Side, range: &BlockRange) -> Result<()> {
        if self.files.find(side, range.ino)?.is_none() {
            return Ok(());
        }
        let bytes = self.files.read_now(side, range.ino, range.bytes())?;
        let old = self.sums(side, range.ino, range.chunk)?;
        let sum = |(index, block): (usize, &[u8])| match old.get(index) {
            sum if blocks::matches(block, sum) => sum,
            _ if blocks::matches(block, HOLE) => HOLE,
            _ => blocks::checksum(block),
        };
        let sums: Vec<u32> = range.blocks.clone().zip(bytes.chunks(BLOCK)).map(sum).collect();
        self.save_sums(Batch::default(), side, range, old, &sums).map(drop)
    }

    /// Deletes the records of a file's own chunks from `first_chunk` on, with `batch`. Returns how many.
    pub(super) fn delete_from(
        &self,
        mut batch: Batch,
        ino: Ino,
        first_chunk: u64,
    ) -> Result<usize> {
        let (mut count, mut freed) = (0, 0);
        self.metadata.visit(Side::Own, (ino.0, first_chunk), |key, sums: Sums| {
            if key.major == ino.0 {
                batch.changes.push((key, None));
                (count, freed) = (count + 1, freed + sums.data().bytes());
            }
            key.major == ino.0
        })?;
        self.metadata.commit(Batch { blocks: BlockSet::ALL, ..batch })?;
        self.allocator.space.stored(Side::Own).subtract(freed);
        Ok(count)
    }
}

/// The first byte from `offset` on that lies in these blocks of a chunk.
fn first_of(blocks: BlockSet, chunk: u64, offset: u64) -> Option<u64> {
    let first = (offset.saturating_sub(chunk * CHUNK_BYTES) / BLOCK_BYTES) as usize;
    let run = blocks.within(first..BLOCKS_PER_CHUNK).runs().next()?;
    Some(offset.max(blocks::byte_range(chunk, &run).start))
}
