//! The pager: has the home's device read records from the database, and keeps them in memory.
//!
//! Whoever reads a record of a table that [grows](super::Table::GROWING) first pages it in, and gets a
//! [`Resident`]. While that lives, the record can be read with no wait, so a step that reads and
//! changes several is still one step. Debug builds check that every read has one.
//!
//! When its memory is full, and after each checkpoint, the pager keeps only what is resident.

use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::{Excerpt, Passage};
use slab::Slab;

use super::record::{Key, Overlay};

pub(super) struct Pager {
    /// Of the database as of the last checkpoint.
    excerpt: RefCell<Excerpt<Key>>,
    paged_bytes: Cell<usize>,
    paged_bytes_max: usize,
    residents: RefCell<Slab<Vec<Range<Key>>>>,
}

/// Keeps some ranges of keys in memory.
#[derive(Default)]
#[must_use]
pub struct Resident(Option<(Rc<Pager>, usize)>);

impl Drop for Resident {
    fn drop(&mut self) {
        if let Some((pager, slot)) = &self.0 {
            pager.residents.borrow_mut().remove(*slot);
        }
    }
}

impl Resident {
    pub(super) fn ranges(&self) -> Ref<'_, [Range<Key>]> {
        let (pager, slot) = self.0.as_ref().expect("the pager has made it");
        Ref::map(pager.residents.borrow(), |all| &all[*slot][..])
    }
}

impl Pager {
    pub(super) fn new(outline: &Excerpt<Key>, paged_bytes_max: usize) -> Rc<Pager> {
        let (excerpt, (paged_bytes, residents)) = (outline.clone().into(), Default::default());
        Rc::new(Pager { excerpt, paged_bytes, paged_bytes_max, residents })
    }

    pub(super) fn excerpt(&self) -> Ref<'_, Excerpt<Key>> {
        self.excerpt.borrow()
    }

    /// Keeps what is known of the ranges, now or later.
    pub(super) fn keep(self: &Rc<Self>, ranges: Vec<Range<Key>>) -> Resident {
        Resident(Some((self.clone(), self.residents.borrow_mut().insert(ranges))))
    }

    pub(super) fn is_kept(&self, keys: &Range<Key>) -> bool {
        let covers = |it: &Range<Key>| it.start <= keys.start && keys.end <= it.end;
        self.residents.borrow().iter().rev().any(|(_, ranges)| ranges.iter().any(covers))
    }

    pub(super) fn is_full(&self) -> bool {
        self.paged_bytes.get() > self.paged_bytes_max
    }

    pub(super) fn add(self: &Rc<Self>, passages: Vec<Passage<Key>>) -> Resident {
        let resident = self.keep(passages.iter().map(|it| it.keys.clone()).collect());
        for passage in passages {
            self.paged_bytes.update(|bytes| bytes + passage.memory_bytes());
            self.excerpt.borrow_mut().add(passage);
        }
        resident
    }

    /// Begins again from a database's outline. `written` is what that has gained since the last time.
    /// Returns what is no longer needed.
    pub(super) fn clear(&self, outline: &Excerpt<Key>, written: &Overlay) -> Excerpt<Key> {
        let (old, residents) = (self.excerpt.replace(outline.clone()), self.residents.borrow());
        let mut excerpt = self.excerpt.borrow_mut();
        for keys in residents.iter().flat_map(|(_, ranges)| ranges).filter(|it| !it.is_empty()) {
            excerpt.copy_from(&old, keys);
            for (key, latest) in written.range(keys.clone()) {
                let records = Vec::from_iter(latest.bytes.as_deref().map(|it| (*key, it.into())));
                excerpt.add(Passage { keys: key.alone(), records });
            }
        }
        self.paged_bytes.set(0);
        old
    }
}
