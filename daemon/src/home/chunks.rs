//! Chunks at their owner: the checksums of their blocks, and reading and writing them.
//!
//! The bytes lie in the file's image. A chunk's record says which blocks hold data; only that
//! makes a block a hole. Checksums travel with the bytes, and whoever receives them checks.
//!
//! Checksums are journalled before the bytes are written, with a note of the range. If a kill
//! comes in between, recovery computes that range's checksums anew, and the writer, who has had no
//! answer, sends the bytes again.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES, SMALL_FILE_BYTES_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank, Space};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::tenant::Tenant;
use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::error::{Result, ensure};
use crate::images;
use crate::node::Node;
use crate::peer::{Bulk, Call, Effect, Excerpt};
use crate::store::{Batch, Record, Side, Table};

/// Fewer bytes cost less to copy than to splice.
const EXCERPT_BYTES_MIN: u64 = 64 << 10;

/// The checksums of a chunk's blocks, without the holes at its end.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(crate) struct Sums(pub(super) Vec<u32>);

impl Record for Sums {
    const TABLE: Table = Table::Chunk;
}

impl Sums {
    pub(crate) fn data(&self) -> BlockSet {
        (0..self.0.len()).filter(|block| self.0[*block] != HOLE).collect()
    }

    /// Those of some blocks, without the holes at their end.
    fn of(&self, blocks: &Range<usize>) -> Vec<u32> {
        let mut sums: Vec<u32> = blocks.clone().map(|block| self.get(block)).collect();
        while sums.pop_if(|sum| *sum == HOLE).is_some() {}
        sums
    }

    pub(super) fn get(&self, block: usize) -> u32 {
        self.0.get(block).copied().unwrap_or(HOLE)
    }
}

/// Neighbouring blocks of one chunk.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Run {
    pub(crate) ino: Ino,
    pub(crate) chunk: u64,
    pub(crate) blocks: Range<usize>,
}

impl Run {
    /// All of a file that is small enough to be fetched when it is opened for reading.
    pub(crate) fn of_small_file(attr: &Attr) -> Option<Run> {
        let blocks = 0..attr.size.div_ceil(BLOCK_BYTES) as usize;
        (attr.kind() == Kind::File && (1..=SMALL_FILE_BYTES_MAX).contains(&attr.size))
            .then_some(Run { ino: attr.ino, chunk: 0, blocks })
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        blocks::byte_range(self.chunk, &self.blocks)
    }

    fn check(&self) -> Result<()> {
        let fits = self.blocks.start <= self.blocks.end && self.blocks.end <= BLOCKS_PER_CHUNK;
        ensure(fits && self.chunk < u64::MAX / CHUNK_BYTES / 2, Errno::EINVAL)
    }
}

#[derive(Archive, Serialize, Deserialize)]
struct LastWrite(Side, Run);

impl Record for LastWrite {
    const TABLE: Table = Table::LastWrite;
}

/// Under a file's id: writes from an older epoch are refused.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Fence(pub(super) u32);

impl Record for Fence {
    const TABLE: Table = Table::Fence;
}

/// The content of a [`Run`], without the holes at its end. The last block may lack its padding.
#[derive(Archive, Serialize, Deserialize, Clone, Default)]
pub(crate) struct Blocks {
    pub(crate) sums: Vec<u32>,
    #[rkyv(with = Skip)]
    pub(crate) bytes: Bulk,
}

impl Blocks {
    /// The bytes, if they match their checksums.
    pub(crate) fn verified(&self) -> Option<Bytes> {
        self.bytes.clone().take_all().ok().filter(|bytes| blocks::all_match(bytes, &self.sums))
    }
}

impl Node {
    pub(crate) fn sums(&self, side: Side, ino: Ino, chunk: u64) -> Result<Sums> {
        Ok(self.store.get(side, ino.0, chunk)?.unwrap_or_default())
    }

    /// Reads blocks that are stored here, and leaves their verification to the receiver.
    pub(super) fn read_blocks(&self, side: Side, run: &Run) -> Result<Blocks> {
        run.check()?;
        let mut sums = self.sums(side, run.ino, run.chunk)?.of(&run.blocks);
        // A mapper's bytes change at any moment; checksums catch up when it commits.
        let mapped = side == Side::Own && self.is_mapper(run.ino);
        if mapped {
            sums.resize(run.blocks.len(), HOLE);
        }
        if sums.is_empty() {
            return Ok(Blocks::default());
        }
        let start = run.bytes().start;
        let bytes =
            self.images.read_stored(side, run.ino, start..start + (sums.len() * BLOCK) as u64)?;
        if mapped {
            for (sum, block) in sums.iter_mut().zip(bytes.chunks(BLOCK)) {
                if !blocks::matches(block, *sum) {
                    *sum = blocks::checksum(block);
                }
            }
        }
        Ok(Blocks { sums, bytes: Bulk::of(Bytes::from(bytes)) })
    }

