//! What an audit has found.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// No list in a report is longer. The counts go on.
const LISTED_MAX: usize = 1000;

/// What `mayfly check --json` prints. The field names are a promise to users.
#[derive(
    Debug, Default, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Report {
    pub entries: u64,
    pub inodes: u64,
    pub bytes: u64,
    pub damaged_count: u64,
    pub damaged: Vec<Finding>,
    pub repaired_count: u64,
    pub repaired: Vec<Finding>,
    /// Why some things could not be checked.
    pub unchecked: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Finding {
    /// From the top of the mount.
    pub path: String,
    pub rank: u16,
    pub reason: String,
}

impl Report {
    /// Whether everything was checked, and is sound now.
    pub fn is_sound(&self) -> bool {
        self.damaged_count == 0 && self.unchecked.is_empty()
    }

    pub(crate) fn unchecked(error: &Error) -> Report {
        Report { unchecked: vec![error.to_string()], ..Report::default() }
    }

    pub(crate) fn add_damage(&mut self, finding: Finding) {
        tracing::error!("{:?} on node {}: {}", finding.path, finding.rank, finding.reason);
        self.damaged_count += 1;
        self.damaged.push(finding);
    }

    pub(crate) fn add_repair(&mut self, finding: Finding) {
        tracing::warn!("repaired {:?} on node {}: {}", finding.path, finding.rank, finding.reason);
        self.repaired_count += 1;
        self.repaired.push(finding);
    }

    pub(crate) fn merge(&mut self, other: Report) {
        self.entries += other.entries;
        self.inodes += other.inodes;
        self.bytes += other.bytes;
        self.damaged_count += other.damaged_count;
        self.repaired_count += other.repaired_count;
        self.damaged.extend(other.damaged);
        self.repaired.extend(other.repaired);
        self.unchecked.extend(other.unchecked);
        self.unchecked.sort_unstable();
        self.unchecked.dedup();
        self.damaged.truncate(LISTED_MAX);
        self.repaired.truncate(LISTED_MAX);
        self.unchecked.truncate(LISTED_MAX);
    }
}
