//! The overview: what every node says of itself at one moment, and the sum of that.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use mayfly_daemon::activity::{Activity, TransferStatus};
use mayfly_daemon::control::{NodeState, NodeStatus};
use serde::Serialize;

use super::bypass;
use crate::instance::Instance;
use crate::plan::Layout;

/// What `status --json` prints. The field names are a promise to users.
#[derive(Serialize)]
pub(crate) struct Overview {
    pub(super) name: String,
    pub(super) mount: PathBuf,
    pub(super) copies: u8,
    started_unix_seconds: u64,
    pub(super) elapsed_seconds: f64,
    /// Of the nodes that are up.
    pub(super) activity: Activity,
    local_share: Option<f64>,
    pub(super) nodes: Vec<NodeStatus>,
}

impl Overview {
    pub(crate) fn of(instance: &Instance) -> Result<Overview> {
        let plan = instance.plan();
        let mut nodes = match instance.status() {
            // If every daemon is here and none answers, that is the status.
            Err(_) if matches!(plan.layout, Layout::Local) => {
                (0..plan.nodes).map(|rank| NodeStatus { rank, ..NodeStatus::default() }).collect()
            }
            nodes => nodes?,
        };
        for node in &mut nodes {
            node.scratch.get_or_insert_with(|| plan.node_scratch(node.rank));
        }
        let activity = nodes.iter().fold(Activity::default(), |sum, node| sum.plus(&node.activity));
        let started = plan.began.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(Overview {
            name: plan.name.clone(),
            mount: plan.mount.clone(),
            copies: plan.copies,
            started_unix_seconds: started.as_secs(),
            elapsed_seconds: plan.age().as_secs_f64(),
            local_share: activity.local_share(),
            activity,
            nodes,
        })
    }

    /// Leaves only what users are promised. No difference can be taken after this.
    pub(crate) fn published(mut self) -> Overview {
        let of_nodes = self.nodes.iter_mut().map(|node| &mut node.activity);
        for activity in of_nodes.chain([&mut self.activity]) {
            activity.operations.values_mut().for_each(|latency| latency.forget_buckets());
        }
        self
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.nodes.iter().all(|node| node.state == NodeState::Up && !node.restarted)
    }

    pub(super) fn sum(&self, figure: impl Fn(&NodeStatus) -> u64) -> u64 {
        self.nodes.iter().map(figure).fold(0, u64::saturating_add)
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &TransferStatus> {
        self.nodes.iter().flat_map(|node| &node.transfers)
    }

    /// A sentence for each way in which nodes are not as they should be.
    pub(super) fn troubles(&self) -> Vec<String> {
        const RANKS_SHOWN: usize = 8;
        let sentence = |what: &str, applies: fn(&NodeStatus) -> bool| {
            let nodes = self.nodes.iter().filter(|node| applies(node));
            let mut ranks: Vec<_> = nodes.map(|node| node.rank.to_string()).collect();
            if let more @ 1.. = ranks.len().saturating_sub(RANKS_SHOWN) {
                ranks.splice(RANKS_SHOWN.., [format!("and {more} more")]);
            }
            let noun = if ranks.len() == 1 { "node" } else { "nodes" };
            (!ranks.is_empty()).then(|| format!("{noun} {}: {what}", ranks.join(", ")))
        };
        [
            sentence("down, and not counted", |node| node.state == NodeState::Down),
            sentence("slow to answer; check the load, disk and network there", |node| node.slow),
            sentence("restarted, and counted only since then", |node| node.restarted),
            bypass::unserved_programs(self),
            bypass::stray_writes(self),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
