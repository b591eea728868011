//! Pages that mappings may change: keeping their bases, writing them back, and bounding both.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_vfs::{Vfs, scan_interval};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{Instant, sleep};

use super::bases::Bases;
use super::kernel::Kernel;
use super::pages::{Pages, WHOLE};

/// Bases get about this part of the daemon's memory.
pub(super) const MEMORY_SHARE: u64 = 8;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// A request holds pages that have to be dropped too, so it cannot wait until there is memory.
const THROTTLE: Duration = Duration::from_millis(10);

pub(super) struct Mapped {
    pub(super) vfs: Rc<Vfs>,
    pub(super) kernel: Rc<Kernel>,
    pub(super) pages: Rc<Pages>,
    pub(super) bases_bytes_max: u64,
    /// The files that have bases.
    pub(super) watched: RefCell<BTreeSet<Ino>>,
    pub(super) is_shrinking: Cell<bool>,
}

impl Mapped {
    /// Runs `note` for bytes that go into the kernel's pages, if a mapping could change those.
    pub(super) async fn keep_bases(self: &Rc<Self>, ino: Ino, note: impl FnOnce(&mut Bases)) {
        if !self.pages.may_be_mapped(ino) {
            return;
        }
        self.pages.bases(ino, note);
        if self.watched.borrow_mut().insert(ino) {
            spawn_local(self.clone().watch(ino));
        }
        let taken = self.pages.bases_bytes.get();
        if taken > self.bases_bytes_max && !self.is_shrinking.replace(true) {
            spawn_local(self.clone().shrink());
        }
        if taken > 2 * self.bases_bytes_max {
            sleep(THROTTLE * (taken / self.bases_bytes_max) as u32).await;
        }
    }

    /// Collects a file's changes now and then, so that other nodes see them with no `msync`.
    async fn watch(self: Rc<Self>, ino: Ino) {
        let mut collected = Instant::now();
        while self.pages.bases(ino, |bases| bases.has_any(&WHOLE)) {
            sleep(WATCH_INTERVAL).await;
            if collected.elapsed()
                >= scan_interval(self.pages.bases(ino, |bases| bases.memory_bytes()))
            {
                // A failure sticks to the file.
                _ = self.pages.collect_mapped(ino, WHOLE).await;
                collected = Instant::now();
            }
        }
        self.watched.borrow_mut().remove(&ino);
    }

    async fn shrink(self: Rc<Self>) {
        // Pages that are being dropped are written back one by one, and these in long runs.
        self.kernel.write_back_all().await;
        let size = |ino: &Ino| self.pages.bases(*ino, |bases| bases.memory_bytes());
        let largest = self.watched.borrow().iter().copied().max_by_key(size);
        if let Some(ino) = largest
            && let Some(bytes) = self.pages.bases(ino, |bases| bases.older_half())
        {
            _ = self.pages.empty(ino, bytes).await;
        }
        self.is_shrinking.set(false);
    }

    /// Collects the files other than `except` that a thread can write through a mapping.
    pub(super) async fn collect_mapped_by(&self, thread: u32, except: Ino) {
        let mut files = self.watched.borrow().clone();
        files.remove(&except);
        if files.is_empty() {
            return;
        }
        // Reading this waits for the process's page faults, and so for this thread.
        let maps = spawn_blocking(move || std::fs::read(format!("/proc/{thread}/maps"))).await;
        if let Ok(Ok(maps)) = maps {
            let mapped = shared_inodes(&String::from_utf8_lossy(&maps));
            files.retain(|ino| mapped.contains(ino));
        }
        for ino in files {
            _ = self.pages.collect_mapped(ino, WHOLE).await;
        }
    }

    /// Writes what mappings have changed in pages that the kernel is writing back.
    pub(super) async fn write_back(&self, ino: Ino, offset: u64, bytes: Bytes) -> Result<()> {
        let changes = self.pages.bases(ino, |bases| bases.changes(offset, bytes));
        self.pages.with(ino, |pages| pages.writing_back += 1);
        let written = async {
            for (offset, content) in changes {
                self.vfs.writer.write_mapped(ino, offset, content).await?;
            }
            self.pages.commit_mapped(ino).await
        };
        let written = written.await;
        self.pages.with(ino, |pages| pages.writing_back = pages.writing_back.saturating_sub(1));
        written
    }
}

/// The inode numbers of the shared mappings in a process's `maps`.
fn shared_inodes(maps: &str) -> Vec<Ino> {
    let inode = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        fields.nth(1).filter(|access| access.ends_with('s'))?;
        fields.nth(2)?.parse().ok().map(Ino)
    };
    maps.lines().filter_map(inode).collect()
}
