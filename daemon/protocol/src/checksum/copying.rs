//! xxh3 of a block as it is being copied, with nothing above SSE2.
//!
//! A copy waits for memory and a hash for arithmetic, so in one pass the two take little longer
//! than the copy alone. No crate offers that. The steps and constants are those of the xxHash
//! specification, for an input of this one length and the default secret.

use core::arch::asm;
use core::arch::x86_64::*;
use core::mem::transmute;

use xxhash_rust::const_xxh3::const_custom_default_secret;

use super::Block;

const STRIPE_BYTES: usize = 64;
/// After so many the accumulators are scrambled.
const STRIPES_PER_ROUND: usize = 16;
const ROUNDS: usize = size_of::<Block>() / STRIPE_BYTES / STRIPES_PER_ROUND;
/// Plain stores wait for each line, which the processor does not ask for early enough.
const PREFETCH_BYTES: usize = 1024;

const SECRET: [u8; 192] = const_custom_default_secret(0);
/// Where in it the keys start: of the last stripe, of a scramble, and of the final merge.
const LAST_KEY: usize = SECRET.len() - STRIPE_BYTES - 7;
const SCRAMBLE_KEY: usize = SECRET.len() - STRIPE_BYTES;
const MERGE_KEY: usize = 11;

const PRIMES_32: [u64; 3] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d];
const PRIMES_64: [u64; 5] = [
    0x9e37_79b1_85eb_ca87,
    0xc2b2_ae3d_27d4_eb4f,
    0x1656_67b1_9e37_79f9,
    0x85eb_ca77_c2b2_ae63,
    0x27d4_eb2f_1656_67c5,
];
const AVALANCHE_PRIME: u64 = 0x1656_6791_9e37_79f9;

/// A stripe, or the eight accumulators.
type Lanes = [__m128i; 4];

fn lanes(stripe: [u8; STRIPE_BYTES]) -> Lanes {
    // SAFETY: any bits are valid in both.
    unsafe { transmute(stripe) }
}

fn bytes(lanes: Lanes) -> [u8; STRIPE_BYTES] {
    // SAFETY: any bits are valid in both.
    unsafe { transmute(lanes) }
}

#[inline(always)]
fn key(start: usize) -> Lanes {
    lanes(SECRET[start..].first_chunk().copied().expect("a key lies within the secret"))
}

/// The hash is of the bytes that were stored, even if another thread is changing `from`.
#[target_feature(enable = "sse2")]
pub(super) fn copy_and_hash(from: &Block, into: &mut Block) -> u64 {
    let ([a, b, c], [d, e, f, g, h]) = (PRIMES_32, PRIMES_64);
    // SAFETY: any bits are valid in both.
    let mut sums: Lanes = unsafe { transmute([c, d, e, f, g, b, h, a]) };
    let (from, into) = (from.as_chunks().0, into.as_chunks_mut().0);
    for round in 0..ROUNDS {
        let first = round * STRIPES_PER_ROUND;
        let is_last = round + 1 == ROUNDS;
        for step in 0..STRIPES_PER_ROUND - 1 {
            let stripe = copy(&from[first + step], &mut into[first + step]);
            accumulate(&mut sums, stripe, key(8 * step));
        }
        let step = STRIPES_PER_ROUND - 1;
        let stripe = copy(&from[first + step], &mut into[first + step]);
        accumulate(&mut sums, stripe, key(if is_last { LAST_KEY } else { 8 * step }));
        if !is_last {
            scramble(&mut sums);
        }
    }
    merge(sums)
}

#[inline(always)]
fn copy(from: &[u8; STRIPE_BYTES], into: &mut [u8; STRIPE_BYTES]) -> Lanes {
    let (a, b, c, d);
    // SAFETY: it reads `from` and writes `into`, and a prefetch may name any address. In assembly,
    // because the compiler would be free to read `from` twice.
    unsafe {
        asm!(
            "prefetcht0 [{from} + {ahead}]",
            "prefetchw [{into} + {ahead}]",
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + 32]",
            "movups {d}, [{from} + 48]",
            "movups [{into}], {a}",
            "movups [{into} + 16], {b}",
            "movups [{into} + 32], {c}",
            "movups [{into} + 48], {d}",
            from = in(reg) from,
            into = in(reg) into,
            ahead = const PREFETCH_BYTES,
            a = out(xmm_reg) a,
            b = out(xmm_reg) b,
            c = out(xmm_reg) c,
            d = out(xmm_reg) d,
            options(nostack, preserves_flags),
        );
    }
    [a, b, c, d]
}

#[inline]
#[target_feature(enable = "sse2")]
fn accumulate(sums: &mut Lanes, stripe: Lanes, keys: Lanes) {
    for (lane, sum) in sums.iter_mut().enumerate() {
        let keyed = _mm_xor_si128(stripe[lane], keys[lane]);
        let product = _mm_mul_epu32(keyed, _mm_shuffle_epi32::<0b11_11_01_01>(keyed));
        let swapped = _mm_shuffle_epi32::<0b01_00_11_10>(stripe[lane]);
        *sum = _mm_add_epi64(*sum, _mm_add_epi64(product, swapped));
    }
}

#[inline]
#[target_feature(enable = "sse2")]
fn scramble(sums: &mut Lanes) {
    let prime = _mm_set1_epi64x(PRIMES_32[0] as i64);
    for (sum, key) in sums.iter_mut().zip(key(SCRAMBLE_KEY)) {
        let mixed = _mm_xor_si128(_mm_xor_si128(*sum, _mm_srli_epi64::<47>(*sum)), key);
        let high = _mm_mul_epu32(_mm_srli_epi64::<32>(mixed), prime);
        *sum = _mm_add_epi64(_mm_mul_epu32(mixed, prime), _mm_slli_epi64::<32>(high));
    }
}

#[inline]
fn merge(sums: Lanes) -> u64 {
    let (sums, keys) = (bytes(sums), bytes(key(MERGE_KEY)));
    let mut hash = (size_of::<Block>() as u64).wrapping_mul(PRIMES_64[0]);
    for (pair, key) in sums.as_chunks().0.iter().zip(keys.as_chunks().0) {
        let keyed = u128::from_le_bytes(*pair) ^ u128::from_le_bytes(*key);
        let product = u128::from(keyed as u64) * (keyed >> 64);
        hash = hash.wrapping_add(product as u64 ^ (product >> 64) as u64);
    }
    hash = (hash ^ hash >> 37).wrapping_mul(AVALANCHE_PRIME);
    hash ^ hash >> 32
}
