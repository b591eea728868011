//! The control plane: what the `mayfly` command asks of a daemon, and that daemon of its peers.
//!
//! The command connects to a socket in the node folder, sends one [`Request`] as a line of JSON,
//! and reads events until the reply. Closing the connection cancels the request. Whichever daemon
//! is asked does the asking of the others, so nothing is all-to-all and no node is special.

mod barrier;
mod check;
mod client;
mod history;
mod notes;
mod server;
mod status;
mod transfer;

use std::cell::OnceCell;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::staging::{Options, Progress};
pub(crate) use barrier::Arrive;
pub use barrier::{Barrier, Passage};
#[cfg(test)]
pub(crate) use check::check;
pub use check::{Finding, Report};
pub use client::{Client, Watcher};
pub use history::{BusyFile, History};
pub(crate) use history::{ReadLog, Recollect};
pub use notes::Note;
pub(crate) use notes::{Post, Stop, told_to_stop};
pub(crate) use server::serve;
pub(crate) use status::Describe;
pub use status::{NodeState, NodeStatus};
pub(crate) use transfer::CommitAll;
pub use transfer::{Transfer, Verb};

/// In the node folder: the control socket.
const SOCKET: &str = "control";
const VERSION: u32 = 1;
/// How often a daemon that is busy with a request says so.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// What the command can ask. Each comment ends with the type of the reply.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Describes every node: `Vec<NodeStatus>`.
    Status,
    /// Describes the node that is asked: `NodeStatus`.
    OwnStatus,
    /// Sums up the time since the instance began, `age` ago: [`History`].
    History { age: Duration },
    /// The end of each node's log, if it answers: `Vec<Option<String>>`.
    Logs,
    /// Verifies all that the nodes hold: [`Report`].
    Check,
    /// Moves data, with progress: `Outcome`.
    Transfer { verb: Verb, transfer: Transfer, options: Options },
    /// Waits until every finished file of every drain is safe: `Outcome`.
    WaitForDrains,
    /// Whether a path in the mount is known not to exist: `bool`.
    IsAbsent { path: Vec<u8> },
    /// Waits for the other nodes, bringing them any `trouble` of this one: [`Passage`].
    Gather { barrier: Barrier, patience: Duration, trouble: Option<String> },
    /// Whether a node answers: `bool`.
    IsAlive { rank: u16 },
    /// Leaves a note on every node: `()`.
    Announce { note: Note, text: String },
    /// Ends every daemon but the `spared`: `()`.
    Stop { spared: Vec<u16> },
}

/// What a daemon sends.
#[derive(Serialize, Deserialize)]
enum Event {
    Hello { version: u32 },
    Alive,
    Progress(Progress),
    Done(serde_json::Value),
    Failed(String),
}

/// The control plane's part of a node.
#[derive(Default)]
pub(crate) struct Control {
    host: OnceCell<String>,
    barriers: barrier::Barriers,
    stop: Notify,
    /// A signal can make the launcher and the keeper stage out the same files at the same moment.
    staging_out: Mutex<()>,
}
