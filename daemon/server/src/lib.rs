//! The server: what a daemon does for the names, inodes and chunks of its partitions.
//!
//! Everybody reaches it by the messages in [`api`], its own node too. A change is journalled, then
//! recalled from the nodes that cache what it outdates, then copied to the replica, and only then
//! acknowledged.

pub mod api;
mod backfill;
mod change_log;
mod chunks;
pub mod client;
mod inodes;
mod intents;
mod ledgers;
mod names;
mod partition;
mod recovery;
mod replication;
mod routes;
mod scrub;
mod server;
mod strays;
#[cfg(test)]
mod tests;

pub use backfill::SingleCopies;
pub use change_log::ChangeSignal;
pub use server::{Dependencies, Server};
