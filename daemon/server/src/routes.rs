//! How the parts of a partition's server add their handlers, so that no reply says more than a
//! successor would know, and none comes from a node that has been replaced.

use std::rc::Rc;

use mayfly_base::{Error, Result};
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Effect, Router};

use crate::replication::Replicator;

pub(crate) struct Routes<'a> {
    pub(crate) router: &'a Router,
    pub(crate) replicator: Rc<Replicator>,
    /// Otherwise only reads are served, and only while the copy is the replica.
    pub(crate) is_primary: bool,
}

impl Routes<'_> {
    /// For the primary.
    pub(crate) fn add<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        self.add_unless_redone(part, serve, |_| false);
    }

    /// As [`Routes::add`]. The reply does not wait for the followers if a successor would make the
    /// same change by itself.
    pub(crate) fn add_unless_redone<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
        is_redone: fn(&C) -> bool,
    ) {
        if !self.is_primary {
            return;
        }
        let replicator = self.replicator.clone();
        self.router.add(part, async move |part: &Rc<P>, call: C, from| {
            let (changes, is_redone) = (C::EFFECT == Effect::Changes, is_redone(&call));
            if changes {
                replicator.rpc.roster().hold_call(from, replicator.admit()).await??;
            }
            let reply = serve(part, call, from).await;
            if !is_redone {
                release(&replicator, changes && reply.is_ok()).await?;
            }
            reply
        });
    }

    /// For a read of records, which a replica answers too.
    pub(crate) fn add_read<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        read: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        if self.is_primary {
            return self.add(part, read);
        }
        let rpc = self.replicator.rpc.clone();
        self.add_unconfirmed(part, async move |part: &Rc<P>, call, from| {
            let reply = read(part, call, from).await;
            rpc.confirm_map().await.and(reply)
        });
    }

    /// For a read of either copy that need not be sure of the map. Chunks are such: whoever reads them
    /// holds their inode, and hears of a newer map with its next change.
    pub(crate) fn add_unconfirmed<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        read: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        let (replicator, is_primary) = (self.replicator.clone(), self.is_primary);
        self.router.add(part, async move |part: &Rc<P>, call, from| {
            match is_primary || replicator.replica() == Some(replicator.rpc.rank()) {
                true => read(part, call, from).await,
                false => Err(Error::moved()),
            }
        });
    }
}

/// Comes before a primary's reply. If a follower is down and stays in the map, reads go on.
async fn release(replicator: &Rc<Replicator>, has_changed: bool) -> Result<()> {
    let rpc = &replicator.rpc;
    if has_changed {
        replicator.sync().await?;
    } else if rpc.roster().has_failover() {
        _ = replicator.sync().await;
    }
    match rpc.placement().has_names(replicator.partition) {
        true => rpc.confirm_standing().await,
        false => Ok(()),
    }
}
