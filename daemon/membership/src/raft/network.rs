//! Raft's messages, as calls between daemons.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, Result};
use mayfly_cluster::{VoterId, rank_of_voter};
use mayfly_rpc::{Call, Effect, Rpc, Target};
use openraft::RaftNetworkFactory;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::impls::EmptyNode;
use openraft::network::{RPCOption, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, SnapshotOf, VoteOf};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::Instant;

use super::machine::Raft;
use super::types::Types;

const TIMEOUT: Duration = Duration::from_secs(2);

/// The request and its reply are JSON.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct RaftMessage {
    pub(crate) to: VoterId,
    request: Vec<u8>,
}

impl Call for RaftMessage {
    type Reply = Vec<u8>;
    const EFFECT: Effect = Effect::Urgent;
    const FOR_OUTSIDERS: bool = true;
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Request {
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Append(AppendEntriesRequest<Types>),
}

/// openraft gives its own type for this no encoding.
#[derive(serde::Serialize, serde::Deserialize)]
enum Appended {
    Through(Option<LogIdOf<Types>>),
    Conflict(LogIdOf<Types>),
    HigherVote(VoteOf<Types>),
}

impl RaftMessage {
    pub(crate) async fn answer(self, raft: &Raft) -> Result<Vec<u8>> {
        let reply = match serde_json::from_slice(&self.request).map_err(Error::io)? {
            Request::PreVote(request) => {
                serde_json::to_vec(&raft.pre_vote(request).await.map_err(Error::io)?)
            }
            Request::Vote(request) => {
                serde_json::to_vec(&raft.vote(request).await.map_err(Error::io)?)
            }
            Request::Append(request) => {
                serde_json::to_vec(&match raft.append_entries(request).await.map_err(Error::io)? {
                    Ok(last) => Appended::Through(last),
                    Err(AppendError::Conflict { log_id, .. }) => Appended::Conflict(log_id),
                    Err(AppendError::HigherVote(vote)) => Appended::HigherVote(vote),
                })
            }
        };
        reply.map_err(Error::io)
    }
}

pub(crate) struct Network(pub(crate) Rc<Rpc>);

pub(crate) struct Peer(Rc<Rpc>, VoterId);

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, voter: VoterId, _: &EmptyNode) -> Peer {
        Peer(self.0.clone(), voter)
    }
}

impl Peer {
    async fn ask<T: serde::de::DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<T, RPCError<Types>> {
        let Peer(rpc, to) = self;
        let ask = async {
            let message =
                RaftMessage { to: *to, request: serde_json::to_vec(&request).map_err(Error::io)? };
            let reply = rpc.call_until(
                Target::Anyone(rank_of_voter(*to)),
                message,
                Instant::now() + TIMEOUT,
            );
            serde_json::from_slice(&reply.await?).map_err(Error::io)
        };
        ask.await.map_err(|error| Unreachable::new(&error).into())
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = ();

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(match self.ask(Request::Append(request)).await? {
            Appended::Through(last) => Ok(last),
            Appended::Conflict(log_id) => Err(AppendError::Conflict { log_id, hint: None }),
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask(Request::PreVote(request)).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask(Request::Vote(request)).await
    }

    async fn full_snapshot(
        &mut self,
        _: VoteOf<Types>,
        _: SnapshotOf<Types, ()>,
        _: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        Err(Unreachable::new(&Error::io("the log has no snapshots")).into())
    }
}
