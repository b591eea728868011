//! Leases: how a server waits out a node that caches its inodes and does not answer.
//!
//! A node trusts what it has cached from a server only while its lease lasts, and every reply from
//! that server renews the lease, counted from when the request was made. So there is one lease per
//! pair of nodes, and none costs a message while it is unused. A server that fails to deliver a
//! recall starts a new *lease epoch*, which makes the holder drop everything at its next reply, and
//! waits until the old lease must have run out.
//!
//! Where the map can change, a primary in turn needs a lease from its followers, of which one could
//! take its place. That is its *standing*. Without it, its replies renew nobody's lease.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use mayfly_base::assemble;
use mayfly_cluster::ClusterMap;
use mayfly_protocol::{Partition, Rank};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::endpoint::Endpoint;
use crate::frame::Frame;

/// The cache that relies on the leases.
pub trait LeaseObserver {
    /// The lease on the partition's inodes now lasts for this long.
    fn renewed(&self, partition: Partition, left: Duration);

    /// Its primary has restarted or failed to deliver a recall: nothing from it can be trusted.
    fn revoked(&self, partition: Partition);
}

pub(crate) struct Leases {
    local: Rc<Endpoint>,
    /// How long a server waits. A holder takes a tenth less, for clocks that are coarse or drift.
    pub(crate) term: Duration,
    held: RefCell<FxHashMap<Rank, Held>>,
    granted: RefCell<FxHashMap<Rank, Granted>>,
    /// The followers of the name partitions that this node is the primary of.
    guarantors: RefCell<Vec<Rank>>,
    pub(crate) standing_renewed: Notify,
    observer: OnceCell<Weak<dyn LeaseObserver>>,
}

#[derive(Clone, Copy)]
struct Held {
    epoch: u64,
    until: Instant,
    /// The same, by all replies.
    answered_until: Instant,
}

#[derive(Default)]
struct Granted {
    revocations: u32,
    last_request: Option<Instant>,
}

impl Leases {
    pub(crate) fn new(local: &Rc<Endpoint>) -> Rc<Leases> {
        let term = local.config.deadline / 3;
        let this = Rc::new(
            assemble!(Leases { local, term; held, granted, guarantors, standing_renewed, observer }),
        );
        let map = local.roster.map();
        this.follow(&map, &map);
        local.roster.observe(&this, |this, old, new| this.follow(old, new));
        this
    }

    pub(crate) fn set_observer(&self, observer: Weak<dyn LeaseObserver>) {
        _ = self.observer.set(observer);
        self.show_standing();
    }

    fn observer(&self) -> Option<Rc<dyn LeaseObserver>> {
        self.observer.get()?.upgrade()
    }

    fn follow(&self, old: &ClusterMap, new: &ClusterMap) {
        let rank = self.local.config.rank;
        let followers = new.names_led_by(rank).flat_map(|it| new.copies_of(it).followers());
        let guarantors =
            followers.map(|copy| copy.rank).filter(|_| self.local.roster.has_failover());
        self.guarantors.replace(guarantors.collect());
        if old.tenure(rank) != new.tenure(rank) {
            self.held.take();
        }
        if let Some(observer) = self.observer() {
            new.names_moved_since(old)
                .for_each(|partition| observer.renewed(partition, Duration::ZERO));
        }
        self.show_standing();
    }

    pub(crate) fn guarantors(&self) -> Vec<Rank> {
        self.guarantors.borrow().clone()
    }

    /// For how long no other node can take the place of this one.
    pub(crate) fn standing(&self) -> Duration {
        if !self.local.roster.is_member() {
            return Duration::ZERO;
        }
        self.guarantors
            .borrow()
            .iter()
            .map(|rank| self.answered_for(*rank))
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// What a lease from `server` would have left if every reply had renewed it.
    pub(crate) fn answered_for(&self, server: Rank) -> Duration {
        let held = self.held.borrow().get(&server).copied();
        held.map_or(Duration::ZERO, |it| {
            it.answered_until.saturating_duration_since(Instant::now())
        })
    }

    fn show_standing(&self) {
        self.show(self.local.config.rank, self.standing());
        self.standing_renewed.notify_waiters();
    }

    fn show(&self, server: Rank, left: Duration) {
        if let Some(observer) = self.observer() {
            self.local.roster.map().names_led_by(server).for_each(|it| observer.renewed(it, left));
        }
    }

    pub(crate) fn is_held(&self, server: Rank) -> bool {
        match server == self.local.config.rank {
            true => !self.standing().is_zero(),
            false => self.held.borrow().get(&server).is_some_and(|it| Instant::now() < it.until),
        }
    }

    /// Takes in the reply to a request that was made at `asked`.
    pub(crate) fn renew(&self, server: Rank, reply: &Frame, asked: Instant) {
        let (epoch, past, until) =
            (reply.lease_epoch, self.local.started, asked + self.term * 9 / 10);
        let none = Held { epoch, until: past, answered_until: past };
        let old = self.held.borrow().get(&server).copied().unwrap_or(none);
        if old.epoch != epoch
            && let Some(observer) = self.observer()
        {
            self.local.roster.map().names_led_by(server).for_each(|it| observer.revoked(it));
        }
        let answered_until = old.answered_until.max(until);
        let until = if reply.grants_lease { old.until.max(until) } else { old.until };
        self.held.borrow_mut().insert(server, Held { epoch, until, answered_until });
        if reply.grants_lease {
            self.show(server, until.saturating_duration_since(Instant::now()));
        }
        if self.guarantors.borrow().contains(&server) {
            self.show_standing();
        }
    }

    pub(crate) fn note_request(&self, holder: Rank) {
        self.granted.borrow_mut().entry(holder).or_default().last_request = Some(Instant::now());
    }

    /// The lease epoch for a reply to `holder`.
    pub(crate) fn epoch(&self, holder: Rank) -> u64 {
        let revocations = self.granted.borrow().get(&holder).map_or(0, |lease| lease.revocations);
        u64::from(self.local.config.incarnation) << 32 | u64::from(revocations)
    }

    /// When the latest lease of `holder` will have run out.
    pub(crate) fn expiry(&self, holder: Rank) -> Instant {
        let last_request = self.granted.borrow().get(&holder).and_then(|lease| lease.last_request);
        // A lease from before a restart is older than this incarnation.
        last_request.unwrap_or(self.local.started) + self.term
    }

    /// Starts a new lease epoch, and returns when the old lease will have run out.
    pub(crate) fn revoke(&self, holder: Rank) -> Instant {
        let mut granted = self.granted.borrow_mut();
        let lease = granted.entry(holder).or_default();
        lease.revocations = lease.revocations.wrapping_add(1);
        drop(granted);
        self.expiry(holder)
    }
}
