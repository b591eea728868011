//! Asking a daemon to check what it holds, and what it has found.

use futures::future::join_all;
use mayfly_base::{Error, Result};
use mayfly_rpc::Call;
use mayfly_storage::metadata::{Position, Table};
use serde::{Deserialize, Serialize};

/// No list in a report is longer. The counts go on.
const LISTED_MAX: usize = 1000;

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, Clone, Copy)]
pub enum ScrubPart {
    /// A replica's are checked by itself only while their primary is down.
    Blocks,
    Entries,
    Inodes,
    /// The records of one table against their second copy.
    Copies(Table),
}

impl ScrubPart {
    /// Blocks come first: mending a second copy must not spread corruption.
    pub fn of_a_partition(has_names: bool) -> impl Iterator<Item = ScrubPart> {
        let names = [ScrubPart::Entries, ScrubPart::Inodes].into_iter().filter(move |_| has_names);
        let tables = Table::REPLICATED.into_iter().take(if has_names { usize::MAX } else { 2 });
        [ScrubPart::Blocks].into_iter().chain(names).chain(tables.map(ScrubPart::Copies))
    }
}

/// Asks a partition's server to check the page that starts at `from`. The reply says where the next one does.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Scrub {
    pub part: ScrubPart,
    pub from: Position,
}

impl Call for Scrub {
    type Reply = (Report, Option<Position>);
}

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

    pub fn unchecked(error: &Error) -> Report {
        Report { unchecked: vec![error.to_string()], ..Report::default() }
    }

    /// Runs checks side by side. One that fails counts as unchecked.
    pub async fn gather(
        checks: impl Iterator<Item = impl Future<Output = Result<Report>>>,
    ) -> Report {
        let mut report = Report::default();
        for checked in join_all(checks).await {
            report.merge(checked.unwrap_or_else(|error| Report::unchecked(&error)));
        }
        report
    }

    pub fn add_damage(&mut self, finding: Finding) {
        tracing::error!("{:?} on node {}: {}", finding.path, finding.rank, finding.reason);
        self.damaged_count += 1;
        self.damaged.push(finding);
    }

    pub fn add_repair(&mut self, finding: Finding) {
        tracing::warn!("repaired {:?} on node {}: {}", finding.path, finding.rank, finding.reason);
        self.repaired_count += 1;
        self.repaired.push(finding);
    }

    pub fn merge(&mut self, other: Report) {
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
