//! The checksum of a block, which a writer makes and every later receiver checks.

use xxhash_rust::xxh3::xxh3_64;

use crate::limits::BLOCK_BYTES;

/// Stands in for the checksum of a block that holds no data.
pub const HOLE: u32 = 0;

pub type Block = [u8; BLOCK_BYTES as usize];

/// The low half of the block's xxh3, and never [`HOLE`].
pub fn of_block(block: &Block) -> u32 {
    (xxh3_64(block) as u32).max(HOLE + 1)
}
