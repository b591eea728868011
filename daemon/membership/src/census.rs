//! The census: how a node makes sure of its map when there may be no majority.
//!
//! Every majority includes one of any half of the voters. So if half of them have no entry that would
//! outdate this node's map, no such entry has been agreed on.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mayfly_base::{Counter, Error, Result};
use mayfly_cluster::{Epoch, VoterId};
use mayfly_rpc::{Call, Effect, Router, Rpc, Target};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::proposer::Proposer;
use crate::voter::{Voter, no_majority};

const RETRY: Duration = Duration::from_millis(100);

/// Asks a voter for its id, and whether its log may outdate the map of this epoch.
#[derive(Archive, Serialize, Deserialize)]
struct Count(Epoch);

impl Call for Count {
    type Reply = (VoterId, bool);
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

pub(crate) struct Census {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) proposer: Proposer,
    /// The number of the latest round, and its result. One serves all who have waited for it.
    pub(crate) latest: Mutex<(u64, Option<Error>)>,
    pub(crate) rounds: Counter,
}

impl Census {
    pub(crate) fn serve(self, router: &Router, voter: &Rc<Voter>) -> Rc<Census> {
        router.add(voter, async |voter, Count(epoch), _| {
            let (id, log) = voter.log()?;
            Ok((id, log.may_outdate(epoch)?))
        });
        Rc::new(self)
    }

    pub(crate) async fn confirm(&self) -> Result<()> {
        let (asked, mut latest) = (self.rounds.get(), self.latest.lock().await);
        if latest.0 <= asked {
            *latest = (self.rounds.next(), self.confirm_anew().await.err());
        }
        latest.1.clone().map_or(Ok(()), Err)
    }

    async fn confirm_anew(&self) -> Result<()> {
        let began = Instant::now();
        for tries in 0.. {
            if self.count().await? {
                return Ok(());
            } else if began.elapsed() >= self.rpc.verdict_time() {
                break;
            }
            sleep(RETRY).await;
            // The entry is usually agreed on within moments, unless its leader has gone.
            if tries == 5 {
                self.proposer.ask(None).await?;
            }
        }
        Err(no_majority())
    }

    /// `false` if enough voters answer, but some have a later entry.
    async fn count(&self) -> Result<bool> {
        let map = self.rpc.map();
        let ask = |voter| self.rpc.call(Target::Anyone(voter), Count(map.epoch()));
        let mut answers = FuturesUnordered::from_iter(map.voters().into_iter().map(ask));
        let (mut answered, mut agreeing) = (BTreeSet::new(), BTreeSet::new());
        let are_half = |voters: &BTreeSet<VoterId>| {
            map.voter_sets()
                .iter()
                .all(|set| 2 * set.iter().filter(|it| voters.contains(it)).count() >= set.len())
        };
        while let Some(answer) = answers.next().await {
            if let Ok((voter, may_outdate)) = answer {
                answered.insert(voter);
                agreeing.extend((!may_outdate).then_some(voter));
            }
            if are_half(&answered) || self.rpc.map().epoch() != map.epoch() {
                return Ok(are_half(&agreeing));
            }
        }
        Err(no_majority())
    }
}
