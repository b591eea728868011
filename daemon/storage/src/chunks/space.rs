//! Space: how much of this node's capacity is taken, and by what.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use mayfly_base::{Counter, Error};
use mayfly_protocol::{Errno, Rank};

use crate::device::{Device, DiskUsage};
use crate::metadata::Side;

/// Data never takes the last of a disk: the journal and the database need it, even to delete.
const DISK_RESERVE_BYTES_MAX: u64 = 128 << 20;
/// The disk's free space is looked up again after this much has been written.
const DISK_CHECK_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For messages.
    pub rank: Rank,
    pub capacity_bytes: u64,
    /// A node's own chunks get this part of the capacity, so that a second copy always fits.
    pub copies: u8,
    /// How many descriptors on backing files are kept for their next use.
    pub open_files: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub stored_bytes: u64,
    pub replica_bytes: u64,
    /// What can be had again: other nodes' blocks, datasets, and twins.
    pub cached_bytes: u64,
}

/// Whoever can remove what earlier jobs have left on the disk.
pub trait Reclaimer {
    /// About how much that is.
    fn bytes(&self) -> u64;

    /// Asks that the disk have `free_bytes`, and returns whether the space `suffices` afterwards.
    fn reclaim(&self, free_bytes: u64, suffices: &dyn Fn() -> bool) -> bool;
}

pub struct Space {
    device: Rc<dyn Device>,
    limits: Limits,
    stored: [Counter; 2],
    pub(super) cached: Counter,
    reclaimer: OnceCell<Box<dyn Reclaimer>>,
    /// What may be written before the disk is looked at again.
    unchecked_bytes: Cell<u64>,
}

impl Space {
    pub(super) fn new(device: Rc<dyn Device>, limits: Limits) -> Space {
        let (stored, cached, reclaimer, unchecked_bytes) = Default::default();
        Space { device, limits, stored, cached, reclaimer, unchecked_bytes }
    }

    pub fn set_reclaimer(&self, reclaimer: impl Reclaimer + 'static) {
        _ = self.reclaimer.set(Box::new(reclaimer));
    }

    pub(super) fn stored(&self, side: Side) -> &Counter {
        &self.stored[side as usize]
    }

    pub fn usage(&self) -> Usage {
        let [stored_bytes, replica_bytes] = self.stored.each_ref().map(Counter::get);
        Usage { stored_bytes, replica_bytes, cached_bytes: self.cached.get() }
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.limits.capacity_bytes
    }

    /// This node's part of the pool.
    pub fn pool_bytes(&self) -> u64 {
        self.limits.capacity_bytes / u64::from(self.limits.copies)
    }

    /// What is left of that. Cached blocks and earlier jobs' results give way, so they count as free.
    pub fn pool_free_bytes(&self) -> u64 {
        let reclaimable = self.reclaimer.get().map_or(0, |reclaimer| reclaimer.bytes());
        let on_disk = self.disk_free_bytes() + self.cached.get() + reclaimable;
        let unused = self.pool_bytes().saturating_sub(self.stored(Side::Own).get());
        unused.min(on_disk / u64::from(self.limits.copies))
    }

    /// The error for a lack of space. `what` follows the node's name.
    pub(super) fn full(&self, what: &str) -> Error {
        Error::new(Errno::ENOSPC, format!("node {} {what}", self.limits.rank))
    }

    /// Calls `evict`, which says whether it has freed anything, until `bytes` more fit. Returns
    /// whether they do.
    pub(super) fn make(&self, bytes: u64, evict: impl Fn() -> bool) -> bool {
        loop {
            let Usage { stored_bytes, replica_bytes, cached_bytes } = self.usage();
            let is_within_capacity =
                stored_bytes + replica_bytes + cached_bytes + bytes <= self.capacity_bytes();
            if is_within_capacity && self.fits_on_disk(bytes) {
                return true;
            }
            if !(evict() || is_within_capacity && self.reclaim(bytes)) {
                return false;
            }
        }
    }

    /// Has earlier jobs' results removed until `bytes` more fit on the disk, and says whether they do.
    fn reclaim(&self, bytes: u64) -> bool {
        let (Some(reclaimer), Ok(Some(disk))) = (self.reclaimer.get(), self.device.usage()) else {
            return false;
        };
        reclaimer.reclaim(bytes + reserve_bytes(disk), &|| self.disk_free_bytes() >= bytes)
    }

    fn fits_on_disk(&self, bytes: u64) -> bool {
        let unchecked = &self.unchecked_bytes;
        if unchecked.get() < bytes {
            // Other daemons and other programs may be filling the same disk.
            let free = self.disk_free_bytes();
            unchecked.set(free.min(bytes.max(DISK_CHECK_BYTES.min(free / 16))));
        }
        unchecked.get().checked_sub(bytes).map(|left| unchecked.set(left)).is_some()
    }

    fn disk_free_bytes(&self) -> u64 {
        match self.device.usage() {
            Ok(Some(disk)) => disk.free_bytes.saturating_sub(reserve_bytes(disk)),
            Ok(None) => self.capacity_bytes(),
            Err(_) => 0,
        }
    }
}

fn reserve_bytes(disk: DiskUsage) -> u64 {
    DISK_RESERVE_BYTES_MAX.min(disk.total_bytes / 16)
}
