//! Scenarios: workloads that run while the faults of a profile strike.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use mayfly_base::{Error, Result};
use mayfly_protocol::{Errno, Rank};
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::cluster::{Cluster, DEADLINE};
use super::faults::{Fault, long_time};
use super::program::{HAS_LEFT, Program};

/// Short enough that all the faults of a run together stay within a lease.
const BRIEF_MS_MAX: u64 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Profile {
    /// Messages are only delayed.
    Calm,
    /// Connections are lost, nodes are cut off, disks stall and daemons are paused or killed,
    /// briefly. No call may fail.
    Brief,
    /// A few such faults, for about as long as a lease or the deadline. Calls may fail, but most of
    /// the cluster goes on, and overtakes what is held up.
    Long,
    /// Many of both lengths, bits flip on the wire, and disks fail. Calls may fail.
    Mixed,
    /// Brief, and one of two nodes with two copies is lost with its scratch.
    Loss,
    /// Brief, and nodes depart one after another. Only calls on those may fail.
    Failover,
    /// Long, and nodes depart as well. Calls may fail.
    Havoc,
}

/// Where workloads prepare, then run through the faults, and then check what is left.
pub(super) struct Scenario {
    pub(super) cluster: Rc<Cluster>,
    profile: Profile,
    acts: Barrier,
    random: RefCell<Rng>,
    pub(super) has_had_disk_errors: Cell<bool>,
}

impl Scenario {
    pub(super) fn new(cluster: &Rc<Cluster>, profile: Profile, workloads: usize) -> Scenario {
        let (acts, random) = (Barrier::new(workloads + 1), RefCell::new(cluster.random()));
        Scenario {
            cluster: cluster.clone(),
            profile,
            acts,
            random,
            has_had_disk_errors: false.into(),
        }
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

    pub(super) fn may_fail(&self) -> bool {
        !matches!(self.profile, Profile::Calm | Profile::Brief)
    }

    pub(super) fn may_fail_on(&self, rank: Rank) -> bool {
        if self.profile == Profile::Failover {
            self.cluster.has_left(rank)
        } else {
            self.may_fail()
        }
    }

    /// Whether a lost node leaves the others unable to go on.
    pub(super) fn has_lost_a_node(&self) -> bool {
        self.profile == Profile::Loss
    }

    pub(super) fn is_cramped(&self) -> bool {
        self.cluster.setup.capacity_bytes < 64 << 20
    }

    /// Whether the faults explain an error.
    pub(super) fn excuses(&self, error: &Error) -> bool {
        let excused = self.may_fail()
            && matches!(error.errno, Errno::EIO | Errno::ESTALE)
            && (self.profile != Profile::Failover || error.to_string().contains(HAS_LEFT));
        if excused {
            self.cluster.note(format!("a call fails: {error}"));
        }
        excused
    }

    /// The result of a call that only the faults may make fail.
    #[track_caller]
    pub(super) fn tolerated<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Err(error) if self.excuses(&error) => None,
            result => Some(result.unwrap()),
        }
    }

    /// Brings the faults between [`Scenario::begin`] and [`Scenario::end`].
    pub(super) async fn direct(&self) {
        let cluster = &self.cluster;
        self.begin().await;
        let mut random = cluster.random();
        let count = match self.profile {
            Profile::Calm => 0,
            Profile::Long | Profile::Havoc => random.usize(1..=3),
            Profile::Failover => random.usize(..4),
            _ => random.usize(1..=10),
        };
        let faults = join_all((0..count).map(|_| self.strike(random.fork())));
        tokio::join!(faults, self.remove_nodes(cluster.random()), self.acts.wait());
        cluster.network.flips.set(0);
        sleep(if self.may_fail() { 2 * DEADLINE } else { DEADLINE / 6 }).await;
        cluster.note("all is calm");
        self.acts.wait().await;
    }

    /// Most of a run's work is done in its first moments.
    fn moment(&self, random: &mut Rng) -> Duration {
        let span_ms = (self.cluster.setup.delay_ms_max + 1) << random.u32(3..9);
        Duration::from_millis(random.u64(..span_ms))
    }

    async fn remove_nodes(&self, mut random: Rng) {
        let count = match self.profile {
            Profile::Loss => 1,
            Profile::Failover | Profile::Havoc => random.u8(1..=3),
            _ => 0,
        };
        for _ in 0..count {
            sleep(self.moment(&mut random)).await;
            if self.has_lost_a_node() {
                self.cluster.vanish(self.anyone().rank, &mut random);
            } else if let Some(rank) = self.cluster.find_spare(&mut random).await {
                self.cluster.depart(rank, &mut random).await;
            }
        }
    }

    async fn strike(&self, mut random: Rng) {
        use Fault::*;
        let (faults, lasts): (&[Fault], bool) = match self.profile {
            Profile::Long | Profile::Havoc => (
                &[Kill, Pause, OneWay, OneWayAndReset, Pair, Pair, Isolation, Stall, DiskStall],
                true,
            ),
            Profile::Mixed if random.u8(..10) == 0 => (&[Flip], false),
            Profile::Mixed if random.u8(..8) == 0 => (&[DiskErrors], random.u8(..3) == 0),
            profile => (
                &[
                    Kill,
                    Kill,
                    Kill,
                    Kill,
                    Reset,
                    Reset,
                    Pause,
                    OneWay,
                    OneWayAndReset,
                    Pair,
                    Isolation,
                    Stall,
                    DiskStall,
                ],
                profile == Profile::Mixed && random.u8(..3) == 0,
            ),
        };
        sleep(self.moment(&mut random)).await;
        // Some strike while the cluster deals with an earlier one.
        if self.may_fail() && random.u8(..5) == 0 {
            sleep(long_time(&mut random)).await;
        }
        let short = Duration::from_millis(random.u64(..BRIEF_MS_MAX));
        let duration = if lasts { long_time(&mut random) } else { short };
        let mut ranks = self.cluster.living();
        random.shuffle(&mut ranks);
        let pair = [ranks[0], ranks[ranks.len() - 1]];
        let fault = *random.choice(faults).unwrap();
        self.has_had_disk_errors.update(|had| had || matches!(fault, DiskErrors));
        self.cluster.suffer(fault, pair, duration).await;
    }
}
