//! Records, their keys, and batches of changes.

use std::collections::BTreeMap;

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
}

impl Table {
    /// Those that have a second copy, if the instance has.
    pub const REPLICATED: [Table; 6] =
        [Table::Entry, Table::Inode, Table::Member, Table::Xattrs, Table::Chunk, Table::Settled];
}

/// Whose records or bytes: this daemon's own, or those that it keeps as another's replica.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Own,
    Replica,
}

/// A record's place in its table: the major and minor number of its key.
pub type Position = (u64, u64);

/// Some items, and where the next page starts if there may be one.
pub type Page<T> = (Vec<T>, Option<Position>);

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    table: u8,
    pub major: u64,
    pub minor: u64,
}

impl Key {
    pub(super) const BYTES: usize = 17;
    const REPLICA: u8 = 0x80;

    pub fn new(table: Table, side: Side, major: u64, minor: u64) -> Key {
        Key { table: table as u8, major, minor }.on(side)
    }

    pub fn on(self, side: Side) -> Key {
        let table = self.table & !Key::REPLICA;
        Key { table: if side == Side::Replica { table | Key::REPLICA } else { table }, ..self }
    }

    /// Whether this is one of the daemon's own records in `table`.
    pub fn is_in(self, table: Table) -> bool {
        self.table == table as u8
    }

    pub fn following(self) -> Position {
        self.minor.checked_add(1).map_or((self.major + 1, 0), |minor| (self.major, minor))
    }

    pub(super) fn is_replicated(self) -> bool {
        Table::REPLICATED.into_iter().any(|table| self.is_in(table))
    }

    /// The same for both sides.
    pub(super) fn table_bit(self) -> u64 {
        1 << (self.table % 64)
    }

    pub(super) fn to_bytes(self) -> [u8; Key::BYTES] {
        let mut bytes = [self.table; Key::BYTES];
        bytes[1..].copy_from_slice(
            &(u128::from(self.major) << 64 | u128::from(self.minor)).to_be_bytes(),
        );
        bytes
    }

    pub(super) fn from_bytes([table, rest @ ..]: [u8; Key::BYTES]) -> Key {
        let rest = u128::from_be_bytes(rest);
        Key { table, major: (rest >> 64) as u64, minor: rest as u64 }
    }
}

/// A value that the store keeps, under two numbers of its own choosing.
pub trait Record: Wire {
    const TABLE: Table;
}

/// A record's new bytes, or `None` to delete it.
pub type Change = (Key, Option<Vec<u8>>);

/// The latest change of each key since a checkpoint.
pub(super) type Overlay = BTreeMap<Key, Option<Box<[u8]>>>;

/// Changes that take effect together.
#[derive(Default)]
pub struct Batch {
    pub changes: Vec<Change>,
    /// The blocks that a replica needs with each changed chunk.
    pub blocks: BlockSet,
}

impl Batch {
    pub fn of(changes: Vec<Change>) -> Batch {
        Batch { changes, ..Batch::default() }
    }

    pub fn put<R: Record>(self, major: u64, minor: u64, record: &R) -> Batch {
        self.set(Side::Own, major, minor, Some(record))
    }

    pub fn delete<R: Record>(self, major: u64, minor: u64) -> Batch {
        self.set::<R>(Side::Own, major, minor, None)
    }

    pub fn set<R: Record>(
        mut self,
        side: Side,
        major: u64,
        minor: u64,
        record: Option<&R>,
    ) -> Batch {
        self.changes.push((Key::new(R::TABLE, side, major, minor), record.map(R::encode)));
        self
    }
}
