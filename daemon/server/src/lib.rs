//! The server: what a daemon does for the names, inodes and chunks of its partition.
//!
//! Everybody reaches it by the messages in [`api`], its own node too. A change is journalled, then
//! recalled from the nodes that cache what it outdates, then copied to the replica, and only then
//! acknowledged.

pub mod api;
mod change_log;
mod chunks;
pub mod client;
mod inodes;
mod intents;
mod names;
mod replication;
mod routes;
mod scrub;
mod server;
#[cfg(test)]
mod tests;

pub use change_log::ChangeSignal;
pub use server::{Dependencies, Server};
