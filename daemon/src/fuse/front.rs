//! The parts that serve one mount, and what they offer the VFS.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use mayfly_base::{Result, ThreadPool, assemble};
use mayfly_protocol::{Ino, LockMode};
use mayfly_server::Dependencies;
use mayfly_vfs::{Change, KernelLocks, PageCache, PageUse, Vfs, Watchers};

use super::directory_locks::{DirectoryLocks, RECORD_DIR};
use super::events::Events;
use super::files::Files;
use super::handles::Handles;
use super::inodes::Inodes;
use super::kernel::Kernel;
use super::kills::Kills;
use super::listing::Listings;
use super::locks::Locks;
use super::mapped::{MEMORY_SHARE, Mapped};
use super::names::Names;
use super::pages::Pages;
use super::standby::OpenFiles;
use crate::activity::Recorder;

pub(super) struct Front {
    pub(super) vfs: Rc<Vfs>,
    pub(super) recorder: Rc<Recorder>,
    pub(super) workers: ThreadPool,
    pub(super) inodes: Rc<Inodes>,
    pub(super) names: Rc<Names>,
    pub(super) listings: Rc<Listings>,
    pub(super) files: Rc<Files>,
    pub(super) locks: Rc<Locks>,
    pub(super) directory_locks: Rc<DirectoryLocks>,
    pub(super) kills: Rc<Kills>,
    pages: Rc<Pages>,
    events: Rc<Events>,
}

impl Front {
    pub(super) fn new(
        vfs: &Rc<Vfs>,
        dependencies: &Dependencies,
        recorder: &Rc<Recorder>,
        node_dir: &Path,
        kernel: Kernel,
        open_files: OpenFiles,
    ) -> Front {
        let Dependencies { rpc, chunks, memory_bytes, .. } = dependencies;
        let (kernel, open_files) = (Rc::new(kernel), Rc::new(open_files));
        let (inodes, handles) = (Rc::<Inodes>::default(), Rc::<Handles>::default());
        let (bases_bytes_max, record_dir) =
            (memory_bytes / MEMORY_SHARE, node_dir.join(RECORD_DIR));

        let pages = Rc::new(
            assemble!(Pages { vfs, kernel, inodes, open_files; opens, raised, bases_bytes }),
        );
        let mapped = Rc::new(
            assemble!(Mapped { vfs, kernel, pages, bases_bytes_max; watched, is_shrinking }),
        );
        let events =
            Rc::new(assemble!(Events { vfs, kernel, pages; watched, written, turn, thread, past }));
        let names = Rc::new(assemble!(Names { vfs, inodes, pages, events; retries }));
        let listings = Rc::new(assemble!(Listings { vfs; open, handles }));
        let locks = Rc::new(
            assemble!(Locks { vfs, kernel, handles, pages, mapped; holders, waiting, closing, guarded, committing }),
        );
        let directory_locks =
            Rc::new(assemble!(DirectoryLocks { kernel, chunks, record_dir; held, is_polled }));
        let kills = Rc::new(assemble!(Kills { vfs, rpc; writing }));
        let files = Rc::new(assemble!(Files {
            vfs,
            recorder,
            inodes,
            handles,
            pages,
            mapped,
            events,
            locks,
            kills
        }));
        let (vfs, recorder) = (vfs.clone(), recorder.clone());
        Front {
            vfs,
            recorder,
            workers: rpc.workers().clone(),
            inodes,
            names,
            listings,
            files,
            locks,
            directory_locks,
            kills,
            pages,
            events,
        }
    }
}

impl PageCache for Front {
    fn holds(&self, ino: Ino) -> bool {
        self.pages.holds(ino)
    }

    fn usage(&self, ino: Ino) -> PageUse {
        self.pages.usage(ino)
    }

    fn invalidate(&self, ino: Ino) -> LocalBoxFuture<'static, ()> {
        self.pages.invalidate(ino)
    }

    fn note_overwritten(&self, ino: Ino, bytes: Range<u64>) {
        self.pages.note_overwritten(ino, bytes);
    }

    fn drop_overwritten(&self, ino: Ino) -> LocalBoxFuture<'static, Result<()>> {
        let pages = self.pages.clone();
        Box::pin(async move { pages.drop_overwritten(ino).await })
    }

    fn collect(&self, ino: Ino, bytes: Range<u64>) -> LocalBoxFuture<'static, Result<()>> {
        let pages = self.pages.clone();
        Box::pin(async move { pages.collect_mapped(ino, bytes).await })
    }
}

impl KernelLocks for Front {
    fn finish_closes(&self, ino: Ino) -> LocalBoxFuture<'static, ()> {
        let locks = self.locks.clone();
        Box::pin(async move { locks.finish_closes(ino).await })
    }

    fn lock_directory(
        &self,
        ino: Ino,
        token: i64,
        mode: LockMode,
    ) -> LocalBoxFuture<'static, Result<()>> {
        let locks = self.directory_locks.clone();
        Box::pin(async move { locks.lock(ino, token, mode).await })
    }

    fn release_closed(&self) {
        self.directory_locks.release_closed();
    }
}

impl Watchers for Front {
    fn add(&self, ino: Ino, lasts: Box<dyn Fn() -> bool>) {
        self.events.add(ino, lasts);
    }

    fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    fn raise(&self, change: Change) -> LocalBoxFuture<'static, ()> {
        let events = self.events.clone();
        // The change has been made, and a path that has gone meanwhile has events of its own.
        Box::pin(async move { _ = events.repeat(change).await })
    }

    fn note_writer(&self, ino: Ino, modified: bool) {
        self.events.note_writer(ino, modified);
    }
}
