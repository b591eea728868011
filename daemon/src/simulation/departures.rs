//! Departures: a node is lost, cut off or paused for long, and comes back or is replaced.

use std::time::Duration;

use fastrand::Rng;
use mayfly_cluster::ClusterMap;
use mayfly_protocol::{Partition, Rank};
use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, DEADLINE};
use super::faults::{Fault, long_time};

const POLL: Duration = Duration::from_millis(50);

impl Cluster {
    /// Whether every living node is a member, and every partition has two copies among them.
    pub(super) fn is_mended(&self) -> bool {
        let map = self.map();
        self.is_settled(&map)
            && map.placement().partitions().all(|it| self.living_copies(&map, it).count() == 2)
    }

    fn is_settled(&self, map: &ClusterMap) -> bool {
        let is_member =
            |rank| self.node(rank).is_some_and(|it| it.dependencies.rpc.roster().is_member());
        map.members() == self.living()
            && map.members().into_iter().all(is_member)
            && map.better_voters().is_none()
    }

    fn living_copies(&self, map: &ClusterMap, partition: Partition) -> impl Iterator<Item = Rank> {
        map.replica(partition)
            .into_iter()
            .chain([map.primary(partition)])
            .filter(|it| self.life(*it).is_some())
    }

    /// Whether the others could go on without the node, even if second copies are still being made.
    pub(super) fn can_spare(&self, rank: Rank) -> bool {
        let map = self.map();
        let has_other = |partition| self.living_copies(&map, partition).any(|it| it != rank);
        self.is_settled(&map)
            && self.living().len() > 2
            && map.placement().partitions().all(has_other)
    }

    /// The first node found that can be spared, unless that takes too long.
    pub(super) async fn find_spare(&self, random: &mut Rng) -> Option<Rank> {
        let began = Instant::now();
        while began.elapsed() < 4 * DEADLINE && self.living().len() > 2 {
            let mut ranks = self.living();
            random.shuffle(&mut ranks);
            if let Some(rank) = ranks.into_iter().find(|rank| self.can_spare(*rank)) {
                return Some(rank);
            }
            sleep(POLL).await;
        }
        None
    }

    /// Returns when the node is back or replaced, or at once if it never will be.
    pub(super) async fn depart(&self, rank: Rank, random: &mut Rng) {
        let duration = long_time(random) + DEADLINE * random.u32(..2);
        match random.u8(..6) {
            choice @ 0..2 => {
                self.leave(rank);
                self.suffer(
                    [Fault::Pause, Fault::Isolation][usize::from(choice)],
                    [rank; 2],
                    duration,
                )
                .await
            }
            choice => {
                let is_silent = self.vanish(rank, random);
                if choice >= 4 {
                    sleep(if random.bool() { duration } else { duration / 100 }).await;
                    self.note(format!("node {rank} is replaced"));
                    self.ranks()
                        .filter(|_| is_silent)
                        .for_each(|other| self.network.unblock(rank, other));
                    self.replace(rank);
                }
            }
        }
    }

    /// Loses a node. Returns whether its address is silent too, and does not refuse connections.
    pub(super) fn vanish(&self, rank: Rank, random: &mut Rng) -> bool {
        let is_silent = random.bool();
        self.note(format!("FAULT: node {rank} is lost (silent: {is_silent})"));
        self.network.reset(rank);
        self.lose(rank);
        self.ranks().filter(|_| is_silent).for_each(|other| self.network.block(rank, other));
        is_silent
    }
}
