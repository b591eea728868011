//! Which daemon holds a name or a chunk. Any node can compute it.
//!
//! Hashes map to ranks in order, so a directory read rank by rank is sorted by hash, and a hash
//! serves as a listing's cursor.

use mayfly_protocol::limits::{CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Ino, Rank};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Cursors below this one stand for the start of a listing, `.` and `..`.
pub(crate) const FIRST_NAME_HASH: u64 = 2;
const NAME_HASH_BITS: u32 = 62;

/// Set in the id of everything in a dataset. A home would have to make 2^47 inodes to get there.
const DATASET_MARK: u64 = 1 << 47;

/// Whether an inode is part of a dataset, and so has no home.
pub(crate) fn in_dataset(ino: Ino) -> bool {
    ino.0 & DATASET_MARK != 0
}

/// The id that a path of a dataset gets if another has taken `ino`.
pub(crate) fn next_dataset_id(ino: Ino) -> Ino {
    Ino::new(ino.owner(), DATASET_MARK | ((ino.0 + 1) % DATASET_MARK))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    nodes: u16,
}

/// A name's place in its directory. One more than it still fits a positive `off_t`.
pub(crate) fn name_hash(directory: Ino, name: &[u8]) -> u64 {
    (xxh3_64_with_seed(name, directory.0) >> (64 - NAME_HASH_BITS)).max(FIRST_NAME_HASH)
}

impl Placement {
    pub(crate) fn new(nodes: u16) -> Placement {
        Placement { nodes }
    }

    pub(crate) fn ranks(self) -> impl Iterator<Item = Rank> {
        (0..self.nodes).map(Rank)
    }

    pub(crate) fn name(self, directory: Ino, name: &[u8]) -> Rank {
        self.name_by_hash(name_hash(directory, name))
    }

    pub(crate) fn name_by_hash(self, hash: u64) -> Rank {
        let rank = (u128::from(hash) * u128::from(self.nodes)) >> NAME_HASH_BITS;
        Rank(rank.min(u128::from(self.nodes) - 1) as u16)
    }

    /// The id that a path of a dataset gets unless another has taken it. It names the path's owner.
    pub(crate) fn dataset_id(self, dataset: Ino, path: &[u8]) -> Ino {
        let hash = name_hash(dataset, path);
        Ino::new(self.name_by_hash(hash), DATASET_MARK | (hash % DATASET_MARK))
    }

    /// Chunk 0 lives with the inode, so that a small file needs one daemon. From chunk 2 on, each
    /// pair has one owner.
    ///
    /// Pairs are dealt out in rounds, one to each node, so that a long write keeps all evenly busy
    /// and full. Where a round starts is hashed, so that no stride keeps meeting the same node.
    pub(crate) fn chunk(self, ino: Ino, index: u64) -> Rank {
        if index == 0 {
            return ino.owner();
        }
        let (pair, nodes) = (index / (PAIR_BYTES / CHUNK_BYTES), u64::from(self.nodes));
        let first = xxh3_64_with_seed(&(pair / nodes).to_le_bytes(), ino.0) % nodes;
        Rank(((first + pair) % nodes) as u16)
    }

    /// The daemons that may hold any of a file's `chunks`.
    pub(crate) fn chunk_owners(self, ino: Ino, chunks: std::ops::Range<u64>) -> Vec<Rank> {
        if chunks.end.saturating_sub(chunks.start) > 4 * u64::from(self.nodes) {
            return self.ranks().collect();
        }
        let mut owners: Vec<Rank> = chunks.map(|index| self.chunk(ino, index)).collect();
        owners.sort_unstable();
        owners.dedup();
        owners
    }

    /// The daemon that holds the second copy of all that `rank` holds.
    pub(crate) fn mirror(self, rank: Rank) -> Rank {
        Rank((rank.0 + 1) % self.nodes)
    }

    /// The inverse of [`Placement::mirror`].
    pub(crate) fn mirrored_by(self, rank: Rank) -> Rank {
        Rank((rank.0 + self.nodes - 1) % self.nodes)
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
        for (directory, name, hash, ranks) in [
            (Ino::ROOT, &b"a"[..], 0x34bd_b426_5bcd_e9c8, [1, 13, 1030]),
            (Ino::ROOT, b"checkpoint-100", 0x3329_a538_9e31_2c87, [1, 12, 999]),
            (FILE, b"a", 0x07f0_574e_3440_434c, [0, 1, 155]),
        ] {
            assert_eq!(name_hash(directory, name), hash);
            assert_eq!(
                [2, 16, 1250].map(|nodes| Placement::new(nodes).name(directory, name).0),
                ranks
            );
        }
        let owners = [0, 1, 2, 3, 4, 5].map(|index| Placement::new(1250).chunk(FILE, index).0);
        assert_eq!(owners, [3, 738, 739, 739, 740, 740]);
    }

    #[test]
    fn a_round_gives_each_node_one_pair_and_no_stride_stays_with_a_node() {
        for nodes in [1, 2, 3, 16, 1250] {
            let (placement, count) = (Placement::new(nodes), u64::from(nodes));
            let owner = |pair: u64| placement.chunk(FILE, 2 * pair + 1);
            for round in 0..20 {
                let mut owners = Vec::from_iter((round * count..(round + 1) * count).map(owner));
                owners.sort_unstable();
                assert!(owners.into_iter().eq(placement.ranks()));
            }
            let met = BTreeSet::from_iter((0..100).map(|round| owner(round * count)));
            assert!(met.len() >= usize::from(nodes.min(90)));
        }
    }

    #[test]
    fn no_node_gets_half_as_much_again_as_its_share() {
        const EACH: u64 = 200;
        for nodes in [2, 16, 128, 1250] {
            let placement = Placement::new(nodes);
            let mut loads = vec![[0, 0]; nodes.into()];
            for index in 0..EACH * u64::from(nodes) {
                loads[placement.name(Ino::ROOT, format!("{index}.png").as_bytes()).index()][0] += 1;
                loads[placement.chunk(FILE, 2 * index + 1).index()][1] += 1;
            }
            assert!(loads.as_flattened().iter().all(|load| *load < EACH * 3 / 2));
        }
    }
}
