//! The descriptions that are open, by handle.

use std::cell::RefCell;
use std::sync::Arc;

use mayfly_base::Counter;
use mayfly_vfs::OpenFile;
use rustc_hash::FxHashMap;
use tokio::sync::RwLock;

/// Bits of a handle, so that the thread that reads requests can know them too.
pub(super) const READABLE: u64 = 1;
pub(super) const WRITABLE: u64 = 2;
pub(super) const DIRECT: u64 = 4;
const SERIAL_SHIFT: u32 = 3;

pub(super) fn can_write(handle: u64) -> bool {
    handle & WRITABLE != 0
}

#[derive(Default)]
pub(super) struct Handles {
    open: RefCell<FxHashMap<u64, Description>>,
    serials: Counter,
}

pub(super) struct Description {
    _file: OpenFile,
    /// Shared by reads, for which the kernel holds its `release` back.
    reading: Arc<RwLock<()>>,
}

impl Handles {
    pub(super) fn next(&self, bits: u64) -> u64 {
        self.serials.next() << SERIAL_SHIFT | bits
    }

    pub(super) fn insert(&self, handle: u64, file: OpenFile) {
        self.open.borrow_mut().insert(handle, Description { _file: file, reading: Arc::default() });
    }

    pub(super) fn remove(&self, handle: u64) -> Option<Description> {
        self.open.borrow_mut().remove(&handle)
    }

    pub(super) fn reading(&self, handle: u64) -> Option<Arc<RwLock<()>>> {
        self.open.borrow().get(&handle).map(|description| description.reading.clone())
    }

    /// Waits for the reads of a description that are under way. Returns whether there were any.
    pub(super) async fn finish_reads(&self, handle: u64) -> bool {
        let Some(reading) = self.reading(handle).filter(|reading| reading.try_write().is_err())
        else {
            return false;
        };
        drop(reading.write().await);
        true
    }
}
