//! Faults: what strikes a cluster, and for how long.

use std::time::Duration;

use fastrand::Rng;
use mayfly_protocol::Rank;
use tokio::time::sleep;

use super::cluster::{Cluster, DEADLINE};

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// The daemon is killed, and starts again.
    Kill,
    /// The daemon stands still, as under SIGSTOP. Its programs do not.
    Pause,
    /// Some of the node's connections end at once.
    Reset,
    /// Nothing moves from one node to another.
    OneWay,
    /// As `OneWay`, and then their connections end: requests have arrived, and replies are lost.
    OneWayAndReset,
    /// Nothing moves between two nodes.
    Pair,
    /// Nothing moves between one node and any other.
    Isolation,
    /// The connections that two nodes have deliver late, while new ones work.
    Stall,
    /// A bit flips on the wire.
    Flip,
    /// The node's disk finishes nothing.
    DiskStall,
    /// It fails many calls, and tears writes.
    DiskErrors,
}

/// A time at or near one at which daemons change their minds, or any up to twice the deadline.
pub(super) fn long_time(random: &mut Rng) -> Duration {
    let lease = DEADLINE / 3;
    let thresholds = [DEADLINE / 4, lease * 9 / 10, lease, lease * 2, DEADLINE * 8 / 10, DEADLINE];
    let threshold = random.choice(thresholds).unwrap().as_millis() as u64;
    let spread = random.choice([2, 50, 1000, 4000]).unwrap();
    Duration::from_millis(match random.u8(..3) {
        0 => random.u64(..2 * DEADLINE.as_millis() as u64),
        _ => random.u64(threshold - spread..=threshold + spread),
    })
}

impl Cluster {
    /// Returns when the fault is over.
    pub(super) async fn suffer(&self, fault: Fault, [rank, other]: [Rank; 2], duration: Duration) {
        let network = &self.network;
        self.note(format!("FAULT: {fault:?} of node {rank} (to {other}) for {duration:?}"));
        let cut = async |ways: &[(Rank, Rank)]| {
            ways.iter().for_each(|(from, to)| network.block(*from, *to));
            sleep(duration).await;
            ways.iter().for_each(|(from, to)| network.unblock(*from, *to));
        };
        match fault {
            Fault::Kill => {
                network.reset(rank);
                self.kill(rank);
                sleep(duration).await;
                self.start(rank);
            }
            Fault::Pause => self.pause(rank, duration).await,
            Fault::Reset => return network.reset(rank),
            Fault::OneWay => cut(&[(rank, other)]).await,
            Fault::OneWayAndReset => {
                cut(&[(rank, other)]).await;
                network.drop_all(rank, other);
            }
            Fault::Pair => cut(&[(rank, other), (other, rank)]).await,
            Fault::Isolation => {
                cut(&Vec::from_iter(self.ranks().flat_map(|it| [(rank, it), (it, rank)]))).await
            }
            Fault::Stall => {
                network.stall(rank, other, duration);
                sleep(duration).await;
            }
            Fault::DiskStall => {
                self.disks[rank.index()].stall(duration);
                sleep(duration).await;
            }
            Fault::DiskErrors => {
                self.disks[rank.index()].fail(duration);
                sleep(duration).await;
            }
            Fault::Flip => return network.flips.set(1),
        }
        self.note(format!("{fault:?} of node {rank} (to {other}) is over"));
    }
}
