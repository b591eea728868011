//! The dentry cache: the inodes that directory entries lead to, in a hash table.
//!
//! Among a million records a search of the database takes a dozen cache misses, and a lookup needs
//! two searches. A dentry spares it the first. It lasts until its entry's record changes.

use std::cell::RefCell;

use mayfly_protocol::Ino;
use rustc_hash::FxHashMap;

use super::record::{Key, Table};

/// A dentry takes 30 to 60 bytes, so they get about a twentieth of the memory.
pub(super) const MEMORY_BYTES_PER_DENTRY: u64 = 768;

pub struct Dentries {
    by_entry: RefCell<FxHashMap<(Ino, u64), Ino>>,
    count_max: usize,
}

impl Dentries {
    pub(super) fn new(memory_bytes: u64) -> Dentries {
        let count_max = (memory_bytes / MEMORY_BYTES_PER_DENTRY) as usize;
        Dentries { by_entry: RefCell::default(), count_max }
    }

    /// An inode that the record under a directory and a name's hash has an entry for.
    pub fn get(&self, entry: (Ino, u64)) -> Option<Ino> {
        self.by_entry.borrow().get(&entry).copied()
    }

    /// Notes what the record says now, if there is space.
    pub fn note(&self, entry: (Ino, u64), ino: Ino) {
        let mut by_entry = self.by_entry.borrow_mut();
        if by_entry.len() < self.count_max {
            by_entry.insert(entry, ino);
        }
    }

    pub(super) fn outdate(&self, key: Key) {
        if key.is_in(Table::Entry) {
            self.by_entry.borrow_mut().remove(&(Ino(key.major), key.minor));
        }
    }
}
