//! Making calls, on any daemon and this one alike.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::{LocalBoxFuture, join_all};
use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::StreamPool;
use mayfly_base::{Error, Result, ThreadPool, assemble, task};
use mayfly_cluster::{ClusterMap, Placement};
use mayfly_protocol::{Partition, Rank};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::call::{Call, Effect, Ping, decode_reply, encode_request};
use crate::delivery::Delivery;
use crate::endpoint::{Config, Counters, Endpoint};
use crate::expiry::Expiry;
use crate::frame::Frame;
use crate::lease::{LeaseObserver, Leases};
use crate::link::Terms;
use crate::listener::Listener;
use crate::roster::{Known, Roster};
use crate::router::{Envelope, Router};
use crate::target::{Target, expelled};

/// A partition's primary, as the origin of calls.
pub trait Origin {
    fn partition(&self) -> Partition;

    /// Fails once it is the primary no more.
    fn check(&self) -> Result<()>;

    /// Returns once its journal and its followers have its records, so that a successor knows of what it does next.
    fn secure(self: Rc<Self>) -> LocalBoxFuture<'static, Result<()>>;
}

pub struct Rpc {
    pub(crate) local: Rc<Endpoint>,
    leases: Rc<Leases>,
    delivery: Rc<Delivery>,
    placement: Placement,
    origin: Option<Rc<dyn Origin>>,
    /// Until then, this node answers reads although it cannot tell that its map is current.
    salvages_until: Rc<Cell<Instant>>,
}

impl Rpc {
    pub fn new(config: Config, known: Known, router: &Rc<Router>) -> Rc<Rpc> {
        let (placement, local) = (known.map.placement(), Rc::new(Endpoint::new(config, known)));
        let (delivery, salvages_until) =
            (Delivery::new(local.clone(), router), Rc::new(local.started.into()));
        let leases = delivery.leases.clone();
        Rc::new(Rpc { local, leases, delivery, placement, origin: None, salvages_until })
    }

