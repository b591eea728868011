//! The store: this daemon's records, ordered by key, changed in atomic batches.
//!
//! A batch is appended to the journal, which survives a kill, and then served from an overlay in
//! memory. A full overlay is frozen, and a thread drains it into redb, off the reply path; its
//! journal is deleted after that commit. So at most two overlays and two journals exist.

mod database;
mod journal;
mod leads;
mod pace;
mod receipts;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use rkyv::{Archive, Deserialize, Serialize};

use self::database::Database;
use self::journal::Journal;
use self::leads::Leads;
pub(crate) use self::receipts::Op;
use crate::error::{Error, Result};
use crate::wire::Wire;

/// The kinds of record. Those up to [`Table::Chunk`] have a second copy, if the instance has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Entry,
    Inode,
    Member,
    Xattrs,
    Chunk,
    Identity,
    Share,
    Intent,
    Orphan,
    Locks,
    Uncommitted,
    Pins,
    Fence,
    LastWrite,
    Unmirrored,
    DatasetItem,
    DatasetPage,
    DatasetChunk,
    DatasetDigest,
    Receipt,
}

/// Whose records or bytes: this daemon's own, or the second copy of its neighbour's.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Own,
    Mirror,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    table: u8,
    pub(crate) major: u64,
    pub(crate) minor: u64,
}

impl Key {
    const BYTES: usize = 17;
    const MIRROR: u8 = 0x80;

    pub(crate) fn new(table: Table, side: Side, major: u64, minor: u64) -> Key {
        Key { table: table as u8, major, minor }.on(side)
    }

    pub(crate) fn on(self, side: Side) -> Key {
        let table = self.table & !Key::MIRROR;
        Key { table: if side == Side::Mirror { table | Key::MIRROR } else { table }, ..self }
    }

    /// Whether this is one of the daemon's own records in `table`.
    pub(crate) fn is_in(self, table: Table) -> bool {
        self.table == table as u8
    }

    pub(crate) fn is_mirrored(self) -> bool {
        self.table <= Table::Chunk as u8
    }

    fn table_bit(self) -> u64 {
        1 << (self.table % 64)
    }

    fn to_bytes(self) -> [u8; Key::BYTES] {
        let mut bytes = [self.table; Key::BYTES];
        bytes[1..].copy_from_slice(
            &(u128::from(self.major) << 64 | u128::from(self.minor)).to_be_bytes(),
        );
        bytes
    }

    fn from_bytes([table, rest @ ..]: [u8; Key::BYTES]) -> Key {
        let rest = u128::from_be_bytes(rest);
        Key { table, major: (rest >> 64) as u64, minor: rest as u64 }
    }
}

/// A value that the store keeps, under two numbers of its own choosing.
pub(crate) trait Record: Wire {
    const TABLE: Table;
}

/// Names a link or an intent in the whole instance.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct OpId(pub(crate) u64, pub(crate) u64);

/// A record's new bytes, or `None` to delete it.
pub(crate) type Change = (Key, Option<Vec<u8>>);

/// Changes that take effect together.
#[derive(Default)]
pub(crate) struct Batch(pub(crate) Vec<Change>);

impl Batch {
    pub(crate) fn put<R: Record>(self, major: u64, minor: u64, record: &R) -> Batch {
        self.set(Side::Own, major, minor, Some(record))
    }

    pub(crate) fn delete<R: Record>(self, major: u64, minor: u64) -> Batch {
        self.set::<R>(Side::Own, major, minor, None)
    }

    pub(crate) fn set<R: Record>(
        mut self,
        side: Side,
        major: u64,
        minor: u64,
        record: Option<&R>,
    ) -> Batch {
        self.0.push((Key::new(R::TABLE, side, major, minor), record.map(R::encode)));
        self
    }
}

type Overlay = BTreeMap<Key, Option<Box<[u8]>>>;

struct Frozen {
    overlay: Arc<Overlay>,
    /// `None` after a failed drain, which is tried again.
    drain: Option<JoinHandle<Result<()>>>,
}

pub(crate) struct Store {
    pub(crate) leads: Leads,
    folder: PathBuf,
    journal_bytes_max: u64,
    journal: RefCell<Journal>,
    overlay: RefCell<Overlay>,
    frozen: RefCell<Option<Frozen>>,
    database: RefCell<Database>,
    /// A record that the next batch deletes.
    spent: Cell<Option<Key>>,
    /// A bit for each table that may have records. Many stay empty, and are asked all the time.
    used_tables: Cell<u64>,
}

