//! What gives way when space is short: first the datasets' excess, then cached blocks, then datasets.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::{Ino, Partition};

use super::client::ClientSlot;
use super::dataset::DatasetChunks;
use super::drives::Place;
use super::space::Space;

#[derive(Clone)]
pub(super) struct Allocator {
    pub(super) space: Rc<Space>,
    datasets: Rc<DatasetChunks>,
    client: ClientSlot,
}

impl Allocator {
    pub(super) fn new(
        space: &Rc<Space>,
        datasets: &Rc<DatasetChunks>,
        client: &ClientSlot,
    ) -> Allocator {
        Allocator { space: space.clone(), datasets: datasets.clone(), client: client.clone() }
    }

    /// Evicts until `bytes` more fit into a file, and says whether they do.
    pub(super) async fn make_space(&self, file: (Place, Ino), bytes: u64) -> bool {
        self.space
            .make(file, bytes, async |drive| {
                self.datasets.trim(drive).await
                    || self.client.get().evict_cached(drive)
                    || self.datasets.evict(drive).await
            })
            .await
    }

    /// As [`Allocator::make_space`], for blocks of a partition that this node is the primary of.
    pub(super) async fn make_space_to_own(
        &self,
        partition: Partition,
        file: (Place, Ino),
        bytes: u64,
    ) -> Result<()> {
        if bytes == 0
            || (bytes <= self.space.unused_bytes(partition) && self.make_space(file, bytes).await)
        {
            Ok(())
        } else {
            Err(self.space.full("is full"))
        }
    }
}
