//! The roster: the newest cluster map that this daemon has heard of, and who is who in it.
//!
//! A connection carries a map ahead of the first message that was sent under it. So a daemon knows
//! every map that any cause of a message knew, and refuses a node that is out from then on.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_base::{Error, Result, Wire};
use mayfly_cluster::{ClusterMap, Epoch, Tenure};
use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::frame::Frame;

/// What a daemon knew when it was started.
pub struct Known {
    pub map: ClusterMap,
    /// The store id of each rank's first node, as far as it has been met.
    pub first_stores: Vec<(Rank, u64)>,
    /// Whether the map may change while this daemon runs.
    pub has_failover: bool,
}

impl Known {
    /// For daemons that keep their first map.
    pub fn fixed(map: ClusterMap) -> Known {
        Known { map, first_stores: Vec::new(), has_failover: false }
    }
}

/// Whoever keeps the map, and has it changed.
pub trait Arbiter {
    fn save_map(&self, map: &ClusterMap) -> Result<()>;

    fn save_first_store(&self, rank: Rank, store_id: u64) -> Result<()>;

    /// Returns once the voters have decided on a silent node, or cannot.
    fn report(self: Rc<Self>, silent: Tenure) -> LocalBoxFuture<'static, ()>;

    /// Succeeds if no copy in this daemon's map had been outdated when it was called.
    fn confirm_map(self: Rc<Self>) -> LocalBoxFuture<'static, Result<()>>;
}

/// Gets the old map and the new one.
type Observer = Box<dyn Fn(&ClusterMap, &ClusterMap)>;

pub struct Roster {
    rank: Rank,
    store_id: u64,
    has_failover: bool,
    map: RefCell<Rc<ClusterMap>>,
    first_stores: RefCell<FxHashMap<Rank, u64>>,
    /// When this node's tenure began, or else this daemon.
    tenure_began: Cell<Instant>,
    changed: Notify,
    observers: RefCell<Vec<Observer>>,
    arbiter: OnceCell<Weak<dyn Arbiter>>,
}

impl Roster {
    pub(crate) fn new(rank: Rank, store_id: u64, known: Known) -> Roster {
        let mut first_stores = FxHashMap::from_iter(known.first_stores);
        if !known.has_failover {
            first_stores.entry(rank).or_insert(store_id);
        }
        let (changed, observers, arbiter) = Default::default();
        Roster {
            rank,
            store_id,
            has_failover: known.has_failover,
            map: RefCell::new(Rc::new(known.map)),
            first_stores: first_stores.into(),
            tenure_began: Instant::now().into(),
            changed,
            observers,
            arbiter,
        }
    }

    pub fn map(&self) -> Rc<ClusterMap> {
        self.map.borrow().clone()
    }

    pub fn has_failover(&self) -> bool {
        self.has_failover
    }

    pub fn own_store(&self) -> u64 {
        self.store_id
    }

    /// The store id of the node that has the rank. A new daemon learns its own rank's from others.
    pub fn store_of(&self, rank: Rank) -> Option<u64> {
        let replacement = self.map.borrow().replacement(rank).map(|it| it.store_id);
        replacement.or_else(|| self.first_stores.borrow().get(&rank).copied())
    }

    /// Whether this node has the copies that the map gives its rank. `None` until that is known.
    pub fn has_own_rank(&self) -> Option<bool> {
        self.store_of(self.rank).map(|store_id| store_id == self.store_id)
    }

    pub fn is_member(&self) -> bool {
        !self.has_failover || self.admits(self.rank, self.store_id)
    }

    /// Whether calls from and to the node are refused.
    pub fn is_out(&self, rank: Rank) -> bool {
        self.has_failover && self.map.borrow().is_out(rank)
    }

    pub(crate) fn admits(&self, rank: Rank, store_id: u64) -> bool {
        self.store_of(rank) == Some(store_id) && !self.is_out(rank)
    }

    pub fn tenure(&self) -> Tenure {
        self.map.borrow().tenure(self.rank)
    }

    /// Whether the node has been out since. It has then given up the calls that it had made.
    pub fn has_ended(&self, tenure: Tenure) -> bool {
        self.has_failover && !self.map.borrow().has_lasted(tenure)
    }

