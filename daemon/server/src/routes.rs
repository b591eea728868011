//! How the server's parts add their handlers, so that no change is acknowledged without its replica.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Effect, Router};
use mayfly_storage::metadata::Side;

use crate::replication::Replicator;

pub(crate) struct Routes<'a> {
    pub(crate) router: &'a Router,
    pub(crate) replicator: Rc<Replicator>,
}

impl Routes<'_> {
    pub(crate) fn add<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        serve: impl AsyncFn(&Rc<P>, C, Rank) -> Result<C::Reply> + Clone + 'static,
    ) {
        let replicator = (C::EFFECT == Effect::Changes).then(|| self.replicator.clone());
        self.router.add(part, async move |part: &Rc<P>, call: C, from| {
            replicator.as_ref().map(|replicator| replicator.check()).transpose()?;
            let reply = serve(part, call, from).await?;
            if let Some(replicator) = &replicator {
                replicator.sync().await?;
            }
            Ok(reply)
        });
    }

    /// For a read that a primary and a replica answer alike.
    pub(crate) fn add_read<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        read: fn(&P, C, Side) -> Result<C::Reply>,
    ) {
        self.add_device_read(part, async move |part: &Rc<P>, call, side| read(part, call, side));
    }

    /// As [`Routes::add_read`], for one that waits for a device.
    pub(crate) fn add_device_read<P: 'static, C: Call>(
        &self,
        part: &Rc<P>,
        read: impl AsyncFn(&Rc<P>, C, Side) -> Result<C::Reply> + Copy + 'static,
    ) {
        self.router.add_with_replica(
            part,
            async move |part: &Rc<P>, call, _| read(part, call, Side::Own).await,
            async move |part: &Rc<P>, call| read(part, call, Side::Replica).await,
        );
    }
}
