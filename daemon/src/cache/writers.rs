//! Who is writing a file, and the report to its home when a writer has been killed.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashSet;

use super::file::File;
use crate::clock::Stamp;
use crate::error::Result;
use crate::home::Abandon;
use crate::node::Node;
use crate::peer::Call;
use crate::task;

#[derive(Default)]
pub(super) struct Writers {
    /// Kills that the files' homes have yet to hear of.
    unreported: RefCell<BTreeMap<Ino, Stamp>>,
    unclosed: OnceCell<Box<dyn Fn() -> FxHashSet<Ino>>>,
}

/// What is being done to a file, from the least to the most telling.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writer {
    None,
    Open,
    /// It is open, and has been synced since it began.
    Synced,
}

impl Node {
    /// Sets what reports killed clients, and returns the files that the others have yet to close.
    pub(crate) fn set_unclosed_files(&self, find: impl Fn() -> FxHashSet<Ino> + 'static) {
        _ = self.cache.writers.unclosed.set(Box::new(find));
    }

    pub(crate) fn note_writer(&self, file: &File) {
        file.state_mut().writes.opened = self.clock.tick();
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
            if self.call(ino.home(), Abandon { ino, at }).await.is_ok() {
                let mut unreported = self.cache.writers.unreported.borrow_mut();
                unreported.retain(|known, latest| (*known, *latest) != (ino, at));
            }
        };
        join_all(kills.into_iter().map(report)).await;
    }

    /// Returns whether there are kills to report.
    pub(super) fn retry_kill_reports(&self) -> bool {
        let any = !self.cache.writers.unreported.borrow().is_empty();
        if any {
            let node = self.clone();
            task::start(async move { node.report_kills().await });
        }
        any
    }

    /// What this node's programs do to each file. A killed one counts until the home knows.
    async fn own_writers(&self, files: &[Ino]) -> Vec<Writer> {
        let unclosed = self.cache.writers.unclosed.get().map(|find| find()).unwrap_or_default();
        let unreported = |ino: &Ino| self.cache.writers.unreported.borrow().contains_key(ino);
        if files.iter().any(unreported) {
            self.report_kills().await;
        }
        let writer = |ino: &Ino| {
            let is_open = unclosed.contains(ino) || unreported(ino) || self.has_writer(*ino);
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
