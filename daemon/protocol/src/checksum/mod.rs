//! The checksum of a block, which a writer makes and every later receiver checks.

#[cfg(target_arch = "x86_64")]
mod copying;

use crate::limits::BLOCK_BYTES;

/// Stands in for the checksum of a block that holds no data.
pub const HOLE: u32 = 0;

pub type Block = [u8; BLOCK_BYTES as usize];

/// The low half of the block's xxh3, and never [`HOLE`].
pub fn of_block(block: &Block) -> u32 {
    #[cfg(feature = "wide-vectors")]
    let hash = twox_hash::XxHash3_64::oneshot(block);
    #[cfg(not(feature = "wide-vectors"))]
    let hash = xxhash_rust::xxh3::xxh3_64(block);
    of_hash(hash)
}

/// Copies a block, and returns what [`of_block`] would for the copy.
#[cfg(target_arch = "x86_64")]
pub fn copy_block(from: &Block, into: &mut Block) -> u32 {
    // SAFETY: every x86-64 processor has SSE2.
    of_hash(unsafe { copying::copy_and_hash(from, into) })
}

fn of_hash(hash: u64) -> u32 {
    (hash as u32).max(HOLE + 1)
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    #[test]
    fn the_daemon_and_the_shim_agree() {
        for seed in 0..100 {
            let block = core::array::from_fn(|place| xxh3_64(&(seed * place).to_le_bytes()) as u8);
            assert_eq!(of_block(&block), xxh3_64(&block) as u32);
            #[cfg(target_arch = "x86_64")]
            {
                let mut copy = [1; _];
                assert_eq!(copy_block(&block, &mut copy), of_block(&block));
                assert_eq!(copy, block);
            }
        }
    }
}
