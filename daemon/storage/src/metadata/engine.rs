//! The engine of the metadata store: the records that have changed lately, over a database of the rest.
//!
//! A batch is served from an overlay in memory, and appended to the journal, which survives a kill.
//! A full overlay is frozen, and checkpointed into redb; its journal is deleted after that commit.
//! So at most two overlays and two journals exist. The [`Scribe`] does all the writing.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::path::Path;
use std::rc::Rc;

use mayfly_base::Result;

use super::database::Database;
use super::dentries::Dentries;
use super::journal::Journal;
use super::record::{Change, Key, Latest};
use super::scribe::{Layers, Scribe};
use super::standby::Standby;

/// redb's cache gets one part in this many of the daemon's memory. The page cache is behind it.
const CACHE_SHARE: u64 = 6;

pub(super) struct Engine {
    pub(super) dentries: Dentries,
    pub(super) scribe: Rc<Scribe>,
    layers: Rc<Layers>,
    /// Records that the next batch deletes.
    spent: RefCell<Vec<Key>>,
    /// A bit for each table that may have records. Many stay empty, and are asked all the time.
    used_tables: Cell<u64>,
}

impl Engine {
    pub(super) fn open(dir: &Path, standby: Option<&Path>, memory_bytes: u64) -> Result<Engine> {
        let standby = standby.and_then(|it| {
            let begun = Standby::begin(dir, it);
            begun
                .inspect_err(|error| tracing::warn!("no standby in {}: {error}", it.display()))
                .ok()
        });
        let database = Database::open(dir, (memory_bytes / CACHE_SHARE) as usize)?;
        let (journal, changes) = Journal::open(dir)?;
        let used_tables = Cell::new(if database.exists() { u64::MAX } else { 0 });
        let (overlay, frozen, spent) = Default::default();
        let layers = Rc::new(Layers { overlay, frozen, database: RefCell::new(database) });
        let journal_bytes_max = (memory_bytes / 32).min(32 << 20);
        let scribe = Scribe::new(dir, journal, standby, &layers, journal_bytes_max)?;
        let store =
            Engine { dentries: Dentries::new(memory_bytes), scribe, layers, spent, used_tables };
        changes.into_iter().for_each(|batch| store.apply(batch, 0));

        Ok(store)
    }

    /// The bytes of a record that has changed lately.
    fn seen<'a>(&self, latest: &'a Latest) -> Option<&'a [u8]> {
        self.scribe.progress.note_seen(latest.batch);
        latest.bytes.as_deref()
    }

    pub(super) fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        if self.used_tables.get() & key.table_bit() == 0 {
            return Ok(None);
        }
        let Layers { overlay, frozen, database } = &*self.layers;
        let (overlay, frozen) = (overlay.borrow(), frozen.borrow());
        match overlay.get(&key).or_else(|| frozen.as_ref()?.get(&key)) {
            Some(latest) => Ok(self.seen(latest).map(read)),
            None => database.borrow().read(key, read).inspect_err(|_| self.scribe.probe()),
        }
    }

    pub(super) fn delete_soon(&self, key: Key) {
        self.spent.borrow_mut().push(key);
    }

    pub(super) fn commit(&self, mut changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        // First, since the batch may put such a record again.
        changes.splice(..0, self.spent.borrow().iter().map(|key| (*key, None)));
        let batch = self.scribe.accept(&changes)?;
        self.spent.borrow_mut().clear();
        self.apply(changes, batch);
        self.scribe.write()
    }

    fn apply(&self, changes: Vec<Change>, batch: u64) {
        let mut overlay = self.layers.overlay.borrow_mut();
        for (key, bytes) in changes {
            self.used_tables.update(|used| used | key.table_bit());
            self.dentries.outdate(key);
            overlay.insert(key, Latest { batch, bytes: bytes.map(|it| it.as_slice().into()) });
        }
    }

    /// Merges the overlays and the database in key order; the newest value of a key wins.
    pub(super) fn visit_keys(
        &self,
        keys: RangeInclusive<Key>,
        mut visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let (first, last) = (keys.start(), keys.end());
        if first.table_bit() == last.table_bit() && self.used_tables.get() & first.table_bit() == 0
        {
            return Ok(());
        }
        let Layers { overlay, frozen, database } = &*self.layers;
        let (overlay, frozen, database) = (overlay.borrow(), frozen.borrow(), database.borrow());
        let mut newer = overlay.range(keys.clone()).peekable();
        let mut older = frozen.iter().flat_map(|frozen| frozen.range(keys.clone())).peekable();
        let mut stored_rows = database.range(&keys).inspect_err(|_| self.scribe.probe())?;
        let mut next_row = || stored_rows.next().transpose().inspect_err(|_| self.scribe.probe());
        let mut oldest = next_row()?;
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
                Some((_, latest)) => self.seen(latest),
                None => stored.as_ref().map(|head| head.1.value()),
            };
            if let Some(bytes) = bytes
                && !visit(key, bytes)?
            {
                return Ok(());
            }
            if stored.is_some() {
                oldest = next_row()?;
            }
        }
    }
}
