//! Making calls, on any daemon and this one alike.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::join_all;
use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::StreamPool;
use mayfly_base::{Error, Result, ThreadPool, task};
use mayfly_cluster::{ClusterMap, Placement};
use mayfly_protocol::{Partition, Rank};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::call::{Call, Effect, Ping, decode_reply, encode_request};
use crate::endpoint::{Config, Counters, Endpoint};
use crate::expiry::Expiry;
use crate::frame::Frame;
use crate::lease::{LeaseObserver, Leases};
use crate::link::Link;
use crate::listener::Listener;
use crate::router::{Envelope, Router};

/// No request is damaged on the wire, or expires while its caller waits, this often in a row.
const REPEATS_MAX: u32 = 5;

/// Whom a call is for. A [`Rank`] or a [`Partition`] converts into one.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Node(Rank),
    Primary(Partition),
    /// Only for [`Effect::Reads`].
    Replica(Partition),
}

impl From<Rank> for Target {
    fn from(rank: Rank) -> Target {
        Target::Node(rank)
    }
}

impl From<Partition> for Target {
    fn from(partition: Partition) -> Target {
        Target::Primary(partition)
    }
}

pub struct Rpc {
    pub(crate) local: Rc<Endpoint>,
    leases: Rc<Leases>,
    links: RefCell<FxHashMap<Rank, Rc<Link>>>,
    router: Weak<Router>,
}

impl Rpc {
    pub fn new(config: Config, router: &Rc<Router>) -> Rc<Rpc> {
        let local = Rc::new(Endpoint::new(config));
        let leases = Rc::new(Leases::new(&local));
        Rc::new(Rpc { local, leases, links: RefCell::default(), router: Rc::downgrade(router) })
    }

    /// Answers peers from now on, in a task that keeps `router` alive.
    pub fn listen(&self, router: &Rc<Router>) {
        tokio::task::spawn_local(self.listener(router).run());
    }

    pub(crate) fn listener(&self, router: &Rc<Router>) -> Rc<Listener> {
        Listener::new(self.local.clone(), self.leases.clone(), router.clone())
    }

    pub fn rank(&self) -> Rank {
        self.local.config.rank
    }

    pub fn incarnation(&self) -> u32 {
        self.local.config.incarnation
    }

    pub fn map(&self) -> ClusterMap {
        self.local.config.map
    }

    pub fn placement(&self) -> Placement {
        self.map().placement()
    }

    /// The partition that this node is the primary of.
    pub fn partition(&self) -> Partition {
        self.map().partition_of(self.rank())
    }

    pub fn is_local(&self, partition: Partition) -> bool {
        self.map().primary(partition) == self.rank()
    }

    /// Every frame carries it, and it follows those that arrive.
    pub fn clock(&self) -> &LogicalClock {
        &self.local.config.clock
    }

    pub fn buffers(&self) -> Option<&StreamPool> {
        self.local.config.buffers.as_ref()
    }

    pub fn workers(&self) -> &ThreadPool {
        &self.local.config.workers
    }

    pub fn counters(&self) -> &Counters {
        &self.local.counters
    }

    pub fn started(&self) -> Instant {
        self.local.started
    }

    /// The longest that a call waits for a silent daemon.
    pub fn deadline(&self) -> Duration {
        self.local.config.deadline
    }

    /// When the last request of this daemon's predecessor, and its last lease, will have run out.
    pub fn predecessor_expires(&self) -> Instant {
        self.local.started + self.local.request_lifetime()
    }

    /// Fails if the target is known to be down.
    pub fn check(&self, target: impl Into<Target>) -> Result<()> {
        self.local.check(self.resolve(target.into())?)
    }

    fn resolve(&self, target: Target) -> Result<Rank> {
        let rank = match target {
            Target::Node(rank) => Some(rank),
            Target::Primary(partition) => Some(self.map().primary(partition)),
            Target::Replica(partition) => self.map().replica(partition),
        };
        let rank = rank.filter(|rank| rank.0 < self.map().nodes());
        rank.ok_or_else(|| Error::io(format!("the cluster map has no node for {target:?}")))
    }