impl Store {
    /// Opens or creates the store in `folder`, keeping to about `memory_bytes`.
    pub(crate) fn open(folder: &Path, memory_bytes: u64) -> Result<Store> {
        let database = Database::open(folder, (memory_bytes / 2) as usize)?;
        let (journal, changes) = Journal::open(folder)?;
        let store = Store {
            leads: Leads::new(memory_bytes),
            folder: folder.to_owned(),
            journal_bytes_max: (memory_bytes / 32).min(32 << 20),
            journal: RefCell::new(journal),
            overlay: RefCell::default(),
            frozen: RefCell::default(),
            used_tables: Cell::new(if database.exists() { u64::MAX } else { 0 }),
            database: RefCell::new(database),
            spent: Cell::new(None),
        };
        changes.into_iter().for_each(|batch| store.apply(batch));
        Ok(store)
    }

    /// Whether a daemon has kept its records in `folder`.
    pub(crate) fn exists(folder: &Path) -> bool {
        journal::generations(folder).is_ok_and(|found| !found.is_empty())
    }

    pub(crate) fn get<R: Record>(&self, side: Side, major: u64, minor: u64) -> Result<Option<R>> {
        self.read(Key::new(R::TABLE, side, major, minor), R::decode)?.transpose()
    }

    pub(crate) fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        if self.used_tables.get() & key.table_bit() == 0 {
            return Ok(None);
        }
        let (overlay, frozen) = (self.overlay.borrow(), self.frozen.borrow());
        match overlay.get(&key).or_else(|| frozen.as_ref()?.overlay.get(&key)) {
            Some(bytes) => Ok(bytes.as_deref().map(read)),
            None => self.database.borrow().read(key, read),
        }
    }

    /// Up to `limit` records under `major`, from `first_minor` on, each with its minor number.
    pub(crate) fn scan<R: Record>(
        &self,
        side: Side,
        major: u64,
        first_minor: u64,
        limit: usize,
    ) -> Result<Vec<(u64, R)>> {
        let keys = Key::new(R::TABLE, side, major, first_minor)
            ..=Key::new(R::TABLE, side, major, u64::MAX);
        let mut found = Vec::new();
        self.visit_keys(keys, |key, bytes| {
            found.push((key.minor, R::decode(bytes)?));
            Ok(found.len() < limit)
        })?;
        Ok(found)
    }

    /// Visits the records of a table from `(major, minor)` on, while `visit` returns true.
    pub(crate) fn visit<R: Record>(
        &self,
        side: Side,
        (major, minor): (u64, u64),
        mut visit: impl FnMut(Key, R) -> bool,
    ) -> Result<()> {
        let keys =
            Key::new(R::TABLE, side, major, minor)..=Key::new(R::TABLE, side, u64::MAX, u64::MAX);
        self.visit_keys(keys, |key, bytes| Ok(visit(key, R::decode(bytes)?)))
    }

    /// Every record of a table that stays small.
    pub(crate) fn all<R: Record>(&self) -> Result<Vec<(Key, R)>> {
        let mut found = Vec::new();
        self.visit(Side::Own, (0, 0), |key, record| {
            found.push((key, record));
            true
        })?;
        Ok(found)
    }

    /// A hash of each of the first `limit` records among `keys`.
    pub(crate) fn fingerprints(
        &self,
        keys: RangeInclusive<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, u64)>> {
        let mut found = Vec::new();
        self.visit_keys(keys, |key, bytes| {
            found.push((key, xxhash_rust::xxh3::xxh3_64(bytes)));
            Ok(found.len() < limit)
        })?;
        Ok(found)
    }

    /// Adds to `batch` the deletion of the daemon's own records under `major`.
    pub(crate) fn delete_under(&self, mut batch: Batch, table: Table, major: u64) -> Result<Batch> {
        let keys =
            Key::new(table, Side::Own, major, 0)..=Key::new(table, Side::Own, major, u64::MAX);
        self.visit_keys(keys, |key, _| {
            batch.0.push((key, None));
            Ok(true)
        })?;
        Ok(batch)
    }

    /// Deletes one of the daemon's own records with the next batch, which saves a write.
    pub(crate) fn delete_soon<R: Record>(&self, major: u64, minor: u64) {
        self.spent.set(Some(Key::new(R::TABLE, Side::Own, major, minor)));
    }

    /// Fails if the disk is so full that what is left must be kept for deletions.
    pub(crate) fn check_room(&self) -> Result<()> {
        match self.journal.borrow_mut().keep_reserve() {
            true => Ok(()),
            false => Err(Error::new(mayfly_protocol::Errno::ENOSPC, "scratch is full")),
        }
    }

    pub(crate) fn commit(&self, Batch(mut changes): Batch) -> Result<()> {
        self.make_room()?;
        self.drop_overtaken_receipt(&mut changes)?;
        let spent = self.spent.get().filter(|spent| changes.iter().all(|(key, _)| key != spent));
        changes.extend(spent.map(|key| (key, None)));
        self.journal.borrow_mut().append(&changes)?;
        self.spent.set(None);
        self.apply(changes);
        Ok(())
    }

    fn apply(&self, changes: Vec<Change>) {
        let mut overlay = self.overlay.borrow_mut();
        for (key, bytes) in changes {
            self.used_tables.update(|used| used | key.table_bit());
            self.leads.outdate(key);
            overlay.insert(key, bytes.map(|bytes| bytes.as_slice().into()));
        }
    }

    /// Merges the overlays and the database in key order; the newest value of a key wins.
    fn visit_keys(
        &self,
        keys: RangeInclusive<Key>,
        mut visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let (first, last) = (keys.start(), keys.end());
        if first.table == last.table && self.used_tables.get() & first.table_bit() == 0 {
            return Ok(());
        }
        let (overlay, frozen, database) =
            (self.overlay.borrow(), self.frozen.borrow(), self.database.borrow());
        let mut newer = overlay.range(keys.clone()).peekable();
        let mut older =
            frozen.iter().flat_map(|frozen| frozen.overlay.range(keys.clone())).peekable();
        let mut drained = database.range(&keys)?;
        let mut oldest = drained.next().transpose()?;
        loop {
            let heads = [
                newer.peek().map(|head| *head.0),
                older.peek().map(|head| *head.0),
                oldest.as_ref().map(|head| head.0),
            ];
            let Some(key) = heads.into_iter().flatten().min() else { return Ok(()) };
            let (newer, older) =
                (newer.next_if(|head| *head.0 == key), older.next_if(|head| *head.0 == key));
            let stored = oldest.take_if(|head| head.0 == key);
            let bytes = match newer.or(older) {
                Some((_, bytes)) => bytes.as_deref(),
                None => stored.as_ref().map(|head| head.1.value()),
            };
            if let Some(bytes) = bytes
                && !visit(key, bytes)?
            {
                return Ok(());
            }
            if stored.is_some() {
                oldest = drained.next().transpose()?;
            }
        }
    }

    /// Freezes a full overlay. If the drain cannot keep up, the daemon waits for it here.
    fn make_room(&self) -> Result<()> {
        let written = self.journal.borrow().length();
        let full = written > self.journal_bytes_max;
        let drained = |frozen: &Frozen| frozen.drain.as_ref().is_some_and(JoinHandle::is_finished);
        if !full && !self.frozen.borrow().as_ref().is_some_and(drained) {
            return Ok(());
        }
        match self.finish_drain().and_then(|()| if full { self.freeze() } else { Ok(()) }) {
            // With scratch full, deletions must still get through for a while.
            Err(error) if written < 4 * self.journal_bytes_max => {
                tracing::debug!("cannot drain the journal: {error}");
                Ok(())
            }
            result => result,
        }
    }

    fn finish_drain(&self) -> Result<()> {
        let mut slot = self.frozen.borrow_mut();
        let Some(frozen) = slot.as_mut() else { return Ok(()) };
        let mut database = self.database.borrow_mut();
        let drain = match frozen.drain.take() {
            Some(drain) => drain,
            None => database.drain(frozen.overlay.clone())?,
        };
        let result = drain.join().unwrap_or_else(|_| Err(Error::io("the drain thread panicked")));
        database.catch_up(result.is_err())?;
        result?;
        if let Some(Frozen { overlay, .. }) = slot.take() {
            // Freeing so many small values would hold up every client for milliseconds.
            let records = Arc::into_inner(overlay).unwrap_or_default();
            _ = std::thread::Builder::new().spawn(move || pace::giving_way(records).for_each(drop));
        }
        Ok(journal::delete_before(&self.folder, self.journal.borrow().generation())?)
    }

    fn freeze(&self) -> Result<()> {
        self.journal.borrow_mut().begin_next()?;
        let overlay = Arc::new(self.overlay.take());
        let drain = self.database.borrow_mut().drain(overlay.clone()).ok();
        *self.frozen.borrow_mut() = Some(Frozen { overlay, drain });
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(drain) = self.frozen.take().and_then(|frozen| frozen.drain) {
            _ = drain.join();
        }
    }
}
