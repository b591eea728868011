//! Delivery: takes a request to whichever node is its target, and again if that changes.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use mayfly_base::{Error, Result, Wire, assemble, task};
use mayfly_cluster::ClusterMap;
use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, timeout};

use crate::call::{Effect, Ping, encode_reply};
use crate::endpoint::Endpoint;
use crate::expiry::Expiry;
use crate::frame::Frame;
use crate::lease::Leases;
use crate::link::{Link, Terms};
use crate::router::{Envelope, Router};
use crate::target::{Target, expelled};

/// No request is damaged on the wire, or expires while its caller waits, this often in a row.
const REPEATS_MAX: u32 = 5;
/// After a refusal that no new map explains.
const RETRY: Duration = Duration::from_millis(100);

pub(crate) struct Delivery {
    pub(crate) local: Rc<Endpoint>,
    pub(crate) leases: Rc<Leases>,
    links: RefCell<FxHashMap<Rank, Rc<Link>>>,
    router: Weak<Router>,
}

impl Delivery {
    pub(crate) fn new(local: Rc<Endpoint>, router: &Rc<Router>) -> Rc<Delivery> {
        let (leases, router) = (Leases::new(&local), Rc::downgrade(router));
        let this = Rc::new(assemble!(Delivery { local, leases, router; links }));
        this.readdress(&local.roster.map());
        local.roster.observe(&this, |this, old, new| this.follow(old, new));
        this
    }

    fn readdress(&self, map: &ClusterMap) {
        for (rank, replacement) in map.replacements() {
            self.local.config.transport.readdress(rank, &replacement.addresses);
        }
    }

    fn follow(&self, old: &ClusterMap, new: &ClusterMap) {
        let is_new = |rank| old.tenure(rank) != new.tenure(rank);
        self.readdress(new);
        for (rank, link) in self.links.borrow().iter() {
            link.follow(is_new(self.local.config.rank));
            // What a node has found while it was cut off says nothing of the others.
            if (is_new(*rank) || is_new(self.local.config.rank)) && !new.is_out(*rank) {
                link.forgive();
            }
        }
    }

    pub(crate) fn router(&self) -> Result<Rc<Router>> {
        self.router.upgrade().ok_or_else(|| Error::io("the daemon is stopping"))
    }

    pub(crate) fn link(&self, peer: Rank) -> Rc<Link> {
        let new = || Rc::new(Link::new(&self.local, &self.leases, peer));
        self.links.borrow_mut().entry(peer).or_insert_with(new).clone()
    }

    /// The reply, which may hold an error. `is_wanted` is asked before each try.
    pub(crate) async fn deliver(
        &self,
        request: Frame,
        (terms, effect): (Terms, Effect),
        expiry: &Expiry,
        is_wanted: &dyn Fn() -> Result<()>,
    ) -> Result<Frame> {
        let (roster, deadline) = (&self.local.roster, self.local.config.deadline);
        let (mut tenure, mut refused_since) = (None, None);
        loop {
            if !terms.is_for_outsiders {
                roster.await_membership(deadline * 8 / 10).await?;
            }
            is_wanted()?;
            let (epoch, change) = (roster.map().epoch(), roster.next_change());
            let tenure = *tenure.get_or_insert(roster.tenure());
            let rank = terms.target.resolve(roster)?;
            let sent = match (self.exchange(rank, &request, terms, expiry).await, terms.target) {
                (Err(down), Target::Primary(partition))
                    if effect == Effect::Reads && !down.is_moved() =>
                {
                    let Some(rank) = roster.map().replica(partition) else { return Err(down) };
                    let terms = Terms { target: Target::Replica(partition), until: None, ..terms };
                    self.exchange(rank, &request, terms, &Expiry::default()).await
                }
                (sent, _) => sent,
            };
            if !sent.as_ref().is_err_and(Error::is_moved) {
                return sent;
            } else if effect == Effect::Changes && roster.tenure() != tenure {
                return Err(expelled());
            }
            expiry.check()?;
            if roster.map().epoch() == epoch {
                if refused_since.get_or_insert_with(Instant::now).elapsed() >= deadline {
                    return Err(Error::io(format!("node {rank} does not serve what it should")));
                }
                _ = timeout(RETRY, change).await;
            }
        }
    }

    /// Sends a request until it is served. An error means that the peer is down, or not the target.
    async fn exchange(
        &self,
        rank: Rank,
        request: &Frame,
        terms: Terms,
        expiry: &Expiry,
    ) -> Result<Frame> {
        let (partition, flag) = terms.target.copy().unzip();
        let request = Frame { partition, flag: flag == Some(true), ..request.clone() };
        let (mut repeats_left, tenure) = (REPEATS_MAX, self.local.roster.tenure());
        loop {
            let reply = match rank == self.local.config.rank {
                true => self.answer_here(request.clone(), expiry).await?,
                false if request.fits() => self.link(rank).send(request.clone(), terms).await?,
                false => {
                    return Err(Error::io(format!(
                        "a request for node {rank} is larger than a frame"
                    )));
                }
            };
            let refusal = match reply.flag.then(|| Error::decode(&reply.message)).transpose()? {
                Some(error) if error.is_moved() => return Err(error),
                Some(error) if error.is_garbled() || error.is_expired() => error,
                _ => return Ok(reply),
            };
            let failure = expiry.check().err().or_else(|| {
                (repeats_left == 0).then(|| Error::io(format!("to node {rank}: {refusal}")))
            });
            if let Some(failure) = failure {
                return Ok(encode_reply::<Ping>(Err(failure)));
            }
            tracing::warn!("to node {rank}: {refusal}");
            repeats_left -= 1;
            // The map may have changed while the refusal waited to be read.
            if terms.target.resolve(&self.local.roster) != Ok(rank)
                || self.local.roster.tenure() != tenure
            {
                return Err(Error::moved());
            }
        }
    }

    async fn answer_here(&self, request: Frame, expiry: &Expiry) -> Result<Frame> {
        let envelope = Envelope::local(&self.local.config, expiry.clone());
        let reply = self.router()?.answer(request, envelope, true);
        Ok(task::finish(reply.ok_or_else(|| Error::io("nothing serves such a call"))?).await)
    }
}
