//! A voter: checks what is proposed, has Raft agree on it, and tells all nodes of a failover.

use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use mayfly_base::{Error, KeyedLock, Result, task};
use mayfly_cluster::{ClusterMap, MapChange, Tenure, VoterId, rank_of_voter};
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Effect, Ping, Router, Rpc};
use mayfly_storage::metadata::MetadataStore;
use openraft::impls::EmptyNode;
use openraft::{ChangeMembers, ReadPolicy};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::raft::{Log, Machine, Network, Proposal, Raft, RaftMessage, config};

/// How long a node that others have long found silent gets to answer each voter.
const PROBE_TIME: Duration = Duration::from_secs(1);
/// One try for a majority. A new leader has to wait as long for the old one's lease.
const ROUND_TIME: Duration = Duration::from_millis(600);
const VOTE_TIME: Duration = Duration::from_secs(2);
/// The longest that a voter takes over a proposal.
pub(crate) const DECISION_TIME: Duration = Duration::from_secs(4);

/// Asks a voter to have the map changed. Without a change, it only has the log's end agreed on.
/// The caller learns the result from the map that comes with the reply.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Propose {
    pub(crate) change: Option<MapChange>,
    /// The caller's store id.
    pub(crate) store_id: u64,
}

impl Call for Propose {
    type Reply = ();
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

/// Asks a voter for the store id that it knows for a rank, and whether that node answers it.
#[derive(Archive, Serialize, Deserialize)]
struct Probe(Rank);

impl Call for Probe {
    type Reply = (Option<u64>, bool);
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

pub(crate) struct Voter {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) raft: Mutex<Option<(VoterId, Raft)>>,
    pub(crate) probing: KeyedLock<Rank>,
    pub(crate) deciding: Mutex<()>,
}

impl Voter {
    pub(crate) fn serve(self, router: &Router) -> Rc<Voter> {
        let this = Rc::new(self);
        router.add(&this, async |this, call, from| {
            let decided = timeout(DECISION_TIME, this.decide(call, from)).await;
            decided.unwrap_or_else(|_| Err(no_majority()))
        });
        router.add(&this, async |this, Probe(rank), _| {
            let answer = this.rpc.call_until(rank, Ping, Instant::now() + PROBE_TIME).await;
            Ok((this.rpc.roster().store_of(rank), answer.is_ok()))
        });
        router.add(&this, async |this, message: RaftMessage, _| {
            if message.to != this.id()? {
                return Err(Error::io("that voter has been replaced"));
            }
            message.answer(&this.raft().await?).await
        });
        this
    }

    /// A node that may have taken another's place remembers none of that one's votes.
    fn id(&self) -> Result<VoterId> {
        match self.rpc.roster().has_own_rank() {
            Some(true) => Ok(self.rpc.map().voter_id(self.rpc.rank())),
            _ => Err(Error::io("this node has no vote yet")),
        }
    }

    fn first_map(&self) -> ClusterMap {
        ClusterMap::first(self.rpc.map().nodes(), self.rpc.map().copies())
    }

    pub(crate) fn log(&self) -> Result<(VoterId, Log)> {
        self.id().map(|id| (id, Log::open(&self.metadata, id, &self.first_map())))
    }

    async fn raft(&self) -> Result<Raft> {
        let (mut running, (id, log)) = (self.raft.lock().await, self.log()?);
        if let Some((known, raft)) = running.take() {
            // It ends when its log cannot be written.
            if known == id && raft.is_initialized().await.is_ok() {
                return Ok(running.insert((id, raft)).1.clone());
            }
            _ = raft.shutdown().await;
        }
        let machine = Machine { rpc: self.rpc.clone(), map: self.first_map() };
        let raft = Raft::new(id, config(), Network(self.rpc.clone()), log, machine).await;
        Ok(running.insert((id, raft.map_err(Error::io)?)).1.clone())
    }

    /// Returns once this node is the leader, and has just heard from a majority. So one that is cut
    /// off leaves no entry that could be agreed on long after.
    async fn lead(self: &Rc<Self>) -> Result<Raft> {
        let (this, began) = (self.clone(), Instant::now());
        let raft = task::finish(Box::pin(async move { this.raft().await })).await?;
        let is_confirmed = async || {
            matches!(
                timeout(ROUND_TIME, raft.ensure_linearizable(ReadPolicy::ReadIndex)).await,
                Ok(Ok(_))
            )
        };
        while !is_confirmed().await {
            if began.elapsed() >= VOTE_TIME {
                return Err(no_majority());
            }
            // Without a pre-vote, those that cannot win would keep outbidding the one that can.
            raft.trigger().elect(true).await.map_err(Error::io)?;
            // Voters that stand at the same time must not keep in step.
            sleep(Duration::from_millis(10 + 7 * u64::from(self.rpc.rank().0 % 16))).await;
            _ = raft.wait(Some(ROUND_TIME / 2)).current_leader(self.id()?, "").await;
        }
        Ok(raft)
    }

