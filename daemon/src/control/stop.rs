//! The order that ends the daemons of an instance.

use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::Rank;
use tokio::time::{sleep, timeout};

use super::remove_unsaved_mark;
use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;

/// How long a node gets to confirm that it will stop. One that is late stops by other means.
const STOP_PATIENCE: Duration = Duration::from_secs(2);
/// Lets the reply to the order to stop leave before the process does.
const STOP_DELAY: Duration = Duration::from_millis(50);

/// Stops every node that can be reached and is not `spared`, and then this one.
pub(super) async fn stop_all(node: &Node, spared: &[u16], discard: bool) {
    // A stage-out that is cut off leaves a hidden file at its destination. Let none begin either.
    std::mem::forget(timeout(STOP_PATIENCE, node.control.staging_out.lock()).await);
    let others = (0..node.settings.nodes)
        .filter(|rank| *rank != node.settings.rank.0 && !spared.contains(rank));
    let order = |rank| timeout(STOP_PATIENCE, node.call(Rank(rank), Stop { discard }));
    join_all(others.map(order)).await;
    Stop { discard }.obey(node);
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(crate) struct Stop {
    discard: bool,
}

impl Stop {
    fn obey(self, node: &Node) {
        if self.discard {
            remove_unsaved_mark(&node.settings.scratch);
        }
        node.control.stop.notify_one();
    }
}

impl Call for Stop {
    type Reply = ();

    async fn serve(self, node: &Node, _: Rank) -> Result<()> {
        self.obey(node);
        Ok(())
    }
}

/// Returns when the instance is being removed.
pub(crate) async fn told_to_stop(node: &Node) {
    node.control.stop.notified().await;
    sleep(STOP_DELAY).await;
}
