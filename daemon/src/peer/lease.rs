//! Leases: how a home waits out a holder that it cannot reach.
//!
//! A node trusts what it has cached from a home only while its lease lasts, and every reply from
//! that home renews the lease, counted from when the request was made. So there is one lease per
//! pair of nodes, and none costs a message while it is unused. A home that fails to deliver a
//! recall starts a new *era*, which makes the holder drop everything at its next reply, and waits
//! until the old lease must have run out.

use std::cell::Cell;
use std::time::Duration;

use mayfly_protocol::Rank;
use tokio::time::{Instant, sleep_until};

use super::calls::{Numbered, Ping};
use crate::clock;
use crate::error::Result;
use crate::node::Node;

/// Whoever caches under the leases.
pub(crate) trait Leaseholder {
    /// Stops trusting all that came from `home`, which has restarted or failed to deliver a recall.
    fn distrust(&self, home: Rank);
}

/// A lease that this node holds from a peer.
#[derive(Default)]
pub(super) struct HeldLease {
    era: Cell<Option<u64>>,
    until: Cell<Option<Instant>>,
}

/// A lease that this node has granted to a peer.
#[derive(Default)]
pub(super) struct GrantedLease {
    revocations: Cell<u32>,
    pub(super) last_request: Cell<Option<Instant>>,
}

impl Node {
    /// How long a home waits. A holder takes a tenth less, for clocks that are coarse or drift.
    pub(crate) fn lease_term(&self) -> Duration {
        self.settings.deadline / 3
    }

    pub(super) fn era(&self, lease: &GrantedLease) -> u64 {
        u64::from(self.identity.incarnation) << 32 | u64::from(lease.revocations.get())
    }

    pub(super) fn renew_lease(&self, home: Rank, lease: &HeldLease, era: u64, asked: Instant) {
        if lease.era.replace(Some(era)).is_some_and(|known| known != era) {
            self.distrust(home);
        }
        let until = asked + self.lease_term() * 9 / 10;
        if lease.until.get().is_none_or(|known| known < until) {
            lease.until.set(Some(until));
            let shared_cache_ms = clock::shared_cache_ms();
            let left = until.saturating_duration_since(Instant::now());
            self.shared_cache().set_lease(home, shared_cache_ms + left.as_millis() as u64);
        }
    }

    pub(crate) fn has_lease(&self, home: Rank) -> bool {
        home == self.rank()
            || self.peers.get(home).held.until.get().is_some_and(|until| Instant::now() < until)
    }

    /// Renews the lease from `home` if it has run out.
    pub(crate) async fn keep_lease(&self, home: Rank) -> Result<()> {
        if self.has_lease(home) { Ok(()) } else { self.call(home, Ping).await }
    }

    /// Makes a call on a holder. `None` means that it was silent, and no longer trusts its cache.
    pub(crate) async fn call_holder<C: Numbered>(&self, holder: Rank, call: C) -> Option<C::Reply> {
        if holder == self.rank() {
            return self.call(holder, call).await.ok();
        }
        if let Ok(reply) = self.call_until(holder, call, Instant::now() + self.lease_term()).await {
            return Some(reply);
        }
        let peer = self.peers.get(holder);
        peer.granted.revocations.update(|count| count.wrapping_add(1));
        // A lease from before a restart is older than this incarnation.
        sleep_until(peer.granted.last_request.get().unwrap_or(self.started) + self.lease_term())
            .await;
        None
    }
}
