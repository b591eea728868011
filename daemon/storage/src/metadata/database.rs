//! The redb database behind the store. It is created by the first checkpoint, so that a daemon that
//! holds little starts at once.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::{Error, Result};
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
    /// As of the last finished checkpoint.
    snapshot: Option<ReadOnlyTable<RawKey, RawValue>>,
    database: Option<Arc<redb::Database>>,
    /// Records exist that cannot be read, and must not seem absent.
    lost: bool,
}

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
            None | Some(Err(TableError::TableDoesNotExist(_))) => None,
            Some(table) => Some(table.map_err(failure)?),
        };
        Ok(Database { path, cache_bytes, snapshot, database, lost: false })
    }

    pub(super) fn exists(&self) -> bool {
        self.database.is_some()
    }

    pub(super) fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let Some(snapshot) = self.snapshot()? else { return Ok(None) };
        Ok(snapshot.get(&key.to_bytes()).map_err(failure)?.map(|value| read(value.value())))
    }

    pub(super) fn range(
        &self,
        keys: &RangeInclusive<Key>,
    ) -> Result<impl Iterator<Item = Result<(Key, AccessGuard<'_, RawValue>)>> + use<'_>> {
        let (first, last) = (keys.start().to_bytes(), keys.end().to_bytes());
        let rows = self
            .snapshot()?
            .map(|snapshot| snapshot.range(&first..=&last))
            .transpose()
            .map_err(failure)?;
        Ok(rows.into_iter().flatten().map(|row| {
            row.map(|(key, value)| (Key::from_bytes(*key.value()), value)).map_err(failure)
        }))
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

    /// After a failed write, redb serves nothing more until this is done.
    pub(super) fn reopen(&mut self) {
        if self.database.is_some() {
            (self.snapshot, self.database, self.lost) = (None, None, true);
            if let Ok(reopened) = Database::open_file(self.path.clone(), self.cache_bytes) {
                *self = reopened;
            }
        }
    }

    fn snapshot(&self) -> Result<Option<&ReadOnlyTable<RawKey, RawValue>>> {
        if self.lost {
            return Err(Error::io("the metadata database cannot be reopened"));
        }
        Ok(self.snapshot.as_ref())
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
