//! The backlog: the keys and blocks of a partition that have changed since its followers got them.
//!
//! It is journalled in the batch that changes them, so a kill loses none. It has two queues: the
//! followers get all waiting records in one step, and chunks as they come.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use mayfly_base::Background;
use rkyv::{Archive, Deserialize, Serialize};

use super::record::{Batch, Key, Record, Table};
use crate::blocks::BlockSet;

/// A batch with more chunks makes several items, so that a message can end after any.
pub const CHUNKS_PER_ITEM: usize = 256;

#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Item {
    /// The chunks among records are those that their batch has deleted.
    pub keys: Vec<Key>,
    pub blocks: BlockSet,
}

impl Record for Item {
    const TABLE: Table = Table::Backlog;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    Records,
    Chunks,
}

#[derive(Default)]
pub struct Backlog {
    /// Woken for each new item. `None` while there is no follower.
    sender: RefCell<Option<Background>>,
    /// By [`Queue`] and serial number.
    queues: [RefCell<BTreeMap<u64, Item>>; 2],
    last_serial: Cell<u64>,
    needed_serial: Cell<u64>,
    record_bytes: Cell<usize>,
}

impl Backlog {
    /// Changes are noted only while there is a sender.
    pub fn set_sender(&self, sender: Option<Background>) {
        self.sender.replace(sender);
    }

    /// The items that `batch` adds, with their serial numbers.
    pub(super) fn items_of(&self, batch: &Batch) -> Vec<(u64, Item)> {
        if self.sender.borrow().is_none() {
            return Vec::new();
        }
        let changes = batch.changes.iter().filter(|(key, _)| key.is_replicated());
        let bytes = changes
            .clone()
            .filter(|(key, _)| !key.is_in(Table::Chunk))
            .flat_map(|(_, value)| value);
        self.record_bytes.update(|known| known + bytes.map(Vec::len).sum::<usize>());
        let (mut chunks, mut records): (Vec<Key>, Vec<Key>) =
            changes.map(|(key, _)| *key).partition(|key| key.is_in(Table::Chunk));
        if !records.is_empty() && chunks.len() <= CHUNKS_PER_ITEM {
            records.append(&mut chunks);
        }
        let parts = [&records[..]].into_iter().chain(chunks.chunks(CHUNKS_PER_ITEM));
        let item = |keys: &[Key]| Item { keys: keys.to_vec(), blocks: batch.blocks };
        (self.last_serial() + 1..).zip(parts.filter(|keys| !keys.is_empty()).map(item)).collect()
    }

    pub(super) fn push(&self, serial: u64, item: Item, is_redone: bool) {
        let is_chunk = item.keys.first().is_some_and(|key| key.is_in(Table::Chunk));
        let queue = if is_chunk { Queue::Chunks } else { Queue::Records };
        self.last_serial.set(serial);
        self.queues[queue as usize].borrow_mut().insert(serial, item);
        if !is_redone {
            self.needed_serial.set(serial);
            self.sender.borrow().as_ref().inspect(|sender| sender.wake());
        }
    }

    pub(super) fn remove(&self, serials: &[u64]) {
        for (queue, serial) in
            self.queues.iter().flat_map(|queue| serials.iter().map(move |it| (queue, it)))
        {
            queue.borrow_mut().remove(serial);
        }
    }

    /// Moves with every change that needs a second copy.
    pub fn last_serial(&self) -> u64 {
        self.last_serial.get()
    }

    /// That of the latest change which a successor would not make again by itself.
    pub fn needed_serial(&self) -> u64 {
        self.needed_serial.get()
    }

    /// Whether the followers lack any item up to this one.
    pub fn lacks(&self, queue: Queue, serial: u64) -> bool {
        self.queues[queue as usize]
            .borrow()
            .first_key_value()
            .is_some_and(|(first, _)| *first <= serial)
    }

    /// What the records that have been noted since they were last taken come to, at most.
    pub fn record_bytes(&self) -> usize {
        self.record_bytes.get()
    }

    /// Offers `take` the items that follow a serial number, in order, until it declines one. Returns
    /// those that it took.
    pub fn take_while(
        &self,
        queue: Queue,
        after: u64,
        mut take: impl FnMut(&Item) -> bool,
    ) -> Vec<u64> {
        self.record_bytes.update(|bytes| if queue == Queue::Records { 0 } else { bytes });
        let items = self.queues[queue as usize].borrow();
        items
            .range(after + 1..)
            .take_while(|(_, item)| take(item))
            .map(|(serial, _)| *serial)
            .collect()
    }
}
