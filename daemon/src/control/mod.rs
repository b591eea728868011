//! The control plane: what the `mayfly` command asks of a daemon, and that daemon of its peers.
//!
//! The command connects to a socket in the node folder, sends one [`Request`] as a line of JSON,
//! and reads events until the reply. Closing the connection cancels the request. Whichever daemon
//! is asked does the asking of the others, so nothing is all-to-all and no node is special.

mod barrier;
mod bypass;
mod check;
mod client;
mod history;
mod messages;
mod notes;
mod server;
mod status;
mod stop;
mod transfer;
mod unsaved;

use std::cell::OnceCell;

use tokio::sync::{Mutex, Notify};

pub(crate) use barrier::Arrive;
pub use barrier::{Barrier, Passage};
pub use bypass::Bypass;
pub(crate) use bypass::watch_mount_point;
#[cfg(test)]
pub(crate) use check::check;
pub use client::{Client, Watcher};
pub use history::{BusyFile, History};
pub(crate) use history::{ReadLog, Recollect};
pub use messages::Request;
pub use notes::Note;
pub(crate) use notes::Post;
pub(crate) use server::serve;
pub(crate) use status::Describe;
pub use status::{NodeState, NodeStatus};
pub(crate) use stop::{Stop, told_to_stop};
pub(crate) use transfer::CommitAll;
pub use transfer::{Transfer, Verb};
pub(crate) use unsaved::CountUnsaved;
pub use unsaved::{Unsaved, remove_unsaved_mark, unsaved_mark};

pub use crate::home::{Finding, Report};
use crate::staging::external::PosixDir;

/// The control plane's part of a node.
#[derive(Default)]
pub(crate) struct Control {
    host: OnceCell<String>,
    mount_point: OnceCell<PosixDir>,
    barriers: barrier::Barriers,
    stop: Notify,
    /// A signal can make the launcher and the keeper stage out the same files at the same moment.
    staging_out: Mutex<()>,
}
