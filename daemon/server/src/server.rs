//! Puts the server's parts together, and picks up after a kill.

use std::cell::Cell;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::{Background, Result, assemble, task};
use mayfly_protocol::{Ino, Rank, Space};
use mayfly_rpc::{Call, Effect, Router, Rpc};
use mayfly_storage::chunks::ChunkStore;
use mayfly_storage::metadata::MetadataStore;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{GetSpace, RecallAll};
use crate::change_log::{ChangeLog, ChangeSignal};
use crate::chunks::ChunkServer;
use crate::client::Ops;
use crate::inodes::{Attributes, Directories, Holders, InodeTable, Inodes, Locks, Sizes, Stubs};
use crate::intents::Intents;
use crate::names::{Entries, Imports, JoinRelay, Namespace, Renames, Shards};
use crate::replication::{Replica, Replicator};
use crate::routes::Routes;
use crate::scrub::Scrubber;

/// From a restarted daemon to every node. The reply names its inodes that are in use there.
#[derive(Archive, Serialize, Deserialize)]
struct Rejoin;

impl Call for Rejoin {
    type Reply = Vec<Ino>;
    const EFFECT: Effect = Effect::Urgent;
}

/// What a node's server and its other users of storage are given.
#[derive(Clone)]
pub struct Dependencies {
    pub rpc: Rc<Rpc>,
    pub metadata: Rc<MetadataStore>,
    pub chunks: Rc<ChunkStore>,
    pub ops: Rc<Ops>,
    /// Runs the background tasks of all of them. `metadata` wakes it for the replica's sake.
    pub background: Background,
    pub memory_bytes: u64,
}

pub struct Server {
    rpc: Rc<Rpc>,
    store: Rc<ChunkStore>,
    replicator: Rc<Replicator>,
    changes: Rc<ChangeLog>,
    intents: Rc<Intents>,
    holders: Rc<Holders>,
    inodes: Rc<Inodes>,
    entries: Rc<Entries>,
    renames: Rc<Renames>,
    has_recovered: Cell<bool>,
    is_retrying: Cell<bool>,
}

impl Server {
    /// Sets up a new server, or rebuilds what a killed one had in memory, and adds its handlers.
    pub fn load(router: &Router, dependencies: &Dependencies) -> Result<Rc<Server>> {
        let Dependencies { rpc, metadata, chunks: store, ops, background, memory_bytes } =
            dependencies;
        let replicator = Rc::new(assemble!(Replicator { rpc, metadata, store; pump }));
        assemble!(Replica { rpc, metadata, store; recording }).serve(router);
        let routes = &Routes { router, replicator: replicator.clone() };
        let changes = ChangeLog::new(routes, rpc, *memory_bytes);
        let intents = Intents::load(rpc, metadata, &replicator, background)?;
        let chunks = ChunkServer::new(routes, rpc, store);

        let table = InodeTable::load(rpc, metadata)?;
        let holders = Holders::new(routes, rpc);
        let directories = Directories::new(routes, rpc, &table);
        Locks::serve(routes, rpc, &table);
        let sizes =
            assemble!(Sizes { rpc, table, holders, chunks, replicator, changes }).serve(routes);
        let stubs = assemble!(Stubs { rpc, table, holders, sizes, changes }).serve(routes);
        assemble!(Attributes { rpc, table, holders, directories, sizes, stubs, changes })
            .serve(routes);
        let inodes = assemble!(Inodes { rpc, ops, table, holders, directories, sizes, chunks, intents; is_watching_orphans }).serve(routes);

        let shards = Shards::new(rpc, JoinRelay::new(routes, rpc), *memory_bytes);
        let entries = Entries::load(routes, rpc, metadata, &changes, shards)?;
        let namespace =
            assemble!(Namespace { rpc, ops, metadata, entries, inodes, chunks, intents })
                .serve(routes);
        assemble!(Imports { namespace, changes }).serve(routes);
        let renames =
            assemble!(Renames { rpc, ops, metadata, entries, namespace, intents; attempts })
                .serve(routes);
        assemble!(Scrubber { rpc, metadata, store, chunks, entries, replicator; reading })
            .serve(routes);

        let this = Rc::new(
            assemble!(Server { rpc, store, replicator, changes, intents, holders, inodes, entries, renames; has_recovered, is_retrying }),
        );
        routes.add(&this, async |this, Rejoin, from| this.welcome_back(from).await);
        routes.add(&this, async |this, GetSpace, _| {
            let space = &this.store.space;
            Ok(Space {
                total_bytes: space.pool_bytes(),
                free_bytes: space.pool_free_bytes(),
                entries: this.entries(),
            })
        });
        Ok(this)
    }

    /// How many names this node owns.
    pub fn entries(&self) -> u64 {
        self.entries.count()
    }

    /// The nodes that have cached or opened one of this server's inodes.
    pub fn holders(&self, ino: Ino) -> Vec<Rank> {
        self.holders.ranks(ino).collect()
    }

    pub fn change_signal(&self) -> ChangeSignal {
        self.changes.signal.clone()
    }

    /// Opens the router. A restarted daemon has forgotten its holders, so it first has every node
    /// drop what it has cached and name what it has open. For a silent one, it waits until that
    /// one's lease and the killed daemon's requests have run out.
    pub async fn recover(&self, router: &Router) {
        if self.rpc.incarnation() > 1 {
            let until = self.rpc.predecessor_expires();
            let rejoin = async |rank| match self.rpc.call_until(rank, Rejoin, until).await {
                Ok(in_use) => {
                    in_use.into_iter().for_each(|ino| _ = self.holders.register(ino, rank, false))
                }
                Err(_) => {
                    self.holders.is_incomplete.set(true);
                    tokio::time::sleep_until(until).await;
                }
            };
            join_all(self.rpc.map().ranks().map(rejoin)).await;
            tracing::info!("node {} has recovered", self.rpc.rank());
        }
        router.open();
        self.has_recovered.set(true);
        self.inodes.recheck_orphans();
    }

    async fn welcome_back(&self, peer: Rank) -> Result<Vec<Ino>> {
        let in_use =
            self.rpc.call(self.rpc.rank(), RecallAll(self.rpc.map().partition_of(peer))).await?;
        self.changes.signal.send_replace(());
        if self.has_recovered.get() {
            self.inodes.recheck_orphans();
        }
        Ok(in_use)
    }

    /// Tries again what a silent peer has held up. Returns whether anything is left.
    pub fn run_background_tasks(self: &Rc<Self>) -> bool {
        let deferred = self.intents.deferred(|_| true);
        let any = !deferred.is_empty();
        if any && !self.is_retrying.replace(true) {
            let this = self.clone();
            task::start(async move {
                join_all(deferred.into_iter().map(|id| this.renames.resume(id))).await;
                this.is_retrying.set(false);
            });
        }
        any | self.replicator.retry()
    }
}
