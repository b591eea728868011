//! The checksums of blocks in backing files, with which a client verifies what it reads off a disk.
//!
//! The table is lossy. A client that finds no checksum, or one that does not match, has the daemon
//! do the read. So an outdated row costs a call, and cannot pass wrong bytes.

use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::Ino;
use crate::checksum::{self, HOLE};
use crate::limits::BLOCK_BYTES;
use crate::seqlock::Seqlock;
use crate::spread::spread;

const BLOCK: usize = BLOCK_BYTES as usize;
const ROW_BLOCKS: u64 = 32;
/// The bytes that one row covers, from a multiple of this on.
pub const ROW_BYTES: u64 = ROW_BLOCKS * BLOCK_BYTES;
/// Enough for 32 GiB of long files.
const ROWS: usize = 1 << 18;
/// The inode, the row's number in the file, and a bit for each checksum that is known.
const HEAD_WORDS: usize = 3;
const WORDS: usize = HEAD_WORDS + ROW_BLOCKS as usize / 2;

#[repr(C)]
pub struct BlockSums {
    is_required: AtomicU32,
    rows: [Seqlock<WORDS>; ROWS],
}

/// The checksums of some of the blocks in one row.
pub struct Row([u64; WORDS]);

impl Row {
    /// Whether `bytes` are right. They start at the block at `offset`, and end in this row. The last
    /// block is cut short only by the end of the file.
    pub fn vouches_for(&self, offset: u64, bytes: &[u8]) -> bool {
        let matches = |(index, block): (usize, &[u8])| {
            let sum = (self.0[HEAD_WORDS + index / 2] >> (index % 2 * 32)) as u32;
            self.0[2] >> index & 1 != 0
                && match (sum, block.try_into()) {
                    (HOLE, _) => block.iter().fold(0, |all, byte| all | byte) == 0,
                    (_, Ok(whole)) => checksum::of_block(whole) == sum,
                    (_, Err(_)) => checksum::of_start(block) == sum,
                }
        };
        ((offset % ROW_BYTES) as usize / BLOCK..).zip(bytes.chunks(BLOCK)).all(matches)
    }
}

impl BlockSums {
    /// Not if all scratch is memory.
    pub fn is_required(&self) -> bool {
        self.is_required.load(Relaxed) != 0
    }

    pub fn set_required(&self, is_required: bool) {
        self.is_required.store(is_required.into(), Relaxed);
    }

    fn place(&self, ino: Ino, number: u64) -> &Seqlock<WORDS> {
        &self.rows[(spread(ino.0, ROWS) + number as usize) % ROWS]
    }

    /// The row with the byte at `offset`.
    pub fn row(&self, ino: Ino, offset: u64) -> Option<Row> {
        let number = offset / ROW_BYTES;
        self.place(ino, number).read().filter(|words| words[..2] == [ino.0, number]).map(Row)
    }

    /// For the daemon: enters the checksums of `blocks`. Those that `sums` lacks at its end are holes.
    pub fn publish(&self, ino: Ino, blocks: Range<u64>, sums: &[u32]) {
        self.update(ino, &blocks, true, |words, index, block| {
            let sum = sums.get((block - blocks.start) as usize).copied().unwrap_or(HOLE);
            let (word, shift) = (&mut words[HEAD_WORDS + index / 2], index % 2 * 32);
            *word = *word & !(u64::from(u32::MAX) << shift) | u64::from(sum) << shift;
            words[2] |= 1 << index;
        });
    }

    /// For the daemon, before it changes these bytes.
    pub fn withdraw(&self, ino: Ino, bytes: &Range<u64>) {
        let blocks = bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES);
        self.update(ino, &blocks, false, |words, index, _| words[2] &= !(1 << index));
    }

    fn update(
        &self,
        ino: Ino,
        blocks: &Range<u64>,
        adds: bool,
        change: impl Fn(&mut [u64; WORDS], usize, u64),
    ) {
        for number in (blocks.start / ROW_BLOCKS..blocks.end.div_ceil(ROW_BLOCKS))
            .filter(|_| self.is_required())
        {
            let known = self.row(ino, number * ROW_BYTES).map(|row| row.0);
            let Some(mut words) = known.or(adds.then_some([0; WORDS])) else { continue };
            words[..2].copy_from_slice(&[ino.0, number]);
            let first = number * ROW_BLOCKS;
            for block in blocks.start.max(first)..blocks.end.min(first + ROW_BLOCKS) {
                change(&mut words, (block - first) as usize, block);
            }
            self.place(ino, number).write(words);
        }
    }
}
