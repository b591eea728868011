//! Runs: the writes that an owner journals and hands to its device in one step.

use std::ops::Range;

use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, PAIR_BYTES};

use super::extent::{Content, Extent};
use crate::blocks::{self, BLOCK};
use crate::device::Operation;

/// Plain writes that follow each other within one chunk, or one extent of any other kind.
pub struct Run {
    pub(super) extents: Vec<Extent>,
    /// A checksum for its part of each block that it touches.
    pub(super) sums: Vec<u32>,
    /// It and the next run fill a pair of chunks.
    pub(super) begins_pair: bool,
}

impl Run {
    pub fn of(extent: Extent) -> Run {
        Run { sums: extent.fragment_sums(), extents: vec![extent], begins_pair: false }
    }

    /// Joins extents that each lie within one chunk, and come with their fragments' checksums.
    pub fn join(extents: impl IntoIterator<Item = (Extent, Vec<u32>)>) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (extent, sums) in extents {
            match runs.last_mut().filter(|run| run.leads_to(&extent)) {
                Some(run) if !extent.offset.is_multiple_of(CHUNK_BYTES) => run.push(extent, sums),
                _ => runs.push(Run { extents: vec![extent], sums, begins_pair: false }),
            }
        }
        for next in 1..runs.len() {
            let range = runs[next - 1].range().start..runs[next].range().end;
            runs[next - 1].begins_pair = runs[next - 1].leads_to(&runs[next].extents[0])
                && range.start.is_multiple_of(PAIR_BYTES)
                && range.end - range.start == PAIR_BYTES;
        }
        runs
    }

    fn leads_to(&self, next: &Extent) -> bool {
        let is_plain =
            |extent: &Extent| matches!(extent.content, Content::Data(_) | Content::Summed(_));
        is_plain(&self.extents[0]) && is_plain(next) && self.range().end == next.offset
    }

    fn push(&mut self, extent: Extent, sums: Vec<u32>) {
        let (offset, seam) = (extent.offset, self.sums.len() - 1);
        let shares_block = !offset.is_multiple_of(BLOCK_BYTES);
        self.extents.push(extent);
        self.sums.extend(&sums[usize::from(shares_block)..]);
        if shares_block {
            let (mut block, start) = ([0; BLOCK], offset / BLOCK_BYTES * BLOCK_BYTES);
            self.copy_to(&mut block, start);
            self.sums[seam] =
                blocks::checksum(&block[self.range().start.saturating_sub(start) as usize..]);
        }
    }

    pub fn range(&self) -> Range<u64> {
        self.extents[0].offset..self.extents[self.extents.len() - 1].range().end
    }

    pub(super) fn is_hole(&self) -> bool {
        self.extents[0].bytes().is_none()
    }

    /// Lays the run over `bytes`, which are the file's from `start` on.
    pub(super) fn copy_to(&self, bytes: &mut [u8], start: u64) {
        let end = start + bytes.len() as u64;
        let first = self.extents.partition_point(|extent| extent.range().end <= start);
        for extent in self.extents[first..].iter().take_while(|extent| extent.offset < end) {
            let part = extent.offset.max(start)..extent.range().end.min(end);
            let place = &mut bytes[blocks::place(&part, start)];
            match extent.bytes() {
                Some(new) => place.copy_from_slice(&new[blocks::place(&part, extent.offset)]),
                None => place.fill(0),
            }
        }
    }

    /// What makes a backing file hold the run. Not for a patch.
    pub(super) fn operations(&self) -> impl Iterator<Item = Operation> {
        self.extents.iter().filter_map(Extent::operation)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn join(extents: impl IntoIterator<Item = Extent>) -> Vec<Run> {
        Run::join(extents.into_iter().map(|extent| (extent.clone(), extent.fragment_sums())))
    }

    #[test]
    fn only_bytes_without_a_gap_fill_a_pair() {
        let data = |Range { start, end }: Range<u64>| {
            Extent::data(start << 10, vec![1; (end - start) as usize * 1024].into())
        };
        let pairs = |extents: &[Extent]| {
            Vec::from_iter(join(extents.to_vec()).iter().map(|run| run.begins_pair))
        };
        let filled = [2048..2051, 2051..3072, 3072..4096, 4096..5120].map(data);
        assert_eq!(pairs(&filled), [true, false, false]);
        assert_eq!(pairs(&filled[1..]), [false; 3]);
        assert_eq!(pairs(&[0..1024, 1025..2048, 2048..3072].map(data)), [false; 3]);
        assert_eq!(pairs(&[data(0..1024), Extent::zeros(CHUNK_BYTES..PAIR_BYTES)]), [false; 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(200))]

        #[test]
        fn a_run_has_the_checksums_of_one_write(
            offset in 0..2 * BLOCK_BYTES,
            lengths in vec(prop_oneof![1..50usize, Just(BLOCK), 1..3 * BLOCK], 1..8),
        ) {
            let bytes = Vec::from_iter((0..lengths.iter().sum()).map(|at: usize| (at % 251) as u8));
            let (whole, mut end) = (Extent::data(offset, bytes.into()), offset);
            let runs = join(lengths.iter().map(|length| {
                end += *length as u64;
                whole.part(&(end - *length as u64..end))
            }));
            prop_assert_eq!((runs.len(), &runs[0].sums), (1, &whole.fragment_sums()));
        }
    }
}
