//! What a daemon and its supervisor tell each other, and the signs of life that both go by.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mayfly_staging::InstancePaths;
use serde::{Deserialize, Serialize};

use super::devices::home_of;

/// On each of a node's devices: a file that shows that this is still the scratch it started with.
/// The daemon holds a lock on that in its home.
pub(super) const SCRATCH_MARK: &str = "mayfly-scratch";
/// In a node directory: a file that says that the instance no longer depends on its launcher.
pub(super) const RELEASED_MARK: &str = "released";

/// Whether a daemon runs on this scratch, with or without its supervisor.
pub fn is_served(scratch: &Path) -> bool {
    File::open(home_of(scratch).join(SCRATCH_MARK))
        .is_ok_and(|mark| mark.try_lock_shared().is_err())
}

/// Lets a daemon that loses its supervisor outlive [`Config::launcher`] too.
pub fn release(node_dir: &Path) -> io::Result<()> {
    fs::write(node_dir.join(RELEASED_MARK), [])
}

/// How often a daemon looks for that file, and if it serves FUSE, shows on its lifeline that it is
/// not hung.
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
    /// This node's own scratch directory, which exists. A daemon is given its home instead.
    pub scratch: PathBuf,
    /// This node's own node directory, which exists and which only its owner can enter.
    pub node_dir: PathBuf,
    pub capacity_bytes: u64,
    pub memory_bytes: u64,
    pub copies: u8,
    /// Of each kind that moves file data. By default they follow from the cores.
    pub threads: Option<u16>,
    /// What it may read from folders in a second.
    pub source_rate_bytes: Option<u64>,
    /// Otherwise long file data travels in the clear.
    pub encrypts_data: bool,
    /// How long a peer may be silent before calls that need it fail.
    pub deadline: Duration,
    pub fuse: Option<FuseMount>,
    pub paths: InstancePaths,
    /// A daemon whose supervisor is killed serves on while this process lives, or for good once it
    /// is [`release`]d. With none, it ends.
    pub launcher: Option<i32>,
    /// Its scratch is what a failed job has left.
    pub is_rescue: bool,
    /// Where it can ask for the space that kept results take, and how much that is on each device
    /// at the start.
    pub reclaim_socket: PathBuf,
    pub reclaimable_bytes: Vec<u64>,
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
