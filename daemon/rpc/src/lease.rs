//! Leases: how a server waits out a node that caches its inodes and does not answer.
//!
//! A node trusts what it has cached from a server only while its lease lasts, and every reply from
//! that server renews the lease, counted from when the request was made. So there is one lease per
//! pair of nodes, and none costs a message while it is unused. A server that fails to deliver a
//! recall starts a new *lease epoch*, which makes the holder drop everything at its next reply, and
//! waits until the old lease must have run out.

use std::cell::{OnceCell, RefCell};
use std::rc::Weak;
use std::time::Duration;

use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::endpoint::Endpoint;

/// The cache that relies on the leases.
pub trait LeaseObserver {
    /// The lease from `server` now lasts for this long.
    fn renewed(&self, server: Rank, left: Duration);

    /// `server` has restarted or failed to deliver a recall: nothing from it can be trusted.
    fn revoked(&self, server: Rank);
}

pub(crate) struct Leases {
    /// How long a server waits. A holder takes a tenth less, for clocks that are coarse or drift.
    pub(crate) term: Duration,
    incarnation: u32,
    started: Instant,
    held: RefCell<FxHashMap<Rank, Held>>,
    granted: RefCell<FxHashMap<Rank, Granted>>,
    pub(crate) observer: OnceCell<Weak<dyn LeaseObserver>>,
}

#[derive(Clone, Copy)]
struct Held {
    epoch: u64,
    until: Instant,
}

#[derive(Default)]
struct Granted {
    revocations: u32,
    last_request: Option<Instant>,
}

impl Leases {
    pub(crate) fn new(local: &Endpoint) -> Leases {
        let (held, granted, observer) = Default::default();
        let (term, incarnation) = (local.config.deadline / 3, local.config.incarnation);
        Leases { term, incarnation, started: local.started, held, granted, observer }
    }

    pub(crate) fn is_held(&self, server: Rank) -> bool {
        self.held.borrow().get(&server).is_some_and(|lease| Instant::now() < lease.until)
    }

    /// Takes in the reply to a request that was made at `asked`.
    pub(crate) fn renew(&self, server: Rank, epoch: u64, asked: Instant) {
        let old = self.held.borrow().get(&server).copied();
        let until = asked + self.term * 9 / 10;
        let until = old.map_or(until, |old| old.until.max(until));
        let observer = self.observer.get().and_then(Weak::upgrade);
        if old.is_some_and(|old| old.epoch != epoch) {
            observer.as_ref().inspect(|observer| observer.revoked(server));
        }
        self.held.borrow_mut().insert(server, Held { epoch, until });
        if let Some(observer) = observer.filter(|_| old.is_none_or(|old| old.until < until)) {
            observer.renewed(server, until.saturating_duration_since(Instant::now()));
        }
    }

    pub(crate) fn note_request(&self, holder: Rank) {
        self.granted.borrow_mut().entry(holder).or_default().last_request = Some(Instant::now());
    }

    /// The lease epoch for a reply to `holder`.
    pub(crate) fn epoch(&self, holder: Rank) -> u64 {
        let revocations = self.granted.borrow().get(&holder).map_or(0, |lease| lease.revocations);
        u64::from(self.incarnation) << 32 | u64::from(revocations)
    }

    /// Starts a new lease epoch, and returns when the old lease will have run out.
    pub(crate) fn revoke(&self, holder: Rank) -> Instant {
        let mut granted = self.granted.borrow_mut();
        let lease = granted.entry(holder).or_default();
        lease.revocations = lease.revocations.wrapping_add(1);
        // A lease from before a restart is older than this incarnation.
        lease.last_request.unwrap_or(self.started) + self.term
    }
}
