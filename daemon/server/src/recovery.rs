//! Recovery: what a primary does before it serves a partition that another has served before it.
//!
//! Holders are not journalled. So every node has to drop what it has cached, and name what it has
//! open. A silent one is waited out.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_cluster::Epoch;
use mayfly_protocol::Rank;
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, MetadataStore, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

use crate::api::Rejoin;
use crate::partition::PartitionServer;

/// No node that was out after this failover has a lease that this node has to respect.
#[derive(Archive, Serialize, Deserialize)]
struct Outwaited(Epoch);

impl Record for Outwaited {
    const TABLE: Table = Table::Outwaited;
}

pub(crate) struct Recovery {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
}

impl Recovery {
    /// The killed daemon's requests have to run out too, so even one with no partition asks all.
    pub(crate) async fn after_restart(&self, servers: &[Rc<PartitionServer>]) {
        let until = self.rpc.predecessor_expires();
        let silent = self.rejoin(servers, until).await;
        let is_outwaited = |rank: &Rank| self.is_outwaited() && self.rpc.map().is_out(*rank);
        if !silent.iter().all(is_outwaited) {
            sleep_until(until).await;
        }
        tracing::info!("node {} has recovered", self.rpc.rank());
    }

    /// The former primary's leases have all run out at `expired`.
    pub(crate) async fn after_promotion(&self, server: &Rc<PartitionServer>, expired: Instant) {
        if self.rpc.placement().has_names(server.partition) {
            self.rejoin(
                std::slice::from_ref(server),
                expired.max(Instant::now() + self.rpc.lease_term()),
            )
            .await;
            sleep_until(expired).await;
            tracing::info!("node {} has taken over from a lost node", self.rpc.rank());
        }
    }

    /// Returns the nodes that have not answered.
    async fn rejoin(&self, servers: &[Rc<PartitionServer>], until: Instant) -> Vec<Rank> {
        let is_led = |it: &&Rc<PartitionServer>| {
            it.is_primary && self.rpc.placement().has_names(it.partition)
        };
        let servers = Vec::from_iter(servers.iter().filter(is_led));
        let ask = async |rank| {
            let call = Rejoin(servers.iter().map(|server| server.partition).collect());
            let is_gone =
                self.rpc.map().is_out(rank) && self.rpc.map().partitions_on(rank).is_empty();
            let in_use =
                if is_gone { None } else { self.rpc.call_until(rank, call, until).await.ok() };
            servers
                .iter()
                .for_each(|server| server.holders.note_rejoined(rank, in_use.as_deref(), false));
            in_use.is_none().then_some(rank)
        };
        join_all(self.rpc.map().ranks().map(ask)).await.into_iter().flatten().collect()
    }

    fn is_outwaited(&self) -> bool {
        let saved = self.metadata.get(0, 0).ok().flatten();
        saved.map_or(Epoch::FIRST, |Outwaited(epoch)| epoch) >= self.rpc.map().last_failover()
    }

    /// Spares a later restart the wait for nodes that are long gone.
    pub(crate) async fn outwait_failovers(self: Rc<Self>) {
        loop {
            self.rpc.roster().wait_until(|_| !self.is_outwaited()).await;
            let epoch = self.rpc.map().last_failover();
            sleep(2 * self.rpc.lease_term()).await;
            _ = self.metadata.commit(Batch::default().put(0, 0, &Outwaited(epoch)));
        }
    }
}
