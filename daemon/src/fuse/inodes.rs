//! The inodes that the kernel knows of. Its own cache bounds their number.
//!
//! Each reply that names an inode counts as a lookup, before it is sent. An inode is here until
//! the kernel has forgotten as many.

use std::cell::RefCell;
use std::collections::hash_map::Entry;

use mayfly_protocol::{Attr, Ino};
use rustc_hash::FxHashMap;

use super::pages::Pages;

#[derive(Default)]
pub(super) struct Inodes(RefCell<FxHashMap<Ino, Known>>);

pub(super) struct Known {
    lookups: u64,
    /// As the kernel last heard them.
    pub(super) attr: Attr,
    pub(super) pages: Pages,
}

impl Inodes {
    /// Counts a reply that names an inode.
    pub(super) fn introduce(&self, attr: Attr) -> Attr {
        let mut inodes = self.0.borrow_mut();
        let new = Known { lookups: 0, attr, pages: Pages::default() };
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
