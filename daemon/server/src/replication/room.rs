//! Room for copies. Those that a node has only since a loss give way to the job's own data.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Result;
use mayfly_cluster::{MapChange, PartitionCopy};
use mayfly_membership::Proposer;
use mayfly_rpc::{Call, Ping, Router, Rpc};
use mayfly_storage::chunks::ChunkStore;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

/// A new copy has to leave one part in this many of a node's capacity.
const SPARE_SHARE: u64 = 8;
const MARGIN_BYTES_MAX: u64 = 1 << 30;
const REMOVAL_POLL: Duration = Duration::from_millis(20);

/// Asks a node how many bytes of further copies it would take.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct GetRoom;

impl Call for GetRoom {
    type Reply = u64;
}

pub(crate) struct Room {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) store: Rc<ChunkStore>,
    pub(crate) proposer: Proposer,
    pub(crate) dropping: Mutex<()>,
}

impl Room {
    pub(crate) fn serve(self, router: &Router) -> Rc<Room> {
        router.add(&self.store, async |store, GetRoom, _| {
            Ok(store.space.room_for_copies(store.space.capacity_bytes() / SPARE_SHARE))
        });
        Rc::new(self)
    }

    /// Gives up extra copies until `bytes` more fit, as far as that can be agreed.
    pub(crate) async fn make(&self, bytes: u64) {
        // Other writes are being stored at the same time.
        let margin = (self.store.space.capacity_bytes() / SPARE_SHARE / 2).min(MARGIN_BYTES_MAX);
        if bytes > 0 && self.store.space.extra_in_the_way(bytes + margin).is_some() {
            _ = Box::pin(timeout(self.rpc.deadline(), self.drop_copies(bytes + margin))).await;
        }
    }

    async fn drop_copies(&self, bytes: u64) -> Result<()> {
        let _turn = self.dropping.lock().await;
        while let Some((partition, id)) = self.store.space.extra_in_the_way(bytes) {
            let change = MapChange::Drop(partition, PartitionCopy { rank: self.rpc.rank(), id });
            // Its primary may just have been lost, which makes this the only copy.
            self.rpc.call(partition, Ping).await?;
            if self.rpc.is_local(partition) {
                continue;
            } else if self.rpc.map().is_changed_by(&change) {
                self.proposer.propose(change).await?;
            }
            while self.store.copies()?.contains(&id) {
                sleep(REMOVAL_POLL).await;
            }
        }
        Ok(())
    }
}
