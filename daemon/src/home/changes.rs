//! The change log: what has happened to this daemon's names and inodes, for those who watch.
//!
//! A *watch* is a bounded queue in memory. If it overflows, or the daemon restarts, its reader is
//! told that it has lost track, and lists the tree again. With no watch, a change costs nothing.

use std::cell::RefCell;
use std::collections::VecDeque;

use mayfly_protocol::{Attr, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::entries::{Bucket, Entry, Name};
use crate::clock::Stamp;
use crate::error::Result;
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::{OpId, Side};

/// The watches of a daemon share one part in this many of its memory.
const MEMORY_SHARE: u64 = 8;
/// What a change takes in a queue that has just doubled, with a name of the usual length.
const CHANGE_BYTES: u64 = 256;
const PAGE: usize = 1024;

/// What a name leads to.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    pub(crate) ino: Ino,
    /// The type bits of the inode's mode.
    pub(crate) mode: u32,
    /// Tells the links of an inode apart, and is kept over renames.
    pub(crate) link: OpId,
    /// It got this name by a rename.
    pub(crate) renamed: bool,
    /// When it got this name.
    pub(crate) stamp: Stamp,
}

impl Binding {
    /// For what has been there from the start: the top of the mount, or a part of a dataset.
    pub(crate) fn fixed(ino: Ino, mode: u32) -> Binding {
        Binding { ino, mode, link: OpId::default(), renamed: false, stamp: 0 }
    }

    pub(crate) fn is_directory(&self) -> bool {
        Kind::of(self.mode) == Kind::Directory
    }
}

impl Entry {
    pub(super) fn binding(&self) -> Binding {
        let Entry { ino, mode, link, moves, stamp, .. } = *self;
        Binding { ino, mode, link, renamed: moves > 0, stamp }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) enum Change {
    /// A name now leads to this, or to nothing.
    Name(Name, Option<Binding>),
    /// An inode's bytes or attributes have changed, and this is its size.
    Content(Ino, u64),
}

struct Queue {
    id: u64,
    reader: Rank,
    /// The queue has every change after this.
    since: Stamp,
    changes: VecDeque<(Stamp, Change)>,
    /// The reader has been told that there is something to read.
    signalled: bool,
}

#[derive(Default)]
pub(super) struct ChangeLog {
    queues: RefCell<Vec<Queue>>,
    /// Moves when a watch that this daemon reads may have news.
    signal: watch::Sender<()>,
}

impl Node {
    pub(super) fn log_name(&self, name: &Name, binding: Option<Binding>) {
        self.log_change(|| Change::Name(name.clone(), binding));
    }

    pub(super) fn log_content(&self, attr: &Attr) {
        self.log_change(|| Change::Content(attr.ino, attr.size));
    }

    fn log_change(&self, change: impl Fn() -> Change) {
        let mut queues = self.home.changes.queues.borrow_mut();
        if queues.is_empty() {
            return;
        }
        let limit = self.settings.memory_bytes / MEMORY_SHARE / CHANGE_BYTES / queues.len() as u64;
        let stamp = self.clock.tick();
        for queue in queues.iter_mut() {
            queue.changes.push_back((stamp, change()));
            if !std::mem::replace(&mut queue.signalled, true) {
                spawn_local(self.clone().signal_reader(queue.id, queue.reader));
            }
        }
        queues.retain(|queue| queue.changes.len() <= PAGE.max(limit as usize));
    }

    async fn signal_reader(self, id: u64, reader: Rank) {
        while self.call(reader, SignalChanges).await.is_err() && self.has_watch(id) {
            sleep(self.settings.deadline).await;
        }
    }

    fn has_watch(&self, id: u64) -> bool {
        self.home.changes.queues.borrow().iter().any(|queue| queue.id == id)
    }

    /// Tells this daemon's readers to look at their watches.
    pub(crate) fn signal_changes(&self) {
        self.home.changes.signal.send_replace(());
    }

