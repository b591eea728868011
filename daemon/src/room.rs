//! Room: how much of this node's capacity is taken, and by what.

use std::cell::{Cell, OnceCell};

use mayfly_protocol::{Errno, Space};

use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::node::Node;

/// Data never takes the last of a disk: the journal and the database need it, even to delete.
const DISK_RESERVE_BYTES_MAX: u64 = 128 << 20;
/// The disk's free space is looked up again after this much has been written.
const DISK_CHECK_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(crate) struct Room {
    pub(crate) entries: Counter,
    /// Blocks that this node owns.
    pub(crate) stored: Counter,
    /// The second copy of its neighbour's.
    pub(crate) mirrored: Counter,
    /// Blocks of other nodes in its images, and those of datasets.
    pub(crate) cached: Counter,
    pub(crate) reclaimer: OnceCell<Box<dyn Reclaimer>>,
    unchecked_bytes: Cell<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) entries: u64,
    pub(crate) stored_bytes: u64,
    pub(crate) cached_bytes: u64,
    pub(crate) capacity_bytes: u64,
}

/// Whoever keeps bytes that can be had again.
pub(crate) trait Evictor {
    /// Frees some of them. Returns false if there are none to free.
    fn evict(&self) -> bool;
}

/// Whoever can remove what earlier jobs have left on the disk.
pub(crate) trait Reclaimer {
    /// About how much that is.
    fn bytes(&self) -> u64;

    /// Asks that the disk have `free_bytes`, and returns whether the room `suffices` afterwards.
    fn reclaim(&self, free_bytes: u64, suffices: &dyn Fn() -> bool) -> bool;
}

impl Node {
    pub(crate) fn usage(&self) -> Usage {
        Usage {
            entries: self.room.entries.get(),
            stored_bytes: self.room.stored.get(),
            cached_bytes: self.room.cached.get(),
            capacity_bytes: self.settings.capacity_bytes,
        }
    }

    /// This node's part of the pool. Cached blocks and earlier jobs' results give way, so they
    /// count as free.
    pub(crate) fn own_space(&self) -> Space {
        let reclaimable = self.room.reclaimer.get().map_or(0, |reclaimer| reclaimer.bytes());
        let on_disk = self.disk_free_bytes().unwrap_or(0) + self.room.cached.get() + reclaimable;
        let copies = u64::from(self.settings.copies);
        let total_bytes = self.settings.capacity_bytes / copies;
        let free_bytes = total_bytes.saturating_sub(self.room.stored.get()).min(on_disk / copies);
        Space { total_bytes, free_bytes, entries: self.room.entries.get() }
    }

    /// Makes room for blocks that this node is to own. With two copies they get half of the
    /// capacity, so that the second copy of the neighbour's always fits.
    pub(crate) fn make_room_to_store(&self, bytes: u64) -> Result<()> {
        let limit = self.settings.capacity_bytes / u64::from(self.settings.copies);
        if bytes == 0 || (self.room.stored.get() + bytes <= limit && self.make_room(bytes)) {
            return Ok(());
        }
        Err(Error::new(Errno::ENOSPC, format!("node {} is full", self.rank())))
    }

    /// Evicts cached blocks until `bytes` more fit, and says whether they do.
    pub(crate) fn make_room(&self, bytes: u64) -> bool {
        self.make_room_by(bytes, || self.evict())
    }

    /// As [`Node::make_room`], with `evict`, which says whether it has freed anything.
    pub(crate) fn make_room_by(&self, bytes: u64, evict: impl Fn() -> bool) -> bool {
        loop {
            let Room { stored, mirrored, cached, .. } = &self.room;
            let taken = stored.get() + mirrored.get() + cached.get();
            let is_within_capacity = taken + bytes <= self.settings.capacity_bytes;
            if is_within_capacity && self.fits_on_disk(bytes) {
                self.images.limit_spares(self.settings.capacity_bytes - taken - bytes);
                return true;
            }
            if !(evict() || is_within_capacity && self.reclaim(bytes)) {
                return false;
            }
        }
    }

    /// Has earlier jobs' results removed until `bytes` more fit on the disk, and says whether they do.
    fn reclaim(&self, bytes: u64) -> bool {
        let disk = nix::sys::statvfs::statvfs(&self.settings.scratch);
        let (Some(reclaimer), Ok(disk)) = (self.room.reclaimer.get(), disk) else { return false };
        let suffices = || self.disk_free_bytes().is_ok_and(|free| free >= bytes);
        reclaimer.reclaim(bytes + reserve_bytes(&disk), &suffices)
    }

    fn fits_on_disk(&self, bytes: u64) -> bool {
        let unchecked = &self.room.unchecked_bytes;
        if unchecked.get() < bytes {
            // Other daemons and other programs may be filling the same disk.
            let free = self.disk_free_bytes().unwrap_or(0);
            unchecked.set(free.min(bytes.max(DISK_CHECK_BYTES.min(free / 16))));
        }
        unchecked.get().checked_sub(bytes).map(|left| unchecked.set(left)).is_some()
    }

    fn disk_free_bytes(&self) -> Result<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.settings.scratch)?;
        if disk.blocks() == 0 {
            // A tmpfs with no size limit.
            return Ok(self.settings.capacity_bytes);
        }
        Ok((disk.blocks_available() * disk.fragment_size()).saturating_sub(reserve_bytes(&disk)))
    }
}

fn reserve_bytes(disk: &nix::sys::statvfs::Statvfs) -> u64 {
    DISK_RESERVE_BYTES_MAX.min(disk.blocks() * disk.fragment_size() / 16)
}
