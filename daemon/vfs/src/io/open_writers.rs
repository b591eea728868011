//! Who is writing a file, and the report to its owner when a writer has been killed.
//!
//! A node that dies with its writers can report nothing. So owners are also told of each file that
//! stays open for longer than a moment, and of its close.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use mayfly_base::clock::Stamp;
use mayfly_base::task;
use mayfly_protocol::Ino;
use mayfly_rpc::{Router, Rpc};
use mayfly_server::api::{self, Abandon, AnnounceWriter, FindOwnWriters};
use tokio::time::{Instant, sleep};

use super::writer::Writer;
use crate::cache::{Cache, CachedInode};

const CREATION_POLL: Duration = Duration::from_millis(1);

pub struct OpenWriters {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) writer: Rc<Writer>,
    /// Tells these daemons from those of a later rescue.
    pub(crate) run_id: u32,
    /// Kills that the files' owners have yet to hear of.
    pub(crate) unreported: RefCell<BTreeMap<Ino, Stamp>>,
    /// Files that were opened for writing and may still be open, and what their owners know.
    pub(crate) opened: RefCell<BTreeMap<Ino, Told>>,
    /// The times at which the creations began whose replies have yet to come.
    pub(crate) creating: RefCell<BTreeSet<Stamp>>,
    pub(crate) is_reporting: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Told {
    Nothing,
    /// Of an earlier open, which the latest has outdated.
    Earlier,
    Open,
}

/// A new file has its name at its owner before this node knows that it has it open.
pub(crate) struct Creating<'a>(&'a OpenWriters, Stamp);

impl Drop for Creating<'_> {
    fn drop(&mut self) {
        self.0.creating.borrow_mut().remove(&self.1);
    }
}

impl OpenWriters {
    pub(crate) fn serve(self, router: &Router) -> Rc<OpenWriters> {
        let this = Rc::new(self);
        router.add(&this, async |this, FindOwnWriters(files), _| Ok(this.find(&files).await));
        this.rpc.roster().observe(&this, |this, old, new| {
            if old.tenure(this.rpc.rank()) != new.tenure(this.rpc.rank()) {
                // Owners take what was announced in an earlier tenure for left behind.
                let mut opened = this.opened.borrow_mut();
                opened
                    .values_mut()
                    .filter(|told| **told == Told::Open)
                    .for_each(|told| *told = Told::Earlier);
            }
        });
        this
    }

    pub fn run_id(&self) -> u32 {
        self.run_id
    }

    /// Whether a program here has the file open for writing, or has left writes to commit.
    pub async fn has_any(&self, ino: Ino) -> bool {
        self.cache.has_writer(ino).await
    }

    /// Notes that a writer of the file, which was at work at `at`, has been killed.
    pub fn abandon(&self, ino: Ino, at: Stamp) {
        self.unreported
            .borrow_mut()
            .entry(ino)
            .and_modify(|known| *known = at.max(*known))
            .or_insert(at);
        self.cache.background.wake();
    }

