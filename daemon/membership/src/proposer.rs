//! Asking the voters for a change of the map, which any node may do.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Result;
use mayfly_cluster::MapChange;
use mayfly_protocol::Rank;
use mayfly_rpc::{Ping, Rpc};
use tokio::time::{Instant, sleep};

use crate::voter::{DECISION_TIME, Propose, no_majority};

const RETRY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Proposer(pub(crate) Rc<Rpc>);

impl Proposer {
    /// Returns once the voters have decided. The map then shows whether they have made the change.
    /// After an error they may still do so.
    pub async fn propose(&self, change: MapChange) -> Result<()> {
        self.ask(Some(change)).await
    }

    /// All nodes try the voters in the same order, so that one of those stays the leader.
    pub(crate) async fn ask(&self, change: Option<MapChange>) -> Result<()> {
        let (rpc, began) = (&self.0, Instant::now());
        let suspect = match &change {
            Some(MapChange::Expel(silent, _)) => Some(silent.rank),
            _ => None,
        };
        let call = Propose { change, store_id: rpc.roster().own_store() };
        while began.elapsed() < rpc.verdict_time() {
            for voter in rpc.map().voters().into_iter().filter(|voter| Some(*voter) != suspect) {
                let is_moot = call.change.as_ref().is_some_and(|it| !rpc.map().is_changed_by(it));
                if is_moot || self.ask_voter(voter, call.clone()).await.is_ok() {
                    return Ok(());
                }
            }
            sleep(RETRY).await;
        }
        Err(no_majority())
    }

    async fn ask_voter(&self, voter: Rank, call: Propose) -> Result<()> {
        // One that is silent too costs only this much.
        self.0.call_until(voter, Ping, Instant::now() + DECISION_TIME / 4).await?;
        self.0.call_until(voter, call, Instant::now() + DECISION_TIME * 9 / 8).await
    }
}
