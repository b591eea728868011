//! Calls between daemons: what a call is, and how one is made and answered.
//!
//! A call is a struct beside its handler. It may take long: the deadline is on a peer's silence.
//!
//! A handler can rely on this much. It never begins after its caller has been told of a failure or
//! has been restarted; see [`Expiry`]. It runs once while both daemons live, unless its reply has
//! file data. After a restart of either it may run again, which must be harmless or meet a receipt.
//! Calls that are in flight together may be served in any order.

use futures::future::{LocalBoxFuture, join_all};
use mayfly_protocol::{Errno, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::bulk::Bulk;
use super::expiry::Expiry;
use super::frame::Frame;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::task;
use crate::wire::Wire;

/// No request is damaged on the wire, or expires while its caller waits, this often in a row.
const REPEATS_MAX: u32 = 5;

/// What a call does with its server's records, which decides when and where it is served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Served once the daemon has recovered.
    Plain,
    /// Served during recovery too.
    Urgent,
    /// If the server is lost, [`Call::serve_mirror`] answers from the second copy.
    Reads,
    /// The reply waits until the second copy has the change.
    Changes,
}

pub(crate) trait Call: Wire {
    type Reply: Wire;
    const EFFECT: Effect = Effect::Plain;

    async fn serve(self, node: &Node, from: Rank) -> Result<Self::Reply>;

    fn serve_mirror(self, _node: &Node) -> Result<Self::Reply> {
        Err(Errno::EIO.into())
    }

    /// The field, skipped by rkyv, that holds the request's bulk bytes.
    fn bulk(&mut self) -> Option<&mut Bulk> {
        None
    }

    /// The field, skipped by rkyv, that holds the request's expiry.
    ///
    /// A handler needs it if it waits and then acts, unless all later calls on the same thing wait
    /// behind it. A caller sets it to pass on the expiry of the call that it is serving.
    fn expiry(&mut self) -> Option<&mut Expiry> {
        None
    }

    fn reply_bulk(_reply: &mut Self::Reply) -> Option<&mut Bulk> {
        None
    }
}

/// A reply in the making.
pub(crate) type Answer = LocalBoxFuture<'static, Frame>;
/// Finds the [`answer`] for a request's number.
pub(super) type Dispatch = fn(&Node, Rank, Frame, Expiry) -> Option<Answer>;

/// What a call that changes records waits for.
pub(crate) trait Mirrored {
    /// Returns once the mirror has every change made so far.
    async fn mirror_changes(&self) -> Result<()>;
}

pub(crate) trait Numbered: Call {
    const NUMBER: u16;
}

/// Asks for a sign of life, which also renews the caller's lease.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Ping;

impl Call for Ping {
    type Reply = ();
    const EFFECT: Effect = Effect::Urgent;

    async fn serve(self, _node: &Node, _from: Rank) -> Result<()> {
        Ok(())
    }
}

async fn serve<C: Call>(
    node: &Node,
    from: Rank,
    mut call: C,
    from_mirror: bool,
    expiry: Expiry,
) -> Result<C::Reply> {
    if C::EFFECT != Effect::Urgent {
        node.recovered().await;
    }
    expiry.check()?;
    if let Some(field) = call.expiry() {
        *field = expiry;
    }
    if from_mirror {
        return call.serve_mirror(node);
    }
    if C::EFFECT != Effect::Changes {
        return call.serve(node, from).await;
    }
    node.check_mirror()?;
    let reply = call.serve(node, from).await?;
    node.mirror_changes().await?;
    Ok(reply)
}

/// Starts to serve a request, or returns `None` if it is not valid.
pub(crate) fn answer<C: Call>(
    node: Node,
    from: Rank,
    request: Frame,
    expiry: Expiry,
) -> Option<Answer> {
    let mut call = C::decode(&request.message).ok()?;
    if let Some(bulk) = call.bulk() {
        *bulk = request.bulk;
    }
    Some(Box::pin(async move {
        let reply = serve(&node, from, call, request.flag, expiry).await.and_then(|mut reply| {
            let bulk = C::reply_bulk(&mut reply).map(std::mem::take).unwrap_or_default();
            let frame = Frame { message: reply.encode().into(), bulk, ..Frame::default() };
            if frame.fits() { Ok(frame) } else { Err(Error::io("a reply is larger than a frame")) }
        });
        let failed =
            |error: Error| Frame { flag: true, message: error.encode().into(), ..Frame::default() };
        Frame { id: request.id, ..reply.unwrap_or_else(failed) }
    }))
}

