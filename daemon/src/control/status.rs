//! What each node says about itself, collected by the node that was asked.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::Rank;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;
use crate::staging;

/// A node that takes this long to describe itself is slow.
const SLOW: Duration = Duration::from_secs(1);
/// A node that takes this long is shown as down, whatever the deadline of file operations.
const SILENT: Duration = Duration::from_secs(4);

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
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub scratch: Option<PathBuf>,
    pub entries: u64,
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    pub capacity_bytes: u64,
    /// File data that the daemon has sent to others since it started.
    pub served_bytes: u64,
    pub staging: staging::Status,
}

/// Asks a node for its [`NodeStatus`], as JSON.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(crate) struct Describe;

impl Call for Describe {
    type Reply = Vec<u8>;

    async fn serve(self, node: &Node, _: Rank) -> Result<Vec<u8>> {
        let usage = node.usage();
        let status = NodeStatus {
            rank: node.settings.rank.0,
            state: NodeState::Up,
            slow: false,
            host: node.control.host.get().cloned(),
            pid: Some(std::process::id()),
            scratch: Some(node.settings.scratch.clone()),
            entries: usage.entries,
            stored_bytes: usage.stored_bytes,
            cached_bytes: usage.cached_bytes,
            capacity_bytes: usage.capacity_bytes,
            served_bytes: node.counters.bulk_bytes_served.get(),
            staging: staging::status(node),
        };
        serde_json::to_vec(&status).map_err(|error| Error::from(std::io::Error::from(error)))
    }
}

pub(super) async fn collect(node: &Node) -> Vec<NodeStatus> {
    join_all((0..node.settings.nodes).map(|rank| async move {
        let asked = Instant::now();
        let reply = timeout(SILENT, node.call(Rank(rank), Describe)).await;
        match reply.ok().and_then(|reply| serde_json::from_slice(&reply.ok()?).ok()) {
            Some(status) => NodeStatus { slow: asked.elapsed() > SLOW, ..status },
            None => NodeStatus { rank, ..NodeStatus::default() },
        }
    }))
    .await
}
