//! The metadata store: a journal in front of redb.
//!
//! A batch is appended to the journal, which survives a kill, and then served from an overlay in
//! memory. A full overlay is frozen, and a thread checkpoints it into redb, off the reply path; its
//! journal is deleted after that commit. So at most two overlays and two journals exist.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::{Background, Error, Result, Wire, disk_wait};

use super::backlog::Backlog;
use super::database::{Checkpoint, Database};
use super::dentries::Dentries;
use super::journal::{self, Journal};
use super::record::{Batch, Change, Key, Overlay, Page, Position, Record, Side, Table};
use super::saved_replies::{Op, SavedReply};

/// redb's cache gets one part in this many of the daemon's memory. The page cache is behind it.
const CACHE_SHARE: u64 = 6;

struct Frozen {
    overlay: Arc<Overlay>,
    /// `None` after a failed checkpoint, which is tried again.
    checkpoint: Option<Checkpoint>,
}

pub struct MetadataStore {
    pub dentries: Dentries,
    pub backlog: Backlog,
    dir: PathBuf,
    journal_bytes_max: u64,
    pub(super) journal: RefCell<Journal>,
    overlay: RefCell<Overlay>,
    frozen: RefCell<Option<Frozen>>,
    database: RefCell<Database>,
    /// Records that the next batch deletes.
    spent: RefCell<Vec<Key>>,
    /// A bit for each table that may have records. Many stay empty, and are asked all the time.
    used_tables: Cell<u64>,
}

impl MetadataStore {
    /// Opens or creates the store in `dir`, keeping to about `memory_bytes`. If it has a replica,
    /// `replication` is woken for each change that the replica lacks.
    pub fn open(
        dir: &Path,
        memory_bytes: u64,
        replication: Option<Background>,
    ) -> Result<MetadataStore> {
        let database = Database::open(dir, (memory_bytes / CACHE_SHARE) as usize)?;
        let (journal, changes) = Journal::open(dir)?;
        let store = MetadataStore {
            dentries: Dentries::new(memory_bytes),
            backlog: Backlog::new(replication),
            dir: dir.to_owned(),
            journal_bytes_max: (memory_bytes / 32).min(32 << 20),
            journal: RefCell::new(journal),
            overlay: RefCell::default(),
            frozen: RefCell::default(),
            used_tables: Cell::new(if database.exists() { u64::MAX } else { 0 }),
            database: RefCell::new(database),
            spent: RefCell::default(),
        };
        changes.into_iter().for_each(|batch| store.apply(batch));
        store.all()?.into_iter().for_each(|(key, item)| store.backlog.push(key.major, item));
        Ok(store)
    }

    /// Whether a daemon has kept its records in `dir`.
    pub fn exists(dir: &Path) -> bool {
        journal::generations(dir).is_ok_and(|found| !found.is_empty())
    }

    pub fn get<R: Record>(&self, side: Side, major: u64, minor: u64) -> Result<Option<R>> {
        self.read(Key::new(R::TABLE, side, major, minor), R::decode)?.transpose()
    }

    pub fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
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
    pub fn scan<R: Record>(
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
    pub fn visit<R: Record>(
        &self,
        side: Side,
        (major, minor): Position,
        mut visit: impl FnMut(Key, R) -> bool,
    ) -> Result<()> {
        let keys =
            Key::new(R::TABLE, side, major, minor)..=Key::new(R::TABLE, side, u64::MAX, u64::MAX);
        self.visit_keys(keys, |key, bytes| Ok(visit(key, R::decode(bytes)?)))
    }

    /// Up to `limit` records from `from` on.
    pub fn page<R: Record>(
        &self,
        side: Side,
        from: Position,
        limit: usize,
    ) -> Result<Page<(Key, R)>> {
        let mut records = Vec::new();
        self.visit(side, from, |key, record| {
            records.push((key, record));
            records.len() < limit
        })?;
        let next = records.get(limit - 1).map(|(key, _)| key.following());
        Ok((records, next))
    }

    /// Every record of a table that stays small.
    pub fn all<R: Record>(&self) -> Result<Vec<(Key, R)>> {
        Ok(self.page(Side::Own, (0, 0), usize::MAX)?.0)
    }

    /// The result that a batch has saved for `op`. It fails if a later change has taken the slot:
    /// nobody waits for this one any more, and it may have been done.
    pub fn saved_reply(&self, op: Op) -> Result<Option<u64>> {
        match self.get::<SavedReply>(Side::Own, op.slot, 0)? {
            Some(SavedReply { serial, .. }) if serial > op.serial => {
                Err(Error::io("a change has been overtaken by its caller's next"))
            }
            reply => Ok(reply.filter(|it| it.serial == op.serial).map(|it| it.result)),
        }
    }

    /// A hash of each of the first `limit` records among `keys`.
    pub fn fingerprints(&self, keys: RangeInclusive<Key>, limit: usize) -> Result<Vec<(Key, u64)>> {
        let mut found = Vec::new();
        self.visit_keys(keys, |key, bytes| {
            found.push((key, xxhash_rust::xxh3::xxh3_64(bytes)));
            Ok(found.len() < limit)
        })?;
        Ok(found)
    }

    /// Adds to `batch` the deletion of the daemon's own records under `major`.
    pub fn delete_under(&self, mut batch: Batch, table: Table, major: u64) -> Result<Batch> {
        let keys =
            Key::new(table, Side::Own, major, 0)..=Key::new(table, Side::Own, major, u64::MAX);
        self.visit_keys(keys, |key, _| {
            batch.changes.push((key, None));
            Ok(true)
        })?;
        Ok(batch)
    }

    /// Deletes one of the daemon's own records with the next batch, which saves a write.
    pub fn delete_soon<R: Record>(&self, major: u64, minor: u64) {
        self.spent.borrow_mut().push(Key::new(R::TABLE, Side::Own, major, minor));
    }

    /// Fails if the disk is so full that what is left must be kept for deletions.
    pub fn check_space(&self) -> Result<()> {
        match self.journal.borrow_mut().keep_reserve() {
            true => Ok(()),
            false => Err(Error::new(mayfly_protocol::Errno::ENOSPC, "scratch is full")),
        }
    }

    /// Journals a batch, together with what the replica now lacks.
    pub fn commit(&self, batch: Batch) -> Result<()> {
        let items = self.backlog.items_of(&batch);
        self.commit_unreplicated(
            items.iter().fold(batch, |batch, (serial, item)| batch.put(*serial, 0, item)),
        )?;
        items.into_iter().for_each(|(serial, item)| self.backlog.push(serial, item));
        Ok(())
    }

    /// Notes that the replica has the first `count` items of the backlog.
    pub fn note_replicated(&self, count: usize) -> Result<()> {
        self.commit_unreplicated(self.backlog.deletion(count)).map(|()| self.backlog.pop(count))
    }

    pub fn commit_unreplicated(&self, Batch { mut changes, .. }: Batch) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.rotate_journal()?;
        self.drop_overtaken_reply(&mut changes)?;
        // First, since the batch may put such a record again.
        changes.splice(..0, self.spent.borrow().iter().map(|key| (*key, None)));
        self.journal.borrow_mut().append(&changes)?;
        self.spent.borrow_mut().clear();
        self.apply(changes);
        Ok(())
    }

