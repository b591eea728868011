//! Which partition a name or a chunk belongs to.
//!
//! Hashes map to partitions in order, so a directory that is read partition by partition is sorted
//! by hash, and a hash serves as a listing's cursor.
//!
//! Each node is the *home* of one partition that has names. Where the map can change it is also that
//! of a few with only chunks, so that what a lost node had can be copied to several others.

use mayfly_protocol::{Ino, Partition, Rank};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::layout::{ChunkMap, Layout};

/// Cursors below this one stand for the start of a listing, `.` and `..`.
pub const FIRST_NAME_HASH: u64 = 2;
const NAME_HASH_BITS: u32 = 62;
const PARTITIONS_PER_NODE_MAX: u16 = 8;

/// Whether an inode is part of a dataset, of which no server has records.
pub fn in_dataset(ino: Ino) -> bool {
    ino.0 & Ino::DATASET_MARK != 0
}

/// Whether an inode was made for something that a buffer's source had.
pub fn is_imported(ino: Ino) -> bool {
    ino.0 & (Ino::DATASET_MARK | Ino::IMPORTED_MARK) == Ino::IMPORTED_MARK
}

/// The id for such an inode, from one that its owner has given out.
pub fn imported_id(ino: Ino) -> Ino {
    Ino(ino.0 | Ino::IMPORTED_MARK)
}

/// The id that a path of a dataset gets if another has taken `ino`.
pub fn next_dataset_id(ino: Ino) -> Ino {
    Ino::new(ino.partition(), Ino::DATASET_MARK | ((ino.0 + 1) % Ino::DATASET_MARK))
}

/// A name's place in its directory. One more than it still fits a positive `off_t`.
pub fn name_hash(directory: Ino, name: &[u8]) -> u64 {
    (xxh3_64_with_seed(name, directory.0) >> (64 - NAME_HASH_BITS)).max(FIRST_NAME_HASH)
}

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    nodes: u16,
    per_node: u16,
}

impl Placement {
    pub(crate) fn new(nodes: u16, can_change: bool) -> Placement {
        let most = PARTITIONS_PER_NODE_MAX.min(nodes).min(u16::MAX / nodes);
        Placement { nodes, per_node: if can_change { most } else { 1 } }
    }

    pub fn partitions(self) -> impl Iterator<Item = Partition> {
        (0..self.nodes * self.per_node).map(Partition)
    }

    pub fn name_partitions(self) -> impl Iterator<Item = Partition> {
        (0..self.nodes).map(Partition)
    }

    pub fn has_names(self, partition: Partition) -> bool {
        partition.0 < self.nodes
    }

    /// The partition's primary in the first map.
    pub fn home(self, partition: Partition) -> Rank {
        Rank(partition.0 % self.nodes)
    }

    /// The partitions whose home is `rank`. The first has names.
    pub fn at_home(self, rank: Rank) -> impl Iterator<Item = Partition> {
        (0..self.per_node).map(move |index| Partition(index * self.nodes + rank.0))
    }

    /// The one among those that has chunks of this file.
    pub fn for_file(self, ino: Ino, rank: Rank) -> Partition {
        self.chunks(ino, Layout::Hashed).at_home(rank)
    }

    pub fn name(self, directory: Ino, name: &[u8]) -> Partition {
        self.name_by_hash(name_hash(directory, name))
    }

    pub fn name_by_hash(self, hash: u64) -> Partition {
        let index = (u128::from(hash) * u128::from(self.nodes)) >> NAME_HASH_BITS;
        Partition(index.min(u128::from(self.nodes) - 1) as u16)
    }

    /// The id that a path of a dataset gets unless another has taken it. It names the path's owner.
    pub fn dataset_id(self, dataset: Ino, path: &[u8]) -> Ino {
        let hash = name_hash(dataset, path);
        Ino::new(self.name_by_hash(hash), Ino::DATASET_MARK | (hash % Ino::DATASET_MARK))
    }

    pub fn chunks(self, ino: Ino, layout: Layout) -> ChunkMap {
        ChunkMap { nodes: self.nodes, partitions_per_node: self.per_node, ino, layout }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const FILE: Ino = Ino(0x0003_0000_0001_0002);

    /// Daemons that disagree on these would lose each other's files.
    #[test]
    fn hashes_have_their_golden_values() {
        for (directory, name, hash, partitions) in [
            (Ino::ROOT, &b"a"[..], 0x34bd_b426_5bcd_e9c8, [1, 13, 1030]),
            (Ino::ROOT, b"checkpoint-100", 0x3329_a538_9e31_2c87, [1, 12, 999]),
            (FILE, b"a", 0x07f0_574e_3440_434c, [0, 1, 155]),
        ] {
            assert_eq!(name_hash(directory, name), hash);
            assert_eq!(
                [2, 16, 1250].map(|size| Placement::new(size, false).name(directory, name).0),
                partitions
            );
        }
        let owners = [0, 1, 2, 3, 4, 5]
            .map(|index| Placement::new(1250, false).chunks(FILE, Layout::Hashed).owner(index).0);
        assert_eq!(owners, [3, 738, 739, 739, 740, 740]);
    }

    #[test]
    fn a_round_gives_each_partition_one_pair_and_no_stride_stays_with_one() {
        for size in [1, 2, 3, 16, 1250] {
            let (placement, count) = (Placement::new(size, false), u64::from(size));
            let owner = |pair: u64| placement.chunks(FILE, Layout::Hashed).owner(2 * pair + 1);
            for round in 0..20 {
                let mut owners = Vec::from_iter((round * count..(round + 1) * count).map(owner));
                owners.sort_unstable();
                assert!(owners.into_iter().eq(placement.partitions()));
            }
            let met = BTreeSet::from_iter((0..100).map(|round| owner(round * count)));
            assert!(met.len() >= usize::from(size.min(90)));
        }
    }

    #[test]
    fn a_file_has_one_partition_on_each_node_and_files_take_them_all() {
        let (placement, mut used) = (Placement::new(10, true), BTreeSet::new());
        for ino in (0..200).map(|serial| Ino::new(Partition(serial as u16 % 10), serial)) {
            let chunks = placement.chunks(ino, Layout::Hashed);
            let owners = BTreeSet::from_iter((0..60).map(|chunk| chunks.owner(chunk)));
            assert_eq!(owners, chunks.all_owners().collect());
            assert_eq!(owners.len(), 10);
            used.extend(owners);
        }
        assert!(used.into_iter().eq(placement.partitions()));
    }

    #[test]
    fn no_partition_gets_half_as_much_again_as_its_share() {
        const EACH: u64 = 200;
        for size in [2, 16, 128, 1250] {
            let placement = Placement::new(size, false);
            let mut loads = vec![[0, 0]; size.into()];
            for index in 0..EACH * u64::from(size) {
                loads[placement.name(Ino::ROOT, format!("{index}.png").as_bytes()).index()][0] += 1;
                loads[placement.chunks(FILE, Layout::Hashed).owner(2 * index + 1).index()][1] += 1;
            }
            assert!(loads.as_flattened().iter().all(|load| *load < EACH * 3 / 2));
        }
    }
}