pub(super) fn request<C: Numbered>(mut call: C) -> Frame {
    let bulk = call.bulk().map(std::mem::take).unwrap_or_default();
    Frame { call: C::NUMBER, message: call.encode().into(), bulk, ..Frame::default() }
}

impl Node {
    pub(crate) fn has_mirror(&self) -> bool {
        self.settings.copies > 1 && self.settings.nodes > 1
    }

    /// Refuses a change that could not get its second copy.
    pub(crate) fn check_mirror(&self) -> Result<()> {
        if self.has_mirror() {
            self.peers.check(self.placement.mirror(self.rank()))
        } else {
            Ok(())
        }
    }

    /// Makes a call on any daemon, this one included. Once begun, it is served to its end.
    ///
    /// If it fails for want of an answer, it has begun already or never will. That does not hold
    /// for one whose future is dropped: see [`Node::call_until`].
    pub(crate) async fn call<C: Numbered>(&self, rank: Rank, mut call: C) -> Result<C::Reply> {
        let expiry = call.expiry().cloned().unwrap_or_default();
        self.call_with(rank, call, expiry).await
    }

    /// As [`Node::call`], and gives up at `until`.
    pub(crate) async fn call_until<C: Numbered>(
        &self,
        rank: Rank,
        call: C,
        until: Instant,
    ) -> Result<C::Reply> {
        let call = self.call_with(rank, call, Expiry { at: Some(until), caller: None });
        match timeout_at(until, call).await {
            Ok(reply) if !reply.as_ref().is_err_and(Error::is_expired) => reply,
            _ => Err(Error::io(format!("node {rank} has not answered in time"))),
        }
    }

    async fn call_with<C: Numbered>(
        &self,
        rank: Rank,
        call: C,
        expiry: Expiry,
    ) -> Result<C::Reply> {
        if rank == self.rank() {
            return self.call_here(call, false, expiry).await;
        }
        let request = request(call);
        match self.exchange::<C>(rank, &request, &expiry).await {
            Err(_) if C::EFFECT == Effect::Reads && self.has_mirror() => {
                self.call_mirror(rank, C::decode(&request.message)?).await
            }
            reply => reply?,
        }
    }

    /// Sends a request until it is served. The outer error means that the peer is down.
    async fn exchange<C: Call>(
        &self,
        rank: Rank,
        request: &Frame,
        expiry: &Expiry,
    ) -> Result<Result<C::Reply>> {
        let mut repeats_left = REPEATS_MAX;
        loop {
            let refusal =
                match decode_reply::<C>(self.send(rank, request.clone(), expiry.at).await?) {
                    Err(error) if error.is_garbled() || error.is_expired() => error,
                    reply => return Ok(reply),
                };
            if let Err(expired) = expiry.check() {
                return Ok(Err(expired));
            }
            if repeats_left == 0 {
                return Ok(Err(Error::io(format!("to node {rank}: {refusal}"))));
            }
            tracing::warn!("to node {rank}: {refusal}");
            repeats_left -= 1;
        }
    }

    /// Makes a reading call on the second copy of what `rank` holds.
    pub(crate) async fn call_mirror<C: Numbered>(&self, rank: Rank, call: C) -> Result<C::Reply> {
        let never = Expiry::default();
        match self.placement.mirror(rank) {
            mirror if mirror == self.rank() => self.call_here(call, true, never).await,
            mirror => {
                self.exchange::<C>(mirror, &Frame { flag: true, ..request(call) }, &never).await?
            }
        }
    }

    /// Makes a call on several daemons at once, and waits for all of them even if one fails.
    pub(crate) async fn call_each<C: Numbered + Clone>(
        &self,
        ranks: impl IntoIterator<Item = Rank>,
        call: C,
    ) -> Result<Vec<C::Reply>> {
        join_all(ranks.into_iter().map(|rank| self.call(rank, call.clone())))
            .await
            .into_iter()
            .collect()
    }

    async fn call_here<C: Call>(
        &self,
        call: C,
        from_mirror: bool,
        expiry: Expiry,
    ) -> Result<C::Reply> {
        let node = self.clone();
        let served = async move { serve(&node, node.rank(), call, from_mirror, expiry).await };
        task::finish(Box::pin(served)).await
    }
}

fn decode_reply<C: Call>(frame: Frame) -> Result<C::Reply> {
    if frame.flag {
        return Err(Error::decode(&frame.message)?);
    }
    let mut reply = C::Reply::decode(&frame.message)?;
    if let Some(bulk) = C::reply_bulk(&mut reply) {
        *bulk = frame.bulk;
    }
    Ok(reply)
}
