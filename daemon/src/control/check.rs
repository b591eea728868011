//! The check: every daemon audits what it holds, all at once, and the asked node adds it up.

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::home::{Audit, Part};
use crate::node::Node;

/// No list in a report is longer. The counts go on.
const LISTED_MAX: usize = 1000;

/// What `mayfly check --json` prints. The field names are a promise to users.
#[derive(
    Debug, Default, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Report {
    #[serde(rename = "entries")]
    pub names: u64,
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
    #[serde(rename = "rank")]
    pub node: u16,
    #[serde(rename = "reason")]
    pub problem: String,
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
        tracing::error!("{:?} on node {}: {}", finding.path, finding.node, finding.problem);
        self.damaged_count += 1;
        self.damaged.push(finding);
    }

    pub(crate) fn add_repair(&mut self, finding: Finding) {
        tracing::warn!("repaired {:?} on node {}: {}", finding.path, finding.node, finding.problem);
        self.repaired_count += 1;
        self.repaired.push(finding);
    }

    pub(crate) fn merge(&mut self, other: Report) {
        self.names += other.names;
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

pub(crate) async fn check(node: &Node) -> Report {
    let mut all = Report::default();
    let reports = join_all(node.placement.ranks().map(|rank| check_daemon(node, rank))).await;
    reports.into_iter().for_each(|report| all.merge(report));
    all
}

async fn check_daemon(node: &Node, rank: Rank) -> Report {
    let mut report = Report::default();
    for part in Part::of_a_daemon() {
        if let Err(error) = check_part(node, rank, part, &mut report).await {
            report.merge(Report::unchecked(&error));
        }
    }
    let mirror = node.placement.mirror(rank);
    if node.has_mirror()
        && node.peers.check(rank).is_err()
        && let Err(error) = check_part(node, mirror, Part::NeighboursBlocks, &mut report).await
    {
        report.merge(Report::unchecked(&error));
    }
    report
}

async fn check_part(node: &Node, rank: Rank, part: Part, report: &mut Report) -> Result<()> {
    let mut next = Some((0, 0));
    while let Some(from) = next {
        let page;
        (page, next) = node.call(rank, Audit { part, from }).await?;
        report.merge(page);
    }
    Ok(())
}
