//! Membership: how daemons find that a node is lost or back, and agree on the next cluster map.
//!
//! A few *voters* run Raft, from openraft, on the changes of the map and on nothing else. They start
//! it when there is a first change to make, and hold an election only when there is another.

mod census;
mod duties;
mod membership;
mod proposer;
mod raft;
mod saved;
#[cfg(test)]
mod tests;
mod voter;

pub use membership::Membership;
pub use proposer::Proposer;
pub use saved::load_known;
