//! Records, their keys, and batches of changes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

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

    pub(super) fn all(section: Section) -> RangeInclusive<Key> {
        Key { section, table: 0, major: 0, minor: 0 }..=Key {
            section,
            table: u8::MAX,
            major: u64::MAX,
            minor: u64::MAX,
        }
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

    pub(super) fn table_bit(self) -> u64 {
        1 << (self.table % 64)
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