    /// Has a call from `rank` wait. It is refused if either node's tenure ends meanwhile, since its
    /// sender has then given it up.
    pub async fn hold_call<T>(&self, rank: Rank, wait: impl Future<Output = T>) -> Result<T> {
        let tenures = || (self.tenure(), self.map.borrow().tenure(rank));
        let (before, outcome) = (tenures(), wait.await);
        if !self.has_failover || tenures() == before { Ok(outcome) } else { Err(Error::moved()) }
    }

    /// Notes who has a rank, unless that is known.
    pub fn meet(&self, rank: Rank, store_id: u64) -> Result<()> {
        if self.store_of(rank).is_none() {
            self.arbiter().map(|it| it.save_first_store(rank, store_id)).transpose()?;
            self.first_stores.borrow_mut().insert(rank, store_id);
            if rank == self.rank {
                self.announce(&self.map());
            }
        }
        Ok(())
    }

    /// Goes on with `map`, if it is newer.
    pub fn adopt(&self, map: ClusterMap) -> Result<()> {
        let old = self.map();
        if map.epoch() > old.epoch() {
            self.arbiter().map(|arbiter| arbiter.save_map(&map)).transpose()?;
            if map.tenure(self.rank) != self.tenure() {
                self.tenure_began.set(Instant::now());
            }
            self.map.replace(Rc::new(map));
            self.announce(&old);
        }
        Ok(())
    }

    fn announce(&self, old: &ClusterMap) {
        let new = self.map();
        self.observers.borrow().iter().for_each(|observer| observer(old, &new));
        self.changed.notify_waiters();
    }

    /// Has `part` told of each new map before anything is served under it, and with the same map
    /// twice when [`Roster::has_own_rank`] becomes known.
    pub fn observe<P: 'static>(&self, part: &Rc<P>, follow: fn(&Rc<P>, &ClusterMap, &ClusterMap)) {
        let part = Rc::downgrade(part);
        let observer = move |old: &ClusterMap, new: &ClusterMap| {
            part.upgrade().inspect(|part| follow(part, old, new));
        };
        self.observers.borrow_mut().push(Box::new(observer));
    }

    /// Ends at the next such moment after this call, even if it is first polled later.
    pub fn next_change(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    pub async fn wait_until(&self, holds: impl Fn(&Roster) -> bool) {
        while !holds(self) {
            self.next_change().await;
        }
    }

    /// Returns once this node is a member, in a tenure that has begun after the call.
    pub async fn readmitted(&self) {
        let tenure = self.tenure();
        self.wait_until(|this| this.tenure() != tenure && this.is_member()).await;
    }

    /// Fails once this node has been outside for `patience`.
    pub(crate) async fn await_membership(&self, patience: Duration) -> Result<()> {
        if self.is_member() {
            return Ok(());
        }
        let admitted =
            timeout_at(self.tenure_began.get() + patience, self.wait_until(Roster::is_member));
        admitted.await.map_err(|_| {
            Error::io(format!("node {} is waiting for the other nodes to admit it", self.rank))
        })
    }

    pub fn set_arbiter(&self, arbiter: Weak<dyn Arbiter>) {
        _ = self.arbiter.set(arbiter);
    }

    pub(crate) fn arbiter(&self) -> Option<Rc<dyn Arbiter>> {
        self.arbiter.get()?.upgrade()
    }

    /// Dates a frame that is about to leave, and adds the map unless its connection has carried that.
    pub(crate) fn complete(&self, frame: &mut Frame, carried: &Cell<Epoch>) {
        let map = self.map.borrow();
        frame.epoch = map.epoch();
        if carried.replace(map.epoch()) < map.epoch() {
            frame.map = ClusterMap::encode(&map).into();
        }
    }

    /// Adopts the map that has come with a frame, if any.
    pub(crate) fn take_in(&self, frame: &Frame) -> io::Result<()> {
        if frame.epoch <= self.map.borrow().epoch() {
            return Ok(());
        }
        let map = ClusterMap::decode(&frame.map).ok().filter(|map| {
            let known = self.map();
            (map.epoch(), map.nodes(), map.copies()) == (frame.epoch, known.nodes(), known.copies())
        });
        let invalid = || io::Error::new(io::ErrorKind::InvalidData, "a cluster map is not valid");
        self.adopt(map.ok_or_else(invalid)?).map_err(io::Error::other)
    }
}
