//! openraft's types and settings.

use std::fmt;
use std::sync::Arc;

use mayfly_base::{Result, Wire};
use mayfly_cluster::{Epoch, MapChange};
use openraft::impls::EmptyNode;
use openraft::type_config::alias::EntryOf;
use openraft::{Config, SnapshotPolicy};

/// A [`MapChange`] as the log has it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Proposal(Vec<u8>);

impl Proposal {
    pub(crate) fn of(change: &MapChange) -> Proposal {
        Proposal(change.encode())
    }

    pub(super) fn change(&self) -> Result<MapChange> {
        MapChange::decode(&self.0)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.change())
    }
}

openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = (), Node = EmptyNode);

pub(super) type Entry = EntryOf<Types>;

/// The epoch of the map that an entry makes. The log begins with the first map's voters.
pub(super) fn epoch_of(entry: &Entry) -> Epoch {
    Epoch(entry.log_id.index as u32 + Epoch::FIRST.0)
}

/// With no timer of its own, it is silent while the map stands. The log stays whole: a loss adds a
/// few dozen short entries.
pub(crate) fn config() -> Arc<Config> {
    Arc::new(Config {
        enable_tick: false,
        enable_heartbeat: false,
        enable_elect: false,
        enable_leader_restore: Some(false),
        heartbeat_interval: 400,
        election_timeout_min: 500,
        election_timeout_max: 501,
        snapshot_policy: SnapshotPolicy::Never,
        backoff: Some("100ms 200ms ...5s".into()),
        ..Config::default()
    })
}
