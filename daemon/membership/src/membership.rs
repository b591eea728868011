//! Puts the parts together.

use std::rc::Rc;

use futures::future::LocalBoxFuture;
use mayfly_base::{Result, assemble};
use mayfly_cluster::{ClusterMap, Tenure};
use mayfly_protocol::Rank;
use mayfly_rpc::{Arbiter, Router, Rpc};
use mayfly_storage::metadata::MetadataStore;

use crate::census::Census;
use crate::duties::Duties;
use crate::proposer::Proposer;
use crate::saved;
use crate::voter::Voter;

pub struct Membership {
    pub proposer: Proposer,
    rpc: Rc<Rpc>,
    metadata: Rc<MetadataStore>,
    census: Rc<Census>,
    duties: Rc<Duties>,
}

impl Membership {
    /// Adds the handlers. `addresses` are those at which this node may be found.
    pub fn load(
        router: &Router,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
        addresses: Vec<String>,
    ) -> Rc<Membership> {
        let proposer = Proposer(rpc.clone());
        let voter = assemble!(Voter { rpc, metadata; raft, probing, deciding }).serve(router);
        let census = assemble!(Census { rpc, proposer; latest, rounds }).serve(router, &voter);
        let duties = assemble!(Duties { rpc, proposer, voter, addresses; beating }).serve(router);
        let this = Rc::new(assemble!(Membership { proposer, rpc, metadata, census, duties }));
        rpc.roster().set_arbiter(Rc::<Membership>::downgrade(&this));
        rpc.roster().observe(&this, |this, old, new| this.log(old, new));
        this
    }

    /// Does this node's part for ever. One that is to replace another must `prepare` first.
    pub async fn run(&self, prepare: impl Future<Output = ()>) {
        let roster = self.rpc.roster();
        if roster.has_failover() {
            self.duties.enrol().await;
            if roster.has_own_rank() == Some(false) {
                tracing::info!("another node has had this rank; applying to take its place");
                prepare.await;
            }
            futures::join!(self.duties.beat(), self.duties.follow_map());
        }
    }

    fn log(&self, old: &ClusterMap, new: &ClusterMap) {
        for rank in new.ranks().filter(|rank| old.tenure(*rank) != new.tenure(*rank)) {
            match new.is_out(rank) {
                true => tracing::warn!("node {rank} is lost, and the others go on without it"),
                false => tracing::info!("node {rank} has joined again"),
            }
        }
    }
}

impl Arbiter for Membership {
    fn save_map(&self, map: &ClusterMap) -> Result<()> {
        saved::save_map(&self.metadata, map)
    }

    fn save_first_store(&self, rank: Rank, store_id: u64) -> Result<()> {
        match self.rpc.roster().has_failover() {
            true => saved::save_first_store(&self.metadata, rank, store_id),
            false => Ok(()),
        }
    }

    fn report(self: Rc<Self>, silent: Tenure) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move { self.duties.report(silent).await })
    }

    fn confirm_map(self: Rc<Self>) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(async move { self.census.confirm().await })
    }
}
