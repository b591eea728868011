//! Sorted tables that live in memory while they are small, and in a redb file once they are not.
//!
//! A small transfer therefore needs no space in scratch, and a large one no more memory.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::{Error, Result, Wire};
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use crate::external::on_one_thread;

type Bytes = &'static [u8];
/// The latest value of each key that has changed since the last save; `None` if it is deleted.
type Recent = BTreeMap<Vec<u8>, Option<Box<[u8]>>>;

const RECORDS: TableDefinition<Bytes, Bytes> = TableDefinition::new("ledger 1");
/// What a record takes in memory beyond its key and value.
const OVERHEAD_BYTES: usize = 112;
pub(crate) const PAGE: usize = 256;

#[derive(PartialEq)]
pub(crate) struct Table<V>(u8, PhantomData<V>);

impl<V> Table<V> {
    pub(crate) const fn new(id: u8) -> Table<V> {
        Table(id, PhantomData)
    }

    fn key(&self, key: &[u8]) -> Vec<u8> {
        [&[self.0], key].concat()
    }
}

/// A place in the keys of a table that start with a prefix. The table may change meanwhile.
#[derive(Clone)]
pub(crate) struct Cursor<V> {
    prefix: Vec<u8>,
    from: Bound<Vec<u8>>,
    values: PhantomData<V>,
}

impl<V> Cursor<V> {
    pub(crate) fn new(table: &Table<V>, prefix: &[u8]) -> Cursor<V> {
        let prefix = table.key(prefix);
        Cursor { from: Bound::Included(prefix.clone()), prefix, values: PhantomData }
    }

    pub(crate) fn all(table: &Table<V>) -> Cursor<V> {
        Cursor::new(table, b"")
    }

    /// Goes on after `key`.
    pub(super) fn seek_past(&mut self, key: &[u8]) {
        self.from = Bound::Excluded([&self.prefix[..1], key].concat());
    }
}

pub(crate) struct Tables {
    path: PathBuf,
    /// For `recent`, and as much again for redb's cache.
    memory_bytes: usize,
    recent: Arc<Recent>,
    recent_bytes: usize,
    saved: Saved,
}

enum Saved {
    Nothing,
    File(Arc<Database>, ReadOnlyTable<Bytes, Bytes>),
    Unreadable(Error),
}

fn failure(error: impl Into<redb::Error>) -> Error {
    Error::io(format!("the list of files to copy, in scratch: {}", error.into()))
}

impl Tables {
    /// Takes up what has been saved at `path`, if that can be read.
    pub(crate) fn open(path: PathBuf, memory_bytes: usize) -> Tables {
        let saved = Saved::open(&path, memory_bytes).unwrap_or_else(|error| {
            tracing::warn!("{error}");
            _ = std::fs::remove_file(&path);
            Saved::Nothing
        });
        Tables { path, memory_bytes, recent: Arc::default(), recent_bytes: 0, saved }
    }

    pub(crate) fn get<V: Wire>(&self, table: &Table<V>, key: &[u8]) -> Result<Option<V>> {
        let key = table.key(key);
        if let Some(value) = self.recent.get(&key) {
            return value.as_deref().map(V::decode).transpose();
        }
        let Some(saved) = self.saved.table()? else { return Ok(None) };
        saved.get(&key[..]).map_err(failure)?.map(|value| V::decode(value.value())).transpose()
    }

    pub(crate) fn set<V: Wire>(&mut self, table: &Table<V>, key: &[u8], value: Option<&V>) {
        let (key, value) = (table.key(key), value.map(|value| Box::from(value.encode())));
        let key_bytes = key.len() + OVERHEAD_BYTES;
        let weight =
            |value: &Option<Box<[u8]>>| key_bytes + value.as_ref().map_or(0, |it| it.len());
        let recent = Arc::make_mut(&mut self.recent);
        let old = if value.is_none() && matches!(self.saved, Saved::Nothing) {
            recent.remove(&key)
        } else {
            self.recent_bytes += weight(&value);
            recent.insert(key, value)
        };
        self.recent_bytes = self.recent_bytes.saturating_sub(old.as_ref().map_or(0, weight));
    }

    /// Up to `limit` more records, each with its whole key.
    pub(crate) fn read<V: Wire>(
        &self,
        cursor: &mut Cursor<V>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, V)>> {
        let span = (cursor.from.as_ref().map(Vec::as_slice), Bound::Unbounded);
        let mut recent = self.recent.range::<[u8], _>(span).peekable();
        let saved = self.saved.table()?.map(|saved| saved.range(span));
        let mut saved = saved.transpose().map_err(failure)?.into_iter().flatten();
        let mut next_saved = || saved.next().transpose().map_err(failure);
        let (mut older, mut page) = (next_saved()?, Vec::new());
        while page.len() < limit {
            let heads = [recent.peek().map(|it| &it.0[..]), older.as_ref().map(|it| it.0.value())];
            let key = heads.into_iter().flatten().min().filter(|it| it.starts_with(&cursor.prefix));
            let Some(key) = key.map(<[u8]>::to_vec) else { break };
            let stored = older.take_if(|it| it.0.value() == key);
            let value = match recent.next_if(|it| *it.0 == key) {
                Some((_, value)) => value.as_deref(),
                None => stored.as_ref().map(|it| it.1.value()),
            };
            if let Some(value) = value {
                page.push((key[1..].to_vec(), V::decode(value)?));
            }
            if stored.is_some() {
                older = next_saved()?;
            }
        }
        page.last().inspect(|(key, _)| cursor.seek_past(key));
        Ok(page)
    }

