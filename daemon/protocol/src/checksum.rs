//! The checksum of a block, which a writer makes and every later receiver checks.

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::limits::BLOCK_BYTES;

/// Stands in for the checksum of a block that holds no data.
pub const HOLE: u32 = 0;

pub type Block = [u8; BLOCK_BYTES as usize];

/// The low half of the block's xxh3, and never [`HOLE`].
pub fn of_block(block: &Block) -> u32 {
    (xxh3_64(block) as u32).max(HOLE + 1)
}

/// That of a block which has these bytes, and then zeros.
pub(crate) fn of_start(bytes: &[u8]) -> u32 {
    static ZEROS: Block = [0; _];
    // The shim has no room for a block on its stack.
    let mut hasher = Xxh3Default::new();
    hasher.update(bytes);
    hasher.update(&ZEROS[bytes.len()..]);
    (hasher.digest() as u32).max(HOLE + 1)
}
