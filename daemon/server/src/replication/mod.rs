//! The second copy: with `--copies 2`, another node keeps a replica of a partition's records and blocks.
//!
//! Every change passes through the partition's primary, which sends the current content of its backlog
//! to its followers. Where the map can change, nothing that a primary has journalled shows outside
//! before they have it. So a replica can take over as if the primary had only been killed.

mod follower;
mod message;
mod primary;
mod room;

pub(crate) use follower::Follower;
pub(crate) use primary::{Piece, Replicator};
pub(crate) use room::{GetRoom, Room};