    /// Makes a call. Once begun, it is served to its end.
    ///
    /// If it fails for want of an answer, it has begun already or never will. That does not hold
    /// for one whose future is dropped: see [`Rpc::call_until`].
    pub async fn call<C: Call>(&self, target: impl Into<Target>, mut call: C) -> Result<C::Reply> {
        let expiry = call.expiry().cloned().unwrap_or_default();
        self.call_with(target.into(), call, expiry).await
    }

    /// As [`Rpc::call`], and gives up at `until`.
    pub async fn call_until<C: Call>(
        &self,
        rank: Rank,
        call: C,
        until: Instant,
    ) -> Result<C::Reply> {
        let call = self.call_with(rank.into(), call, Expiry { at: Some(until), caller: None });
        match timeout_at(until, call).await {
            Ok(reply) if !reply.as_ref().is_err_and(Error::is_expired) => reply,
            _ => Err(Error::io(format!("node {rank} has not answered in time"))),
        }
    }

    /// Makes a call on several daemons at once, and waits for all of them even if one fails.
    pub async fn call_each<C: Call + Clone>(
        &self,
        targets: impl IntoIterator<Item = impl Into<Target>>,
        call: C,
    ) -> Result<Vec<C::Reply>> {
        let calls = targets.into_iter().map(|target| self.call(target.into(), call.clone()));
        join_all(calls).await.into_iter().collect()
    }

    /// Makes a call on a node that caches under this one's lease. `None` means that it was silent,
    /// and no longer trusts its cache.
    pub async fn call_holder<C: Call>(&self, holder: Rank, call: C) -> Option<C::Reply> {
        if holder == self.rank() {
            return self.call(holder, call).await.ok();
        }
        if let Ok(reply) = self.call_until(holder, call, Instant::now() + self.lease_term()).await {
            return Some(reply);
        }
        sleep_until(self.leases.revoke(holder)).await;
        None
    }

    pub fn lease_term(&self) -> Duration {
        self.leases.term
    }

    pub fn has_lease(&self, partition: Partition) -> bool {
        self.is_local(partition) || self.leases.is_held(self.map().primary(partition))
    }

    /// Renews the lease on a partition's inodes if it has run out.
    pub async fn keep_lease(&self, partition: Partition) -> Result<()> {
        if self.has_lease(partition) { Ok(()) } else { self.call(partition, Ping).await }
    }

    pub fn observe_leases(&self, observer: Weak<dyn LeaseObserver>) {
        _ = self.leases.observer.set(observer);
    }

    async fn call_with<C: Call>(
        &self,
        target: Target,
        call: C,
        expiry: Expiry,
    ) -> Result<C::Reply> {
        let (rank, to_replica) = (self.resolve(target)?, matches!(target, Target::Replica(_)));
        if rank == self.rank() {
            return self.call_here(call, to_replica, expiry).await;
        }
        let request = Frame { flag: to_replica, ..encode_request(call) };
        match (self.exchange::<C>(rank, &request, &expiry).await, target) {
            (Err(_), Target::Primary(partition))
                if C::EFFECT == Effect::Reads && self.map().has_replicas() =>
            {
                Box::pin(self.call_with(
                    Target::Replica(partition),
                    C::decode(&request.message)?,
                    Expiry::default(),
                ))
                .await
            }
            (reply, _) => reply?,
        }
    }

    async fn call_here<C: Call>(
        &self,
        call: C,
        to_replica: bool,
        expiry: Expiry,
    ) -> Result<C::Reply> {
        let router = self.router.upgrade().ok_or_else(|| Error::io("the daemon is stopping"))?;
        let reply = router.serve(call, Envelope { from: self.rank(), to_replica, expiry })?;
        drop(router);
        task::finish(reply).await
    }

    /// Sends a request until it is served. The outer error means that the peer is down.
    async fn exchange<C: Call>(
        &self,
        rank: Rank,
        request: &Frame,
        expiry: &Expiry,
    ) -> Result<Result<C::Reply>> {
        if !request.fits() {
            return Err(Error::io(format!("a request for node {rank} is larger than a frame")));
        }
        let mut repeats_left = REPEATS_MAX;
        loop {
            let refusal =
                match decode_reply::<C>(self.link(rank).send(request.clone(), expiry.at).await?) {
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

    fn link(&self, peer: Rank) -> Rc<Link> {
        let new = || Rc::new(Link::new(self.local.clone(), self.leases.clone(), peer));
        self.links.borrow_mut().entry(peer).or_insert_with(new).clone()
    }
}
