//! Staging: copies between the file system and the world outside, spread over all daemons.
//!
//! The `pub` items need no daemon, so the command can refuse a mistake before it starts one.

mod credentials;
mod dispatch;
mod drain;
pub(crate) mod inside;
mod instance_paths;
mod inward;
pub(crate) mod job;
mod landing;
mod link_export;
mod link_import;
mod links;
mod location;
mod manifest;
pub(crate) mod outside;
mod preflight;
pub(crate) mod report;
pub(crate) mod saved;
mod transfer;
pub(crate) mod walk;
mod writeback;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{AcquireError, Semaphore, SemaphorePermit};

pub(crate) use self::drain::{
    FinishDrain, PollDrain, StartDrain, WaitForDrains, finish_drain, resume, start_drain,
    wait_for_drains,
};
pub use self::instance_paths::InstancePaths;
pub(crate) use self::instance_paths::is_own_directory;
pub(crate) use self::inward::{FillChunks, ImportLinked};
pub(crate) use self::job::{EndJob, PollJob};
pub(crate) use self::landing::check_landing;
pub(crate) use self::link_import::{Import, import, open_origin};
pub use self::location::{Location, Options};
pub use self::preflight::{Unreachable, check_destination, check_source};
pub use self::report::{
    DrainStatus, Failure, Outcome, Progress, Status, Totals, human_bytes, printable,
};
pub(crate) use self::transfer::{stage_in, stage_out};
pub(crate) use self::walk::{Batch, Walk};
pub(crate) use self::writeback::{ExportFile, WriteRange};
use crate::error::Result;
use crate::gate::Gates;
use crate::node::{Node, Settings};

/// Reads and writes that one daemon has waiting outside at once.
const LANES: u32 = 64;
/// The lanes' buffers get one part in this many of the daemon's memory.
const MEMORY_SHARE: u64 = 4;
/// Directories and batches that a daemon's walkers can have under way beyond one each.
const SPARE_WALKS: usize = 16;
const SPARE_BATCHES: usize = 32;

/// What one daemon keeps for all transfers. Its limits are what bounds their memory.
pub(crate) struct Staging {
    jobs: job::Jobs,
    drains: RefCell<Vec<Rc<drain::Drain>>>,
    lanes: Lanes,
    /// Files that are being staged out from here. Each takes lanes in turn.
    outgoing_files: Semaphore,
    /// For each [`walk::Pass`], so that a survey runs ahead of its copy.
    spare_walks: [Semaphore; 2],
    spare_batches: [Semaphore; 2],
    linked_files: Gates<(u64, u128)>,
    /// By [`writeback::Route::tag`]. A stage-out that was cancelled may still be clearing up.
    stage_outs: Gates<u64>,
    paths: RefCell<Arc<InstancePaths>>,
}

impl Staging {
    pub(crate) fn new(settings: &Settings) -> Staging {
        let lane_bytes = (settings.memory_bytes / MEMORY_SHARE / u64::from(LANES)).max(1);
        Staging {
            jobs: RefCell::default(),
            drains: RefCell::default(),
            lanes: Lanes { free: Semaphore::new(LANES as usize), lane_bytes },
            outgoing_files: Semaphore::new(LANES as usize),
            spare_walks: [SPARE_WALKS; 2].map(Semaphore::new),
            spare_batches: [SPARE_BATCHES + usize::from(settings.nodes); 2].map(Semaphore::new),
            linked_files: Gates::default(),
            stage_outs: Gates::default(),
            paths: RefCell::default(),
        }
    }

    pub(crate) fn paths(&self) -> Arc<InstancePaths> {
        self.paths.borrow().clone()
    }

    pub(crate) fn set_paths(&self, paths: InstancePaths) {
        self.paths.replace(Arc::new(paths));
    }
}

/// Turns at the outside. Whoever holds some waits for no other, here or on another daemon.
struct Lanes {
    free: Semaphore,
    lane_bytes: u64,
}

impl Lanes {
    /// Takes as many lanes as a buffer of this size needs.
    async fn take(&self, bytes: u64) -> Result<SemaphorePermit<'_>, AcquireError> {
        self.free.acquire_many(bytes.div_ceil(self.lane_bytes).clamp(1, LANES.into()) as u32).await
    }
}

pub(crate) fn status(node: &Node) -> Status {
    let drains = node.staging.drains.borrow().iter().map(|drain| drain.status()).collect();
    Status { dataset_source_bytes: node.counters.source_bytes.get(), drains }
}
