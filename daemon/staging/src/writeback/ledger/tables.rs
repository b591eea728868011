//! Sorted tables that live in memory while they are small, and in a redb file once they are not.
//!
//! A small transfer therefore needs no space in scratch, and a large one no more memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use mayfly_base::{Error, Excerpt, Passage, Result, Wire};
use mayfly_storage::metadata::MetadataStore;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use tokio::sync::OnceCell;

use crate::external::on_one_thread;

type Bytes = &'static [u8];
/// The latest value of each key that has changed since the last save; `None` if it is deleted.
type Recent = BTreeMap<Vec<u8>, Option<Box<[u8]>>>;

const RECORDS: TableDefinition<Bytes, Bytes> = TableDefinition::new("ledger 1");
/// What a record takes in memory beyond its key and value.
const OVERHEAD_BYTES: usize = 112;
pub(crate) const PAGE: usize = 256;
/// The file is read at least so many records at a time, since the next ones are often wanted soon.
const READ_AHEAD: usize = 16;
/// No table has this id.
const END: [u8; 1] = [u8::MAX];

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
    keys: Range<Vec<u8>>,
    values: PhantomData<V>,
}

impl<V> Cursor<V> {
    pub(crate) fn new(table: &Table<V>, prefix: &[u8]) -> Cursor<V> {
        let (start, mut end) = (table.key(prefix), table.key(prefix));
        while end.pop_if(|last| *last == u8::MAX).is_some() {}
        end.last_mut().into_iter().for_each(|last| *last += 1);
        Cursor { keys: start..end, values: PhantomData }
    }

    pub(crate) fn all(table: &Table<V>) -> Cursor<V> {
        Cursor::new(table, b"")
    }

    /// Goes on after `key`.
    pub(super) fn seek_past(&mut self, key: &[u8]) {
        self.keys.start = [&self.keys.start[..1], key, &[0]].concat();
    }
}

pub(crate) struct Tables {
    /// Its device has the file.
    metadata: Rc<MetadataStore>,
    path: PathBuf,
    /// For `recent`. As much again is shared by `excerpt` and redb's cache.
    memory_bytes: usize,
    recent: Arc<Recent>,
    recent_bytes: usize,
    /// It is opened at the first use.
    saved: OnceCell<Saved>,
    excerpt: RefCell<Excerpt<Vec<u8>>>,
    excerpt_bytes: Cell<usize>,
}

#[derive(Clone)]
enum Saved {
    Nothing,
    File(Arc<Database>, Arc<ReadOnlyTable<Bytes, Bytes>>),
    Unreadable(Error),
}

fn failure(error: impl Into<redb::Error>) -> Error {
    Error::io(format!("the list of files to copy, in scratch: {}", error.into()))
}

impl Tables {
    /// Takes up what has been saved at `path`, if that can be read.
    pub(crate) fn open(metadata: Rc<MetadataStore>, path: PathBuf, memory_bytes: usize) -> Tables {
        let (recent, recent_bytes, saved, excerpt, excerpt_bytes) = Default::default();
        Tables { metadata, path, memory_bytes, recent, recent_bytes, saved, excerpt, excerpt_bytes }
    }

    async fn saved(&self) -> &Saved {
        let open = || {
            let (path, cache_bytes) = (self.path.clone(), self.memory_bytes / 2);
            Box::pin(self.metadata.on_device(move || {
                Saved::open(&path, cache_bytes).unwrap_or_else(|error| {
                    tracing::warn!("{error}");
                    _ = std::fs::remove_file(&path);
                    Saved::Nothing
                })
            }))
        };
        self.saved.get_or_init(open).await
    }

    /// Adds to the excerpt up to `limit` of the records from `start` on.
    async fn load(&self, start: Vec<u8>, limit: usize) -> Result<()> {
        let passage = match self.saved().await.clone() {
            Saved::Nothing => Passage { keys: Vec::new()..END.into(), records: Vec::new() },
            Saved::Unreadable(error) => return Err(error),
            Saved::File(_, table) => {
                let read = move || {
                    let rows = table.range(&start[..]..)?;
                    let rows = rows.map(|row| row.map(|(key, value)| (key.value().into(), value)));
                    Passage::read(start..END.into(), limit, END.into(), rows, |it| it.value())
                };
                self.metadata.on_device(read).await.map_err(failure)?
            }
        };
        if self.excerpt_bytes.get() > self.memory_bytes / 2 {
            self.forget_excerpt();
        }
        let key_bytes: usize = passage.records.iter().map(|(key, _)| key.len()).sum();
        self.excerpt_bytes.update(|bytes| bytes + passage.memory_bytes() + key_bytes);
        self.excerpt.borrow_mut().add(passage);
        Ok(())
    }

    fn forget_excerpt(&self) {
        self.excerpt.take();
        self.excerpt_bytes.take();
    }

    pub(crate) async fn get<V: Wire>(&self, table: &Table<V>, key: &[u8]) -> Result<Option<V>> {
        let key = table.key(key);
        if let Some(value) = self.recent.get(&key) {
            return value.as_deref().map(V::decode).transpose();
        }
        loop {
            if let Some(value) = self.excerpt.borrow().get(&key) {
                return value.map(V::decode).transpose();
            }
            Box::pin(self.load(key.clone(), READ_AHEAD)).await?;
        }
    }

