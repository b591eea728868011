//! What each node says about itself, collected by the node that was asked.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use mayfly_base::{Error, Result};
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Ping, Router, Rpc};
use mayfly_server::{Server, SingleCopies};
use mayfly_staging::Staging;
use mayfly_storage::chunks::{ChunkStore, DriveReport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::bypass::{Bypass, BypassWatch};
use crate::activity::{Activity, Recorder, TransferStatus};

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
    /// The others have gone on without it.
    pub lost: bool,
    pub slow: bool,
    /// From the node that was asked.
    pub round_trip_seconds: Option<f64>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// Its daemon has been killed and started again, and has counted its activity since then.
    pub restarted: bool,
    pub scratch: Option<PathBuf>,
    pub devices: Vec<DeviceStatus>,
    pub entries: u64,
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    pub capacity_bytes: u64,
    /// File data that the daemon has sent to others since it started.
    pub sent_bytes: u64,
    pub activity: Activity,
    /// The latest copies that this node was asked for. All nodes share their work.
    pub transfers: Vec<TransferStatus>,
    pub staging: mayfly_staging::Status,
    #[serde(flatten)]
    pub single_copies: SingleCopies,
    #[serde(flatten)]
    pub bypass: Bypass,
}

/// One of a node's devices. The field names are a promise to users.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub path: PathBuf,
    /// Of its file system, whoever uses that.
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub queued: u64,
    /// By the daemon. Programs on the shim read past it.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// With any, it gets no new files.
    pub errors: u64,
}

impl From<DriveReport> for DeviceStatus {
    fn from(report: DriveReport) -> DeviceStatus {
        let DriveReport { path, usage, queued, read_bytes, written_bytes, errors } = report;
        let (total_bytes, free_bytes) = usage.map(|it| (it.total_bytes, it.free_bytes)).unzip();
        DeviceStatus { path, total_bytes, free_bytes, queued, read_bytes, written_bytes, errors }
    }
}

impl NodeStatus {
    /// A node that takes this long over one answer is slow, whatever the others take.
    pub const SLOW: Duration = Duration::from_secs(1);
}

/// Asks a node for its [`NodeStatus`], as JSON.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct GetStatus;

impl Call for GetStatus {
    type Reply = Vec<u8>;
    const FOR_OUTSIDERS: bool = true;
}

/// Describes this node.
pub(super) struct Reporter {
    pub(super) rpc: Rc<Rpc>,
    pub(super) chunks: Rc<ChunkStore>,
    pub(super) server: Rc<Server>,
    pub(super) staging: Rc<Staging>,
    pub(super) recorder: Rc<Recorder>,
    pub(super) host: String,
    pub(super) scratch: PathBuf,
    pub(super) bypass: Rc<Option<BypassWatch>>,
}

impl Reporter {
    pub(super) fn serve(self, router: &Router) -> Rc<Reporter> {
        let this = Rc::new(self);
        router.add(&this, async |this, GetStatus, _| {
            let bypass = OptionFuture::from((*this.bypass).as_ref().map(BypassWatch::find)).await;
            as_json(&NodeStatus { bypass: bypass.unwrap_or_default(), ..this.describe() })
        });
        this
    }

    pub(super) fn describe(&self) -> NodeStatus {
        let usage = self.chunks.space.usage();
        NodeStatus {
            rank: self.rpc.rank().0,
            state: NodeState::Up,
            host: Some(self.host.clone()),
            pid: Some(std::process::id()),
            restarted: self.rpc.incarnation() > 1,
            scratch: Some(self.scratch.clone()),
            devices: self.chunks.drives.all.iter().map(|drive| drive.report().into()).collect(),
            entries: self.server.entries(),
            stored_bytes: usage.stored_bytes,
            cached_bytes: usage.cached_bytes,
            capacity_bytes: self.chunks.space.capacity_bytes(),
            sent_bytes: self.rpc.counters().bulk_bytes_served.get(),
            activity: self.recorder.activity(),
            transfers: self.recorder.transfers(),
            staging: self.staging.status(),
            single_copies: self.server.single_copies(),
            lost: self.rpc.roster().is_out(self.rpc.rank()),
            ..NodeStatus::default()
        }
    }
}

pub(super) fn as_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::from(std::io::Error::from(error)))
}

/// Makes a call whose reply is JSON. A silent node gives nothing.
pub(super) async fn ask_json<Reply: DeserializeOwned>(
    rpc: &Rpc,
    rank: Rank,
    call: impl Call<Reply = Vec<u8>>,
) -> Option<Reply> {
    serde_json::from_slice(&timeout(SILENT, rpc.call(rank, call)).await.ok()?.ok()?).ok()
}

pub(super) async fn collect(rpc: &Rpc) -> Vec<NodeStatus> {
    let mut nodes = join_all(rpc.map().ranks().map(|rank| examine(rpc, rank))).await;
    mark_slow(&mut nodes);
    nodes
}

async fn examine(rpc: &Rpc, rank: Rank) -> NodeStatus {
    let asked = Instant::now();
    let Some(status) = ask_json(rpc, rank, GetStatus).await else {
        return NodeStatus {
            rank: rank.0,
            lost: rpc.roster().is_out(rank),
            ..NodeStatus::default()
        };
    };
    // The first answer may have had to wait for a connection; the pings have not.
    let mut times = vec![asked.elapsed()];
    let slow = times[0] > NodeStatus::SLOW;
    while !slow && times.len() <= PINGS {
        let sent = Instant::now();
        let _ = timeout(NodeStatus::SLOW, rpc.call(rank, Ping)).await;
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
