//! Leads: the inodes that directory entries lead to, in a hash table.
//!
//! Among a million records a search of the database takes a dozen cache misses, and a lookup needs
//! two searches. A lead spares it the first. It lasts until its entry's record changes.

use std::cell::RefCell;

use mayfly_protocol::Ino;
use rustc_hash::FxHashMap;

use super::{Key, Table};

/// A lead takes 30 to 60 bytes, so they get about a twentieth of the memory.
const MEMORY_BYTES_PER_LEAD: u64 = 768;

pub(crate) struct Leads {
    by_entry: RefCell<FxHashMap<(Ino, u64), Ino>>,
    count_max: usize,
}

impl Leads {
    pub(super) fn new(memory_bytes: u64) -> Leads {
        let count_max = (memory_bytes / MEMORY_BYTES_PER_LEAD) as usize;
        Leads { by_entry: RefCell::default(), count_max }
    }

    /// An inode that the record under a directory and a name's hash has an entry for.
    pub(crate) fn get(&self, entry: (Ino, u64)) -> Option<Ino> {
        self.by_entry.borrow().get(&entry).copied()
    }

    /// Notes what the record says now, if there is room.
    pub(crate) fn note(&self, entry: (Ino, u64), ino: Ino) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Batch, Side, Store};

    #[test]
    fn a_lead_ends_with_any_change_of_its_record_and_so_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 2 * MEMORY_BYTES_PER_LEAD).unwrap();
        let note = |hash| store.leads.note((Ino::ROOT, hash), Ino(100 + hash));
        let leads = || [0, 1, 2].map(|hash| store.leads.get((Ino::ROOT, hash)).map(|ino| ino.0));
        let change = |table, side, hash, value| {
            store.commit(Batch(vec![(Key::new(table, side, Ino::ROOT.0, hash), value)])).unwrap()
        };
        (0..3).for_each(note);
        change(Table::Entry, Side::Mirror, 0, None);
        change(Table::Inode, Side::Own, 0, None);
        assert_eq!(leads(), [Some(100), Some(101), None]);
        change(Table::Entry, Side::Own, 0, None);
        change(Table::Entry, Side::Own, 1, Some(vec![1]));
        note(2);
        assert_eq!(leads(), [None, None, Some(102)]);
    }
}
