//! The engine of the metadata store: a journal in front of redb.
//!
//! A batch is appended to the journal, which survives a kill, and then served from an overlay in
//! memory. A full overlay is frozen, and a thread checkpoints it into redb, off the reply path; its
//! journal is deleted after that commit. So at most two overlays and two journals exist.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::{Error, Result, disk_wait};

use super::database::{Checkpoint, Database};
use super::dentries::Dentries;
use super::journal::{self, Journal};
use super::record::{Change, Key, Overlay};
use super::standby::Standby;

/// redb's cache gets one part in this many of the daemon's memory. The page cache is behind it.
const CACHE_SHARE: u64 = 6;

struct Frozen {
    overlay: Arc<Overlay>,
    /// `None` after a failed checkpoint, which is tried again.
    checkpoint: Option<Checkpoint>,
}

type FailureObserver = Box<dyn Fn(&io::Error)>;

pub(super) struct Engine {
    pub(super) dentries: Dentries,
    pub(super) dir: PathBuf,
    journal_bytes_max: u64,
    pub(super) journal: RefCell<Journal>,
    overlay: RefCell<Overlay>,
    frozen: RefCell<Option<Frozen>>,
    database: RefCell<Database>,
    pub(super) standby: RefCell<Option<Standby>>,
    /// Records that the next batch deletes.
    spent: RefCell<Vec<Key>>,
    /// A bit for each table that may have records. Many stay empty, and are asked all the time.
    used_tables: Cell<u64>,
    pub(super) on_failure: OnceCell<FailureObserver>,
}

impl Engine {
    pub(super) fn open(dir: &Path, standby: Option<&Path>, memory_bytes: u64) -> Result<Engine> {
        let standby = standby.and_then(|it| {
            let warn = |error: &Error| tracing::warn!("no standby in {}: {error}", it.display());
            Standby::begin(dir, it).inspect_err(warn).ok()
        });
        let database = Database::open(dir, (memory_bytes / CACHE_SHARE) as usize)?;
        let (journal, changes) = Journal::open(dir)?;
        let store = Engine {
            dentries: Dentries::new(memory_bytes),
            dir: dir.to_owned(),
            journal_bytes_max: (memory_bytes / 32).min(32 << 20),
            journal: RefCell::new(journal),
            overlay: RefCell::default(),
            frozen: RefCell::default(),
            used_tables: Cell::new(if database.exists() { u64::MAX } else { 0 }),
            database: RefCell::new(database),
            standby: RefCell::new(standby),
            spent: RefCell::default(),
            on_failure: OnceCell::new(),
        };
        changes.into_iter().for_each(|batch| store.apply(batch));

        Ok(store)
    }

    pub(super) fn read<T>(&self, key: Key, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        if self.used_tables.get() & key.table_bit() == 0 {
            return Ok(None);
        }
        let (overlay, frozen) = (self.overlay.borrow(), self.frozen.borrow());
        match overlay.get(&key).or_else(|| frozen.as_ref()?.overlay.get(&key)) {
            Some(bytes) => Ok(bytes.as_deref().map(read)),
            None => self.database.borrow().read(key, read).inspect_err(|_| self.probe()),
        }
    }

    pub(super) fn check_space(&self) -> Result<()> {
        if self.journal.borrow_mut().keep_reserve() {
            return Ok(());
        }
        self.report(&io::Error::from_raw_os_error(libc::ENOSPC));
        Err(Error::new(mayfly_protocol::Errno::ENOSPC, "scratch is full"))
    }

    pub(super) fn delete_soon(&self, key: Key) {
        self.spent.borrow_mut().push(key);
    }

    pub(super) fn commit(&self, mut changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.rotate_journal().inspect_err(|_| self.probe())?;
        // First, since the batch may put such a record again.
        changes.splice(..0, self.spent.borrow().iter().map(|key| (*key, None)));
        self.append(&changes)?;
        self.spent.borrow_mut().clear();
        self.apply(changes);
        Ok(())
    }

    fn append(&self, changes: &[Change]) -> io::Result<()> {
        let appended = self.journal.borrow_mut().append(changes);
        appended.inspect_err(|error| self.report(error))
    }

    pub(super) fn report(&self, error: &io::Error) {
        self.on_failure.get().inspect(|on_failure| on_failure(error));
    }

    pub(super) fn hand_over(&self) -> Result<()> {
        let standby = self.standby.take().ok_or_else(|| Error::io("there is no standby"))?;
        standby.take_over(self.overlay.borrow().clone())?;
        // On a disk that is only full, these must not pass for current if the standby is lost.
        _ = journal::delete_before(&self.dir, u64::MAX);
        Ok(())
    }

    pub(super) fn probe(&self) {
        _ = self.append(&[]);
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
        let (overlay, frozen, database) =
            (self.overlay.borrow(), self.frozen.borrow(), self.database.borrow());
        let mut newer = overlay.range(keys.clone()).peekable();
        let mut older =
            frozen.iter().flat_map(|frozen| frozen.overlay.range(keys.clone())).peekable();
        let mut stored_rows = database.range(&keys).inspect_err(|_| self.probe())?;
        let mut next_row = || stored_rows.next().transpose().inspect_err(|_| self.probe());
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
                Some((_, bytes)) => bytes.as_deref(),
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
        if let Some(lost) = self.standby.borrow_mut().take_if(|it| !it.follow(&overlay)) {
            tracing::warn!("the standby in {} has failed or fallen behind", lost.dir().display());
        }
        let checkpoint = self.database.borrow_mut().checkpoint(overlay.clone()).ok();
        *self.frozen.borrow_mut() = Some(Frozen { overlay, checkpoint });
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(checkpoint) = self.frozen.take().and_then(|frozen| frozen.checkpoint) {
            checkpoint.wait();
        }
    }
}
