//! The cluster map: which nodes are in the instance, and which hold each partition.
//!
//! It lists only what differs from the first map, in which each node is the primary of its own
//! partitions and has the second copy of those of the node before it.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_protocol::{Partition, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use crate::placement::Placement;

/// The version of the cluster map. Every message carries its sender's.
#[derive(
    Archive,
    Serialize,
    Deserialize,
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
)]
pub struct Epoch(pub u32);

impl Epoch {
    pub const FIRST: Epoch = Epoch(1);
}

/// An even number, so that half of them outlive any losses that leave a copy of everything.
const VOTERS_MAX: usize = 6;

/// A node for as long as it stays in the instance, or out of it. Its locks and mappings end with that.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash,
)]
pub struct Tenure {
    pub rank: Rank,
    pub since: Epoch,
}

/// Tells one copy of a partition from every other that its node has had, of any partition.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash,
)]
pub struct CopyId(pub u32);

impl CopyId {
    pub(crate) fn made_in(epoch: Epoch) -> CopyId {
        CopyId((1 << u16::BITS) + epoch.0)
    }

    /// Whether the copy is one of the first map.
    pub fn is_first(self) -> bool {
        self.0 <= u16::MAX.into()
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionCopy {
    pub rank: Rank,
    pub id: CopyId,
}

/// Where a partition is.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copies {
    /// Makes every change.
    pub primary: PartitionCopy,
    /// Has every change that was acknowledged.
    pub replica: Option<PartitionCopy>,
    /// Is being filled, and becomes the replica then.
    pub backfill: Option<PartitionCopy>,
}

impl Copies {
    /// Those that get every change from the primary.
    pub fn followers(self) -> impl Iterator<Item = PartitionCopy> {
        self.replica.into_iter().chain(self.backfill)
    }

    pub fn on(self, rank: Rank) -> Option<PartitionCopy> {
        self.followers().chain([self.primary]).find(|copy| copy.rank == rank)
    }
}

/// A node that has taken a lost one's rank.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    pub store_id: u64,
    pub addresses: Vec<String>,
}

/// A rank that has been out.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Absence {
    pub(crate) is_out: bool,
    pub(crate) since: Epoch,
    /// When it was last expelled, on the logical clock.
    pub(crate) expelled: u64,
    /// With the epoch that first admitted it.
    pub(crate) replacement: Option<(Replacement, Epoch)>,
}

/// Names a node in the votes on the map. A replacement has another id, since it remembers no vote.
pub type VoterId = u64;