    pub(crate) fn set<V: Wire>(&mut self, table: &Table<V>, key: &[u8], value: Option<&V>) {
        let (key, value) = (table.key(key), value.map(|value| Box::from(value.encode())));
        let key_bytes = key.len() + OVERHEAD_BYTES;
        let weight =
            |value: &Option<Box<[u8]>>| key_bytes + value.as_ref().map_or(0, |it| it.len());
        let recent = Arc::make_mut(&mut self.recent);
        let old = if value.is_none() && matches!(self.saved.get(), Some(Saved::Nothing)) {
            recent.remove(&key)
        } else {
            self.recent_bytes += weight(&value);
            recent.insert(key, value)
        };
        self.recent_bytes = self.recent_bytes.saturating_sub(old.as_ref().map_or(0, weight));
    }

    /// Up to `limit` more records, each with its whole key.
    pub(crate) async fn read<V: Wire>(
        &self,
        cursor: &mut Cursor<V>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, V)>> {
        let (mut rest, mut page) = (cursor.keys.clone(), Vec::new());
        while page.len() < limit && !rest.is_empty() {
            let known = self.excerpt.borrow().known_part(&rest);
            if known.is_empty() {
                let count = (limit - page.len()).clamp(READ_AHEAD, PAGE);
                Box::pin(self.load(known.start, count)).await?;
            } else {
                rest.start.clone_from(&known.end);
                self.merge(known, limit, &mut page)?;
            }
        }
        page.last().inspect(|(key, _)| cursor.seek_past(key));
        Ok(page)
    }

    /// Fills a page from a range that the excerpt knows.
    fn merge<V: Wire>(
        &self,
        keys: Range<Vec<u8>>,
        limit: usize,
        page: &mut Vec<(Vec<u8>, V)>,
    ) -> Result<()> {
        let excerpt = self.excerpt.borrow();
        let mut recent = self.recent.range(keys.clone()).peekable();
        let mut older = excerpt.range(keys).peekable();
        while page.len() < limit {
            let heads = [recent.peek().map(|it| it.0), older.peek().map(|it| it.0)];
            let Some(key) = heads.into_iter().flatten().min() else { break };
            let stored = older.next_if(|it| it.0 == key).map(|it| it.1);
            if let Some(value) =
                recent.next_if(|it| it.0 == key).map_or(stored, |it| it.1.as_deref())
            {
                page.push((key[1..].to_vec(), V::decode(value)?));
            }
        }
        Ok(())
    }

    /// The next page, or `None` at the end. It gives the daemon's other work a turn, and saves
    /// what has outgrown memory, so the tables must be consistent when it is called.
    pub(crate) async fn page<V: Wire>(
        &mut self,
        cursor: &mut Cursor<V>,
    ) -> Result<Option<Vec<(Vec<u8>, V)>>> {
        let page = self.read(cursor, PAGE).await?;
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
            (self.path.clone(), self.memory_bytes / 2, self.recent.clone());
        let database = match self.saved().await {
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
        self.forget_excerpt();
        match written {
            Ok(saved) => (self.saved, self.recent) = (saved.into(), Arc::default()),
            Err(error) => {
                tracing::warn!("{error}");
                // After a failed write, redb must be closed and opened again.
                let (old, path) = (self.saved.take(), self.path.clone());
                let reopen = move || {
                    drop(old);
                    if is_new {
                        _ = std::fs::remove_file(&path);
                    }
                    Saved::open(&path, cache_bytes).unwrap_or_else(Saved::Unreadable)
                };
                self.saved = Saved::Unreadable(error).into();
                self.saved = self.metadata.on_device(reopen).await.into();
            }
        }
    }

    /// Frees the space in scratch. The tables are empty afterwards.
    pub(crate) async fn remove(&mut self) {
        let empty = Tables::open(self.metadata.clone(), self.path.clone(), self.memory_bytes);
        let Tables { metadata, path, recent, saved, .. } = std::mem::replace(self, empty);
        let remove = move || {
            drop((recent, saved));
            _ = std::fs::remove_file(path);
        };
        metadata.on_device(remove).await;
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
            table => Ok(Saved::File(database, table.map_err(failure)?.into())),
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
        let metadata = Rc::new(MetadataStore::open(dir.path(), 1 << 20).unwrap());
        let open = || Tables::open(metadata.clone(), dir.path().join("tables"), 4096);
        let (mut tables, mut model) = (open(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..2000 {
            let (table, key) = (random.usize(..2), vec![random.u8(252..), random.u8(..30)]);
            let value = random.bool().then_some(step);
            assert_eq!(
                tables.get(&TABLES[table], &key).await.unwrap(),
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
            let mut found = Vec::new();
            while let page @ [_, ..] = &tables.read(&mut cursor, 4).await.unwrap()[..] {
                found.extend_from_slice(page);
            }
            let expected = model.iter().filter(|((t, k), _)| (*t, k[0]) == (table, key[0]));
            assert_eq!(found, Vec::from_iter(expected.map(|((_, k), v)| (k.clone(), *v))));
        }
    }
}