    /// As [`Node::read_blocks`] for another daemon, which must ask again if they do not verify:
    /// a long run is read only as it is sent, and not past `size`.
    pub(super) fn offer_blocks(&self, run: &Run, size: u64) -> Result<Blocks> {
        run.check()?;
        let sums = self.sums(Side::Own, run.ino, run.chunk)?.of(&run.blocks);
        let start = run.bytes().start;
        let range = start..size.min(start + (sums.len() * BLOCK) as u64);
        if range.end < start + EXCERPT_BYTES_MIN || self.is_mapped_for_writing(run.ino) {
            return self.read_blocks(Side::Own, run);
        }
        let file = self.images.open(Side::Own, run.ino)?;
        Ok(Blocks { sums, bytes: Bulk::of(Excerpt { file, range }) })
    }

    /// Stores whole blocks with the checksums that they came with.
    pub(super) fn write_blocks(
        &self,
        side: Side,
        run: &Run,
        sums: &[u32],
        bytes: &[u8],
    ) -> Result<()> {
        run.check()?;
        ensure(sums.len() <= run.blocks.len() && bytes.len() == sums.len() * BLOCK, Errno::EINVAL)?;
        let mut sums = sums.to_vec();
        sums.resize(run.blocks.len(), HOLE);
        let data: BlockSet =
            run.blocks.clone().filter(|block| sums[block - run.blocks.start] != HOLE).collect();
        let old = self.sums(side, run.ino, run.chunk)?;
        let emptied = old.data().within(run.blocks.clone()).without(data);
        self.change_blocks(side, run, old, &sums, |image| {
            for blocks in data.runs() {
                let from = (blocks.start - run.blocks.start) * BLOCK;
                let offset = blocks::byte_range(run.chunk, &blocks).start;
                image.write_all_at(&bytes[from..from + blocks.len() * BLOCK], offset)?;
            }
            emptied.runs().try_for_each(|blocks| {
                images::punch(image, &blocks::byte_range(run.chunk, &blocks))
            })
        })
        .map(drop)
    }

    /// Gives a run new checksums, and has `write` make the image match. Returns the bytes freed.
    pub(super) fn change_blocks(
        &self,
        side: Side,
        run: &Run,
        old: Sums,
        sums: &[u32],
        write: impl FnOnce(&std::fs::File) -> Result<()>,
    ) -> Result<u64> {
        let before = old.data();
        let filled = run
            .blocks
            .clone()
            .zip(sums)
            .filter(|(block, sum)| **sum != HOLE && !before.contains(*block));
        let filled_bytes = filled.count() as u64 * BLOCK_BYTES;
        match side {
            Side::Own => self.make_room_to_store(filled_bytes)?,
            Side::Mirror => _ = self.make_room(filled_bytes),
        }
        let image = match side {
            Side::Own if run.bytes() == (0..filled_bytes) => {
                self.images.open_to_fill(run.ino, filled_bytes)?
            }
            _ => self.images.open(side, run.ino)?,
        };
        let batch = Batch::default().put(0, 0, &LastWrite(side, run.clone()));
        let after = self.save_sums(batch, side, run, old, sums)?;
        let written = write(&image);
        if written.is_err() {
            self.recompute_sums(side, run)?;
        }
        self.store.delete_soon::<LastWrite>(0, 0);
        written?;
        Ok(before.without(after).bytes())
    }

    /// Returns the chunk's blocks that now hold data.
    fn save_sums(
        &self,
        batch: Batch,
        side: Side,
        run: &Run,
        old: Sums,
        sums: &[u32],
    ) -> Result<BlockSet> {
        self.end_edition(run.ino, run.chunk);
        let before = old.data();
        let Sums(mut all) = old;
        all.resize(all.len().max(run.blocks.end), HOLE);
        all[run.blocks.clone()].copy_from_slice(sums);
        while all.pop_if(|sum| *sum == HOLE).is_some() {}
        let new = Sums(all);
        let batch =
            batch.set(side, run.ino.0, run.chunk, Some(&new).filter(|new| !new.0.is_empty()));
        self.save_with_blocks(batch, BlockSet::of(run.blocks.clone()))?;
        let after = new.data();
        self.stored_counter(side).add(after.bytes());
        self.stored_counter(side).subtract(before.bytes());
        Ok(after)
    }