    /// For the calls of one partition's server.
    pub fn on_behalf_of(&self, origin: Rc<dyn Origin>) -> Rc<Rpc> {
        let Rpc { local, leases, delivery, placement, salvages_until, .. } = self;
        let origin = Some(origin);
        Rc::new(assemble!(Rpc { local, leases, delivery, placement, origin, salvages_until }))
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

    pub fn roster(&self) -> &Roster {
        &self.local.roster
    }

    pub fn map(&self) -> Rc<ClusterMap> {
        self.roster().map()
    }

    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// The origin's partition, or else the name partition whose home this node is.
    pub fn partition(&self) -> Partition {
        self.origin.as_ref().map_or(Partition(self.rank().0), |origin| origin.partition())
    }

    /// Whether this node is the partition's primary.
    pub fn is_local(&self, partition: Partition) -> bool {
        self.map().primary(partition) == self.rank()
    }

    /// See [`ClusterMap::is_native`].
    pub fn is_native(&self, partition: Partition) -> bool {
        self.map().is_native(partition, self.rank())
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

    /// When every lease will have run out that `primary` could give by this node's word.
    pub fn former_primary_expires(&self, primary: Rank) -> Instant {
        self.leases.expiry(primary) + self.lease_term()
    }

    /// How long the voters may take over a silent node.
    pub fn verdict_time(&self) -> Duration {
        self.local.verdict_time()
    }

    /// Fails if the target is known to be down.
    pub fn check(&self, target: impl Into<Target>) -> Result<()> {
        self.local.check(target.into().resolve(self.roster())?)
    }

    /// Whether a node has answered a request that is under a quarter of a lease old.
    pub fn has_heard_from(&self, rank: Rank) -> bool {
        self.leases.answered_for(rank) > self.lease_term() * 2 / 3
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
        target: impl Into<Target>,
        call: C,
        until: Instant,
    ) -> Result<C::Reply> {
        let target = target.into();
        let rank = target.resolve(self.roster())?;
        let call = self.call_with(target, call, Expiry { at: Some(until), caller: None });
        match timeout_at(until, call).await {
            Ok(reply) if !reply.as_ref().is_err_and(Error::is_expired) => reply,
            _ => Err(Error::io(format!("node {rank} has not answered in time"))),
        }
    }

    /// As [`Rpc::call`]. `None` means that the node has been lost, and may have served the call.
    pub async fn call_unless_lost<C: Call>(&self, rank: Rank, call: C) -> Result<Option<C::Reply>> {
        let tenure = self.map().tenure(rank);
        match self.call(rank, call).await {
            Err(_) if self.roster().has_ended(tenure) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Makes a call on every node that stays in the instance meanwhile.
    pub async fn tell_members<C: Call<Reply = ()> + Clone>(&self, call: C) -> Result<()> {
        let tell = |rank| self.call_unless_lost(rank, call.clone());
        join_all(self.map().members().into_iter().map(tell))
            .await
            .into_iter()
            .try_for_each(|it| it.map(drop))
    }

    /// The reply of the first member after this node that gives one.
    pub async fn ask_any_member<C: Call + Clone>(&self, call: C) -> Result<C::Reply> {
        let (mut others, mut reply) =
            (self.map().members(), Err(Error::io("no other node is left")));
        others.sort_by_key(|rank| *rank < self.rank());
        for rank in others.into_iter().filter(|rank| *rank != self.rank()) {
            reply = self.call_until(rank, call.clone(), Instant::now() + self.lease_term()).await;
            if reply.is_ok() {
                break;
            }
        }
        reply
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
        let (began, term) = (Instant::now(), self.lease_term());
        let expiry = Expiry { at: Some(began + term), caller: None };
        tokio::select! {
            biased;
            reply = self.call_with(holder.into(), call, expiry) => if let Ok(reply) = reply { return Some(reply) },
            () = self.bear_with(holder, began) => {}
        }
        sleep_until(self.leases.revoke(holder)).await;
        None
    }

    /// A holder that lives gets time to wait for the partitions of a lost node.
    async fn bear_with(&self, holder: Rank, began: Instant) {
        sleep_until(began + self.lease_term()).await;
        let patience = self.deadline() + self.verdict_time() + self.lease_term();
        while self.roster().has_failover()
            && began.elapsed() < patience
            && self.delivery.link(holder).silence() < self.lease_term() * 9 / 10
        {
            sleep(self.local.tick()).await;
        }
    }

    pub fn lease_term(&self) -> Duration {
        self.leases.term
    }

    pub fn has_lease(&self, partition: Partition) -> bool {
        self.leases.is_held(self.map().primary(partition))
    }

    /// Succeeds if what this node holds of the partition was current at some moment of the call.
    pub async fn keep_lease(&self, partition: Partition) -> Result<()> {
        if self.has_lease(partition) { Ok(()) } else { self.call(partition, Ping).await }
    }

    pub fn observe_leases(&self, observer: Weak<dyn LeaseObserver>) {
        self.leases.set_observer(observer);
    }

    /// Succeeds if no other node has taken this one's place as a primary.
    pub async fn confirm_standing(&self) -> Result<()> {
        if self.leases.is_held(self.rank()) {
            Ok(())
        } else {
            Box::pin(self.regain_standing()).await
        }
    }

    async fn regain_standing(&self) -> Result<()> {
        let renewed = async {
            while !self.leases.is_held(self.rank()) {
                self.leases.standing_renewed.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = renewed => Ok(()),
            confirmed = async {
                let Err(doubt) = self.confirm_map().await else { return Ok(()) };
                _ = self.call_each(self.leases.guarantors(), Ping).await;
                if self.leases.is_held(self.rank()) { Ok(()) } else { Err(doubt) }
            } => confirmed,
        }
    }

    /// Succeeds if no copy in the map was outdated at the time of the call. It asks the voters.
    pub async fn confirm_map(&self) -> Result<()> {
        let roster = self.roster();
        match roster.arbiter().filter(|_| roster.has_failover()) {
            Some(arbiter) if !self.is_salvaging() => arbiter.confirm_map().await,
            _ => Ok(()),
        }
    }

    /// Has this node answer reads for a while without being sure of its map.
    pub fn salvage_for(&self, duration: Duration) {
        self.salvages_until.set(Instant::now() + duration);
    }

    pub fn is_salvaging(&self) -> bool {
        Instant::now() < self.salvages_until.get()
    }

    async fn call_with<C: Call>(
        &self,
        target: Target,
        call: C,
        expiry: Expiry,
    ) -> Result<C::Reply> {
        let terms = Terms { target, is_for_outsiders: C::FOR_OUTSIDERS, until: expiry.at };
        if let Some(origin) = &self.origin {
            if C::EFFECT == Effect::Changes && target != origin.partition().into() {
                match self.roster().has_failover() {
                    true => origin.clone().secure().await?,
                    false => self.local.config.journal.catch_up().await?,
                }
            }
            origin.check()?;
        }
        if !self.is_here(target) {
            return decode_reply::<C>(
                self.deliver(encode_request(call), (terms, C::EFFECT), &expiry).await?,
            );
        }
        let reply = self.delivery.router()?.serve(
            target,
            call,
            Envelope::local(&self.local.config, expiry),
        );
        let reply = match reply {
            Ok(reply) => task::finish(reply).await,
            Err(error) => Err(error),
        };
        reply.map_err(|error| if error.is_moved() { expelled() } else { error })
    }

    /// Whether the call is this node's, and is most unlikely to have to go elsewhere.
    fn is_here(&self, target: Target) -> bool {
        match target {
            Target::Node(rank) | Target::Anyone(rank) => rank == self.rank(),
            Target::Primary(partition) => {
                self.is_local(partition) && self.leases.is_held(self.rank())
            }
            Target::Native(partition) => self.is_native(partition) && self.roster().is_member(),
            Target::Replica(_) | Target::Follower(..) => false,
        }
    }

    async fn deliver(
        &self,
        request: Frame,
        terms: (Terms, Effect),
        expiry: &Expiry,
    ) -> Result<Frame> {
        let is_wanted = || self.origin.as_ref().map_or(Ok(()), |origin| origin.check());
        self.delivery.deliver(request, terms, expiry, &is_wanted).await
    }
}
