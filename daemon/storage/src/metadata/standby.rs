//! The standby: a database on another drive, where the records go on if theirs fails or fills up.
//!
//! It gets each checkpoint on a thread of its own, and has no journal. What has changed since the
//! last checkpoint is in the daemon's memory, and follows when the standby takes over.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use mayfly_base::{Error, Result, disk_wait};

use super::database::{self, FILE};
use super::journal::Journal;
use super::record::Overlay;

/// A standby that is further behind is given up, since each checkpoint waits in memory.
const CHECKPOINTS_BEHIND_MAX: usize = 4;
const CACHE_BYTES: usize = 8 << 20;

pub(super) struct Standby {
    dir: PathBuf,
    /// `None` is the last, and says that the database is complete.
    checkpoints: SyncSender<Option<Arc<Overlay>>>,
    thread: JoinHandle<Result<()>>,
}

impl Standby {
    /// Begins in `dir` with a copy of the database in `home`, which nobody has open.
    pub(super) fn begin(home: &Path, dir: &Path) -> Result<Standby> {
        let path = dir.join(FILE);
        _ = fs::remove_file(&path);
        if let Err(error) = fs::copy(home.join(FILE), &path)
            && error.kind() != ErrorKind::NotFound
        {
            _ = fs::remove_file(&path);
            return Err(error.into());
        }
        let (checkpoints, queue) = sync_channel(CHECKPOINTS_BEHIND_MAX);
        let work = move || write_all(&path, &queue).inspect_err(|_| _ = fs::remove_file(&path));
        let thread = std::thread::Builder::new().name("mayfly-standby".into()).spawn(work)?;
        Ok(Standby { dir: dir.into(), checkpoints, thread })
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns false if it has failed or fallen behind.
    pub(super) fn follow(&self, checkpoint: &Arc<Overlay>) -> bool {
        self.checkpoints.try_send(Some(checkpoint.clone())).is_ok()
    }

    /// Adds the latest changes, and makes its directory one that a store can be opened in.
    pub(super) fn take_over(self, latest: Overlay) -> Result<()> {
        let written = disk_wait::through(|| {
            _ = [Some(Arc::new(latest)), None].map(|it| self.checkpoints.send(it));
            self.thread.join()
        });
        written.map_err(|_| Error::io("its thread has ended"))??;
        Journal::open(&self.dir).map(drop)
    }
}

fn write_all(path: &Path, queue: &Receiver<Option<Arc<Overlay>>>) -> Result<()> {
    let mut opened = None;
    while let Some(overlay) = queue.recv().map_err(Error::io)? {
        let database = match &opened {
            Some(database) => database,
            None => opened.insert(database::open_or_create(path, CACHE_BYTES)?),
        };
        database::write(database, &overlay)?;
    }
    Ok(())
}