    pub(crate) fn begin_creating(&self) -> Creating<'_> {
        let now = self.rpc.clock().tick();
        self.creating.borrow_mut().insert(now);
        Creating(self, now)
    }

    pub(crate) fn note_opened(&self, file: &CachedInode) {
        file.state_mut().writes.opened = self.rpc.clock().tick();
        let mut opened = self.opened.borrow_mut();
        if opened.is_empty() {
            self.cache.background.wake();
        }
        let told = opened.entry(file.ino).or_insert(Told::Nothing);
        if *told == Told::Open {
            *told = Told::Earlier;
        }
    }

    /// Returns whether there may be more to report.
    pub(crate) fn report(self: &Rc<Self>) -> bool {
        let any = !self.unreported.borrow().is_empty() || !self.opened.borrow().is_empty();
        if any && !self.is_reporting.replace(true) {
            let this = self.clone();
            task::start(async move {
                futures::join!(this.report_kills(), this.announce());
                this.is_reporting.set(false);
            });
        }
        any
    }

    async fn report_kills(&self) {
        let kills = self.unreported.borrow().clone();
        let report = async |(ino, at): (Ino, Stamp)| {
            if self.rpc.call(ino.partition(), Abandon { ino, at }).await.is_ok() {
                self.unreported.borrow_mut().retain(|known, latest| (*known, *latest) != (ino, at));
            }
        };
        join_all(kills.into_iter().map(report)).await;
    }

    async fn announce(&self) {
        let mut news = Vec::new();
        let files = Vec::from_iter(self.opened.borrow().keys().copied());
        for ino in files {
            let Some(told) = self.opened.borrow_mut().remove(&ino) else { continue };
            // It may be opened again meanwhile.
            let is_open = self.has_any(ino).await || self.opened.borrow().contains_key(&ino);
            if is_open {
                self.opened.borrow_mut().insert(ino, Told::Open);
            }
            if told != if is_open { Told::Open } else { Told::Nothing } {
                news.push(AnnounceWriter {
                    ino,
                    at: self.rpc.clock().tick(),
                    run: is_open.then_some(self.run_id),
                });
            }
        }
        // An owner that is down keeps what it knows, which errs on the side of the old copy.
        join_all(news.into_iter().map(|call| self.rpc.call(call.ino.partition(), call))).await;
    }

    /// Waits for the creations that are under way. Returns whether they have ended.
    async fn outwait_creations(&self) -> bool {
        let (now, deadline) = (self.rpc.clock().now(), Instant::now() + self.rpc.deadline());
        while self.creating.borrow().first().is_some_and(|began| *began <= now) {
            if Instant::now() >= deadline {
                return false;
            }
            sleep(CREATION_POLL).await;
        }
        true
    }

    /// What this node's programs do to each file. A killed one counts until the owner knows.
    async fn find(&self, files: &[Ino]) -> Vec<api::Writer> {
        let is_certain = self.outwait_creations().await;
        self.cache.fronts.take_posted_writes();
        // What a writer that has gone has left must not pass for the work of a living one.
        let mut left = Vec::new();
        for file in files.iter().filter_map(|ino| self.cache.get(*ino)) {
            let is_dirty = || file.state().writes.is_dirty();
            if self.cache.is_mapped_for_writing(&file)
                && !self.cache.has_writable_description(file.ino).await
                || is_dirty() && !self.cache.is_open(&file).await
            {
                left.push(file);
            }
        }
        if !left.is_empty() {
            // A kill is noticed only while its mappings count.
            self.cache.fronts.unclosed_files();
        }
        let commits = join_all(left.into_iter().map(|file| {
            let writer = self.writer.clone();
            task::finish(Box::pin(async move {
                writer.mappings.tend(&file).await?;
                writer.commit(file.ino).await
            }))
        }));
        // A commit that waits for space waits for the write-back that is asking.
        tokio::select! {
            biased;
            _ = commits => {}
            () = self.writer.buffers.shortage.notified() => {}
        }
        let written = join_all(files.iter().map(|ino| self.has_any(*ino))).await;
        // Afterwards, so that a writer that has been killed in between shows here.
        let unclosed = self.cache.fronts.unclosed_files();
        let is_unreported = |ino: &Ino| self.unreported.borrow().contains_key(ino);
        if files.iter().any(is_unreported) {
            self.report_kills().await;
        }
        let is_synced =
            |file: Rc<CachedInode>| file.state().writes.synced > file.state().inode.history.began;
        let writer = |(ino, is_written): (&Ino, bool)| match !is_certain
            || unclosed.contains(ino)
            || is_unreported(ino)
            || is_written
        {
            false => api::Writer::None,
            true if self.cache.get(*ino).is_some_and(is_synced) => api::Writer::Synced,
            true => api::Writer::Open,
        };
        files.iter().zip(written).map(writer).collect()
    }
}
