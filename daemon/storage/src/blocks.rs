//! Blocks: their checksums, sets of them, and how a byte range falls into chunks.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
pub use mayfly_protocol::checksum::HOLE;
use mayfly_protocol::checksum::of_block;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::shared_cache::BlockMask;
use rkyv::{Archive, Deserialize, Serialize};

pub const BLOCK: usize = BLOCK_BYTES as usize;
static ZEROS: [u8; BLOCK] = [0; BLOCK];

/// The checksum of a block. A short one counts as padded with zeros, so a file can grow past it.
pub fn checksum(block: &[u8]) -> u32 {
    block.try_into().map(of_block).unwrap_or_else(|_| {
        let mut padded = [0; BLOCK];
        padded[..block.len()].copy_from_slice(block);
        of_block(&padded)
    })
}

/// Whether `block` is what `sum` was made from.
pub fn matches(block: &[u8], sum: u32) -> bool {
    if sum == HOLE {
        block.chunks(BLOCK).all(|part| part == &ZEROS[..part.len()])
    } else {
        checksum(block) == sum
    }
}

/// Whether `bytes` are the blocks that `sums` were made from. The last may lack its padding.
pub fn all_match(bytes: &[u8], sums: &[u32]) -> bool {
    bytes.len().div_ceil(BLOCK) == sums.len()
        && bytes.chunks(BLOCK).zip(sums).all(|(block, sum)| matches(block, *sum))
}

/// Splits `range` at every multiple of `unit`.
pub fn split(range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let part = start..range.end.min((start / unit + 1) * unit);
        start = part.end;
        (!part.is_empty()).then_some(part)
    })
}

/// The chunk that `part` lies in, and the blocks of it that `part` touches.
pub fn locate(part: &Range<u64>) -> (u64, Range<usize>) {
    let chunk = part.start / CHUNK_BYTES;
    let base = chunk * CHUNK_BYTES;
    (
        chunk,
        ((part.start - base) / BLOCK_BYTES) as usize
            ..(part.end - base).div_ceil(BLOCK_BYTES) as usize,
    )
}

/// The inverse of [`locate`]: the bytes of a file that these blocks cover.
pub fn byte_range(chunk: u64, blocks: &Range<usize>) -> Range<u64> {
    let base = chunk * CHUNK_BYTES;
    base + blocks.start as u64 * BLOCK_BYTES..base + blocks.end as u64 * BLOCK_BYTES
}

/// Where `part` lies in bytes that begin at `start`.
pub fn place(part: &Range<u64>, start: u64) -> Range<usize> {
    (part.start - start) as usize..(part.end - start) as usize
}

/// `part` of a file, out of `bytes`, which start at `start` and are followed by a hole.
pub fn slice_padded(bytes: &Bytes, start: u64, part: &Range<u64>) -> Bytes {
    let within = place(part, start);
    if within.end <= bytes.len() {
        return bytes.slice(within);
    }
    let mut padded = BytesMut::from(bytes.get(within.start..).unwrap_or_default());
    padded.resize(within.len(), 0);
    padded.freeze()
}

/// The runs of blocks that differ, each from its first changed byte to its last.
pub(crate) fn changed_runs(old: &[u8], new: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, (old, new)) in old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate() {
        let block = index * BLOCK..index * BLOCK + new.len();
        match runs.last_mut() {
            _ if old == new => {}
            Some(run) if run.end == block.start => run.end = block.end,
            _ => runs.push(block),
        }
    }
    for run in &mut runs {
        let mut changed = run.clone().filter(|at| old[*at] != new[*at]);
        let first = changed.next().unwrap_or(run.start);
        *run = first..changed.next_back().unwrap_or(first) + 1;
    }
    runs
}

/// Some of the blocks of one chunk.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockSet(pub BlockMask);

impl BlockSet {
    pub const ALL: BlockSet = BlockSet([u64::MAX; _]);

    pub fn of(blocks: Range<usize>) -> BlockSet {
        let below = |block: usize, word: usize| match block.saturating_sub(word * 64) {
            64.. => u64::MAX,
            bits => (1 << bits) - 1,
        };
        BlockSet(std::array::from_fn(|word| below(blocks.end, word) & !below(blocks.start, word)))
    }

    pub fn contains(&self, block: usize) -> bool {
        self.0[block / 64] >> (block % 64) & 1 != 0
    }

