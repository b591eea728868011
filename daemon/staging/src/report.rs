//! What a transfer tells its user, while it runs and when it ends.
//!
//! Outcomes merge on their way up the walk, so the list of failures in one has a limit.

use mayfly_protocol::layout::in_place;
use serde::{Deserialize, Serialize};

/// The space for failures in one outcome. Those beyond it are counted, and are in the daemons'
/// logs.
const FAILURE_BYTES_MAX: usize = 768 << 10;

/// A number of files (anything but a directory) and the sum of their sizes.
#[derive(
    Serialize,
    Deserialize,
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
}

impl Totals {
    pub fn file(bytes: u64) -> Totals {
        Totals { files: 1, bytes }
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Totals) {
        self.files += other.files;
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// How far a transfer has come, over all nodes.
#[derive(
    Serialize,
    Deserialize,
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Progress {
    /// Copied, or found to be there already.
    pub done: Totals,
    /// What the survey, which runs ahead of the copy, has found. Never less than `done`.
    pub found: Totals,
    /// The survey is over: `found` is the whole, and the time left can be estimated.
    pub surveyed: bool,
    /// Requests to S3 are failing, and are being repeated.
    pub waits_for_s3: bool,
}

/// Something that did not arrive.
#[derive(
    Serialize,
    Deserialize,
    Clone,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Failure {
    /// The path in the mount, ready to print: odd bytes are escaped.
    pub path: String,
    pub reason: String,
}

/// The end of a transfer. The field names are a promise to users, in a Slurm job's result.
#[derive(
    Serialize,
    Deserialize,
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Outcome {
    pub copied: Totals,
    /// Already at the destination, and left alone.
    pub unchanged: Totals,
    /// Sockets, FIFOs and devices, which hold no data and are not copied.
    pub skipped_count: u64,
    /// What is missing, sorted by path. It may list fewer than `failed_count`.
    pub failed: Vec<Failure>,
    pub failed_count: u64,
    /// Why the transfer as a whole was refused or given up.
    pub error: Option<String>,
    /// Files that were saved as a killed or running writer left them, and under which name.
    #[serde(default)]
    pub unfinished: Vec<Failure>,
    /// The directory at the destination in which the files of an incomplete copy wait for a retry.
    #[serde(default)]
    pub waiting: Option<String>,
    /// Files of a buffer that somebody else has changed at its source too, and what became of those.
    #[serde(default)]
    pub conflicts: Vec<Failure>,
}

impl Outcome {
    /// Whether everything arrived.
    pub fn is_complete(&self) -> bool {
        self.failed_count == 0 && self.error.is_none()
    }

    /// An outcome in which nothing was done, for the reason given.
    pub fn refused(reason: impl std::fmt::Display) -> Outcome {
        Outcome { error: Some(format!("{reason:#}")), ..Outcome::default() }
    }

    pub(crate) fn failure(path: &[u8], reason: impl std::fmt::Display) -> Outcome {
        let failure = Failure { path: shown(path), reason: reason.to_string() };
        tracing::warn!(path = failure.path, reason = failure.reason, "not staged");
        Outcome { failed: vec![failure], failed_count: 1, ..Outcome::default() }
    }

    /// Adds another part of the same transfer.
    pub fn merge(&mut self, other: Outcome) {
        self.copied += other.copied;
        self.unchanged += other.unchanged;
        self.skipped_count += other.skipped_count;
        self.failed_count += other.failed_count;
        self.error = self.error.take().or(other.error);
        self.waiting = self.waiting.take().or(other.waiting);
        extend_within_limit(&mut self.failed, other.failed);
        extend_within_limit(&mut self.unfinished, other.unfinished);
        extend_within_limit(&mut self.conflicts, other.conflicts);
    }
}

fn extend_within_limit(list: &mut Vec<Failure>, more: Vec<Failure>) {
    if more.is_empty() {
        return;
    }
    let weight = |failure: &Failure| failure.path.len() + failure.reason.len() + 16;
    let mut used: usize = list.iter().map(weight).sum();
    list.extend(more.into_iter().take_while(|failure| {
        used += weight(failure);
        used <= FAILURE_BYTES_MAX
    }));
}

impl FromIterator<Outcome> for Outcome {
    fn from_iter<Parts: IntoIterator<Item = Outcome>>(parts: Parts) -> Outcome {
        let mut whole = Outcome::default();
        parts.into_iter().for_each(|part| whole.merge(part));
        whole
    }
}

/// What staging is doing in the background on one node.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// Bytes that this node has read from the sources of datasets and buffers.
    pub dataset_source_bytes: u64,
    /// How often it has read the start of a file there, and for how long it was reading any.
    pub dataset_source_files: u64,
    pub dataset_source_seconds: f64,
    /// The drains that this node runs.
    pub drains: Vec<DrainStatus>,
}

#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct DrainStatus {
    pub path: String,
    pub destination: String,
    /// Copied so far.
    pub drained: Totals,
    /// Seen, but still open for writing or not yet copied.
    pub pending: Totals,
    /// What went wrong in the latest round. The next one tries again.
    pub error: Option<String>,
    /// The first few files that were saved as a killed or failed writer left them.
    #[serde(default)]
    pub unfinished: Vec<Failure>,
    /// The latest ones, oldest first.
    pub checkpoints: Vec<Checkpoint>,
}

/// Files that the job has written in one go.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Checkpoint {
    /// From the drain's top.
    pub path: String,
    pub saved: Totals,
    /// From its first open to its last write, and to its arrival at the destination.
    pub held_seconds: f64,
    pub arrived_seconds: f64,
}

/// A size for people: `1.5 GiB`.
pub fn human_bytes(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.max(1).ilog(1024) {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.1} {}", bytes as f64 / 1024f64.powf(power.into()), UNITS[power as usize])
        }
    }
}

/// A path in the mount, for people. What is served in place goes by its real path.
pub fn shown(path: &[u8]) -> String {
    printable(in_place(path).unwrap_or(path))
}

/// A path on one line, with control characters and bytes that are not UTF-8 escaped.
pub fn printable(path: &[u8]) -> String {
    let mut text = String::new();
    for chunk in path.utf8_chunks() {
        for letter in chunk.valid().chars() {
            // These would break the line, or reverse what follows them.
            let steers = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if letter.is_control() || steers {
                text.extend(letter.escape_default())
            } else {
                text.push(letter)
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if text.is_empty() { ".".into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_beyond_the_limit_are_still_counted() {
        let outcome: Outcome = (0..1000).map(|_| Outcome::failure(&[b'x'; 4000], "full")).collect();
        assert_eq!(outcome.failed_count, 1000);
        assert!((100..1000).contains(&outcome.failed.len()));
        assert!(!outcome.is_complete());
    }

    #[test]
    fn odd_names_print_on_one_line() {
        assert_eq!(printable(b"caf\xc3\xa9/a\nb\xff"), "café/a\\nb\\xff");
    }
}
