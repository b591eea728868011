//! The engine of the metadata store: the records that have changed lately, over a database of the rest.
//!
//! A batch is served from an overlay in memory, and appended to the journal, which survives a kill.
//! A full overlay is frozen, and checkpointed into redb; its journal is deleted after that commit.
//! So at most two overlays and two journals exist. The [`Scribe`] does all the writing.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use mayfly_base::{Result, task};

use super::database::Database;
use super::dentries::Dentries;
use super::journal::Journal;
use super::pager::{Pager, Resident};
use super::record::{Change, Key, Latest, Overlay};
use super::scribe::{Layers, Scribe};
use super::standby::Standby;
use crate::device::{Chore, Device, LocalDevice};

/// Records get one part in this many of the daemon's memory. On a disk, redb's cache and the pager
/// share that. The page cache is behind them.
const CACHE_SHARE: u64 = 6;

pub(super) struct Engine {
    pub(super) dentries: Dentries,
    pub(super) scribe: Rc<Scribe>,
    layers: Rc<Layers>,
    /// Records that the next batch deletes.
    spent: RefCell<Vec<Key>>,
    /// Until then this thread may wait for the disk.
    is_serving: Cell<bool>,
    /// Not from tmpfs, which it may read at any time.
    is_paging: Cell<bool>,
}

impl Engine {
    pub(super) fn open(dir: &Path, standby: Option<&Path>, memory_bytes: u64) -> Result<Engine> {
        let standby = standby.and_then(|it| {
            let begun = Standby::begin(dir, it);
            begun
                .inspect_err(|error| tracing::warn!("no standby in {}: {error}", it.display()))
                .ok()
        });
        let (device, cache_bytes) = (LocalDevice::open(dir, 0)?, memory_bytes / CACHE_SHARE);
        let paged_bytes = if device.is_memory() { 0 } else { cache_bytes / 2 };
        let database = Database::open(dir, (cache_bytes - paged_bytes) as usize)?;
        let (journal, changes) = Journal::open(dir)?;
        let (overlay, frozen, reading, spent, is_serving, is_paging) = Default::default();
        let pager = Pager::new(&database.outline, paged_bytes as usize);
        let layers = Rc::new(Layers { overlay, frozen, pager, database: database.into(), reading });
        let journal_bytes_max = (memory_bytes / 32).min(32 << 20);
        let scribe =
            Scribe::new((dir, Rc::new(device)), journal, standby, &layers, journal_bytes_max);
        let dentries = Dentries::new(memory_bytes);
        let store = Engine { dentries, scribe, layers, spent, is_serving, is_paging };
        changes.into_iter().for_each(|batch| store.apply(batch, 0));

        Ok(store)
    }

    pub(super) fn begin_serving(&self, device: Rc<dyn Device>) {
        self.is_serving.set(true);
        self.is_paging.set(!device.is_memory());
        self.scribe.device.replace(device);
    }

    /// Keeps what is known of the ranges. That may not be all.
    pub(super) fn keep(&self, ranges: impl Iterator<Item = Range<Key>>) -> Resident {
        match self.is_paging.get() || cfg!(debug_assertions) {
            true => self.layers.pager.keep(ranges.collect()),
            false => Resident::default(),
        }
    }

    /// What has yet to be read of them.
    pub(super) fn gaps(&self, resident: &Resident) -> Vec<Range<Key>> {
        if !self.is_paging.get() {
            return Vec::new();
        }
        let Layers { overlay, frozen, pager, .. } = &*self.layers;
        let (overlay, frozen, excerpt) = (overlay.borrow(), frozen.borrow(), pager.excerpt());
        let has_changed = |keys: &Range<Key>| {
            let has = |layer: &Overlay| layer.contains_key(&keys.start);
            *keys == keys.start.alone() && (has(&overlay) || frozen.as_deref().is_some_and(has))
        };
        let ranges = resident.ranges();
        let gaps = ranges.iter().map(|keys| excerpt.known_part(keys).end..keys.end);
        gaps.filter(|gap| !gap.is_empty() && !has_changed(gap)).collect()
    }

    /// Has the device read up to `limit` records of each range.
    pub(super) async fn load(&self, ranges: Vec<Range<Key>>, limit: usize) -> Result<Resident> {
        let (layers, device) = (self.layers.clone(), self.scribe.device());
        // A caller that pauses must not hold up the checkpoints.
        let loaded = task::finish(Box::pin(async move {
            let Layers { pager, database, reading, .. } = &*layers;
            let (_turn, snapshot) = (reading.read().await, database.borrow().snapshot.clone());
            let read = move || ranges.into_iter().map(|keys| snapshot.read(keys, limit)).collect();
            let passages: Result<Vec<_>> = device.call(Chore::Lookup, read).await;
            if pager.is_full() {
                let old = pager.clear(&database.borrow().outline, &Overlay::new());
                task::start(async move { device.call(Chore::Lookup, move || drop(old)).await });
            }
            passages.map(|passages| pager.add(passages))
        }));
        loaded.await.inspect_err(|_| self.scribe.probe())
    }

