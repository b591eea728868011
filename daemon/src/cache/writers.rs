//! Who is writing a file, and the report to its home when a writer has been killed.
//!
//! A node that dies with its writers can report nothing. So homes are also told of each file that
//! stays open for longer than a moment, and of its close.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashSet;
use tokio::time::{Instant, sleep};

use super::file::File;
use crate::clock::Stamp;
use crate::error::Result;
use crate::home::{Abandon, AnnounceWriter};
use crate::node::Node;
use crate::peer::Call;
use crate::task;

const CREATION_POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Writers {
    /// Kills that the files' homes have yet to hear of.
    unreported: RefCell<BTreeMap<Ino, Stamp>>,
    /// Files that were opened for writing and may still be open, and what their homes know.
    opened: RefCell<BTreeMap<Ino, Told>>,
    /// The times at which the creations began whose replies have yet to come.
    creating: RefCell<BTreeSet<Stamp>>,
    is_reporting: Cell<bool>,
    unclosed: OnceCell<Box<dyn Fn() -> FxHashSet<Ino>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Told {
    Nothing,
    /// Of an earlier open, which the latest has outdated.
    Earlier,
    Open,
}

impl Told {
    fn reopen(&mut self) {
        if *self == Told::Open {
            *self = Told::Earlier;
        }
    }
}

/// What is being done to a file, from the least to the most telling.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writer {
    None,
    Open,
    /// It is open, and has been synced since it began.
    Synced,
}

/// A new file has its name at its home before this node knows that it has it open.
pub(crate) struct Creating<'a>(&'a Writers, Stamp);

impl Drop for Creating<'_> {
    fn drop(&mut self) {
        self.0.creating.borrow_mut().remove(&self.1);
    }
}

