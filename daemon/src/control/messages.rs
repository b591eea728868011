//! What the command and a daemon say to each other on the control socket.

use std::time::Duration;

use mayfly_staging::{Options, Progress};
use serde::{Deserialize, Serialize};

use super::barrier::Barrier;
use super::notes::Note;
use super::transfer::{Transfer, Verb};

/// In the node directory: the control socket.
pub(super) const SOCKET: &str = "control";
pub(super) const VERSION: u32 = 2;
/// How often a daemon that is busy with a request says so.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

/// What the command can ask. Each comment ends with the type of the reply.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Describes every node: `Vec<NodeStatus>`.
    Status,
    /// Describes the node that is asked: `NodeStatus`.
    OwnStatus,
    /// Sums up the time since the instance began, `age` ago: `History`.
    History { age: Duration },
    /// The end of each node's log, if it answers: `Vec<Option<String>>`.
    Logs,
    /// Verifies all that the nodes hold: `Report`.
    Check,
    /// Moves data, with progress: `Outcome`.
    Transfer { verb: Verb, transfer: Transfer, options: Options },
    /// Waits until every finished file of every drain is safe: `Outcome`.
    WaitForDrains,
    /// Whether a path in the mount is known not to exist: `bool`.
    IsAbsent { path: Vec<u8> },
    /// Counts the files that programs have written outside the `saved` paths: `Unsaved`.
    CountUnsaved { saved: Vec<Vec<u8>>, down: Vec<u16> },
    /// Waits for the other nodes, bringing them any `trouble` of this one: `Passage`.
    Gather { barrier: Barrier, timeout: Duration, trouble: Option<String> },
    /// Whether a node answers: `bool`.
    IsAlive { rank: u16 },
    /// The lowest rank that has not been lost: `u16`.
    FirstMember,
    /// Whether the other nodes have a copy of all that these do: `bool`.
    IsWholeWithout { ranks: Vec<u16> },
    /// Leaves a note on every node, and names the ranks that it has not reached: `Vec<u16>`.
    Announce { note: Note, text: String },
    /// Ends every daemon but the `spared`. Their data stays, unless this says to `discard` it: `()`.
    Stop { spared: Vec<u16>, discard: bool },
}

/// What a daemon sends.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Hello { version: u32 },
    Alive,
    Progress(Progress),
    Done(serde_json::Value),
    Failed(String),
}
