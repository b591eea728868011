//! Puts together the server of one copy of a partition.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::{Background, Counter, KeyedLock, Result, assemble, task};
use mayfly_cluster::PartitionCopy;
use mayfly_protocol::Partition;
use mayfly_rpc::{Ping, Router, Rpc};
use mayfly_storage::chunks::{ChunkStore, Role, StoredChunks};
use tokio::time::Instant;

use crate::change_log::ChangeLog;
use crate::chunks::ChunkServer;
use crate::client::{Ops, Relays};
use crate::inodes::{Attributes, Directories, Holders, InodeTable, Inodes, Locks, Sizes, Stubs};
use crate::intents::Intents;
use crate::ledgers;
use crate::names::{Entries, Imports, JoinRelay, Namespace, Renames, Shards};
use crate::replication::{Follower, Replicator, Room};
use crate::routes::Routes;
use crate::scrub::Scrubber;
use crate::strays::Strays;

/// What the servers on one node share.
pub(crate) struct Common {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) store: Rc<ChunkStore>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) background: Background,
    pub(crate) changes: Rc<ChangeLog>,
    pub(crate) join_relay: Rc<JoinRelay>,
    pub(crate) room: Rc<Room>,
    pub(crate) traffic: Rc<Counter>,
    pub(crate) memory_bytes: u64,
}

pub(crate) struct PartitionServer {
    pub(crate) partition: Partition,
    pub(crate) copy: PartitionCopy,
    pub(crate) is_primary: bool,
    pub(crate) router: Rc<Router>,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) replicator: Rc<Replicator>,
    pub(crate) chunks: Rc<ChunkServer>,
    pub(crate) holders: Rc<Holders>,
    pub(crate) inodes: Rc<Inodes>,
    pub(crate) entries: Rc<Entries>,
    pub(crate) strays: Rc<Strays>,
    intents: Rc<Intents>,
    renames: Rc<Renames>,
    /// Each is held while one of the background tasks runs.
    tasks: KeyedLock<Task>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Task {
    Intents,
    Holders,
    Strays,
}

impl PartitionServer {
    /// Sets up a new server, or rebuilds what an earlier one had in memory. Its router is closed.
    pub(crate) fn load(
        common: &Common,
        (partition, copy): (Partition, PartitionCopy),
        stored: Rc<StoredChunks>,
    ) -> Result<Rc<PartitionServer>> {
        let Common {
            rpc,
            store,
            ops,
            background,
            changes,
            join_relay,
            room,
            traffic,
            memory_bytes,
        } = common;
        let (router, is_primary) = (Rc::new(Router::default()), stored.role() == Role::Primary);
        let replicator = Rc::new(assemble!(Replicator { rpc, partition, stored; pump }));
        let (rpc, metadata) = (&rpc.on_behalf_of(replicator.clone()), &stored.metadata);
        let routes = &Routes { router: &router, replicator: replicator.clone(), is_primary };
        match is_primary {
            // Whoever asks that is about to rely on what it has cached.
            true => router.add(rpc, async |rpc, Ping, _| rpc.confirm_standing().await),
            false => assemble!(Follower { rpc, copy, stored, room; recording }).serve(&router),
        }
        let intents = Intents::load(routes, rpc, metadata, background)?;
        let (writer, relays) = (Rc::new(store.writer(&stored)), Rc::new(Relays::new(rpc)));
        let chunks =
            assemble!(ChunkServer { rpc, stored, writer, replicator, room, relays, traffic })
                .serve(routes);
        let strays =
            Rc::new(assemble!(Strays { rpc, stored, background; recent, forgotten, is_due }));
        let table = InodeTable::load(rpc, metadata)?;
        let holders =
            assemble!(Holders { rpc, background; by_inode, unheard, omissions }).serve(routes);
        let directories = Directories::new(routes, rpc, &table);
        Locks::serve(routes, rpc, &table);
        let sizes = assemble!(Sizes { rpc, table, holders, chunks, replicator, changes, strays })
            .serve(routes);
        let stubs = assemble!(Stubs { rpc, table, holders, sizes, changes }).serve(routes);
        assemble!(Attributes { rpc, table, holders, directories, sizes, stubs, changes })
            .serve(routes);
        let inodes = assemble!(Inodes { rpc, ops, table, holders, directories, sizes, chunks, intents; is_watching_orphans }).serve(routes);
        let shards = Shards::new(rpc, join_relay.clone(), *memory_bytes);
        let entries = Entries::serve(routes, rpc, metadata, changes, &intents, shards);
        let namespace =
            assemble!(Namespace { rpc, ops, metadata, entries, inodes, chunks, intents })
                .serve(routes);
        assemble!(Imports { namespace, changes }).serve(routes);
        let renames =
            assemble!(Renames { rpc, ops, metadata, entries, namespace, intents; attempts })
                .serve(routes);
        assemble!(Scrubber { rpc, metadata, stored, chunks, entries, replicator, is_primary; reading }).serve(routes);
        ledgers::serve(routes, metadata);
        Ok(Rc::new(
            assemble!(PartitionServer { partition, copy, is_primary, router, stored, replicator, chunks, holders, inodes, entries, strays, intents, renames; tasks }),
        ))
    }

    /// Begins to serve. If it `follows` another server of the partition, it knows nothing of that one's writers.
    pub(crate) fn open(self: &Rc<Self>, follows: bool) {
        self.router.open();
        if self.is_primary && follows {
            self.strays.forgotten.set(Some(Instant::now()));
            self.strays.schedule();
            self.inodes.recheck_orphans();
            self.run_background_tasks();
        }
    }

    /// Tries again what a silent peer has held up. Returns whether anything is left.
    pub(crate) fn run_background_tasks(self: &Rc<Self>) -> bool {
        if !self.router.is_open() {
            return true;
        }
        let deferred = self.intents.deferred(|_| true);
        let intents = self.start(Task::Intents, !deferred.is_empty(), async move |this| {
            join_all(deferred.into_iter().map(|id| this.renames.resume(id))).await;
        });
        let holders = self.start(Task::Holders, self.holders.may_miss_members(), async |this| {
            this.holders.hear_again().await
        });
        let strays = self.start(Task::Strays, self.strays.is_due.get(), async |this| {
            this.strays.sweep_if_due().await
        });
        intents | holders | strays | self.replicator.retry()
    }

    /// Returns whether the task is due, or still runs.
    fn start(
        self: &Rc<Self>,
        task: Task,
        is_due: bool,
        work: impl AsyncFnOnce(&PartitionServer) + 'static,
    ) -> bool {
        let Some(lock) = self.tasks.try_lock(task) else { return true };
        if is_due {
            let this = self.clone();
            task::start(async move {
                work(&this).await;
                drop(lock);
            });
        }
        is_due
    }
}

/// The servers of the copies that a node holds.
#[derive(Default)]
pub(crate) struct Held(pub(crate) RefCell<BTreeMap<Partition, Rc<PartitionServer>>>);

impl Held {
    pub(crate) fn get(&self, partition: Partition) -> Option<Rc<PartitionServer>> {
        self.0.borrow().get(&partition).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Rc<PartitionServer>> {
        self.0.borrow().values().cloned().collect()
    }

    pub(crate) fn primaries(&self) -> Vec<Rc<PartitionServer>> {
        self.0.borrow().values().filter(|server| server.is_primary).cloned().collect()
    }
}
