//! What each node does by itself: it enrols, watches a few others, applies when it is out, and
//! takes over from those that are.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mayfly_base::KeyedLock;
use mayfly_cluster::{ClusterMap, MapChange, Replacement, Tenure};
use mayfly_protocol::{Errno, Rank};
use mayfly_rpc::{Call, Effect, Ping, Router, Rpc, Target};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::proposer::Proposer;
use crate::voter::Voter;

const RETRY: Duration = Duration::from_millis(250);

/// From a daemon with new scratch. The reply is the store id that is known for its rank.
#[derive(Archive, Serialize, Deserialize)]
struct Introduce;

impl Call for Introduce {
    type Reply = u64;
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

pub(crate) struct Duties {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) proposer: Proposer,
    pub(crate) voter: Rc<Voter>,
    pub(crate) addresses: Vec<String>,
    /// The nodes for which a heartbeat or its report is under way.
    pub(crate) beating: KeyedLock<Rank>,
}

impl Duties {
    pub(crate) fn serve(self, router: &Router) -> Rc<Duties> {
        router.add(&self.rpc, async |rpc, Introduce, from| {
            Ok(rpc.roster().store_of(from).ok_or(Errno::EIO)?)
        });
        Rc::new(self)
    }

    /// Finds out whether another node has had this rank before. The voters would have met that one.
    pub(crate) async fn enrol(&self) {
        let (rpc, roster) = (&self.rpc, self.rpc.roster());
        while roster.has_own_rank().is_none() {
            let mut others = rpc.map().voters();
            others.remove(&rpc.rank());
            let ask = |voter: &Rank| rpc.call(Target::Anyone(*voter), Introduce);
            let (mut answers, mut known) =
                (FuturesUnordered::from_iter(others.iter().map(ask)), Vec::new());
            let is_enough = |known: &[u64]| 2 * known.len() >= others.len();
            while let Some(answer) = match is_enough(&known) {
                true => timeout(rpc.deadline() / 10, answers.next()).await.unwrap_or_default(),
                false => answers.next().await,
            } {
                known.extend(answer);
            }
            let other = known.iter().copied().find(|store_id| *store_id != roster.own_store());
            let first = other.or(is_enough(&known).then_some(roster.own_store()));
            if first.is_none_or(|store_id| roster.meet(rpc.rank(), store_id).is_err()) {
                sleep(RETRY).await;
            }
        }
    }

    /// Asks this node's followers and the next node for a sign of life, unless they have given one.
    pub(crate) async fn beat(self: &Rc<Self>) {
        loop {
            let (map, here, change) =
                (self.rpc.map(), self.rpc.rank(), self.rpc.roster().next_change());
            let led = map.partitions_on(here).into_iter().filter(|it| map.primary(*it) == here);
            let followers = led.flat_map(|it| map.copies_of(it).followers()).map(|copy| copy.rank);
            let later = (1..map.nodes()).map(|step| Rank((here.0 + step) % map.nodes()));
            for rank in
                BTreeSet::from_iter(followers.chain(later.filter(|it| !map.is_out(*it)).take(1)))
            {
                if !self.rpc.has_heard_from(rank)
                    && let Some(lock) = self.beating.try_lock(rank)
                {
                    let this = self.clone();
                    spawn_local(async move { (this.watch(rank).await, lock) });
                }
            }
            _ = timeout(self.rpc.lease_term() / 4, change).await;
        }
    }

    async fn watch(&self, rank: Rank) {
        let (rpc, tenure) = (&self.rpc, self.rpc.map().tenure(rank));
        // Its link reports a node only once, and there may be a majority by now.
        if rpc.check(Target::Anyone(rank)).is_err() {
            self.report(tenure).await;
        } else {
            _ = rpc.call(Target::Anyone(rank), Ping).await;
        }
    }

    pub(crate) async fn report(&self, silent: Tenure) {
        if self.rpc.roster().is_member() {
            _ = self.proposer.propose(MapChange::Expel(silent, self.rpc.clock().now())).await;
        }
    }

    /// Proposes what this node owes the map, whenever that is anything.
    pub(crate) async fn follow_map(&self) {
        loop {
            let change = self.rpc.roster().next_change();
            let map = self.rpc.map();
            if let Some(owed) = self.owed(&map) {
                _ = self.proposer.propose(owed).await;
            } else if map.better_voters().is_some() && self.is_first_voter(&map) {
                // With a log that is behind, it cannot lead until another voter has.
                if self.voter.mend_voters().await.is_err() {
                    _ = self.proposer.ask(None).await;
                }
            } else if map
                .better_voters()
                .is_some_and(|it| it.contains(&map.voter_id(self.rpc.rank())))
            {
                if timeout(self.rpc.lease_term(), change).await.is_err() {
                    _ = self.voter.settle_log().await;
                }
                continue;
            } else {
                change.await;
                continue;
            }
            _ = timeout(RETRY, change).await;
        }
    }

    fn is_first_voter(&self, map: &ClusterMap) -> bool {
        self.rpc.roster().is_member()
            && map.voters().into_iter().find(|it| !map.is_out(*it)) == Some(self.rpc.rank())
    }

    fn owed(&self, map: &ClusterMap) -> Option<MapChange> {
        let (roster, tenure) = (self.rpc.roster(), self.rpc.roster().tenure());
        let replacement =
            || Replacement { store_id: roster.own_store(), addresses: self.addresses.clone() };
        let change = match (roster.has_own_rank()?, map.is_out(tenure.rank)) {
            (true, false) => MapChange::TakeOver(tenure),
            (true, true) => MapChange::Admit(tenure, None),
            (false, false) => MapChange::Expel(tenure, self.rpc.clock().now()),
            (false, true) => MapChange::Admit(tenure, Some(replacement())),
        };
        map.is_changed_by(&change).then_some(change)
    }
}
