//! The redb database behind the store. It is created by the first checkpoint, so that a daemon that
//! holds little starts at once.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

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

/// Gets its result when the checkpoint has ended.
pub(super) type Checkpoint = Arc<OnceLock<Result<()>>>;
type Work = Box<dyn FnOnce() + Send>;

pub(super) struct Database {
    path: PathBuf,
    cache_bytes: usize,
    /// As of the last finished checkpoint.
    snapshot: Option<ReadOnlyTable<RawKey, RawValue>>,
    database: Option<Arc<redb::Database>>,
    /// Records exist that cannot be read, and must not seem absent.
    lost: bool,
    /// One thread makes all checkpoints. The allocator keeps memory for each that has made one.
    thread: Option<Sender<Work>>,
}

fn failure(error: impl Into<redb::Error>) -> Error {
    match error.into() {
        redb::Error::Io(error) => error.into(),
        error => Error::io(format!("metadata database: {error}")),
    }
}

impl Database {
    pub(super) fn open(dir: &Path, cache_bytes: usize) -> Result<Database> {
        let mut database = Database {
            path: dir.join(FILE),
            cache_bytes,
            snapshot: None,
            database: None,
            lost: false,
            thread: None,
        };
        database.catch_up(true)?;
        Ok(database)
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

    /// Begins to commit `overlay` durably.
    pub(super) fn checkpoint(&mut self, overlay: Arc<Overlay>) -> Result<Checkpoint> {
        if !self.path.exists() {
            self.database = Some(Arc::new(open_or_create(&self.path, self.cache_bytes)?));
        }
        if self.database.is_none() {
            self.catch_up(true)?;
        }
        let database =
            self.database.clone().ok_or_else(|| Error::io("the metadata database is gone"))?;
        let checkpoint = Checkpoint::default();
        let result = checkpoint.clone();
        self.in_background(move || {
            let written = write(&database, &overlay);
            // After a failure it is opened again.
            drop(database);
            _ = result.set(written);
        })?;
        Ok(checkpoint)
    }

    pub(super) fn in_background(&mut self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = match &self.thread {
            Some(thread) => thread,
            None => {
                let (sender, queue) = channel::<Work>();
                let serve = move || queue.into_iter().for_each(|work| work());
                std::thread::Builder::new().name("checkpoint".into()).spawn(serve)?;
                self.thread.insert(sender)
            }
        };
        thread.send(Box::new(work)).map_err(|_| Error::io("the checkpoint thread has ended"))
    }

    /// Moves on to what the last checkpoint committed. After a failed write, redb must be reopened.
    pub(super) fn catch_up(&mut self, reopen: bool) -> Result<()> {
        if reopen && self.path.exists() {
            (self.snapshot, self.database, self.lost) = (None, None, true);
            self.database = Some(Arc::new(open_or_create(&self.path, self.cache_bytes)?));
        }
        if let Some(database) = &self.database {
            self.snapshot = match database.begin_read().map_err(failure)?.open_table(RECORDS) {
                Err(TableError::TableDoesNotExist(_)) => None,
                table => Some(table.map_err(failure)?),
            };
            self.lost = false;
        }
        Ok(())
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
    for (key, value) in overlay {
        let old = match value {
            Some(value) => records.insert(&key.to_bytes(), &**value),
            None => records.remove(&key.to_bytes()),
        };
        old.map_err(failure)?;
    }
    drop(records);
    transaction.commit().map_err(failure)
}
