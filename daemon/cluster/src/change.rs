//! The steps from one cluster map to the next.
//!
//! Each names what it expects to find, and does nothing otherwise. So one that is agreed late, or
//! twice, is harmless. A copy is given up only at the word of a node that has another whole one.

use mayfly_protocol::{Partition, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use crate::map::{ClusterMap, Copies, CopyId, Epoch, PartitionCopy, Replacement, Tenure, VoterId};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub enum MapChange {
    /// A silent node is out from now on. The time is that of the logical clock.
    Expel(Tenure, u64),
    /// A node that is out comes back, or another takes its rank. That one can have no copy.
    Admit(Tenure, Option<Replacement>),
    /// A node goes on alone with the partitions that it shares with nodes that are out.
    TakeOver(Tenure),
    /// A primary begins to fill a new copy.
    Backfill { partition: Partition, primary: PartitionCopy, target: Tenure },
    /// That copy is whole, and takes the replica's place.
    Complete(Partition, PartitionCopy),
    /// A node gives up a copy that is not the primary.
    Drop(Partition, PartitionCopy),
}

impl MapChange {
    /// Whether a node that has not heard of it may take a copy for current that is not.
    pub fn outdates_copies(&self) -> bool {
        matches!(self, MapChange::TakeOver(_) | MapChange::Complete(..) | MapChange::Drop(..))
    }
}

impl ClusterMap {
    /// Makes this the map of `epoch`.
    pub fn apply(&mut self, change: &MapChange, epoch: Epoch) {
        self.epoch = epoch;
        match *change {
            MapChange::Expel(tenure, at) if self.has_lasted(tenure) => {
                let absence = self.absences.entry(tenure.rank.0).or_default();
                (absence.is_out, absence.since, absence.expelled) = (true, epoch, at);
                self.last_failover = epoch;
                for copies in self.moved.values_mut() {
                    copies.backfill.take_if(|copy| copy.rank == tenure.rank);
                }
            }
            MapChange::Admit(tenure, ref replacement) => self.admit(tenure, replacement),
            MapChange::TakeOver(tenure) if self.has_lasted(tenure) => self.take_over(tenure.rank),
            MapChange::Backfill { partition, primary, target } => {
                let copies = self.copies_of(partition);
                if (copies.primary, copies.backfill, copies.on(target.rank))
                    == (primary, None, None)
                    && self.has_lasted(target)
                {
                    let copy = PartitionCopy { rank: target.rank, id: CopyId::made_in(epoch) };
                    self.moved.insert(partition.0, Copies { backfill: Some(copy), ..copies });
                }
            }
            MapChange::Complete(partition, copy) => {
                if let Some(copies) = self.moved.get_mut(&partition.0) {
                    copies.replica = copies.backfill.take_if(|it| *it == copy).or(copies.replica);
                }
            }
            MapChange::Drop(partition, copy) => {
                let mut copies = self.copies_of(partition);
                let replica = copies.replica.take_if(|it| *it == copy);
                // With its primary out, a replica may be all that is left.
                if replica.is_some() && !self.is_out(copies.primary.rank)
                    || copies.backfill.take_if(|it| *it == copy).is_some()
                {
                    self.moved.insert(partition.0, copies);
                }
            }
            _ => {}
        }
    }

    /// Makes this the map of `epoch`, which has these sets of voters.
    pub fn apply_voters(&mut self, voters: Vec<Vec<VoterId>>, epoch: Epoch) {
        (self.voters, self.epoch) = (voters, epoch);
    }

    pub fn is_changed_by(&self, change: &MapChange) -> bool {
        let mut next = self.clone();
        next.apply(change, Epoch(self.epoch.0 + 1));
        next.epoch = self.epoch;
        next != *self
    }

    fn admit(&mut self, tenure: Tenure, replacement: &Option<Replacement>) {
        let is_free = replacement.is_none() || self.partitions_on(tenure.rank).is_empty();
        if let Some(absence) = self.absences.get_mut(&tenure.rank.0)
            && (absence.is_out, absence.since, is_free) == (true, tenure.since, true)
        {
            (absence.is_out, absence.since) = (false, self.epoch);
            let new = replacement.clone().map(|replacement| (replacement, self.epoch));
            absence.replacement = new.or(absence.replacement.take());
        }
    }

    fn take_over(&mut self, rank: Rank) {
        for partition in self.partitions_on(rank) {
            let copies = self.copies_of(partition);
            let alone = match (copies.primary, copies.replica) {
                (primary, Some(replica)) if replica.rank == rank && self.is_out(primary.rank) => {
                    self.last_failover = self.epoch;
                    Copies { primary: replica, replica: None, backfill: None }
                }
                (primary, Some(replica)) if primary.rank == rank && self.is_out(replica.rank) => {
                    Copies { replica: None, ..copies }
                }
                _ => continue,
            };
            self.moved.insert(partition.0, alone);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn apply(map: &mut ClusterMap, change: MapChange) -> bool {
        let is_changed = map.is_changed_by(&change);
        map.apply(&change, Epoch(map.epoch().0 + 1));
        is_changed
    }

    fn expel(map: &mut ClusterMap, rank: u16) {
        assert!(apply(map, MapChange::Expel(map.tenure(Rank(rank)), 0)));
    }

    fn take_over(map: &mut ClusterMap, rank: u16) -> bool {
        apply(map, MapChange::TakeOver(map.tenure(Rank(rank))))
    }

    fn replace(map: &mut ClusterMap, rank: u16) -> bool {
        let replacement = Replacement { store_id: 7, addresses: Vec::new() };
        apply(map, MapChange::Admit(map.tenure(Rank(rank)), Some(replacement)))
    }

    #[test]
    fn a_rank_is_free_once_both_neighbours_have_taken_over() {
        let mut map = ClusterMap::first(4, 2);
        let first = map.clone();
        expel(&mut map, 1);
        assert!(!take_over(&mut map, 3) && take_over(&mut map, 2) && !replace(&mut map, 1));
        assert!(take_over(&mut map, 0) && replace(&mut map, 1));
        assert_eq!(Vec::from_iter(map.names_led_by(Rank(2))), [Partition(2), Partition(1)]);
        assert_eq!(Vec::from_iter(map.names_moved_since(&first)), [Partition(1)]);
        assert!(!map.is_native(Partition(1), Rank(2)) && map.is_native(Partition(0), Rank(0)));
        assert_eq!(map.voters(), BTreeSet::from([0, 2, 3].map(Rank)));
        assert!(map.better_voters().unwrap().contains(&map.voter_id(Rank(1))));
        assert!(!apply(&mut map, MapChange::Expel(first.tenure(Rank(1)), 0)));
    }

    #[test]
    fn both_copies_stay_while_both_of_their_nodes_are_out() {
        let mut map = ClusterMap::first(6, 2);
        let before = map.copies_of(Partition(1));
        [1, 2].into_iter().for_each(|rank| expel(&mut map, rank));
        (0..6).for_each(|rank| _ = take_over(&mut map, rank));
        assert!(!apply(&mut map, MapChange::Drop(Partition(1), before.replica.unwrap())));
        assert_eq!(map.copies_of(Partition(1)), before);
        let back = MapChange::Admit(map.tenure(Rank(1)), None);
        assert!(!replace(&mut map, 2) && apply(&mut map, back) && take_over(&mut map, 1));
        assert_eq!(map.copies_of(Partition(1)), Copies { replica: None, ..before });
    }

    #[test]
    fn a_copy_that_is_not_whole_is_never_promoted() {
        let (mut map, partition) = (ClusterMap::first(6, 2), Partition(0));
        let (primary, target) = (map.copies_of(partition).primary, map.tenure(Rank(4)));
        assert!(apply(&mut map, MapChange::Backfill { partition, primary, target }));
        let backfill = map.copies_of(partition).backfill.unwrap();
        expel(&mut map, 0);
        assert!(!take_over(&mut map, 4) && take_over(&mut map, 1));
        assert!(!apply(&mut map, MapChange::Complete(partition, backfill)));
        assert_eq!((map.primary(partition), map.replica(partition)), (Rank(1), None));
    }
}
