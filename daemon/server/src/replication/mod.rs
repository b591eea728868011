//! The second copy: with `--copies 2`, another node keeps a replica of a partition's records and blocks.
//!
//! Every change passes through the partition's primary, so there is nothing to agree on. The primary
//! sends the current content of its backlog, and replies to its caller after that. The replica only
//! answers reads, and only when the primary cannot, so the two cannot diverge.

mod message;
mod primary;
mod replica;

pub(crate) use primary::Replicator;
pub(crate) use replica::Replica;
