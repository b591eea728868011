//! The inodes that the kernel knows of. Its own cache bounds their number.
//!
//! Each reply that names an inode counts as a lookup, before it is sent. An inode is here until
//! the kernel has forgotten as many.

use std::cell::RefCell;
use std::collections::hash_map::Entry;

use mayfly_protocol::{Attr, Ino};
use rustc_hash::FxHashMap;

use super::bases::Bases;

#[derive(Default)]
pub(super) struct Inodes(RefCell<FxHashMap<Ino, Known>>);

pub(super) struct Known {
    lookups: u64,
    /// As the kernel last heard them.
    pub(super) attr: Attr,
    pub(super) pages: FilePages,
}

/// What is known of one file's pages.
#[derive(Default)]
pub(super) struct FilePages {
    pub(super) content: Content,
    /// The descriptions that are open for reading, and those of them that can write too.
    pub(super) readers: u32,
    pub(super) mappers: u32,
    /// The file's place in the list of those that are open for reading.
    pub(super) listed: Option<u64>,
    pub(super) bases: Bases,
    pub(super) writing_back: u32,
    /// Invalidations that are under way.
    pub(super) emptying: u32,
    /// A request has a page locked and waits for other nodes, which may be waiting for this one.
    pub(super) stuck: bool,
}

#[derive(Default, PartialEq)]
pub(super) enum Content {
    #[default]
    Nothing,
    Current,
    Outdated,
}

impl Inodes {
    /// Counts a reply that names an inode.
    pub(super) fn introduce(&self, attr: Attr) -> Attr {
        let mut inodes = self.0.borrow_mut();
        let new = Known { lookups: 0, attr, pages: FilePages::default() };
        let known = inodes.entry(attr.ino).or_insert(new);
        known.lookups += 1;
        known.attr = attr;
        attr
    }

    /// Notes a reply that only describes one.
    pub(super) fn describe(&self, attr: Attr) -> Attr {
        self.with(attr.ino, |known| known.attr = attr);
        attr
    }

    /// Notes that the kernel knows a file to have at least this size.
    pub(super) fn grow(&self, ino: Ino, size: u64) {
        self.with(ino, |known| known.attr.size = known.attr.size.max(size));
    }

    pub(super) fn with<T>(&self, ino: Ino, visit: impl FnOnce(&mut Known) -> T) -> Option<T> {
        self.0.borrow_mut().get_mut(&ino).map(visit)
    }

    pub(super) fn forget(&self, ino: Ino, lookups: u64) {
        if let Entry::Occupied(mut known) = self.0.borrow_mut().entry(ino) {
            known.get_mut().lookups = known.get().lookups.saturating_sub(lookups);
            if known.get().lookups == 0 {
                known.remove();
            }
        }
    }
}