    pub fn with(self, other: BlockSet) -> BlockSet {
        BlockSet(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn without(self, other: BlockSet) -> BlockSet {
        BlockSet(std::array::from_fn(|word| self.0[word] & !other.0[word]))
    }

    pub fn within(self, blocks: Range<usize>) -> BlockSet {
        self.without(BlockSet::ALL.without(BlockSet::of(blocks)))
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum::<u64>() * BLOCK_BYTES
    }

    pub fn is_empty(&self) -> bool {
        *self == BlockSet::default()
    }

    /// The longest runs of neighbouring blocks, in order.
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let mut rest = self;
        std::iter::from_fn(move || {
            let start = rest.first()?;
            let end = BlockSet::of(start..BLOCKS_PER_CHUNK)
                .without(rest)
                .first()
                .unwrap_or(BLOCKS_PER_CHUNK);
            rest = rest.without(BlockSet::of(0..end));
            Some(start..end)
        })
    }

    fn first(&self) -> Option<usize> {
        let word = self.0.iter().position(|word| *word != 0)?;
        Some(word * 64 + self.0[word].trailing_zeros() as usize)
    }
}

impl FromIterator<usize> for BlockSet {
    fn from_iter<I: IntoIterator<Item = usize>>(blocks: I) -> BlockSet {
        let mut set = BlockSet::default();
        blocks.into_iter().for_each(|block| set.0[block / 64] |= 1 << (block % 64));
        set
    }
}

/// Ranges of whole blocks, sorted and apart.
#[derive(Archive, Serialize, Deserialize, Clone, Default, PartialEq, Eq)]
pub struct Ranges(pub Vec<Range<u64>>);

impl Ranges {
    pub fn add(&mut self, mut new: Range<u64>) {
        for old in self
            .0
            .extract_if(.., |old| old.start <= new.end && new.start <= old.end)
            .collect::<Vec<_>>()
        {
            new = new.start.min(old.start)..new.end.max(old.end);
        }
        self.0.insert(self.0.partition_point(|old| old.start < new.start), new);
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.0.iter().any(|known| known.start <= range.start && range.end <= known.end)
    }

    pub fn blocks_in(&self, chunk: u64) -> BlockSet {
        let (start, end) = (chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES);
        let overlapping = self.0[self.0.partition_point(|range| range.end <= start)..]
            .iter()
            .take_while(|range| range.start < end);
        let blocks = overlapping
            .map(|range| BlockSet::of(locate(&(range.start.max(start)..range.end.min(end))).1));
        blocks.fold(BlockSet::default(), BlockSet::with)
    }

    /// The parts of `range` that lie in these.
    pub fn within(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let later = &self.0[self.0.partition_point(|known| known.end <= range.start)..];
        let parts =
            later.iter().map(|known| known.start.max(range.start)..known.end.min(range.end));
        parts.take_while(|part| !part.is_empty()).collect()
    }

    /// The other parts of `range`.
    pub fn outside(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut start = range.start;
        let ends =
            self.within(range.clone()).into_iter().chain(std::iter::once(range.end..range.end));
        let gaps = ends.map(|part| std::mem::replace(&mut start, part.end)..part.start);
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    /// The ranges below `size`, in parts that lie within one chunk.
    pub fn parts(self, size: u64) -> impl Iterator<Item = Range<u64>> {
        self.0
            .into_iter()
            .flat_map(move |range| split(range.start..range.end.min(size), CHUNK_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn blocks() -> impl Strategy<Value = Range<usize>> {
        let edge = || prop_oneof![0..=BLOCKS_PER_CHUNK, (0..=4usize).prop_map(|word| word * 64)];
        (edge(), edge()).prop_map(|(one, other)| one.min(other)..one.max(other))
    }

    #[test]
    fn a_checksum_has_its_golden_value_however_it_is_padded() {
        assert_eq!([checksum(b"mayfly"), checksum(b"mayfly\0\0")], [0x2adf_2641; 2]);
        assert!(matches(&[0; BLOCK], HOLE) && !matches(b"\0\0\x01", HOLE));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(300))]

        #[test]
        fn a_block_set_behaves_as_a_set(steps in proptest::collection::vec((0..4, blocks()), 1..8)) {
            let (mut set, mut model) = (BlockSet::default(), BTreeSet::new());
            for (operation, blocks) in steps {
                match operation {
                    0 => model.retain(|block| !blocks.contains(block)),
                    1 => model.retain(|block| blocks.contains(block)),
                    _ => model.extend(blocks.clone()),
                }
                set = match operation {
                    0 => set.without(BlockSet::of(blocks)),
                    1 => set.within(blocks),
                    _ => set.with(BlockSet::of(blocks)),
                };
                let runs: Vec<_> = set.runs().collect();
                prop_assert!(runs.windows(2).all(|pair| pair[0].end < pair[1].start));
                prop_assert!(runs.into_iter().flatten().eq(model.iter().copied()));
                prop_assert_eq!(set, model.iter().copied().collect());
                prop_assert_eq!(set.bytes(), model.len() as u64 * BLOCK_BYTES);
            }
        }

        #[test]
        fn parts_tile_their_range(start in 0..3 * CHUNK_BYTES, length in 0..3 * CHUNK_BYTES) {
            let mut reached = start;
            for part in split(start..start + length, CHUNK_BYTES) {
                let (chunk, blocks) = locate(&part);
                let covered = part.start / BLOCK_BYTES * BLOCK_BYTES..part.end.next_multiple_of(BLOCK_BYTES);
                prop_assert!(part.start == reached && blocks.end <= BLOCKS_PER_CHUNK);
                prop_assert_eq!(byte_range(chunk, &blocks), covered);
                reached = part.end;
            }
            prop_assert_eq!(reached, start + length);
        }
    }
}
