//! Weather: the faults that strike while workloads run, and the stage on which they do.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use mayfly_protocol::{Errno, Rank};
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::cluster::{Cluster, DEADLINE};
use super::program::Program;
use crate::error::{Error, Result};

const FAULTS_MAX: usize = 10;
/// Short enough that all the faults of a run together stay within a lease.
const GUST_MS_MAX: u64 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Weather {
    /// Messages are only delayed.
    Calm,
    /// Connections are lost, nodes are cut off and daemons are killed, briefly. No call may fail.
    Gusts,
    /// The same for longer than the deadline, and bits flip on the wire. Calls may fail.
    Storm,
    /// Gusts, and a node is lost with its scratch. Needs two copies.
    Loss,
}

/// Where workloads prepare, then run through the weather, and then check what is left.
pub(super) struct Stage {
    pub(super) cluster: Rc<Cluster>,
    weather: Weather,
    acts: Barrier,
    random: RefCell<Rng>,
}

impl Stage {
    pub(super) fn new(cluster: &Rc<Cluster>, weather: Weather, workloads: usize) -> Stage {
        let (acts, random) = (Barrier::new(workloads + 1), RefCell::new(cluster.random()));
        Stage { cluster: cluster.clone(), weather, acts, random }
    }

    /// A program on any node that is not lost.
    pub(super) fn anyone(&self) -> Program {
        self.cluster.program(self.random.borrow_mut().choice(self.cluster.living()).unwrap())
    }

    /// Waits until every workload is prepared.
    pub(super) async fn begin(&self) {
        self.acts.wait().await;
    }

    /// Waits until every workload has run, and the cluster has had time to mend.
    pub(super) async fn end(&self) {
        self.acts.wait().await;
        self.acts.wait().await;
    }

    pub(super) fn is_stormy(&self) -> bool {
        matches!(self.weather, Weather::Storm | Weather::Loss)
    }

    pub(super) fn has_lost_a_node(&self) -> bool {
        self.weather == Weather::Loss
    }

    pub(super) fn is_cramped(&self) -> bool {
        self.cluster.setup.capacity_bytes < 64 << 20
    }

    /// Whether the weather explains an error.
    pub(super) fn excuses(&self, error: &Error) -> bool {
        let excused = self.is_stormy() && matches!(error.errno, Errno::EIO | Errno::ESTALE);
        if excused {
            self.cluster.note(format!("a call fails: {error}"));
        }
        excused
    }

    /// The result of a call that only the weather may make fail.
    #[track_caller]
    pub(super) fn weathered<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Err(error) if self.excuses(&error) => None,
            result => Some(result.unwrap()),
        }
    }

    /// Brings the weather between [`Stage::begin`] and [`Stage::end`].
    pub(super) async fn direct(&self) {
        let cluster = &self.cluster;
        self.begin().await;
        let count = if self.weather == Weather::Calm { 0 } else { FAULTS_MAX };
        let mut random = cluster.random();
        let faults =
            join_all((0..random.usize(count.min(1)..=count)).map(|_| self.strike(random.fork())));
        tokio::join!(faults, self.lose_a_node(cluster.random()), self.acts.wait());
        cluster.network.flips.set(0);
        sleep(if self.is_stormy() { 2 * DEADLINE } else { DEADLINE / 6 }).await;
        cluster.note("all is calm");
        self.acts.wait().await;
    }

    /// Most of a run's work is done in its first moments.
    fn moment(&self, random: &mut Rng) -> Duration {
        let span_ms = (self.cluster.setup.delay_ms_max + 1) << random.u32(3..9);
        Duration::from_millis(random.u64(..span_ms))
    }

    async fn lose_a_node(&self, mut random: Rng) {
        if self.has_lost_a_node() {
            sleep(self.moment(&mut random)).await;
            let rank = self.anyone().rank;
            self.cluster.note(format!("FAULT: node {rank} is lost"));
            self.cluster.network.reset(rank);
            self.cluster.lose(rank);
            if random.bool() {
                self.cluster.ranks().for_each(|other| self.cluster.network.block(rank, other));
            }
        }
    }

    async fn strike(&self, mut random: Rng) {
        let (cluster, network) = (&self.cluster, &self.cluster.network);
        sleep(self.moment(&mut random)).await;
        let lasting = self.weather == Weather::Storm && random.u8(..3) == 0;
        let longest_ms = if lasting { 2 * DEADLINE.as_millis() as u64 } else { GUST_MS_MAX };
        let duration = Duration::from_millis(random.u64(..longest_ms));
        let (rank, other) = (self.anyone().rank, self.anyone().rank);
        let cut: Vec<(Rank, Rank)> = match random.u8(..10) {
            0..4 => {
                cluster.note(format!("FAULT: node {rank} is killed for {duration:?}"));
                network.reset(rank);
                cluster.kill(rank);
                sleep(duration).await;
                cluster.note(format!("node {rank} starts"));
                return cluster.start(rank);
            }
            4 if self.weather == Weather::Storm => {
                cluster.note("FAULT: a bit flips");
                return network.flips.set(1);
            }
            4..7 => {
                cluster.note(format!("FAULT: node {rank} loses connections"));
                return network.reset(rank);
            }
            7 => vec![(rank, other)],
            8 => vec![(rank, other), (other, rank)],
            _ => cluster.ranks().flat_map(|other| [(rank, other), (other, rank)]).collect(),
        };
        cluster.note(format!("FAULT: {cut:?} are cut for {duration:?}"));
        cut.iter().for_each(|(from, to)| network.block(*from, *to));
        sleep(duration).await;
        cut.iter().for_each(|(from, to)| network.unblock(*from, *to));
    }
}
