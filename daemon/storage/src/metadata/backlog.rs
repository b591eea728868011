//! The backlog: the keys and blocks that have changed since the replica last got them.
//!
//! It is journalled in the batch that changes them, so a kill loses none.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use mayfly_base::Background;
use rkyv::{Archive, Deserialize, Serialize};

use super::record::{Batch, Key, Record, Table};
use crate::blocks::BlockSet;

/// A larger batch makes several items, so that a message to the replica can end after any.
const KEYS_PER_ITEM: usize = 256;

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct Item {
    keys: Vec<Key>,
    blocks: BlockSet,
}

impl Record for Item {
    const TABLE: Table = Table::Backlog;
}

#[derive(Default)]
pub struct Backlog {
    /// Woken for each new item. `None` if there is no replica.
    sender: Option<Background>,
    queue: RefCell<VecDeque<(u64, Item)>>,
    last_serial: Cell<u64>,
}

impl Backlog {
    pub(super) fn new(sender: Option<Background>) -> Backlog {
        Backlog { sender, ..Backlog::default() }
    }

    /// The items that `batch` adds, with their serial numbers.
    pub(super) fn items_of(&self, batch: &Batch) -> Vec<(u64, Item)> {
        if self.sender.is_none() {
            return Vec::new();
        }
        let keys = batch.changes.iter().map(|(key, _)| *key).filter(|key| key.is_replicated());
        let item = |keys: &[Key]| Item { keys: keys.to_vec(), blocks: batch.blocks };
        (self.last_serial() + 1..)
            .zip(Vec::from_iter(keys).chunks(KEYS_PER_ITEM).map(item))
            .collect()
    }

    pub(super) fn push(&self, serial: u64, item: Item) {
        self.last_serial.set(serial);
        self.queue.borrow_mut().push_back((serial, item));
        self.sender.as_ref().inspect(|sender| sender.wake());
    }

    /// The batch that forgets the first `count` items.
    pub(super) fn deletion(&self, count: usize) -> Batch {
        let delete = |batch: Batch, (serial, _): &(u64, Item)| batch.delete::<Item>(*serial, 0);
        self.queue.borrow().iter().take(count).fold(Batch::default(), delete)
    }

    pub(super) fn pop(&self, count: usize) {
        self.queue.borrow_mut().drain(..count);
    }

    /// Moves with every change that needs a second copy.
    pub fn last_serial(&self) -> u64 {
        self.last_serial.get()
    }

    /// That of the oldest change which the replica lacks.
    pub fn first_serial(&self) -> Option<u64> {
        self.queue.borrow().front().map(|(serial, _)| *serial)
    }

    /// Offers `take` the items after the first `skipped`, oldest first, until it declines one.
    /// Returns how many it took.
    pub fn take_while(
        &self,
        skipped: usize,
        mut take: impl FnMut(&[Key], BlockSet) -> bool,
    ) -> usize {
        let queue = self.queue.borrow();
        queue.range(skipped..).take_while(|(_, item)| take(&item.keys, item.blocks)).count()
    }
}
