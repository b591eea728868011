//! Ranges of blocks, and their checksums.

use std::ops::Range;

use bytes::Bytes;
use mayfly_base::{Result, ThreadPool, ensure};
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES, SMALL_FILE_BYTES_MAX};
use mayfly_protocol::{Attr, Ino, Kind};
use rkyv::{Archive, Deserialize, Serialize};

use crate::blocks::{self, BLOCK, BlockSet, HOLE};
use crate::metadata::{Record, Table};

/// Neighbouring blocks of one chunk.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct BlockRange {
    pub ino: Ino,
    pub chunk: u64,
    pub blocks: Range<usize>,
}

impl BlockRange {
    pub fn whole(ino: Ino, chunk: u64) -> BlockRange {
        BlockRange { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK }
    }

    /// The blocks that `bytes` touch, which lie within one chunk.
    pub fn around(ino: Ino, bytes: &Range<u64>) -> BlockRange {
        let (chunk, blocks) = blocks::locate(bytes);
        BlockRange { ino, chunk, blocks }
    }

    /// All of a file that is small enough to be fetched when it is opened for reading.
    pub fn of_small_file(attr: &Attr) -> Option<BlockRange> {
        let blocks = 0..attr.size.div_ceil(BLOCK_BYTES) as usize;
        (attr.kind() == Kind::File && (1..=SMALL_FILE_BYTES_MAX).contains(&attr.size))
            .then_some(BlockRange { ino: attr.ino, chunk: 0, blocks })
    }

    pub fn bytes(&self) -> Range<u64> {
        blocks::byte_range(self.chunk, &self.blocks)
    }

    /// The bytes of its first `count` blocks.
    pub(super) fn first_bytes(&self, count: usize) -> Range<u64> {
        self.bytes().start..self.bytes().start + (count * BLOCK) as u64
    }

    /// For one that has come from another daemon.
    pub fn check(&self) -> Result<()> {
        let fits = self.blocks.start <= self.blocks.end && self.blocks.end <= BLOCKS_PER_CHUNK;
        ensure(fits && self.chunk < u64::MAX / CHUNK_BYTES / 2, Errno::EINVAL)
    }
}

/// The content of a [`BlockRange`], without the holes at its end. The last block may lack its
/// padding. Checksums travel with the bytes, and whoever uses them checks.
#[derive(Clone, Default)]
pub struct Checksummed {
    pub sums: Vec<u32>,
    pub bytes: Bytes,
}

impl Checksummed {
    pub async fn of(workers: &ThreadPool, bytes: Bytes) -> Checksummed {
        let length = bytes.len();
        let sum = move || Checksummed {
            sums: bytes.chunks(BLOCK).map(blocks::checksum).collect(),
            bytes,
        };
        workers.run_on(length, sum).await
    }

    /// As [`Checksummed::verified`], and many bytes are left to `workers`.
    pub async fn verify(self, workers: &ThreadPool) -> Option<Bytes> {
        workers.run_on(self.bytes.len(), move || self.verified()).await
    }

    /// The places of the blocks that do not match their checksums.
    pub(super) fn mismatches(&self) -> BlockSet {
        let blocks = self.bytes.chunks(BLOCK).zip(&self.sums).enumerate();
        blocks
            .filter(|(_, (block, sum))| !blocks::matches(block, **sum))
            .map(|(at, _)| at)
            .collect()
    }

    /// The bytes, if they match their checksums.
    pub fn verified(self) -> Option<Bytes> {
        blocks::all_match(&self.bytes, &self.sums).then_some(self.bytes)
    }
}

/// The checksums of a chunk's blocks, without the holes at its end. Only this makes a block a hole.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(super) struct Sums(pub(super) Vec<u32>);

impl Record for Sums {
    const TABLE: Table = Table::Chunk;
}

impl Sums {
    pub(super) fn get(&self, block: usize) -> u32 {
        self.0.get(block).copied().unwrap_or(HOLE)
    }

    pub(super) fn data(&self) -> BlockSet {
        (0..self.0.len()).filter(|block| self.0[*block] != HOLE).collect()
    }

    /// Those of some blocks, without the holes at their end.
    pub(super) fn of(&self, blocks: &Range<usize>) -> Vec<u32> {
        let mut sums: Vec<u32> = blocks.clone().map(|block| self.get(block)).collect();
        while sums.pop_if(|sum| *sum == HOLE).is_some() {}
        sums
    }

    pub(super) fn replace(&mut self, blocks: &Range<usize>, sums: &[u32]) {
        self.0.resize(self.0.len().max(blocks.end), HOLE);
        self.0[blocks.clone()].copy_from_slice(sums);
        while self.0.pop_if(|sum| *sum == HOLE).is_some() {}
    }
}
