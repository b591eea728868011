//! Space: how much of this node's capacity is taken, and by what.

use std::rc::Rc;

use mayfly_base::{Counter, Error};
use mayfly_protocol::{Errno, Ino, Rank};

use super::client::Helps;
use super::drives::Drives;
use super::files::BackingFiles;
use crate::metadata::Side;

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

pub struct Space {
    drives: Rc<Drives>,
    files: Rc<BackingFiles>,
    limits: Limits,
    stored: [Counter; 2],
    pub(super) cached: Counter,
}

impl Space {
    pub(super) fn new(drives: &Rc<Drives>, files: &Rc<BackingFiles>, limits: Limits) -> Space {
        let (stored, cached) = Default::default();
        Space { drives: drives.clone(), files: files.clone(), limits, stored, cached }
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
        self.pool_part_of(self.drives.available_bytes())
    }

    /// What one file can take of that, since it lies on one device.
    pub fn pool_free_bytes_for(&self, ino: Ino) -> u64 {
        self.pool_part_of(self.drives.all[self.files.drive_for(Side::Own, ino)].available_bytes())
    }

    fn pool_part_of(&self, available_bytes: u64) -> u64 {
        let unused = self.pool_bytes().saturating_sub(self.stored(Side::Own).get());
        unused.min((available_bytes + self.cached.get()) / u64::from(self.limits.copies))
    }

    /// The error for a lack of space. `what` follows the node's name.
    pub(super) fn full(&self, what: &str) -> Error {
        Error::new(Errno::ENOSPC, format!("node {} {what}", self.limits.rank))
    }

    /// Calls `evict`, which says whether it has freed anything, until `bytes` more fit into a file.
    /// Returns whether they do.
    pub(super) fn make(
        &self,
        (side, ino): (Side, Ino),
        bytes: u64,
        evict: impl Fn(Helps) -> bool,
    ) -> bool {
        let index = self.files.drive_for(side, ino);
        let is_neighbour = |other| self.files.drive_for(Side::Own, other) == index;
        loop {
            let Usage { stored_bytes, replica_bytes, cached_bytes } = self.usage();
            let (drive, total) =
                (&self.drives.all[index], stored_bytes + replica_bytes + cached_bytes);
            let has_freed = match total + bytes <= self.capacity_bytes() {
                true if drive.take(bytes) => return true,
                true => evict(&is_neighbour) || drive.reclaim(bytes),
                false => evict(&|_| true),
            };
            if !has_freed {
                return false;
            }
        }
    }
}
