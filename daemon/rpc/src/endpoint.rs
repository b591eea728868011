//! This daemon as its peers know it, and what both directions of its connections share.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::StreamPool;
use mayfly_base::{Counter, Error, JournalProgress, Result, ThreadPool};
use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::roster::{Known, Roster};
use crate::transport::Transport;

/// A vote takes a few round trips, however short the deadline is.
const VERDICT_TIME_MIN: Duration = Duration::from_secs(5);

pub struct Config {
    pub rank: Rank,
    /// Drawn when the daemon's scratch was set up: it changes if the daemon has lost its data.
    pub store_id: u64,
    /// Counts the daemon's starts, from 1.
    pub incarnation: u32,
    /// The longest that a call waits for a silent daemon.
    pub deadline: Duration,
    pub memory_bytes: u64,
    pub clock: LogicalClock,
    /// Long replies are received into these, from where clients can copy them.
    pub buffers: Option<StreamPool>,
    pub transport: Rc<dyn Transport>,
    /// The threads that copy and sum bytes.
    pub workers: ThreadPool,
    /// Replies wait for it.
    pub journal: Rc<JournalProgress>,
}

/// What has crossed the network since the daemon started.
#[derive(Default)]
pub struct Counters {
    pub calls_sent: Counter,
    pub calls_served: Counter,
    /// File data in replies.
    pub bulk_bytes_served: Counter,
}

pub(crate) struct Endpoint {
    pub(crate) config: Config,
    pub(crate) started: Instant,
    pub(crate) counters: Counters,
    pub(crate) roster: Roster,
    /// Why each peer that counts as down does so.
    down: RefCell<FxHashMap<Rank, Error>>,
}

impl Endpoint {
    pub(crate) fn new(config: Config, known: Known) -> Endpoint {
        let (roster, (counters, down)) =
            (Roster::new(config.rank, config.store_id, known), Default::default());
        Endpoint { config, started: Instant::now(), counters, roster, down }
    }

    /// This daemon's clock, as its callers know it.
    pub(crate) fn clock_us(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// The longest that a request is valid. A killed daemon's requests have expired this long after
    /// its successor has started.
    pub(crate) fn request_lifetime(&self) -> Duration {
        self.config.deadline * 2 / 3
    }

    /// After so much silence a peer is asked for a sign of life.
    pub(crate) fn tick(&self) -> Duration {
        self.config.deadline / 10
    }

    /// After so much silence a peer is reported to the voters, if there are any.
    pub(crate) fn suspicion_time(&self) -> Duration {
        self.config.deadline * 6 / 10
    }

    /// How long a report may take, until the peer's partitions have moved.
    pub(crate) fn verdict_time(&self) -> Duration {
        (self.config.deadline * 3 / 10).max(VERDICT_TIME_MIN)
    }

    /// Fails if `rank` is down.
    pub(crate) fn check(&self, rank: Rank) -> Result<()> {
        self.down.borrow().get(&rank).cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn mark_down(&self, rank: Rank, error: Error) {
        tracing::warn!("{error}");
        self.down.borrow_mut().insert(rank, error);
    }

    pub(crate) fn mark_up(&self, rank: Rank) {
        if self.down.borrow_mut().remove(&rank).is_some() {
            tracing::info!("node {rank} is back");
        }
    }
}