    /// A change that finishes late must not replace the saved reply of the next one in its slot.
    fn drop_overtaken_reply(&self, changes: &mut Vec<Change>) -> Result<()> {
        if let Some(place) = changes.iter().position(|(key, _)| key.is_in(Table::SavedReply))
            && let (key, Some(new)) = &changes[place]
            && let Some(old) = self.get::<SavedReply>(Side::Own, key.major, 0)?
            && old.serial > SavedReply::decode(new)?.serial
        {
            changes.remove(place);
        }
        Ok(())
    }

    fn apply(&self, changes: Vec<Change>) {
        let mut overlay = self.overlay.borrow_mut();
        for (key, bytes) in changes {
            self.used_tables.update(|used| used | key.table_bit());
            self.dentries.outdate(key);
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
        if first.table_bit() == last.table_bit() && self.used_tables.get() & first.table_bit() == 0
        {
            return Ok(());
        }
        let (overlay, frozen, database) =
            (self.overlay.borrow(), self.frozen.borrow(), self.database.borrow());
        let mut newer = overlay.range(keys.clone()).peekable();
        let mut older =
            frozen.iter().flat_map(|frozen| frozen.overlay.range(keys.clone())).peekable();
        let mut stored_rows = database.range(&keys)?;
        let mut oldest = stored_rows.next().transpose()?;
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
                oldest = stored_rows.next().transpose()?;
            }
        }
    }

    /// Freezes a full overlay. If the checkpoint cannot keep up, the daemon waits for it here.
    fn rotate_journal(&self) -> Result<()> {
        let written = self.journal.borrow().length();
        let full = written > self.journal_bytes_max;
        let is_done =
            |frozen: &Frozen| frozen.checkpoint.as_ref().is_some_and(|it| it.get().is_some());
        let is_due = match &*self.frozen.borrow() {
            Some(frozen) if is_done(frozen) => true,
            // A checkpoint's sync can take long on a disk that programs are filling.
            Some(Frozen { checkpoint: Some(_), .. }) => written > 2 * self.journal_bytes_max,
            _ => full,
        };
        if !is_due {
            return Ok(());
        }
        match self.finish_checkpoint().and_then(|()| if full { self.freeze() } else { Ok(()) }) {
            // With scratch full, deletions must still get through for a while.
            Err(error) if written < 4 * self.journal_bytes_max => {
                tracing::debug!("cannot checkpoint the journal: {error}");
                Ok(())
            }
            result => result,
        }
    }

    fn finish_checkpoint(&self) -> Result<()> {
        let mut slot = self.frozen.borrow_mut();
        let Some(frozen) = slot.as_mut() else { return Ok(()) };
        let mut database = self.database.borrow_mut();
        let checkpoint = match frozen.checkpoint.take() {
            Some(checkpoint) => checkpoint,
            None => database.checkpoint(frozen.overlay.clone())?,
        };
        let result = disk_wait::through(|| checkpoint.wait()).clone();
        database.catch_up(result.is_err())?;
        result?;
        if let Some(Frozen { overlay, .. }) = slot.take() {
            // Freeing so many small values would hold up every client for milliseconds.
            _ = database.in_background(move || drop(overlay));
        }
        Ok(journal::delete_before(&self.dir, self.journal.borrow().generation())?)
    }

    fn freeze(&self) -> Result<()> {
        self.journal.borrow_mut().begin_next()?;
        let overlay = Arc::new(self.overlay.take());
        let checkpoint = self.database.borrow_mut().checkpoint(overlay.clone()).ok();
        *self.frozen.borrow_mut() = Some(Frozen { overlay, checkpoint });
        Ok(())
    }
}

impl Drop for MetadataStore {
    fn drop(&mut self) {
        if let Some(checkpoint) = self.frozen.take().and_then(|frozen| frozen.checkpoint) {
            checkpoint.wait();
        }
    }
}
