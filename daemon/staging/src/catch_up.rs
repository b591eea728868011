//! Brings a node that joins up to date with the datasets, buffers and drains of the others.
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::ensure;
use mayfly_protocol::Errno;
use mayfly_rpc::{Call, Router, Rpc};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::sleep;

use crate::dataset::{DatasetSpec, Datasets};
use crate::writeback::{Drains, KnownDrain};

const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone, Archive, Serialize, Deserialize)]
struct GetTransfers;

impl Call for GetTransfers {
    type Reply = (Vec<DatasetSpec>, Vec<KnownDrain>);
    const FOR_OUTSIDERS: bool = true;
}

pub(crate) struct CatchUp {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) datasets: Rc<Datasets>,
    pub(crate) drains: Rc<Drains>,
}

impl CatchUp {
    pub(crate) fn serve(self, router: &Router) -> Rc<CatchUp> {
        let this = Rc::new(self);
        router.add(&this, async |this, GetTransfers, _| {
            ensure(this.rpc.roster().is_member(), Errno::EIO)?;
            Ok((this.datasets.specs(), this.drains.known()))
        });
        this
    }

    /// Returns once it has succeeded.
    pub(crate) async fn run(&self) {
        let attempt = async || {
            let (datasets, drains) = self.rpc.ask_any_member(GetTransfers).await?;
            self.datasets.catch_up(datasets).and(self.drains.catch_up(drains))
        };
        while attempt().await.is_err() {
            sleep(RETRY).await;
        }
    }
}
