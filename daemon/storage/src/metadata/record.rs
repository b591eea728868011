//! Records, their keys, and batches of changes.

use std::collections::BTreeMap;
use std::ops::Range;

use mayfly_base::Wire;
use rkyv::{Archive, Deserialize, Serialize};

use crate::blocks::BlockSet;

/// The kinds of record.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Entry,
    Inode,
    Member,
    Xattrs,
    Chunk,
    Identity,
    ReservedIds,
    Shard,
    Intent,
    Orphan,
    Locks,
    Uncommitted,
    Pins,
    Fence,
    WriteInFlight,
    Backlog,
    DatasetItem,
    DatasetPage,
    DatasetChunk,
    DatasetDigest,
    SavedReply,
    Settled,
    Copy,
    Swept,
    Map,
    FirstStore,
    Votes,
    Outwaited,
    Ledger,
    Failure,
    List,
}

impl Table {
    /// Those of a partition that its followers get. The first two have to do with file data.
    pub const REPLICATED: [Table; 14] = [
        Table::Chunk,
        Table::Fence,
        Table::Entry,
        Table::Inode,
        Table::Member,
        Table::Xattrs,
        Table::ReservedIds,
        Table::Shard,
        Table::Intent,
        Table::Orphan,
        Table::Locks,
        Table::SavedReply,
        Table::Settled,
        Table::Ledger,
    ];

    /// Those that grow with the files, and are paged in. The others grow only with the nodes and
    /// with what is under way, and are always in memory.
    pub const GROWING: [Table; 14] = [
        Table::Entry,
        Table::Inode,
        Table::Member,
        Table::Xattrs,
        Table::Chunk,
        Table::Shard,
        Table::Locks,
        Table::Fence,
        Table::DatasetItem,
        Table::DatasetPage,
        Table::DatasetChunk,
        Table::DatasetDigest,
        Table::Settled,
        Table::Ledger,
    ];

    /// The key of one record.
    pub fn at(self, major: u64, minor: u64) -> Range<Key> {
        Key::new(self, major, minor).alone()
    }

    pub fn between(self, major: u64, minors: Range<u64>) -> Range<Key> {
        Key::new(self, major, minors.start)..Key::new(self, major, minors.end)
    }

    /// The keys under `major`, from `first_minor` on.
    pub fn under(self, major: u64, first_minor: u64) -> Range<Key> {
        Key::new(self, major, first_minor)..Key::new(self, major, u64::MAX).next()
    }

    pub fn starting_at(self, (major, minor): Position) -> Range<Key> {
        let first = Key::new(self, major, minor);
        first..first.whole_table().end
    }
}

/// A part of the store: the node's own records, or those of one copy of a partition.
pub(super) type Section = u32;

/// A record's place in its table: the major and minor number of its key.
pub type Position = (u64, u64);

/// Some items, and where the next page starts if there may be one.
pub type Page<T> = (Vec<T>, Option<Position>);

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Only the engine sees any but the first.
    pub(super) section: Section,
    table: u8,
    pub major: u64,
    pub minor: u64,
}

impl Key {
    pub(super) const BYTES: usize = 21;

    pub fn new(table: Table, major: u64, minor: u64) -> Key {
        Key { section: 0, table: table as u8, major, minor }
    }

    pub(super) fn within(self, section: Section) -> Key {
        Key { section, ..self }
    }

    /// No record has its table.
    pub(super) const END: Key = Key { section: Section::MAX, table: u8::MAX, major: 0, minor: 0 };

    pub(super) fn all(section: Section) -> Range<Key> {
        Key { table: 0, section, ..Key::END }..Key { section, ..Key::END }
    }

    pub(super) fn whole_table(self) -> Range<Key> {
        let first = Key { major: 0, minor: 0, ..self };
        first..Key { table: self.table.saturating_add(1), ..first }
    }

    pub fn next(self) -> Key {
        match (self.major, self.minor) {
            (u64::MAX, u64::MAX) => self.whole_table().end,
            (major, u64::MAX) => Key { major: major + 1, minor: 0, ..self },
            (_, minor) => Key { minor: minor + 1, ..self },
        }
    }

    pub fn alone(self) -> Range<Key> {
        self..self.next()
    }

    pub(super) fn is_paged(self) -> bool {
        Table::GROWING.into_iter().any(|table| self.is_in(table))
    }

    pub fn is_in(self, table: Table) -> bool {
        self.table == table as u8
    }

    pub fn following(self) -> Position {
        self.minor.checked_add(1).map_or((self.major + 1, 0), |minor| (self.major, minor))
    }

    pub(super) fn is_replicated(self) -> bool {
        Table::REPLICATED.into_iter().any(|table| self.is_in(table))
    }

    pub(super) fn to_bytes(self) -> [u8; Key::BYTES] {
        let mut bytes = [self.table; Key::BYTES];
        bytes[..4].copy_from_slice(&self.section.to_be_bytes());
        bytes[5..].copy_from_slice(
            &(u128::from(self.major) << 64 | u128::from(self.minor)).to_be_bytes(),
        );
        bytes
    }

    pub(super) fn from_bytes([a, b, c, d, table, rest @ ..]: [u8; Key::BYTES]) -> Key {
        let rest = u128::from_be_bytes(rest);
        Key {
            section: Section::from_be_bytes([a, b, c, d]),
            table,
            major: (rest >> 64) as u64,
            minor: rest as u64,
        }
    }
}

/// A value that the store keeps, under two numbers of its own choosing.
pub trait Record: Wire {
    const TABLE: Table;
}

/// A record's new bytes, or `None` to delete it.
pub type Change = (Key, Option<Vec<u8>>);

/// The latest change of each key since a checkpoint.
pub(super) type Overlay = BTreeMap<Key, Latest>;

#[derive(Clone)]
pub(super) struct Latest {
    /// As [`JournalProgress`](mayfly_base::JournalProgress) has numbered it.
    pub(super) batch: u64,
    pub(super) bytes: Option<Box<[u8]>>,
}

/// Changes that take effect together.
#[derive(Default)]
pub struct Batch {
    pub changes: Vec<Change>,
    /// The blocks that a replica needs with each changed chunk.
    pub blocks: BlockSet,
    /// A successor of the primary would make these changes again by itself, so no reply waits for them.
    pub is_redone: bool,
}

impl Batch {
    pub fn of(changes: Vec<Change>) -> Batch {
        Batch { changes, ..Batch::default() }
    }

    pub fn put<R: Record>(self, major: u64, minor: u64, record: &R) -> Batch {
        self.set(major, minor, Some(record))
    }

    pub fn delete<R: Record>(self, major: u64, minor: u64) -> Batch {
        self.set::<R>(major, minor, None)
    }

    pub fn set<R: Record>(mut self, major: u64, minor: u64, record: Option<&R>) -> Batch {
        self.changes.push((Key::new(R::TABLE, major, minor), record.map(R::encode)));
        self
    }
}
