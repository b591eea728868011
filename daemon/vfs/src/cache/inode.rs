//! A file, directory or link that this node holds.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::ops::Range;

use mayfly_base::{Error, Result};
use mayfly_protocol::{Attr, Ino, Kind};
use mayfly_server::api::{Inode, Name};
use mayfly_storage::blocks::BlockSet;
use tokio::sync::{Mutex, Notify, RwLock};

use super::lockers::Lockers;
use super::pins::{Mapping, Pins};
use super::writes::WriteQueue;

pub(crate) struct CachedInode {
    pub(crate) ino: Ino,
    state: RefCell<State>,
    /// Keeps this node's writes in order.
    pub(crate) flushing: Mutex<()>,
    /// Held by a commit until other nodes are refreshed. They may have to read for that, and a
    /// read waits for `flushing`.
    pub(crate) committing: Mutex<()>,
    /// Shared by fetches into the backing file; exclusive while writes or their commit are in flight.
    pub(crate) traffic: RwLock<()>,
    /// Some writes have been flushed.
    pub(crate) progress: Notify,
    /// Moves whenever a program gets the chance to open the file.
    pub(super) chances: Cell<u32>,
}

pub(crate) struct State {
    /// As last heard from its owner. Until then, an empty file that is not fresh.
    pub(crate) inode: Inode,
    pub(crate) hold: HoldState,
    pub(crate) blocks: BlockState,
    pub(crate) writes: WriteQueue,
    pub(crate) pins: Option<Box<Pins>>,
}

/// Where this node stands with the inode's owner, and why it keeps the inode.
#[derive(Default)]
pub(crate) struct HoldState {
    /// The newest registration that this node knows of, and the newest that was recalled.
    pub(super) ticket: u64,
    pub(super) recalled_ticket: u64,
    /// What was described under this registration or an older one may have been truncated since.
    pub(super) truncated_ticket: Option<u64>,
    /// The inode is current, as long as the lease from its owner lasts.
    pub(crate) fresh: bool,
    /// Its truncate sequence and mapper are current.
    pub(crate) may_write: bool,
    pub(super) unlinked: bool,
    /// The owner may not know of this hold, and would then not report a deletion.
    pub(super) forgotten: bool,
    /// Created here, and not opened since.
    pub(super) just_created: bool,
    /// Used since eviction last came by.
    pub(super) used: bool,
    /// A background task is at work on it.
    pub(crate) tended: bool,
    pub(super) names: Vec<Name>,
    /// Reasons, other than a lock in the kernel, for which the file counts as open.
    pub(super) claims: Vec<Claim>,
    pub(crate) lockers: Lockers,
}

pub(super) struct Claim {
    pub(super) lasts: Box<dyn Fn() -> bool>,
    pub(super) writes: bool,
}

/// What clients and readers may assume of the backing file.
#[derive(Default)]
pub(crate) struct BlockState {
    /// Names what the shared cache may say of it, and changes when a range stops being readable.
    pub(crate) generation: u64,
    /// Set while it has exactly this size and every byte of it.
    pub(super) complete_size: Option<u64>,
    /// All chunks before this one are wholly present.
    pub(super) complete_chunks: u64,
    /// Moves whenever bytes that are being fetched may have become old.
    pub(crate) invalidations: u64,
    /// Moves whenever the file has been truncated, or may have been.
    pub(crate) truncations: u64,
    /// Where recent reads ended, to tell sequential readers from random ones.
    pub(crate) read_ends: Vec<u64>,
}

impl State {
    /// The attributes with this node's own writes.
    pub(crate) fn attr(&self) -> Attr {
        self.writes.overlay(self.inode.attr)
    }

    /// Whether `inode` is known to have come from its owner.
    pub(crate) fn is_described(&self) -> bool {
        self.hold.ticket > 0
    }

    /// The size without the writes that are still queued: every byte below it can be fetched.
    pub(crate) fn flushed_size(&self) -> u64 {
        self.inode.attr.size.max(self.writes.flushed.map_or(0, |flushed| flushed.end))
    }

    /// Fails if a read of `range` would show that a write is lost, as old bytes or an early end.
    pub(crate) fn check_not_lost(&self, range: &Range<u64>) -> Result<()> {
        let size = self.flushed_size();
        let shows = |lost: &Range<u64>| {
            lost.start.min(size) < range.end && range.start.min(size) < lost.end
        };
        match &self.writes.error {
            Some(error) if self.writes.lost.iter().any(shows) => Err(Error::io(error)),
            _ => Ok(()),
        }
    }

    pub(crate) fn mapping(&self) -> Option<&Mapping> {
        self.pins.as_ref()?.mapping.as_ref()
    }

    pub(crate) fn mapping_mut(&mut self) -> Option<&mut Mapping> {
        self.pins.as_mut()?.mapping.as_mut()
    }

    pub(super) fn mapped_blocks(&self, chunk: u64) -> BlockSet {
        self.mapping().map(|mapping| mapping.ranges.blocks_in(chunk)).unwrap_or_default()
    }

    pub(super) fn is_pinned_in(&self, chunk: u64) -> bool {
        self.pins.as_ref().is_some_and(|pins| !pins.ranges.blocks_in(chunk).is_empty())
    }
}

impl CachedInode {
    pub(super) fn new(ino: Ino, generation: u64) -> CachedInode {
        let mut inode = Inode::new(libc::S_IFREG, 0, 0, Vec::new());
        inode.attr.ino = ino;
        let (hold, writes, flushing, committing, traffic, progress, chances) = Default::default();
        let state = State {
            inode,
            hold,
            blocks: BlockState { generation, ..BlockState::default() },
            writes,
            pins: None,
        };
        CachedInode {
            ino,
            state: RefCell::new(state),
            flushing,
            committing,
            traffic,
            progress,
            chances,
        }
    }

    pub(crate) fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub(crate) fn state_mut(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    pub(crate) fn attr(&self) -> Attr {
        self.state().attr()
    }

    pub(crate) fn may_be_file(&self) -> bool {
        self.state.try_borrow().ok().is_none_or(|state| state.inode.attr.kind() == Kind::File)
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.state().pins.is_some()
    }

    pub(crate) fn is_mapper(&self) -> bool {
        self.state().mapping().is_some()
    }

    pub(super) fn note_chance(&self) {
        self.chances.update(|count| count.wrapping_add(1));
    }

    /// Counts the file as open, maybe for writing, for as long as `lasts` says so.
    pub(crate) fn claim(&self, writes: bool, lasts: impl Fn() -> bool + 'static) {
        self.note_chance();
        let claims = &mut self.state_mut().hold.claims;
        claims.retain(|claim| (claim.lasts)());
        claims.reserve_exact(1);
        claims.push(Claim { lasts: Box::new(lasts), writes });
    }
}