    /// The next page, or `None` at the end. It gives the daemon's other work a turn, and saves
    /// what has outgrown memory, so the tables must be consistent when it is called.
    pub(crate) async fn page<V: Wire>(
        &mut self,
        cursor: &mut Cursor<V>,
    ) -> Result<Option<Vec<(Vec<u8>, V)>>> {
        let page = self.read(cursor, PAGE)?;
        if page.len() == PAGE || self.recent_bytes > self.memory_bytes {
            self.pause().await;
        }
        Ok(Some(page).filter(|page| !page.is_empty()))
    }

    pub(crate) async fn pause(&mut self) {
        if self.recent_bytes > self.memory_bytes {
            self.save().await;
        }
        tokio::task::yield_now().await;
    }

    /// Moves all to the file. If scratch is full it stays in memory, since results must get out.
    pub(crate) async fn save(&mut self) {
        if self.recent.is_empty() {
            return;
        }
        let (path, cache_bytes, recent) =
            (self.path.clone(), self.memory_bytes, self.recent.clone());
        let database = match &self.saved {
            Saved::File(database, _) => Some(database.clone()),
            Saved::Nothing => None,
            Saved::Unreadable(_) => return,
        };
        let is_new = database.is_none();
        let write = move || {
            let database = match database {
                Some(database) => database,
                None => create(&path, cache_bytes)?,
            };
            write(&database, &recent).map_err(failure)?;
            Saved::of(database)
        };
        let written = on_one_thread(write).await;
        self.recent_bytes = 0;
        match written {
            Ok(saved) => (self.saved, self.recent) = (saved, Arc::default()),
            Err(error) => {
                tracing::warn!("{error}");
                // After a failed write, redb must be closed and opened again.
                self.saved = Saved::Nothing;
                if is_new {
                    _ = std::fs::remove_file(&self.path);
                }
                self.saved = Saved::open(&self.path, cache_bytes).unwrap_or_else(Saved::Unreadable);
            }
        }
    }

    /// Frees the space in scratch.
    pub(crate) fn remove(&self) {
        _ = std::fs::remove_file(&self.path);
    }
}

impl Saved {
    fn open(path: &Path, cache_bytes: usize) -> Result<Saved> {
        if !path.exists() {
            return Ok(Saved::Nothing);
        }
        let database = redb::Builder::new().set_cache_size(cache_bytes).open(path);
        Saved::of(Arc::new(database.map_err(failure)?))
    }

    fn of(database: Arc<Database>) -> Result<Saved> {
        match database.begin_read().map_err(failure)?.open_table(RECORDS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(Saved::Nothing),
            table => Ok(Saved::File(database, table.map_err(failure)?)),
        }
    }

    fn table(&self) -> Result<Option<&ReadOnlyTable<Bytes, Bytes>>> {
        match self {
            Saved::Nothing => Ok(None),
            Saved::File(_, table) => Ok(Some(table)),
            Saved::Unreadable(error) => Err(error.clone()),
        }
    }
}

fn create(path: &Path, cache_bytes: usize) -> Result<Arc<Database>> {
    // A save whose caller has gone away may have left one.
    _ = std::fs::remove_file(path);
    Ok(Arc::new(redb::Builder::new().set_cache_size(cache_bytes).create(path).map_err(failure)?))
}

fn write(database: &Database, recent: &Recent) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let mut records = transaction.open_table(RECORDS)?;
    for (key, value) in recent {
        match value {
            Some(value) => records.insert(&key[..], &**value)?,
            None => records.remove(&key[..])?,
        };
    }
    drop(records);
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn tables_agree_with_a_map_across_saves_and_reopening() {
        const TABLES: [Table<u32>; 2] = [Table::new(1), Table::new(2)];
        let dir = tempfile::tempdir().unwrap();
        let open = || Tables::open(dir.path().join("tables"), 4096);
        let (mut tables, mut model) = (open(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..2000 {
            let (table, key) = (random.usize(..2), vec![random.u8(..4), random.u8(..30)]);
            let value = random.bool().then_some(step);
            assert_eq!(
                tables.get(&TABLES[table], &key).unwrap(),
                model.remove(&(table, key.clone()))
            );
            tables.set(&TABLES[table], &key, value.as_ref());
            model.extend(value.map(|value| ((table, key.clone()), value)));
            if step % 500 == 499 {
                tables.save().await;
                drop(tables);
                tables = open();
            } else if step % 100 == 0 {
                tables.pause().await;
            }
            let mut cursor = Cursor::new(&TABLES[table], &key[..1]);
            let pages = std::iter::repeat_with(|| tables.read(&mut cursor, 4).unwrap());
            let found: Vec<_> = pages.take_while(|page| !page.is_empty()).flatten().collect();
            let expected = model.iter().filter(|((t, k), _)| (*t, k[0]) == (table, key[0]));
            assert_eq!(found, Vec::from_iter(expected.map(|((_, k), v)| (k.clone(), *v))));
        }
    }
}