impl Node {
    pub(crate) fn begin_creating(&self) -> Creating<'_> {
        let (writers, now) = (&self.cache.writers, self.clock.tick());
        writers.creating.borrow_mut().insert(now);
        Creating(writers, now)
    }

    /// Waits for the creations that are under way. Returns whether they have ended.
    async fn outwait_creations(&self) -> bool {
        let (now, deadline) = (self.clock.now(), Instant::now() + self.settings.deadline);
        while self.cache.writers.creating.borrow().first().is_some_and(|began| *began <= now) {
            if Instant::now() >= deadline {
                return false;
            }
            sleep(CREATION_POLL).await;
        }
        true
    }

    /// Tells these daemons from those of a later rescue, which have another secret.
    pub(crate) fn run_id(&self) -> u32 {
        xxhash_rust::xxh3::xxh3_64(&self.settings.secret) as u32
    }

    /// Sets what reports killed clients, and returns the files that the others have yet to close.
    pub(crate) fn set_unclosed_files(&self, find: impl Fn() -> FxHashSet<Ino> + 'static) {
        _ = self.cache.writers.unclosed.set(Box::new(find));
    }

    pub(crate) fn note_writer(&self, file: &File) {
        file.state_mut().writes.opened = self.clock.tick();
        let mut opened = self.cache.writers.opened.borrow_mut();
        if opened.is_empty() {
            self.schedule_chores();
        }
        opened.entry(file.ino).or_insert(Told::Nothing).reopen();
    }

    /// As `fsync`.
    pub(crate) async fn sync(&self, ino: Ino) -> Result<()> {
        self.commit(ino).await?;
        if let Some(file) = self.file(ino) {
            file.state_mut().writes.synced = self.clock.tick();
        }
        Ok(())
    }

    /// Notes that a writer of the file, which was at work at `at`, has been killed.
    pub(crate) fn abandon(&self, ino: Ino, at: Stamp) {
        let mut unreported = self.cache.writers.unreported.borrow_mut();
        let known = unreported.entry(ino).or_default();
        *known = at.max(*known);
        self.schedule_chores();
    }

    async fn report_kills(&self) {
        let kills = self.cache.writers.unreported.borrow().clone();
        let report = async |(ino, at): (Ino, Stamp)| {
            if self.call(ino.owner(), Abandon { ino, at }).await.is_ok() {
                let mut unreported = self.cache.writers.unreported.borrow_mut();
                unreported.retain(|known, latest| (*known, *latest) != (ino, at));
            }
        };
        join_all(kills.into_iter().map(report)).await;
    }

    async fn announce_writers(&self) {
        let (opened, mut news) = (&self.cache.writers.opened, Vec::new());
        for (ino, told) in opened.take() {
            let is_open = self.has_writer(ino);
            if is_open {
                opened.borrow_mut().insert(ino, Told::Open);
            }
            let known = if is_open { Told::Open } else { Told::Nothing };
            if told != known {
                news.push((ino, self.clock.tick(), is_open.then(|| self.run_id())));
            }
        }
        let announce = async |(ino, at, run): (Ino, Stamp, Option<u32>)| {
            // A home that is down keeps what it knows, which errs on the side of the old copy.
            _ = self.call(ino.owner(), AnnounceWriter { ino, at, run }).await;
        };
        join_all(news.into_iter().map(announce)).await;
    }

    /// Returns whether there may be more to report.
    pub(super) fn report_writers(&self) -> bool {
        let writers = &self.cache.writers;
        let any = !writers.unreported.borrow().is_empty() || !writers.opened.borrow().is_empty();
        if any && !writers.is_reporting.replace(true) {
            let node = self.clone();
            task::start(async move {
                futures::join!(node.report_kills(), node.announce_writers());
                node.cache.writers.is_reporting.set(false);
            });
        }
        any
    }

    /// What this node's programs do to each file. A killed one counts until the home knows.
    async fn own_writers(&self, files: &[Ino]) -> Vec<Writer> {
        let is_certain = self.outwait_creations().await;
        self.take_posted_writes();
        // What a killed writer has left must not pass for the work of a living one.
        let is_left = |file: &Rc<File>| file.state().writes.is_dirty() && !self.is_open(file);
        let left = files.iter().filter_map(|ino| self.file(*ino)).filter(is_left);
        join_all(left.map(|file| self.commit(file.ino))).await;
        let unclosed = self.cache.writers.unclosed.get().map(|find| find()).unwrap_or_default();
        let unreported = |ino: &Ino| self.cache.writers.unreported.borrow().contains_key(ino);
        if files.iter().any(unreported) {
            self.report_kills().await;
        }
        let writer = |ino: &Ino| {
            let is_open =
                !is_certain || unclosed.contains(ino) || unreported(ino) || self.has_writer(*ino);
            let is_synced = |file: &File| {
                let state = file.state();
                state.writes.synced > state.inode.history.began
            };
            match is_open {
                false => Writer::None,
                true if self.file(*ino).is_some_and(|file| is_synced(&file)) => Writer::Synced,
                true => Writer::Open,
            }
        };
        files.iter().map(writer).collect()
    }
}

/// To the home of some files: who is writing each? `None` if a node that may be does not answer.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FindWriters(pub(crate) Vec<Ino>);

impl Call for FindWriters {
    type Reply = Vec<Option<Writer>>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let mut by_holder = BTreeMap::<Rank, Vec<usize>>::new();
        for (index, ino) in self.0.iter().enumerate() {
            for holder in node.holder_ranks(*ino) {
                by_holder.entry(holder).or_default().push(index);
            }
        }
        let ask = async |(holder, indices): (Rank, Vec<usize>)| {
            let files = indices.iter().map(|index| self.0[*index]).collect();
            (indices, node.call(holder, FindOwnWriters(files)).await.ok())
        };
        let mut writers = vec![Some(Writer::None); self.0.len()];
        for (indices, answer) in join_all(by_holder.into_iter().map(ask)).await {
            for (place, index) in indices.into_iter().enumerate() {
                let found = answer.as_ref().and_then(|answer| answer.get(place).copied());
                writers[index] = writers[index].zip(found).map(|(known, found)| known.max(found));
            }
        }
        Ok(writers)
    }
}

/// From a home to a holder of these files.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FindOwnWriters(Vec<Ino>);

impl Call for FindOwnWriters {
    type Reply = Vec<Writer>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Vec<Writer>> {
        Ok(node.own_writers(&self.0).await)
    }
}
