//! The control plane: what the `mayfly` command asks of a daemon, and that daemon of its peers.
//!
//! The command connects to a socket in the node directory, sends one [`Request`] as a line of JSON,
//! and reads events until the reply. Closing the connection cancels the request. Whichever daemon
//! is asked does the asking of the others, so nothing is all-to-all and no node is special.

mod barrier;
mod bypass;
mod check;
mod client;
mod history;
mod messages;
mod notes;
mod service;
mod socket;
mod status;
mod stop;
mod transfer;
mod unsaved;

pub use barrier::{Barrier, Passage};
pub use bypass::Bypass;
pub(crate) use bypass::BypassWatch;
#[cfg(test)]
pub(crate) use check::check;
pub use client::{Client, Watcher};
pub use history::{BusyFile, History};
pub use mayfly_server::api::{Finding, Report};
pub use messages::Request;
pub use notes::Note;
pub(crate) use service::{Control, Site};
pub(crate) use socket::listen;
pub use status::{DeviceStatus, NodeState, NodeStatus};
pub use transfer::{Transfer, Verb};
pub use unsaved::{Unsaved, remove_unsaved_mark, unsaved_mark};