    /// As [`Engine::visit`], for the first `limit` records of a range, which it pages in.
    pub(super) async fn visit_first(
        &self,
        keys: Range<Key>,
        limit: usize,
        mut visit: impl FnMut(Key, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let keys = match self.is_paging.get() {
            true => Box::pin(self.page_in_first(keys, limit)).await?,
            false => keys,
        };
        let mut count = 0;
        self.visit_unchecked(keys, |key, bytes| {
            count += 1;
            visit(key, bytes).map(|()| count < limit)
        })
    }

    /// Returns a start of the range that has them, and is known until the caller next waits.
    async fn page_in_first(&self, keys: Range<Key>, limit: usize) -> Result<Range<Key>> {
        let (pager, mut factor) = (&self.layers.pager, 1);
        loop {
            let (known, mut count) = (pager.excerpt().known_part(&keys), 0);
            if known.end >= keys.end {
                return Ok(known);
            }
            self.visit_unchecked(known.clone(), |_, _| {
                count += 1;
                Ok(count < limit)
            })?;
            if count >= limit {
                return Ok(known);
            }
            let (rest, _known) = (known.end..keys.end, pager.keep(vec![known]));
            drop(self.load(vec![rest], (limit - count).saturating_mul(factor)).await?);
            // Those that it has read may have been deleted since.
            factor *= 2;
        }
    }

    fn check_resident(&self, keys: &Range<Key>) {
        debug_assert!(
            !self.is_serving.get() || !keys.start.is_paged() || self.layers.pager.is_kept(keys),
            "{keys:?} is not paged in"
        );
    }

    /// The bytes of a record that has changed lately.
    fn seen<'a>(&self, latest: &'a Latest) -> Option<&'a [u8]> {
        self.scribe.progress.note_seen(latest.batch);
        latest.bytes.as_deref()
    }

    pub(super) fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.check_resident(&key.alone());
        let Layers { overlay, frozen, pager, database, .. } = &*self.layers;
        let (overlay, frozen) = (overlay.borrow(), frozen.borrow());
        match overlay.get(&key).or_else(|| frozen.as_ref()?.get(&key)) {
            Some(latest) => Ok(self.seen(latest).map(read)),
            None => match pager.excerpt().get(&key) {
                Some(bytes) => Ok(bytes.map(read)),
                None => {
                    debug_assert!(!self.is_paging.get(), "{key:?} is not in memory");
                    database.borrow().snapshot.get(key, read).inspect_err(|_| self.scribe.probe())
                }
            },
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
            self.dentries.outdate(key);
            overlay.insert(key, Latest { batch, bytes: bytes.map(|it| it.as_slice().into()) });
        }
    }

    /// Visits the records of a range in order, while `visit` returns true.
    pub(super) fn visit(
        &self,
        keys: Range<Key>,
        visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        self.check_resident(&keys);
        self.visit_unchecked(keys, visit)
    }

    pub(super) fn visit_unchecked(
        &self,
        keys: Range<Key>,
        visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let (excerpt, database) = (self.layers.pager.excerpt(), self.layers.database.borrow());
        if keys.is_empty() {
            Ok(())
        } else if excerpt.known_part(&keys) == keys {
            let rows = excerpt.range(keys.clone()).map(|(key, bytes)| Ok((*key, bytes)));
            self.merge(keys, rows, |bytes| bytes, visit)
        } else {
            debug_assert!(!self.is_paging.get(), "{keys:?} is not in memory");
            let rows = database.snapshot.range(keys.clone()).inspect_err(|_| self.scribe.probe());
            self.merge(keys, rows?, |value| value.value(), visit)
        }
    }

    /// Merges the overlays and the database's rows in key order; the newest value of a key wins.
    fn merge<V>(
        &self,
        keys: Range<Key>,
        mut rows: impl Iterator<Item = Result<(Key, V)>>,
        bytes_of: impl Fn(&V) -> &[u8],
        mut visit: impl FnMut(Key, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let (overlay, frozen) = (self.layers.overlay.borrow(), self.layers.frozen.borrow());
        let mut newer = overlay.range(keys.clone()).peekable();
        let mut older = frozen.iter().flat_map(|frozen| frozen.range(keys.clone())).peekable();
        let mut next_row = || rows.next().transpose().inspect_err(|_| self.scribe.probe());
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
                None => stored.as_ref().map(|head| bytes_of(&head.1)),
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
