//! What the benchmark asks of a client, and its answer.

use serde::{Deserialize, Serialize};

pub(crate) const SMALL_FILE_BYTES: usize = 110_000;
pub(crate) const STREAM_CALL_BYTES: usize = 1 << 20;
/// IO500's "hard" transfer size.
pub(crate) const STRIDE_BYTES: usize = 47_008;
pub(crate) const FILES_PER_BRANCH: u64 = 1000;

#[derive(Serialize, Deserialize, Clone, Debug)]
pub(crate) enum Action {
    /// The task's own directory.
    MakeDir,
    RemoveDir,
    /// Numbered directories in it.
    MakeDirs,
    Create,
    Stat,
    Remove,
    WriteSmall,
    ReadSmall,
    ReadShuffled,
    WriteStream,
    ReadStream,
    WriteStrided {
        writers: u64,
    },
    ReadRandom {
        file_bytes: u64,
    },
    Namespace(Layout, Step),
    /// A program and its arguments.
    Run(Vec<String>),
    /// Sends the calls of a stream over plain TCP to each of the next `peers` nodes.
    Exchange {
        addresses: Vec<String>,
        peers: usize,
    },
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Flat,
    Tree,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) enum Step {
    Create {
        first: u64,
    },
    Remove {
        first: u64,
    },
    StatAny {
        among: u64,
    },
    FirstEntry,
    /// Away and back in turn, so the count must be even.
    Rename,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Task {
    pub(crate) action: Action,
    /// Under the root of the file system, unless it is absolute.
    pub(crate) dir: String,
    /// The node whose files these are.
    pub(crate) owner: u64,
    pub(crate) count: u64,
}

impl Task {
    /// A task on each client's own files.
    pub(crate) fn own(action: Action, dir: &str, count: u64) -> Task {
        Task { action, dir: dir.to_owned(), owner: 0, count }
    }
}

#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Done {
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) latencies_us: Vec<f64>,
}
