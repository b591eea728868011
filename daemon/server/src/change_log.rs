//! The change log: what has happened to this node's names and inodes, for those who watch.
//!
//! A *watch* is a bounded queue in memory. If it overflows, or the daemon restarts, its reader is
//! told that it has lost track, and lists the tree again. With no watch, a change costs nothing.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use mayfly_base::clock::Stamp;
use mayfly_protocol::{Attr, Rank};
use mayfly_rpc::{Call, Router, Rpc};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::api::{Binding, Change, ChangePage, GetTime, Imported, Name, ReadChanges, SetWatch};

/// The watches of a daemon share one part in this many of its memory.
const MEMORY_SHARE: u64 = 8;
/// What a change takes in a queue that has just doubled, with a name of the usual length.
const CHANGE_BYTES: u64 = 256;
const PAGE: usize = 1024;

/// Moves whenever a watch that this daemon reads may have changes, or may have been lost.
pub type ChangeSignal = watch::Sender<()>;

/// To the reader of a watch: there is something to read.
#[derive(Archive, Serialize, Deserialize)]
struct SignalChanges;

impl Call for SignalChanges {
    type Reply = ();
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

pub(crate) struct ChangeLog {
    rpc: Rc<Rpc>,
    changes_max: usize,
    queues: RefCell<Vec<Queue>>,
    pub(crate) signal: ChangeSignal,
}

impl ChangeLog {
    pub(crate) fn new(router: &Router, rpc: &Rc<Rpc>, memory_bytes: u64) -> Rc<ChangeLog> {
        let (changes_max, (queues, signal)) =
            ((memory_bytes / MEMORY_SHARE / CHANGE_BYTES) as usize, Default::default());
        let this = Rc::new(ChangeLog { rpc: rpc.clone(), changes_max, queues, signal });
        router.add(&this, async |this, call, reader| Ok(this.set_watch(call, reader)));
        router.add(&this, async |this, call, _| Ok(this.read(call)));
        router.add(&this, async |this, GetTime, _| Ok(this.rpc.clock().now()));
        router.add(&this, async |this, SignalChanges, _| {
            this.signal.send_replace(());
            Ok(())
        });
        this
    }

    /// Their readers have to list their trees again.
    pub(crate) fn end_watches(&self) {
        self.queues.take();
        self.signal.send_replace(());
    }

    pub(crate) fn log_name(self: &Rc<Self>, name: &Name, binding: Option<Binding>) {
        self.log(|| Change::Name(name.clone(), binding));
    }

    pub(crate) fn log_content(self: &Rc<Self>, attr: &Attr) {
        self.log(|| Change::Content(attr.ino, attr.size));
    }

    pub(crate) fn log_imported(self: &Rc<Self>, imported: &Imported) {
        self.log(|| Change::Imported(Box::new(imported.clone())));
    }

    fn log(self: &Rc<Self>, change: impl Fn() -> Change) {
        let mut queues = self.queues.borrow_mut();
        let Some(limit) = self.changes_max.checked_div(queues.len()) else { return };
        let stamp = self.rpc.clock().tick();
        for queue in queues.iter_mut() {
            queue.changes.push_back((stamp, change()));
            if !std::mem::replace(&mut queue.signalled, true) {
                spawn_local(self.clone().signal_reader(queue.id, queue.reader));
            }
        }
        queues.retain(|queue| queue.changes.len() <= PAGE.max(limit));
    }

    async fn signal_reader(self: Rc<Self>, id: u64, reader: Rank) {
        while self.rpc.call(reader, SignalChanges).await.is_err() && self.has_watch(id) {
            sleep(self.rpc.deadline()).await;
        }
    }

    fn has_watch(&self, id: u64) -> bool {
        self.queues.borrow().iter().any(|queue| queue.id == id)
    }

    fn set_watch(&self, SetWatch { id, watching }: SetWatch, reader: Rank) -> Stamp {
        let since = self.rpc.clock().now();
        if !watching {
            self.queues.borrow_mut().retain(|queue| queue.id != id);
        } else if !self.has_watch(id) {
            self.queues.borrow_mut().push(Queue {
                id,
                reader,
                since,
                changes: VecDeque::new(),
                signalled: false,
            });
        }
        since
    }

    fn read(&self, ReadChanges { id, after, until }: ReadChanges) -> Option<ChangePage> {
        self.rpc.clock().observe(until);
        let mut queues = self.queues.borrow_mut();
        let queue = queues.iter_mut().find(|queue| queue.id == id && queue.since <= after)?;
        queue.changes.drain(..queue.changes.partition_point(|(stamp, _)| *stamp <= after));
        queue.changes.shrink_to(2 * queue.changes.len());
        queue.since = after;
        let due = queue.changes.partition_point(|(stamp, _)| *stamp <= until);
        let changes: Vec<_> = queue.changes.iter().take(due.min(PAGE)).cloned().collect();
        let through = if due > PAGE { changes[PAGE - 1].0 } else { until };
        queue.signalled = false;
        Some(ChangePage { changes, through, later: queue.changes.len() > due })
    }
}
