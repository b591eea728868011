//! Whom a call is for, and which node that is now.

use mayfly_base::{Error, Result};
use mayfly_cluster::PartitionCopy;
use mayfly_protocol::{Partition, Rank};

use crate::roster::Roster;

/// A [`Rank`] or a [`Partition`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Node(Rank),
    /// A node that may be out, or may not have started yet.
    Anyone(Rank),
    /// The call follows the partition to a new primary.
    Primary(Partition),
    /// The primary, if that is this node and has been from the start.
    Native(Partition),
    /// Only for [`Effect::Reads`](crate::Effect::Reads).
    Replica(Partition),
    /// The call ends with [`Error::moved`] once the map no longer has this copy as a follower.
    Follower(Partition, PartitionCopy),
}

impl From<Rank> for Target {
    fn from(rank: Rank) -> Target {
        Target::Node(rank)
    }
}

impl From<Partition> for Target {
    fn from(partition: Partition) -> Target {
        Target::Primary(partition)
    }
}

impl Target {
    pub(crate) fn resolve(self, roster: &Roster) -> Result<Rank> {
        let map = roster.map();
        let rank = match self {
            Target::Node(rank) if roster.is_out(rank) => {
                return Err(Error::io(format!(
                    "node {rank} is down: the others have gone on without it"
                )));
            }
            Target::Node(rank) | Target::Anyone(rank) => Some(rank),
            Target::Primary(partition) => Some(map.primary(partition)),
            Target::Native(partition) if map.is_native(partition, roster.tenure().rank) => {
                Some(map.primary(partition))
            }
            Target::Native(_) => return Err(expelled()),
            Target::Replica(partition) => map.replica(partition),
            Target::Follower(partition, copy) => {
                let is_there = map.copies_of(partition).followers().any(|known| known == copy);
                Some(is_there.then_some(copy.rank).ok_or_else(Error::moved)?)
            }
        };
        let rank = rank.filter(|rank| rank.0 < map.nodes());
        rank.ok_or_else(|| Error::io(format!("the cluster map has no node for {self:?}")))
    }

    /// The partition, and whether a follower is meant.
    pub(crate) fn copy(self) -> Option<(Partition, bool)> {
        match self {
            Target::Node(_) | Target::Anyone(_) => None,
            Target::Primary(partition) | Target::Native(partition) => Some((partition, false)),
            Target::Replica(partition) | Target::Follower(partition, _) => Some((partition, true)),
        }
    }
}

/// For a change that this node had under way when it learnt that it was out.
pub fn expelled() -> Error {
    Error::io("this node was cut off, and the others have gone on without it")
}
