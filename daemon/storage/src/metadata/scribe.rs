//! The scribe: has the home's device append batches to the journal, and make the checkpoints.
//!
//! All batches that gather during one append go into the next. If the checkpoints cannot keep up, it
//! holds the appends back, and with them every reply that depends on one.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mayfly_base::{Error, JournalProgress, Result, task};
use mayfly_protocol::Errno;
use tokio::time::Instant;

use super::database::Database;
use super::journal::{self, Extent, Journal, RESERVE_BYTES};
use super::pager::Pager;
use super::record::{Change, Overlay};
use super::standby::Standby;
use crate::device::{Chore, Device, is_limit};

/// After a checkpoint that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

type FailureObserver = Box<dyn Fn(&io::Error)>;

/// Where records are, from the newest to the oldest.
pub(super) struct Layers {
    pub(super) overlay: RefCell<Overlay>,
    pub(super) frozen: RefCell<Option<Arc<Overlay>>>,
    pub(super) pager: Rc<Pager>,
    pub(super) database: RefCell<Database>,
    /// Shared while the device reads the database, which is replaced only in between.
    pub(super) reading: tokio::sync::RwLock<()>,
}

pub(super) struct Scribe {
    pub(super) dir: PathBuf,
    pub(super) progress: Rc<JournalProgress>,
    /// Until the daemon serves, one that does all at once.
    pub(super) device: RefCell<Rc<dyn Device>>,
    pub(super) standby: RefCell<Option<Standby>>,
    pub(super) on_failure: OnceCell<FailureObserver>,
    layers: Rc<Layers>,
    journal: Arc<Mutex<Journal>>,
    journal_bytes_max: u64,
    /// As of the last append.
    pub(super) extent: Cell<Extent>,
    unwritten: RefCell<Vec<u8>>,
    is_writing: Cell<bool>,
    checkpointing: Arc<tokio::sync::Mutex<()>>,
    failed_checkpoint: RefCell<Option<(Instant, Error)>>,
}

impl Scribe {
    pub(super) fn new(
        (dir, device): (&Path, Rc<dyn Device>),
        journal: Journal,
        standby: Option<Standby>,
        layers: &Rc<Layers>,
        journal_bytes_max: u64,
    ) -> Rc<Scribe> {
        let (progress, on_failure, unwritten, is_writing) = Default::default();
        let (checkpointing, failed_checkpoint) = Default::default();
        Rc::new(Scribe {
            dir: dir.into(),
            progress,
            device: RefCell::new(device),
            standby: RefCell::new(standby),
            on_failure,
            layers: layers.clone(),
            extent: journal.extent().into(),
            journal: Arc::new(journal.into()),
            journal_bytes_max,
            unwritten,
            is_writing,
            checkpointing,
            failed_checkpoint,
        })
    }

    pub(super) fn device(&self) -> Rc<dyn Device> {
        self.device.borrow().clone()
    }

    pub(super) fn report(&self, error: &io::Error) {
        self.on_failure.get().inspect(|on_failure| on_failure(error));
    }

    /// Fails unless the disk will take `bytes` beyond the batches that wait.
    pub(super) fn check_room(&self, bytes: u64) -> Result<()> {
        let (extent, waiting) = (self.extent.get(), self.unwritten.borrow().len() as u64);
        let has_freed = || {
            let usage = self.device().usage();
            usage.is_ok_and(|it| it.is_none_or(|it| it.free_bytes >= 2 * RESERVE_BYTES))
        };
        match self.progress.failure() {
            Some(failure) if failure.errno == Errno::EIO => return Err(failure),
            None if !extent.is_short
                || extent.length + waiting + bytes <= extent.reserved_length => {}
            _ if has_freed() => self.progress.set_failure(None),
            _ => {
                self.report(&io::Error::from_raw_os_error(libc::ENOSPC));
                return Err(Error::new(Errno::ENOSPC, "scratch is full"));
            }
        }
        Ok(())
    }

    /// Queues a batch and returns its number, unless it could not be kept.
    pub(super) fn accept(self: &Rc<Self>, changes: &[Change]) -> Result<u64> {
        // With scratch full, deletions must still get through for a while.
        if self.extent.get().length > 4 * self.journal_bytes_max
            && self.failed_checkpoint.borrow().is_some()
        {
            self.begin_checkpoint();
            self.failed_checkpoint.borrow().clone().map_or(Ok(()), |(_, error)| Err(error))?;
        }
        let bytes = journal::frame_bytes(changes);
        self.check_room(bytes)?;
        self.unwritten.borrow_mut().reserve(bytes as usize);
        journal::encode(changes, &mut self.unwritten.borrow_mut());
        Ok(self.progress.note_committed())
    }

    /// Has what is queued appended. It fails if that is known at once.
    pub(super) fn write(self: &Rc<Self>) -> Result<()> {
        if !self.is_writing.replace(true) {
            task::start(self.clone().write_all());
        }
        self.progress.failure().map_or(Ok(()), Err)
    }

