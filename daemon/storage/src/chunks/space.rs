//! Space: how much of this node's capacity is taken, and by what.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use mayfly_base::{Counter, Error, assemble};
use mayfly_cluster::{CopyId, Placement};
use mayfly_protocol::{Errno, Ino, Partition, Rank};

use super::drives::{Drives, Place};
use super::files::BackingFiles;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For messages.
    pub rank: Rank,
    pub placement: Placement,
    pub capacity_bytes: u64,
    /// The partitions of one home get this part of the capacity, so that a second copy always fits.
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

/// What a node does with a copy of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Follower,
    /// A follower that the first map did not have here. It gives way to all others.
    Extra,
}

/// The space that one copy takes.
pub(super) struct Account {
    pub(super) partition: Partition,
    pub(super) role: Cell<Role>,
    pub(super) bytes: Counter,
}

pub struct Space {
    drives: Rc<Drives>,
    files: Rc<BackingFiles>,
    limits: Limits,
    pub(super) accounts: RefCell<BTreeMap<CopyId, Rc<Account>>>,
    pub(super) cached: Counter,
}

impl Space {
    pub(super) fn new(drives: &Rc<Drives>, files: &Rc<BackingFiles>, limits: Limits) -> Space {
        assemble!(Space { drives, files, limits; accounts, cached })
    }

    fn sum(&self, counts: impl Fn(&Account) -> bool) -> u64 {
        self.accounts.borrow().values().filter(|it| counts(it)).map(|it| it.bytes.get()).sum()
    }

    pub fn usage(&self) -> Usage {
        let [stored_bytes, replica_bytes] =
            [true, false].map(|is_led| self.sum(|it| (it.role.get() == Role::Primary) == is_led));
        Usage { stored_bytes, replica_bytes, cached_bytes: self.cached.get() }
    }

    /// What the partitions that have the same home as this one may still take here.
    pub(super) fn unused_bytes(&self, partition: Partition) -> u64 {
        let home = |partition| self.limits.placement.home(partition);
        let is_counted =
            |it: &Account| it.role.get() == Role::Primary && home(it.partition) == home(partition);
        self.pool_bytes().saturating_sub(self.sum(is_counted))
    }

    /// What copies of partitions may still take if they are to leave `spare_bytes` of the capacity.
    pub fn room_for_copies(&self, spare_bytes: u64) -> u64 {
        let unused = self.capacity_bytes().saturating_sub(self.sum(|_| true));
        unused.min(self.drives.available_bytes() + self.cached.get()).saturating_sub(spare_bytes)
    }

    /// The latest extra copy, if there is one that `bytes` more would not fit beside.
    pub fn extra_in_the_way(&self, bytes: u64) -> Option<(Partition, CopyId)> {
        let accounts = self.accounts.borrow();
        let (id, extra) =
            accounts.iter().rfind(|(_, it)| it.role.get() == Role::Extra && it.bytes.get() > 0)?;
        (self.room_for_copies(0) < bytes).then_some((extra.partition, *id))
    }

    /// The part of the pool of the name partitions that this node leads, and what is free of that.
    pub fn share_of_pool(&self) -> (u64, u64) {
        let is_led = |it: &&Rc<Account>| {
            it.role.get() == Role::Primary && self.limits.placement.has_names(it.partition)
        };
        let homes =
            Vec::from_iter(self.accounts.borrow().values().filter(is_led).map(|it| it.partition));
        let unused = homes.iter().map(|home| self.unused_bytes(*home)).sum();
        (
            self.pool_bytes() * homes.len() as u64,
            self.pool_part_of(unused, self.drives.available_bytes()),
        )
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
        self.pool_part_of(self.unused_at_home(), self.drives.available_bytes())
    }

    /// What one file can take of that, since it lies on one device.
    pub async fn pool_free_bytes_for(&self, ino: Ino) -> u64 {
        let drive = self.files.drive_for(Place::Backing, ino).await;
        self.pool_part_of(self.unused_at_home(), self.drives.all[drive].available_bytes())
    }

    fn unused_at_home(&self) -> u64 {
        self.unused_bytes(Partition(self.limits.rank.0))
    }

    fn pool_part_of(&self, unused_bytes: u64, available_bytes: u64) -> u64 {
        let yielding = self.cached.get() + self.sum(|it| it.role.get() == Role::Extra);
        let on_disk = (available_bytes + yielding) / u64::from(self.limits.copies);
        let in_capacity =
            self.capacity_bytes().saturating_sub(self.sum(|it| it.role.get() != Role::Extra));
        unused_bytes.min(on_disk).min(in_capacity)
    }

    /// The error for a lack of space. `what` follows the node's name.
    pub(super) fn full(&self, what: &str) -> Error {
        Error::new(Errno::ENOSPC, format!("node {} {what}", self.limits.rank))
    }

    /// Calls `evict` for a drive or for any, until `bytes` more fit into a file or it frees nothing.
    /// Returns whether they do, which holds until the caller next waits.
    pub(super) async fn make(
        &self,
        (place, ino): (Place, Ino),
        bytes: u64,
        evict: impl AsyncFn(Option<usize>) -> bool,
    ) -> bool {
        let (index, mut has_freed) = (self.files.drive_for(place, ino).await, true);
        loop {
            let Usage { stored_bytes, replica_bytes, cached_bytes } = self.usage();
            let (drive, total) =
                (&self.drives.all[index], stored_bytes + replica_bytes + cached_bytes);
            has_freed = match total + bytes <= self.capacity_bytes() {
                true if drive.take(bytes) => return true,
                _ if !has_freed => return false,
                true => Box::pin(evict(Some(index))).await || drive.reclaim(bytes).await,
                false => Box::pin(evict(None)).await,
            };
        }
    }
}
