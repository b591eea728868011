//! Native chunks: those that are stored in the backing files, where programs read them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::{Ino, Partition};

use super::space::Limits;
use super::stored::StoredChunks;

pub struct NativeChunks {
    limits: Limits,
    pub(super) by_partition: RefCell<BTreeMap<Partition, Rc<StoredChunks>>>,
}

impl NativeChunks {
    pub(super) fn new(limits: Limits) -> NativeChunks {
        NativeChunks { limits, by_partition: RefCell::default() }
    }

    fn of(&self, ino: Ino) -> Option<Rc<StoredChunks>> {
        self.by_partition
            .borrow()
            .get(&self.limits.placement.for_file(ino, self.limits.rank))
            .cloned()
    }

    /// The checksums of a chunk's blocks, without the holes at its end.
    pub async fn checksums(&self, ino: Ino, chunk: u64) -> Result<Vec<u32>> {
        let Some(stored) = self.of(ino) else { return Ok(Vec::new()) };
        Ok(stored.sums(ino, chunk).await?.0)
    }

    pub(super) async fn has_any(&self, ino: Ino) -> Result<bool> {
        let Some(stored) = self.of(ino) else { return Ok(false) };
        stored.has_any(ino).await
    }
}
