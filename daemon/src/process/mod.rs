//! A daemon as an operating-system process: what it is told, how it starts, and how it ends.
//!
//! A [`Supervisor`] starts the process, which calls [`serve`]. The process finds its TCP listener on
//! standard input and its *lifeline*, a socket to the supervisor, on standard output. The secret
//! travels over the lifeline, so it is in no file, command line or environment.

pub mod log;
mod server;
mod supervisor;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use server::serve;
pub use supervisor::{Change, Supervisor};

/// In a node's scratch: a file that shows that this is still the scratch it started with.
const SCRATCH_MARK: &str = "mayfly-scratch";

/// How often a daemon looks for that file, and if it serves FUSE, shows on its lifeline that it is
/// not hung. Nothing else wakes an idle one.
const PULSE_INTERVAL: Duration = Duration::from_millis(2500);

/// Everything that one daemon needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub rank: u16,
    /// The name of this machine, for people.
    pub host: String,
    /// For each rank, the `host:port` addresses at which it may be listening.
    pub peers: Vec<Vec<String>>,
    pub secret: [u8; 32],
    /// This node's own scratch folder, which exists.
    pub scratch: PathBuf,
    /// This node's own node folder, which exists and which only its owner can enter.
    pub node_folder: PathBuf,
    pub capacity_bytes: u64,
    pub memory_bytes: u64,
    pub copies: u8,
    /// How long a peer may be silent before calls that need it fail.
    pub deadline: Duration,
    pub fuse: Option<FuseMount>,
}

/// Where and how a daemon mounts FUSE.
#[derive(Clone, Serialize, Deserialize)]
pub struct FuseMount {
    pub path: PathBuf,
    pub allow_other: bool,
    /// Whether the daemon must not start without the mount.
    pub required: bool,
}

/// What a daemon tells its supervisor, once.
#[derive(Serialize, Deserialize)]
enum Greeting {
    Ready { without_fuse: Option<String> },
    Failed(String),
}

/// Says why this user cannot mount FUSE here, if that is so.
pub fn fuse_available() -> Result<(), String> {
    crate::fuse::available()
}

/// Removes the mount that a killed daemon left at `path`, if there is one.
pub fn clear_stale_mount(path: &std::path::Path) {
    crate::fuse::clear_stale(path);
}
