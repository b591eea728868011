//! What openraft needs of its host: a log, a state machine and a network.

mod log;
mod machine;
mod network;
mod types;

pub(crate) use log::Log;
pub(crate) use machine::{Machine, Raft};
pub(crate) use network::{Network, RaftMessage};
pub(crate) use types::{Proposal, config};