    /// Moves whenever a watch that this daemon reads may have changes, or may have been lost.
    pub(crate) fn change_signal(&self) -> watch::Receiver<()> {
        self.home.changes.signal.subscribe()
    }
}

/// Starts or ends a watch. The reply is the server's time, from which on a new one has all.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct SetWatch {
    pub(crate) id: u64,
    pub(crate) watching: bool,
}

impl Call for SetWatch {
    type Reply = Stamp;

    async fn serve(self, node: &Node, reader: Rank) -> Result<Stamp> {
        let (id, since) = (self.id, node.clock.now());
        let queues = &node.home.changes.queues;
        if !self.watching {
            queues.borrow_mut().retain(|queue| queue.id != id);
        } else if !node.has_watch(id) {
            let changes = VecDeque::new();
            queues.borrow_mut().push(Queue { id, reader, since, changes, signalled: false });
        }
        Ok(since)
    }
}

/// Asks for the server's time, which is later than all that has been finished there.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct GetTime;

impl Call for GetTime {
    type Reply = Stamp;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Stamp> {
        Ok(node.clock.now())
    }
}

/// Asks for the first changes in `after < stamp <= until`, and lets go of those before them.
/// The server stamps nothing within that span afterwards.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ReadChanges {
    pub(crate) id: u64,
    pub(crate) after: Stamp,
    pub(crate) until: Stamp,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct ChangePage {
    pub(crate) changes: Vec<(Stamp, Change)>,
    /// The page has all changes up to here.
    pub(crate) through: Stamp,
    /// There are changes after `until`, for which no signal will come.
    pub(crate) later: bool,
}

impl Call for ReadChanges {
    /// `None` if changes have been lost.
    type Reply = Option<ChangePage>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let ReadChanges { id, after, until } = self;
        node.clock.observe(until);
        let mut queues = node.home.changes.queues.borrow_mut();
        let queue = queues.iter_mut().find(|queue| queue.id == id && queue.since <= after);
        let Some(queue) = queue else { return Ok(None) };
        queue.changes.drain(..queue.changes.partition_point(|(stamp, _)| *stamp <= after));
        queue.changes.shrink_to(2 * queue.changes.len());
        queue.since = after;
        let due = queue.changes.partition_point(|(stamp, _)| *stamp <= until);
        let changes: Vec<_> = queue.changes.iter().take(due.min(PAGE)).cloned().collect();
        let through = if due > PAGE { changes[PAGE - 1].0 } else { until };
        queue.signalled = false;
        Ok(Some(ChangePage { changes, through, later: queue.changes.len() > due }))
    }
}

/// To the reader of a watch: there is something to read.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct SignalChanges;

impl Call for SignalChanges {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        node.signal_changes();
        Ok(())
    }
}

/// Asks for a page of a member's share of a directory.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct ListBindings {
    pub(crate) directory: Ino,
    pub(crate) cursor: u64,
    pub(crate) limit: u32,
}

impl ListBindings {
    fn answer(self, node: &Node, side: Side) -> Result<<Self as Call>::Reply> {
        let limit = (self.limit as usize).clamp(1, PAGE);
        let buckets = node.store.scan::<Bucket>(side, self.directory.0, self.cursor, limit)?;
        let next = buckets.get(limit - 1).map(|(hash, _)| hash + 1);
        let entries = buckets.into_iter().flat_map(|(_, bucket)| bucket.0);
        Ok((entries.map(|entry| (entry.name.clone(), entry.binding())).collect(), next))
    }
}

impl Call for ListBindings {
    /// The names, and the cursor of the next page if there may be one.
    type Reply = (Vec<(Vec<u8>, Binding)>, Option<u64>);
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        self.answer(node, Side::Own)
    }

    fn serve_mirror(self, node: &Node) -> Result<Self::Reply> {
        self.answer(node, Side::Mirror)
    }
}
