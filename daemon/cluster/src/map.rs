//! The cluster map: which nodes hold each partition.

use mayfly_protocol::{Partition, Rank};

use crate::placement::Placement;

/// The version of the cluster map. Every request carries its caller's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(pub u32);

/// Each node is the primary of one partition, and with two copies the replica of the one before.
#[derive(Clone, Copy, Debug)]
pub struct ClusterMap {
    epoch: Epoch,
    nodes: u16,
    copies: u8,
}

impl ClusterMap {
    /// The map with which an instance starts.
    pub fn first(nodes: u16, copies: u8) -> ClusterMap {
        ClusterMap { epoch: Epoch(1), nodes, copies }
    }

    pub fn epoch(self) -> Epoch {
        self.epoch
    }

    pub fn nodes(self) -> u16 {
        self.nodes
    }

    pub fn copies(self) -> u8 {
        self.copies
    }

    pub fn ranks(self) -> impl Iterator<Item = Rank> {
        (0..self.nodes).map(Rank)
    }

    pub fn placement(self) -> Placement {
        Placement::new(self.nodes)
    }

    /// The node that makes every change to a partition.
    pub fn primary(self, partition: Partition) -> Rank {
        Rank(partition.0)
    }

    /// The node that holds a partition's second copy.
    pub fn replica(self, partition: Partition) -> Option<Rank> {
        self.has_replicas().then(|| Rank((partition.0 + 1) % self.nodes))
    }

    pub fn has_replicas(self) -> bool {
        self.copies > 1 && self.nodes > 1
    }

    /// The partition that `rank` is the primary of.
    pub fn partition_of(self, rank: Rank) -> Partition {
        Partition(rank.0)
    }

    /// The partition that `rank` is the replica of.
    pub fn replicated_on(self, rank: Rank) -> Option<Partition> {
        self.has_replicas().then(|| Partition((rank.0 + self.nodes - 1) % self.nodes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_on_another_node_if_there_is_one() {
        for (nodes, copies) in [(1, 1), (1, 2), (2, 1), (2, 2), (1250, 2)] {
            let map = ClusterMap::first(nodes, copies);
            for partition in map.placement().partitions() {
                let (primary, replica) = (map.primary(partition), map.replica(partition));
                assert_eq!(map.partition_of(primary), partition);
                assert_eq!(replica.is_some(), nodes > 1 && copies > 1);
                if let Some(replica) = replica {
                    assert!(replica != primary && replica.0 < nodes);
                    assert_eq!(map.replicated_on(replica), Some(partition));
                }
            }
        }
    }
}
