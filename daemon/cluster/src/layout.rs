//! Layouts: how one file's chunks are spread over the partitions.
//!
//! A chunk that has been *placed* never gets another owner, and no byte is sent to a chunk before it
//! is placed. So an outdated layout may know too little, but is never wrong.

use std::ops::Range;

use mayfly_protocol::limits::{CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Ino, Partition, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Part of the inode. Chunk 0 always lives with the inode, so that a small file needs one daemon.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// From chunk 2 on, each pair has one owner.
    ///
    /// Pairs are dealt out in rounds, one to each node, so that a long write keeps all evenly
    /// busy and full. Where a round starts is hashed, so that no stride keeps meeting the same one.
    Hashed,
    /// Chunks `1..until` are the writer's. The rest are not placed yet, and are holes.
    Local { writer: Rank, until: u64 },
    /// Chunks `1..until` are the writer's, and the rest are hashed. The writer gets none of those
    /// until every other node has had `lead` of them.
    Spilled { writer: Rank, until: u64, lead: u64 },
}

impl Layout {
    /// For a new file that is to stay with whichever node first writes past chunk 0.
    pub const UNCLAIMED: Layout = Layout::Local { writer: Rank(0), until: 1 };

    pub fn is_placed(self, chunk: u64) -> bool {
        !matches!(self, Layout::Local { until, .. } if chunk >= until)
    }

    /// The node that has kept chunks of the file as their writer, and those chunks.
    pub fn local_chunks(self) -> Option<(Rank, Range<u64>)> {
        match self {
            Layout::Local { writer, until } | Layout::Spilled { writer, until, .. } => {
                (until > 1).then_some((writer, 1..until))
            }
            Layout::Hashed => None,
        }
    }

    /// Whether `rank` can be given more chunks.
    pub fn is_open_to(self, rank: Rank) -> bool {
        matches!(self, Layout::Local { writer, until } if until == 1 || writer == rank)
    }

    /// Gives `writer` the chunks before `wanted`. A second writer ends the local range instead.
    pub fn extended(self, writer: Rank, wanted: u64) -> Layout {
        match self {
            Layout::Local { until, .. } if self.is_open_to(writer) => {
                Layout::Local { writer, until: until.max(wanted) }
            }
            _ => self.closed(),
        }
    }

    /// Ends the local range because `writer` holds `lead` chunks more than other nodes do.
    pub fn spilled(self, writer: Rank, lead: u64) -> Layout {
        match self {
            Layout::Local { until, .. } if self.is_open_to(writer) => {
                Layout::Spilled { writer, until, lead }
            }
            _ => self.closed(),
        }
    }

    /// Ends the local range, so that a long file is spread evenly in the end.
    pub fn closed(self) -> Layout {
        match self {
            Layout::Local { writer, until } => {
                Layout::Spilled { writer, until, lead: until.saturating_sub(1) }
            }
            _ => self,
        }
    }

    /// The later of this layout and one that has just been heard of, for the same file.
    pub fn merged(self, heard: Layout) -> Layout {
        match (self, heard) {
            (Layout::Local { until, .. }, Layout::Local { until: other, .. }) if until > other => {
                self
            }
            (Layout::Spilled { .. }, _) => self,
            _ => heard,
        }
    }
}

/// The owners of one file's chunks.
#[derive(Clone, Copy, Debug)]
pub struct ChunkMap {
    pub(crate) nodes: u16,
    pub(crate) partitions_per_node: u16,
    pub(crate) ino: Ino,
    pub(crate) layout: Layout,
}

impl ChunkMap {
    /// For a chunk that is not placed, a partition that can tell that it is a hole.
    pub fn owner(self, chunk: u64) -> Partition {
        let others = self.nodes - 1;
        self.at_home(match self.layout {
            _ if chunk == 0 => Rank(self.ino.partition().0),
            Layout::Local { writer, until } | Layout::Spilled { writer, until, .. }
                if chunk < until =>
            {
                writer
            }
            Layout::Spilled { writer, until, lead }
                if chunk - until < lead.saturating_mul(others.into()) =>
            {
                let index = self.deal(chunk, others);
                Rank(index + u16::from(index >= writer.0))
            }
            _ => Rank(self.deal(chunk, self.nodes)),
        })
    }