pub fn rank_of_voter(voter: VoterId) -> Rank {
    Rank(voter as u16)
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ClusterMap {
    pub(crate) epoch: Epoch,
    nodes: u16,
    copies: u8,
    /// By rank.
    pub(crate) absences: BTreeMap<u16, Absence>,
    /// By partition.
    pub(crate) moved: BTreeMap<u16, Copies>,
    pub(crate) voters: Vec<Vec<VoterId>>,
    pub(crate) last_failover: Epoch,
}

impl ClusterMap {
    /// The map with which an instance starts.
    pub fn first(nodes: u16, copies: u8) -> ClusterMap {
        let (absences, moved) = Default::default();
        let voters = vec![(0..nodes.into()).take(VOTERS_MAX).collect()];
        let (epoch, last_failover) = (Epoch::FIRST, Epoch::FIRST);
        ClusterMap { epoch, nodes, copies, absences, moved, voters, last_failover }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The latest epoch that has expelled a node, or given its partitions to others.
    pub fn last_failover(&self) -> Epoch {
        self.last_failover
    }

    pub fn nodes(&self) -> u16 {
        self.nodes
    }

    pub fn copies(&self) -> u8 {
        self.copies
    }

    pub fn has_replicas(&self) -> bool {
        self.copies > 1 && self.nodes > 1
    }

    /// Whether any later map can follow. That takes a second copy, and a majority without a node.
    pub fn can_change(&self) -> bool {
        self.copies > 1 && self.nodes > 2
    }

    /// Whether the others could agree to go on without a node, and would lose nothing.
    pub fn can_spare(&self, rank: Rank) -> bool {
        let has_other = |partition| {
            let mut holders = self.replica(partition).into_iter().chain([self.primary(partition)]);
            holders.any(|other| other != rank && !self.is_out(other))
        };
        self.can_change()
            && self.members().iter().filter(|other| **other != rank).count() > 1
            && self.partitions_on(rank).into_iter().all(has_other)
    }

    pub fn placement(&self) -> Placement {
        Placement::new(self.nodes, self.can_change())
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.nodes).map(Rank)
    }

    /// The ranks that are not out.
    pub fn members(&self) -> Vec<Rank> {
        self.ranks().filter(|rank| !self.is_out(*rank)).collect()
    }

    pub fn is_out(&self, rank: Rank) -> bool {
        self.absences.get(&rank.0).is_some_and(|absence| absence.is_out)
    }

    pub fn tenure(&self, rank: Rank) -> Tenure {
        Tenure { rank, since: self.absences.get(&rank.0).map_or(Epoch::FIRST, |it| it.since) }
    }

    /// Whether the node has been in the instance ever since.
    pub fn has_lasted(&self, tenure: Tenure) -> bool {
        self.tenure(tenure.rank) == tenure && !self.is_out(tenure.rank)
    }

    /// When each node that has been out was last expelled, on the logical clock.
    pub fn expulsions(&self) -> impl Iterator<Item = u64> {
        self.absences.values().map(|absence| absence.expelled)
    }

    /// `None` while the rank is its first node's.
    pub fn replacement(&self, rank: Rank) -> Option<&Replacement> {
        self.absences.get(&rank.0)?.replacement.as_ref().map(|(replacement, _)| replacement)
    }

    pub fn replacements(&self) -> impl Iterator<Item = (Rank, &Replacement)> {
        self.absences.keys().filter_map(|rank| Some((Rank(*rank), self.replacement(Rank(*rank))?)))
    }

    pub fn voter_id(&self, rank: Rank) -> VoterId {
        let replacement = self.absences.get(&rank.0).and_then(|it| it.replacement.as_ref());
        replacement.map_or(0, |(_, admitted)| u64::from(admitted.0) << u16::BITS)
            | u64::from(rank.0)
    }

    /// A change needs a majority of each of these sets. There are two while the voters change.
    pub fn voter_sets(&self) -> &[Vec<VoterId>] {
        &self.voters
    }

    /// The nodes that vote now, in order.
    pub fn voters(&self) -> BTreeSet<Rank> {
        let is_current = |voter: &&VoterId| self.voter_id(rank_of_voter(**voter)) == **voter;
        self.voters.iter().flatten().filter(is_current).map(|it| rank_of_voter(*it)).collect()
    }

    /// Those that should vote, if others do.
    pub fn better_voters(&self) -> Option<BTreeSet<VoterId>> {
        let members = self.ranks().filter(|rank| !self.is_out(*rank)).take(VOTERS_MAX);
        let wanted = BTreeSet::from_iter(members.map(|rank| self.voter_id(rank)));
        let is_there = matches!(&self.voters[..], [only] if only.iter().eq(&wanted));
        (!is_there && wanted.len() > 1).then_some(wanted)
    }

    pub fn first_copies(&self, partition: Partition) -> Copies {
        let (home, id) = (self.placement().home(partition), CopyId(partition.0.into()));
        let next = Rank((home.0 + 1) % self.nodes);
        let replica = self.has_replicas().then_some(PartitionCopy { rank: next, id });
        Copies { primary: PartitionCopy { rank: home, id }, replica, backfill: None }
    }

    pub fn copies_of(&self, partition: Partition) -> Copies {
        self.moved.get(&partition.0).copied().unwrap_or_else(|| self.first_copies(partition))
    }

    /// The node that makes every change to a partition.
    pub fn primary(&self, partition: Partition) -> Rank {
        let first = || self.placement().home(partition);
        self.moved.get(&partition.0).map_or_else(first, |copies| copies.primary.rank)
    }

    /// The node that holds a partition's second copy.
    pub fn replica(&self, partition: Partition) -> Option<Rank> {
        self.copies_of(partition).replica.map(|copy| copy.rank)
    }

    /// Whether `rank` has been the partition's primary from the start. Only then do its chunks lie
    /// in the backing files that programs read.
    pub fn is_native(&self, partition: Partition, rank: Rank) -> bool {
        self.placement().home(partition) == rank
            && self.primary(partition) == rank
            && self.moved.get(&partition.0).is_none_or(|copies| copies.primary.id.is_first())
    }

    /// The partitions of which `rank` has any copy, in order.
    pub fn partitions_on(&self, rank: Rank) -> Vec<Partition> {
        let before = Rank((rank.0 + self.nodes - 1) % self.nodes);
        let first = [rank, before].into_iter().flat_map(|home| self.placement().at_home(home));
        let all = BTreeSet::from_iter(first.chain(self.moved.keys().copied().map(Partition)));
        all.into_iter().filter(|it| self.copies_of(*it).on(rank).is_some()).collect()
    }

    /// The name partitions of which `rank` is the primary.
    pub fn names_led_by(&self, rank: Rank) -> impl Iterator<Item = Partition> {
        let own = (!self.moved.contains_key(&rank.0)).then_some(rank.0);
        let moved = self.moved.range(..self.nodes).filter(move |(_, it)| it.primary.rank == rank);
        own.into_iter().chain(moved.map(|(partition, _)| *partition)).map(Partition)
    }

    /// The name partitions that have another primary than in an `older` map.
    pub fn names_moved_since(&self, older: &ClusterMap) -> impl Iterator<Item = Partition> {
        let moved = self.moved.range(..self.nodes).map(|(it, copies)| (Partition(*it), copies));
        moved
            .filter(|(it, copies)| older.copies_of(*it).primary != copies.primary)
            .map(|(it, _)| it)
    }

    /// Whether every partition has a whole copy on a node that is not missing.
    pub fn is_whole_without(&self, is_missing: impl Fn(Rank) -> bool) -> bool {
        let holders =
            |partition| self.replica(partition).into_iter().chain([self.primary(partition)]);
        self.placement().partitions().all(|partition| !holders(partition).all(&is_missing))
    }

    /// Whether the first map has no copy of the partition on `rank`.
    pub fn is_extra(&self, partition: Partition, rank: Rank) -> bool {
        self.first_copies(partition).on(rank).is_none()
    }

    /// How many such copies each node has.
    pub fn extra_copies(&self) -> BTreeMap<Rank, usize> {
        let mut counts = BTreeMap::new();
        for (partition, copies) in &self.moved {
            let ranks = copies.followers().chain([copies.primary]).map(|copy| copy.rank);
            for rank in ranks.filter(|rank| self.is_extra(Partition(*partition), *rank)) {
                *counts.entry(rank).or_default() += 1;
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_on_the_next_node_if_there_is_one() {
        for (nodes, copies) in [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2), (1250, 2), (8192, 2)] {
            let map = ClusterMap::first(nodes, copies);
            for partition in map.placement().partitions().step_by(7) {
                let (primary, replica) = (map.primary(partition), map.replica(partition));
                assert!(map.is_native(partition, primary));
                let next = (nodes > 1 && copies > 1).then_some(Rank((primary.0 + 1) % nodes));
                assert_eq!(replica, next);
                for rank in replica.into_iter().chain([primary]) {
                    assert!(map.partitions_on(rank).contains(&partition));
                }
            }
        }
    }
}
