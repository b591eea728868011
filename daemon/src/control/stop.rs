//! The order that ends the daemons of an instance.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use mayfly_rpc::{Call, Router, Rpc, Target};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::transfer::Transfers;
use super::unsaved::remove_unsaved_mark;

/// How long a node gets to confirm that it will stop. One that is late stops by other means.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// Lets the reply to the order to stop leave before the process does.
const STOP_DELAY: Duration = Duration::from_millis(50);

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Stop {
    discard: bool,
}

impl Call for Stop {
    type Reply = ();
    const FOR_OUTSIDERS: bool = true;
}

pub(super) struct Shutdown {
    pub(super) rpc: Rc<Rpc>,
    pub(super) transfers: Rc<Transfers>,
    pub(super) scratch: PathBuf,
    pub(super) ordered: Notify,
}

impl Shutdown {
    pub(super) fn serve(self, router: &Router) -> Rc<Shutdown> {
        let this = Rc::new(self);
        router.add(&this, async |this, Stop { discard }, _| {
            this.obey(discard);
            Ok(())
        });
        this
    }

    /// Stops every node that can be reached and is not `spared`, and then this one.
    pub(super) async fn stop_all(&self, spared: &[u16], discard: bool) {
        // A stage-out that is cut off leaves a hidden file at its destination. Let none begin either.
        std::mem::forget(timeout(STOP_TIMEOUT, self.transfers.staging_out.lock()).await);
        let others = self
            .rpc
            .map()
            .ranks()
            .filter(|rank| *rank != self.rpc.rank() && !spared.contains(&rank.0));
        join_all(others.map(|rank| {
            timeout(STOP_TIMEOUT, self.rpc.call(Target::Anyone(rank), Stop { discard }))
        }))
        .await;
        self.obey(discard);
    }

    fn obey(&self, discard: bool) {
        if discard {
            remove_unsaved_mark(&self.scratch);
        }
        self.ordered.notify_one();
    }

    pub(super) async fn wait(&self) {
        self.ordered.notified().await;
        sleep(STOP_DELAY).await;
    }
}