    /// A file has one partition for each node, so more partitions cost it no more messages.
    pub(crate) fn at_home(self, rank: Rank) -> Partition {
        if self.partitions_per_node == 1 || rank.0 == self.ino.partition().0 {
            return Partition(rank.0);
        }
        let index = xxh3_64_with_seed(&[], self.ino.0) % u64::from(self.partitions_per_node);
        Partition(index as u16 * self.nodes + rank.0)
    }

    /// Under any layout.
    pub fn all_owners(self) -> impl Iterator<Item = Partition> {
        (0..self.nodes).map(move |rank| self.at_home(Rank(rank)))
    }

    /// Which of `takers` nodes gets the chunk's pair.
    fn deal(self, chunk: u64, takers: u16) -> u16 {
        let (pair, count) = (chunk / (PAIR_BYTES / CHUNK_BYTES), u64::from(takers));
        let first = xxh3_64_with_seed(&(pair / count).to_le_bytes(), self.ino.0) % count;
        ((first + pair) % count) as u16
    }

    /// The partitions that may hold any of these bytes.
    pub fn owners(self, bytes: Range<u64>) -> Vec<Partition> {
        if bytes.is_empty() {
            return Vec::new();
        }
        let (first, end) = (bytes.start / CHUNK_BYTES, bytes.end.div_ceil(CHUNK_BYTES));
        let until = self.layout.local_chunks().map_or(1, |(_, local)| local.end);
        let hashed = first.max(until)..end;
        if end.saturating_sub(hashed.start) > 4 * u64::from(self.nodes) {
            return self.all_owners().collect();
        }
        // Two chunks stand for all before the hashed ones.
        let chunks = (first..end.min(until)).take(2).chain(hashed);
        let mut owners: Vec<Partition> = chunks.map(|chunk| self.owner(chunk)).collect();
        owners.sort_unstable();
        owners.dedup();
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITER: Rank = Rank(1);

    fn map(partitions: u16, layout: Layout) -> ChunkMap {
        ChunkMap {
            nodes: partitions,
            partitions_per_node: 1,
            ino: Ino::new(Partition(0), 77),
            layout,
        }
    }

    #[test]
    fn no_change_moves_a_placed_chunk_and_none_is_undone_by_an_older_layout() {
        let mut layouts = vec![Layout::UNCLAIMED];
        for _ in 0..3 {
            for old in std::mem::take(&mut layouts) {
                layouts.push(old.closed());
                let first = layouts.len() - 1;
                for writer in [Rank(0), WRITER] {
                    layouts.extend([2, 6].map(|until| old.extended(writer, until)));
                    layouts.extend([0, 3].map(|lead| old.spilled(writer, lead)));
                }
                for &new in &layouts[first..] {
                    assert_eq!((old.merged(new), new.merged(old)), (new, new));
                    for chunk in (0..30).filter(|chunk| old.is_placed(*chunk)) {
                        assert!(new.is_placed(chunk));
                        assert_eq!(map(4, old).owner(chunk), map(4, new).owner(chunk));
                    }
                }
            }
        }
    }

    #[test]
    fn other_partitions_catch_up_with_the_writer_of_a_long_file() {
        for (partitions, rounds) in [(2, 100), (2, 300), (5, 100), (5, 300)] {
            let map = map(partitions, Layout::UNCLAIMED.extended(WRITER, 100).closed());
            let mut loads = vec![0u64; partitions.into()];
            (0..u64::from(partitions) * rounds).for_each(|it| loads[map.owner(it).index()] += 1);
            assert!(loads.iter().all(|load| load.abs_diff(rounds) <= 4), "{loads:?}");
        }
    }

    #[test]
    fn the_owners_of_a_range_are_all_found_and_a_local_file_has_two() {
        let local = Layout::UNCLAIMED.extended(WRITER, 20);
        for map in [Layout::Hashed, local, local.spilled(WRITER, 2)].map(|it| map(4, it)) {
            for (first, end) in (0..50).flat_map(|end| (0..end).map(move |first| (first, end))) {
                let owners = map.owners(first * CHUNK_BYTES..end * CHUNK_BYTES);
                assert!((first..end).all(|chunk| owners.contains(&map.owner(chunk))));
            }
        }
        assert_eq!(map(4, local).owners(0..20 * CHUNK_BYTES), [0, WRITER.0].map(Partition));
    }
}
