//! What each node says about itself, collected by the node that was asked.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::bypass::{self, Bypass};
use crate::activity::{Activity, TransferStatus};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::{Call, Numbered, Ping};
use crate::staging;

/// A node is slow if its round trip is this many times the usual one, and at least this long.
const SLOW_FACTOR: f64 = 5.0;
const SLOW_ROUND_TRIP_MIN: Duration = Duration::from_millis(100);
const PINGS: usize = 2;
/// A node that takes this long is shown as down, whatever the deadline of file operations.
pub(super) const SILENT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    #[default]
    Down,
}

/// One node in `mayfly status --json`. The field names are a promise to users.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    pub rank: u16,
    pub state: NodeState,
    pub slow: bool,
    /// From the node that was asked.
    pub round_trip_seconds: Option<f64>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// Its daemon has been killed and started again, and has counted its activity since then.
    pub restarted: bool,
    pub scratch: Option<PathBuf>,
    pub entries: u64,
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    pub capacity_bytes: u64,
    /// File data that the daemon has sent to others since it started.
    pub sent_bytes: u64,
    pub activity: Activity,
    /// The latest copies that this node was asked for. All nodes share their work.
    pub transfers: Vec<TransferStatus>,
    pub staging: staging::Status,
    #[serde(flatten)]
    pub bypass: Bypass,
}

impl NodeStatus {
    /// A node that takes this long over one answer is slow, whatever the others take.
    pub const SLOW: Duration = Duration::from_secs(1);
}

/// Asks a node for its [`NodeStatus`], as JSON.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(crate) struct Describe;

impl Call for Describe {
    type Reply = Vec<u8>;

    async fn serve(self, node: &Node, _: Rank) -> Result<Vec<u8>> {
        as_json(&NodeStatus { bypass: bypass::find(node).await, ..describe(node) })
    }
}

pub(super) fn describe(node: &Node) -> NodeStatus {
    let usage = node.usage();
    NodeStatus {
        rank: node.settings.rank.0,
        state: NodeState::Up,
        slow: false,
        round_trip_seconds: None,
        host: node.control.host.get().cloned(),
        pid: Some(std::process::id()),
        restarted: node.identity.is_restart(),
        scratch: Some(node.settings.scratch.clone()),
        entries: usage.entries,
        stored_bytes: usage.stored_bytes,
        cached_bytes: usage.cached_bytes,
        capacity_bytes: usage.capacity_bytes,
        sent_bytes: node.counters.bulk_bytes_served.get(),
        activity: node.activity(),
        transfers: node.recorder.transfers(),
        staging: staging::status(node),
        bypass: Bypass::default(),
    }
}

pub(super) fn as_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::from(std::io::Error::from(error)))
}

/// Makes a call whose reply is JSON. A silent node gives nothing.
pub(super) async fn ask_json<Reply: DeserializeOwned>(
    node: &Node,
    rank: Rank,
    call: impl Numbered<Reply = Vec<u8>>,
) -> Option<Reply> {
    serde_json::from_slice(&timeout(SILENT, node.call(rank, call)).await.ok()?.ok()?).ok()
}

pub(super) async fn collect(node: &Node) -> Vec<NodeStatus> {
    let mut nodes = join_all(node.placement.ranks().map(|rank| examine(node, rank))).await;
    mark_slow(&mut nodes);
    nodes
}

async fn examine(node: &Node, rank: Rank) -> NodeStatus {
    let asked = Instant::now();
    let Some(status) = ask_json(node, rank, Describe).await else {
        return NodeStatus { rank: rank.0, ..NodeStatus::default() };
    };
    // The first answer may have had to wait for a connection; the pings have not.
    let mut times = vec![asked.elapsed()];
    let slow = times[0] > NodeStatus::SLOW;
    while !slow && times.len() <= PINGS {
        let sent = Instant::now();
        let _ = timeout(NodeStatus::SLOW, node.call(rank, Ping)).await;
        times.push(sent.elapsed());
    }
    times.sort();
    NodeStatus { slow, round_trip_seconds: Some(times[times.len() / 2].as_secs_f64()), ..status }
}

/// Flags the nodes that take far longer to answer than most do.
fn mark_slow(nodes: &mut [NodeStatus]) {
    let mut times: Vec<_> = nodes.iter().filter_map(|node| node.round_trip_seconds).collect();
    times.sort_by(f64::total_cmp);
    let usual = times.get(times.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let limit = (usual * SLOW_FACTOR).max(SLOW_ROUND_TRIP_MIN.as_secs_f64());
    for node in nodes {
        node.slow |= node.round_trip_seconds.is_some_and(|time| time > limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow_ranks(times_ms: &[f64]) -> Vec<usize> {
        let node = |ms| NodeStatus { round_trip_seconds: Some(ms / 1e3), ..NodeStatus::default() };
        let mut nodes: Vec<_> = times_ms.iter().map(node).collect();
        mark_slow(&mut nodes);
        (0..nodes.len()).filter(|rank| nodes[*rank].slow).collect()
    }

    #[test]
    fn a_node_is_slow_only_beside_the_others() {
        assert_eq!(slow_ranks(&[0.0, 150.0]), [1]);
        assert_eq!(slow_ranks(&[0.0, 0.1, 30.0, 0.1]), [0; 0]);
        assert_eq!(slow_ranks(&[0.0, 120.0, 130.0, 900.0, 110.0]), [3]);
    }
}
