//! What a daemon and its supervisor tell each other, and the signs of life that both go by.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::staging::InstancePaths;

/// In a node's scratch: a file that shows that this is still the scratch it started with.
pub(super) const SCRATCH_MARK: &str = "mayfly-scratch";

/// How often a daemon looks for that file, and if it serves FUSE, shows on its lifeline that it is
/// not hung. Nothing else wakes an idle one.
pub(super) const PULSE_INTERVAL: Duration = Duration::from_millis(2500);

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
    pub paths: InstancePaths,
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
pub(super) enum Greeting {
    Ready { without_fuse: Option<String> },
    Failed(String),
}