    async fn decide(
        self: &Rc<Self>,
        Propose { change, store_id }: Propose,
        from: Rank,
    ) -> Result<()> {
        let Some(change) = change else { return self.lead().await.map(drop) };
        let is_due = || self.rpc.map().is_changed_by(&change);
        let _probing;
        if let MapChange::Expel(Tenure { rank, .. }, _) = change {
            _probing = self.probing.lock(rank).await;
            if !is_due() || !self.is_silent(rank, (from == rank).then_some(store_id)).await? {
                return Ok(());
            }
        }
        let _turn = self.deciding.lock().await;
        let before = self.rpc.map();
        if is_due()
            && let raft = self.lead().await?
            && is_due()
        {
            raft.client_write(Proposal::of(&change)).await.map_err(Error::io)?;
        }
        let after = self.rpc.map();
        if after.last_failover() != before.last_failover() || after.members() != before.members() {
            // The map travels ahead of any call.
            let rpc = self.rpc.clone();
            spawn_local(async move { _ = rpc.call_each(after.members(), Ping).await });
        }
        Ok(())
    }

    /// Whether some voter has met the rank's node, none reaches it, and a majority of others say so.
    /// So a node that only a few cannot reach stays, and one that was cut off itself expels nobody.
    /// An `applicant` for the rank does not count as that node.
    async fn is_silent(&self, rank: Rank, applicant: Option<u64>) -> Result<bool> {
        let (until, map) = (Instant::now() + PROBE_TIME * 3 / 2, self.rpc.map());
        let ask = async |voter| (voter, self.rpc.call_until(voter, Probe(rank), until).await);
        let mut answers =
            FuturesUnordered::from_iter(map.voters().into_iter().filter(|it| *it != rank).map(ask));
        let (mut has_met, mut witnesses) = (false, Vec::new());
        while let Some((voter, answer)) = answers.next().await {
            match answer {
                Ok((Some(store_id), _)) if Some(store_id) == applicant => {}
                Ok((_, true)) => return Ok(false),
                Ok((store_id, false)) => has_met |= store_id.is_some(),
                Err(_) => continue,
            }
            witnesses.push(map.voter_id(voter));
        }
        let is_majority = |set: &Vec<VoterId>| {
            2 * set.iter().filter(|it| witnesses.contains(it)).count() > set.len()
        };
        map.voter_sets().iter().all(is_majority).then_some(has_met).ok_or_else(no_majority)
    }

    /// A leader that was lost while it changed the voters may have left that entry only here.
    pub(crate) async fn settle_log(self: &Rc<Self>) -> Result<()> {
        if self.log()?.1.may_outdate(self.rpc.map().epoch())? {
            self.lead().await?;
        }
        Ok(())
    }

    /// Gives the votes of nodes that are out to others.
    pub(crate) async fn mend_voters(self: &Rc<Self>) -> Result<()> {
        let mend = async {
            let raft = self.lead().await?;
            let Some(voters) = self.rpc.map().better_voters() else { return Ok(()) };
            // If one of them has just been lost too, the new set might never have a majority.
            let ask = |id: &VoterId| {
                self.rpc.call_until(
                    rank_of_voter(*id),
                    Probe(self.rpc.rank()),
                    Instant::now() + PROBE_TIME,
                )
            };
            try_join_all(voters.iter().map(ask)).await?;
            let nodes =
                ChangeMembers::AddNodes(voters.iter().map(|id| (*id, EmptyNode {})).collect());
            let change = ChangeMembers::Batch(vec![nodes, ChangeMembers::ReplaceAllVoters(voters)]);
            raft.change_membership(change, false).await.map(drop).map_err(Error::io)
        };
        timeout(DECISION_TIME, mend).await.unwrap_or_else(|_| Err(no_majority()))
    }
}

pub(crate) fn no_majority() -> Error {
    Error::io("this node does not reach enough of the others")
}