    /// Finds out whether the journal still works. The caller may be reading records.
    pub(super) fn probe(self: &Rc<Self>) {
        if self.progress.failure().is_none() {
            // Only an observer can make anything of the outcome.
            self.on_failure.get().inspect(|_| self.progress.begin_probe());
            journal::encode(&[], &mut self.unwritten.borrow_mut());
            _ = self.write();
        }
    }

    async fn write_all(self: Rc<Self>) {
        while !self.unwritten.borrow().is_empty() {
            let length = self.extent.get().length;
            if length > 2 * self.journal_bytes_max {
                drop(self.checkpointing.lock().await);
            }
            // With scratch full, the present file goes on.
            if length > self.journal_bytes_max
                && self.layers.frozen.borrow().is_none()
                && let Ok(extent) = self.on_journal(Journal::begin_next).await
            {
                self.extent.set(extent);
                self.freeze();
            }
            if let Err(error) = self.append().await {
                self.report(&error);
                let failure = if is_limit(&error) { error.into() } else { Error::io(error) };
                self.progress.set_failure(Some(failure));
                break;
            }
            self.begin_checkpoint();
        }
        self.is_writing.set(false);
    }

    /// What it has of batches that are not written yet must not reach the database before the journal.
    fn freeze(&self) {
        let Layers { overlay, frozen, .. } = &*self.layers;
        if let Ok(mut overlay) = overlay.try_borrow_mut() {
            let overlay = Arc::new(std::mem::take(&mut *overlay));
            if let Some(lost) = self.standby.borrow_mut().take_if(|it| !it.follow(&overlay)) {
                let shown = lost.dir().display();
                tracing::warn!("the standby in {shown} has failed or fallen behind");
            }
            frozen.replace(Some(overlay));
        }
    }

    async fn on_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal) -> T + Send + 'static,
    ) -> T {
        let journal = self.journal.clone();
        let work = move || work(&mut journal.lock().unwrap_or_else(PoisonError::into_inner));
        self.device().call(Chore::Journal, work).await
    }

    async fn append(&self) -> io::Result<()> {
        let (frames, last) = (self.unwritten.take(), self.progress.committed());
        let probes = self.progress.begun_probes();
        let append = move |it: &mut Journal| (it.append(&frames), it.extent(), frames);
        let (appended, extent, frames) = self.on_journal(append).await;
        self.extent.set(extent);
        self.progress.end_probes(probes);
        match appended {
            Ok(()) => self.progress.note_written(last),
            Err(_) => _ = self.unwritten.borrow_mut().splice(..0, frames),
        }
        appended
    }

    /// Starts one, if an overlay waits for that.
    fn begin_checkpoint(self: &Rc<Self>) {
        let Layers { frozen, database, .. } = &*self.layers;
        let is_paused = |(since, _): &(Instant, Error)| since.elapsed() < RETRY_PAUSE;
        if let Some(overlay) = frozen.try_borrow_mut().ok().and_then(|frozen| frozen.clone())
            && !self.failed_checkpoint.borrow().as_ref().is_some_and(is_paused)
            && let Ok(guard) = self.checkpointing.clone().try_lock_owned()
        {
            let (this, write) = (self.clone(), database.borrow().checkpoint(overlay));
            task::start(async move {
                let made = this.finish_checkpoint(write).await;
                made.as_ref().err().inspect(|it| tracing::debug!("cannot make a checkpoint: {it}"));
                this.failed_checkpoint.replace(made.err().map(|error| (Instant::now(), error)));
                drop(guard);
            });
        }
    }

    async fn finish_checkpoint(
        &self,
        write: impl FnOnce() -> Result<Database> + Send + 'static,
    ) -> Result<()> {
        let (device, Layers { frozen, pager, database, reading, .. }) =
            (self.device(), &*self.layers);
        let written = device.call(Chore::Checkpoint, write).await;
        let turn = reading.write().await;
        let written = match written {
            Ok(written) => written,
            Err(error) => {
                let reopen = database.borrow_mut().reopen();
                if let Some(reopen) = reopen
                    && let Ok(reopened) = device.call(Chore::Lookup, reopen).await
                {
                    database.replace(reopened);
                }
                return Err(error);
            }
        };
        let overlay = frozen.take().unwrap_or_default();
        let old = (pager.clear(&written.outline, &overlay), database.replace(written), overlay);
        drop(turn);
        let (dir, generation) = (self.dir.clone(), self.extent.get().generation);
        let clear = move || {
            // Freeing so many small values would hold up every client for milliseconds.
            drop(old);
            _ = journal::delete_before(&dir, generation);
        };
        device.call(Chore::Checkpoint, clear).await;
        Ok(())
    }

    /// Gives the standby what it lacks, and waits for that.
    pub(super) fn hand_over(&self) -> Result<()> {
        let standby = self.standby.take().ok_or_else(|| Error::io("there is no standby"))?;
        standby.take_over(self.layers.overlay.borrow().clone())?;
        // On a disk that is only full, these must not pass for current if the standby is lost.
        _ = journal::delete_before(&self.dir, u64::MAX);
        Ok(())
    }
}
