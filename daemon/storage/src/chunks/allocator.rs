//! What gives way when space is short: first the datasets' excess, then cached blocks, then datasets.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Ino;

use super::client::ClientSlot;
use super::dataset::DatasetChunks;
use super::space::Space;
use crate::metadata::Side;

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
    pub(super) fn make_space(&self, file: (Side, Ino), bytes: u64) -> bool {
        self.space.make(file, bytes, |helps| {
            self.datasets.trim(helps)
                || self.client.get().evict_cached(helps)
                || self.datasets.evict(helps)
        })
    }

    /// As [`Allocator::make_space`], for blocks that this node is to own.
    pub(super) fn make_space_to_own(&self, ino: Ino, bytes: u64) -> Result<()> {
        let is_in_pool = self.space.stored(Side::Own).get() + bytes <= self.space.pool_bytes();
        if bytes == 0 || (is_in_pool && self.make_space((Side::Own, ino), bytes)) {
            Ok(())
        } else {
            Err(self.space.full("is full"))
        }
    }
}