    pub(super) fn stored_counter(&self, side: Side) -> &crate::counters::Counter {
        if side == Side::Own { &self.room.stored } else { &self.room.mirrored }
    }

    /// Makes a run's checksums fit whatever a write that did not finish has left.
    fn recompute_sums(&self, side: Side, run: &Run) -> Result<()> {
        if self.images.find(side, run.ino)?.is_none() {
            return Ok(());
        }
        let bytes = self.images.read_stored(side, run.ino, run.bytes())?;
        let old = self.sums(side, run.ino, run.chunk)?;
        let sum = |(index, block): (usize, &[u8])| match old.get(index) {
            sum if blocks::matches(block, sum) => sum,
            _ if blocks::matches(block, HOLE) => HOLE,
            _ => blocks::checksum(block),
        };
        let sums: Vec<u32> = run.blocks.clone().zip(bytes.chunks(BLOCK)).map(sum).collect();
        self.save_sums(Batch::default(), side, run, old, &sums).map(drop)
    }

    /// Makes a chunk sound whose mapper could not commit what had been stored to it. Those stores
    /// stay, unless they are in a hole: the home does not know that this node has bytes there.
    pub(crate) fn reconcile_chunk(&self, ino: Ino, chunk: u64) -> Result<()> {
        let Some(image) = self.images.find(Side::Own, ino)? else { return Ok(()) };
        let data = self.sums(Side::Own, ino, chunk)?.data();
        for blocks in BlockSet::ALL.without(data).runs() {
            images::punch(&image, &blocks::byte_range(chunk, &blocks))?;
        }
        data.runs()
            .try_for_each(|blocks| self.recompute_sums(Side::Own, &Run { ino, chunk, blocks }))
    }

    /// After a kill: mends the one write that may have been under way. Its note stays until that
    /// is done, however often the daemon is killed meanwhile.
    pub(super) fn mend_last_write(&self) -> Result<()> {
        if let Some(LastWrite(side, run)) = self.store.get(Side::Own, 0, 0)? {
            self.recompute_sums(side, &run)?;
            self.store.delete_soon::<LastWrite>(0, 0);
        }
        Ok(())
    }

    pub(crate) fn owns_chunks_of(&self, side: Side, ino: Ino) -> Result<bool> {
        Ok(!self.store.scan::<Sums>(side, ino.0, 0, 1)?.is_empty())
    }

    fn find_block(
        &self,
        side: Side,
        FindBlock { ino, offset, end, hole }: FindBlock,
    ) -> Result<Option<u64>> {
        let matching = |chunk: u64, sums: &Sums| {
            let first = (offset.saturating_sub(chunk * CHUNK_BYTES) / BLOCK_BYTES) as usize;
            let block =
                (first..BLOCKS_PER_CHUNK).find(|block| (sums.get(*block) == HOLE) == hole)?;
            Some(offset.max(chunk * CHUNK_BYTES + block as u64 * BLOCK_BYTES))
        };
        let owner =
            if side == Side::Own { self.rank() } else { self.placement.mirrored_by(self.rank()) };
        let mut found = None;
        if hole {
            let mut owned = (offset / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES))
                .filter(|chunk| self.placement.chunk(ino, *chunk) == owner);
            while found.is_none()
                && let Some(chunk) = owned.next()
            {
                found = matching(chunk, &self.sums(side, ino, chunk)?);
            }
        } else {
            self.store.visit(side, (ino.0, offset / CHUNK_BYTES), |key, sums: Sums| {
                found = (key.major == ino.0).then(|| matching(key.minor, &sums)).flatten();
                key.major == ino.0 && found.is_none()
            })?;
        }
        Ok(found.filter(|found| *found < end))
    }
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Fetch(pub(crate) Run);

impl Call for Fetch {
    type Reply = Blocks;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Blocks> {
        node.read_blocks(Side::Own, &self.0)
    }

    fn serve_mirror(self, node: &Node) -> Result<Blocks> {
        node.read_blocks(Side::Mirror, &self.0)
    }

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
}

/// Asks an owner for the first hole, or the first data, among its chunks in `offset..end`.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct FindBlock {
    pub(crate) ino: Ino,
    pub(crate) offset: u64,
    pub(crate) end: u64,
    pub(crate) hole: bool,
}

impl Call for FindBlock {
    type Reply = Option<u64>;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<u64>> {
        node.find_block(Side::Own, self)
    }

    fn serve_mirror(self, node: &Node) -> Result<Option<u64>> {
        node.find_block(Side::Mirror, self)
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct GetSpace;

impl Call for GetSpace {
    type Reply = Space;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Space> {
        Ok(node.own_space())
    }
}
