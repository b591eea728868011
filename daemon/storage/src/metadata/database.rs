//! The redb database behind the store. It is created by the first checkpoint, so that a daemon that
//! holds little starts at once.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::{Error, Excerpt, Passage, Result};
use redb::{
    AccessGuard, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError,
};

use super::record::{Key, Overlay};

type RawKey = &'static [u8; Key::BYTES];
type RawValue = &'static [u8];

pub(super) const FILE: &str = "records.redb";
/// Its name ends in the version of the records.
const RECORDS: TableDefinition<RawKey, RawValue> = TableDefinition::new("records 2");

pub(super) struct Database {
    path: PathBuf,
    cache_bytes: usize,
    pub(super) snapshot: Snapshot,
    /// The tables that are not paged, and the stretches before and after those that are.
    pub(super) outline: Excerpt<Key>,
    database: Option<Arc<redb::Database>>,
}

/// The records as of the last finished checkpoint. Reading it may wait for the disk.
#[derive(Clone)]
pub(super) enum Snapshot {
    Empty,
    Of(Arc<ReadOnlyTable<RawKey, RawValue>>),
    /// Records exist that cannot be read, and must not seem absent.
    Lost,
}

type Row<'a> = Result<(Key, AccessGuard<'a, RawValue>)>;

fn failure(error: impl Into<redb::Error>) -> Error {
    match error.into() {
        redb::Error::Io(error) => error.into(),
        error => Error::io(format!("metadata database: {error}")),
    }
}

impl Database {
    pub(super) fn open(dir: &Path, cache_bytes: usize) -> Result<Database> {
        Database::open_file(dir.join(FILE), cache_bytes)
    }

    fn open_file(path: PathBuf, cache_bytes: usize) -> Result<Database> {
        let database =
            path.try_exists()?.then(|| open_or_create(&path, cache_bytes)).transpose()?;
        Database::as_of_now(path, cache_bytes, database.map(Arc::new))
    }

    fn as_of_now(
        path: PathBuf,
        cache_bytes: usize,
        database: Option<Arc<redb::Database>>,
    ) -> Result<Database> {
        let read = database.as_ref().map(|it| it.begin_read()).transpose().map_err(failure)?;
        let snapshot = match read.map(|read| read.open_table(RECORDS)) {
            None | Some(Err(TableError::TableDoesNotExist(_))) => Snapshot::Empty,
            Some(table) => Snapshot::Of(table.map_err(failure)?.into()),
        };
        Ok(Database { path, cache_bytes, outline: snapshot.outline()?, snapshot, database })
    }

    /// The work that commits `overlay` durably, and returns the database as it is then.
    pub(super) fn checkpoint(
        &self,
        overlay: Arc<Overlay>,
    ) -> impl FnOnce() -> Result<Database> + Send + use<> {
        let (path, cache_bytes, open) =
            (self.path.clone(), self.cache_bytes, self.database.clone());
        move || {
            let database =
                open.map_or_else(|| open_or_create(&path, cache_bytes).map(Arc::new), Ok)?;
            write(&database, &overlay)?;
            Database::as_of_now(path, cache_bytes, Some(database))
        }
    }

    /// After a failed write, redb serves nothing more until this work is done.
    pub(super) fn reopen(&mut self) -> Option<impl FnOnce() -> Result<Database> + Send + use<>> {
        let (database, path, cache_bytes) =
            (self.database.take()?, self.path.clone(), self.cache_bytes);
        let snapshot = std::mem::replace(&mut self.snapshot, Snapshot::Lost);
        Some(move || {
            drop((snapshot, database));
            Database::open_file(path, cache_bytes)
        })
    }
}

impl Snapshot {
    fn table(&self) -> Result<Option<&ReadOnlyTable<RawKey, RawValue>>> {
        match self {
            Snapshot::Empty => Ok(None),
            Snapshot::Of(table) => Ok(Some(table)),
            Snapshot::Lost => Err(Error::io("the metadata database cannot be reopened")),
        }
    }

    pub(super) fn get<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let Some(table) = self.table()? else { return Ok(None) };
        Ok(table.get(&key.to_bytes()).map_err(failure)?.map(|value| read(value.value())))
    }

    pub(super) fn range(
        &self,
        keys: Range<Key>,
    ) -> Result<impl DoubleEndedIterator<Item = Row<'_>> + use<'_>> {
        let (start, end) = (keys.start.to_bytes(), keys.end.to_bytes());
        let rows = self.table()?.map(|it| it.range(&start..&end)).transpose().map_err(failure)?;
        Ok(rows.into_iter().flatten().map(|row| {
            row.map(|(key, value)| (Key::from_bytes(*key.value()), value)).map_err(failure)
        }))
    }

    /// Up to `limit` records from the start of a range.
    pub(super) fn read(&self, keys: Range<Key>, limit: usize) -> Result<Passage<Key>> {
        let rows = self.range(keys.start..Key::END)?;
        Passage::read(keys, limit, Key::END, rows, |value| value.value())
    }

    fn outline(&self) -> Result<Excerpt<Key>> {
        let (mut outline, mut from) = (Excerpt::default(), Key::all(0).start);
        loop {
            let gap = self.read(from..Key::END, 0)?;
            let first = gap.keys.end;
            outline.add(gap);
            if first == Key::END {
                return Ok(outline);
            }
            let table = first..first.whole_table().end;
            if first.is_paged() {
                let last = self.range(table)?.next_back().transpose()?;
                from = last.map_or(first, |(last, _)| last).next();
            } else {
                from = table.end;
                outline.add(self.read(table, usize::MAX)?);
            }
        }
    }
}

pub(super) fn open_or_create(path: &Path, cache_bytes: usize) -> Result<redb::Database> {
    let mut builder = redb::Builder::new();
    builder.set_cache_size(cache_bytes);
    if path.try_exists()? {
        return builder.open(path).map_err(failure);
    }
    // A kill while redb lays out the file must not leave half a database in its place.
    let unfinished = path.with_extension("new");
    _ = std::fs::remove_file(&unfinished);
    let database = builder.create(&unfinished).map_err(failure)?;
    std::fs::rename(unfinished, path)?;
    Ok(database)
}

pub(super) fn write(database: &redb::Database, overlay: &Overlay) -> Result<()> {
    let transaction = database.begin_write().map_err(failure)?;
    let mut records = transaction.open_table(RECORDS).map_err(failure)?;
    for (key, latest) in overlay {
        let old = match &latest.bytes {
            Some(value) => records.insert(&key.to_bytes(), &**value),
            None => records.remove(&key.to_bytes()),
        };
        old.map_err(failure)?;
    }
    drop(records);
    transaction.commit().map_err(failure)
}
