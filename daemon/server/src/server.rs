//! A node's server: runs one for each copy of a partition that the cluster map gives the node.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use futures::future::{OptionFuture, join, join_all};
use mayfly_base::{Background, Counter, KeyedLock, Result, assemble, task};
use mayfly_cluster::{ClusterMap, PartitionCopy};
use mayfly_membership::Proposer;
use mayfly_protocol::{Ino, Partition, Rank, Space};
use mayfly_rpc::{Router, Rpc};
use mayfly_storage::chunks::{ChunkStore, Place, Role, StoredChunks};
use mayfly_storage::metadata::MetadataStore;
use tokio::task::spawn_local;

use crate::api::{GetSpace, RecallAll, Rejoin, TruncateCached};
use crate::backfill::{Backfiller, SingleCopies};
use crate::change_log::{ChangeLog, ChangeSignal};
use crate::chunks::serve_relay;
use crate::client::Ops;
use crate::names::JoinRelay;
use crate::partition::{Common, Held, PartitionServer};
use crate::recovery::Recovery;
use crate::replication::Room;

/// What a node's server and its other users of storage are given.
#[derive(Clone)]
pub struct Dependencies {
    pub rpc: Rc<Rpc>,
    /// The node's own records.
    pub metadata: Rc<MetadataStore>,
    pub chunks: Rc<ChunkStore>,
    pub ops: Rc<Ops>,
    /// Runs the background tasks of all of them.
    pub background: Background,
    pub memory_bytes: u64,
}

pub struct Server {
    common: Common,
    router: Weak<Router>,
    held: Rc<Held>,
    recovery: Rc<Recovery>,
    backfiller: Rc<Backfiller>,
    /// Those that were there at the start, until they are opened.
    first: RefCell<Vec<Rc<PartitionServer>>>,
    has_spare_copies: Cell<bool>,
    removing: KeyedLock<()>,
}

impl Server {
    /// Opens or begins the node's copies, and adds the handlers.
    pub fn load(
        router: &Rc<Router>,
        dependencies: &Dependencies,
        proposer: &Proposer,
    ) -> Result<Rc<Server>> {
        let Dependencies { rpc, metadata, chunks: store, ops, background, memory_bytes } =
            dependencies;
        let (held, traffic) = <(Rc<Held>, Rc<Counter>)>::default();
        let (changes, join_relay) =
            (ChangeLog::new(router, rpc, *memory_bytes), JoinRelay::new(router, rpc));
        let room = assemble!(Room { rpc, store, proposer; dropping }).serve(router);
        serve_relay(router, rpc);
        let this = Rc::new(Server {
            common: assemble!(Common {
                rpc,
                store,
                ops,
                background,
                changes,
                join_relay,
                room,
                traffic,
                memory_bytes
            }),
            router: Rc::downgrade(router),
            recovery: Rc::new(assemble!(Recovery { rpc, metadata })),
            backfiller: Rc::new(assemble!(Backfiller { rpc, proposer, held, traffic; progress })),
            held,
            first: RefCell::default(),
            has_spare_copies: Cell::new(rpc.roster().has_failover()),
            removing: KeyedLock::default(),
        });
        for (partition, copy) in this.wanted() {
            this.first.borrow_mut().push(this.open_copy(partition, copy)?);
        }
        this.set_senders();
        rpc.roster().observe(&this, Server::follow);
        router.add(&this, async |this, Rejoin(partitions), _| this.welcome_back(partitions).await);
        router.add(&this, async |this, call, _| this.truncate_cached(call).await);
        router.add(&this, async |this, GetSpace, _| {
            let (total_bytes, free_bytes) = this.common.store.space.share_of_pool();
            Ok(Space { total_bytes, free_bytes, entries: this.entries() })
        });
        Ok(this)
    }

    /// How many names this node owns.
    pub fn entries(&self) -> u64 {
        self.held.primaries().iter().map(|server| server.entries.count()).sum()
    }

    /// The nodes that have cached or opened one of this node's inodes.
    pub fn holders(&self, ino: Ino) -> Vec<Rank> {
        self.held
            .get(ino.partition())
            .map(|server| server.holders.ranks(ino).collect())
            .unwrap_or_default()
    }

    /// This node's copy of a partition.
    pub fn copy_of(&self, partition: Partition) -> Option<Rc<StoredChunks>> {
        self.held.get(partition).map(|server| server.stored.clone())
    }

    pub fn single_copies(&self) -> SingleCopies {
        self.backfiller.status()
    }

    pub fn change_signal(&self) -> ChangeSignal {
        self.common.changes.signal.clone()
    }

    /// Opens the routers, after what a restart needs.
    pub async fn recover(&self, router: &Router) {
        let (rpc, first) = (&self.common.rpc, self.first.take());
        let is_restart = rpc.incarnation() > 1;
        let primaries = first.iter().filter(|server| server.is_primary);
        let recovery = OptionFuture::from(is_restart.then(|| self.recovery.after_restart(&first)));
        join(recovery, join_all(primaries.map(|server| server.entries.recount()))).await;
        router.open();
        // Empty copies must not pass for those of an earlier node.
        rpc.roster().wait_until(|roster| roster.has_own_rank().is_some()).await;
        first.iter().for_each(|server| server.open(is_restart));
        if rpc.roster().has_failover() {
            spawn_local(self.recovery.clone().outwait_failovers());
            spawn_local(self.backfiller.clone().run());
        }
    }

    fn wanted(&self) -> Vec<(Partition, PartitionCopy)> {
        let (rpc, map) = (&self.common.rpc, self.common.rpc.map());
        let partitions = map.partitions_on(rpc.rank()).into_iter();
        let copies = partitions.filter_map(|it| Some((it, map.copies_of(it).on(rpc.rank())?)));
        copies.filter(|_| rpc.roster().has_own_rank() != Some(false)).collect()
    }

    fn open_copy(&self, partition: Partition, copy: PartitionCopy) -> Result<Rc<PartitionServer>> {
        let map = self.common.rpc.map();
        let role = match map.copies_of(partition).primary == copy {
            true => Role::Primary,
            false if map.is_extra(partition, copy.rank) => Role::Extra,
            false => Role::Follower,
        };
        let stored = self.common.store.open_copy(
            partition,
            copy.id,
            role,
            map.is_native(partition, copy.rank),
        )?;
        let server = self.mount(partition, copy, stored)?;
        server.inodes.table.make_root(copy.id).map(|()| server)
    }

    fn mount(
        &self,
        partition: Partition,
        copy: PartitionCopy,
        stored: Rc<StoredChunks>,
    ) -> Result<Rc<PartitionServer>> {
        let server = PartitionServer::load(&self.common, (partition, copy), stored)?;
        self.router
            .upgrade()
            .inspect(|it| it.mount(partition, !server.is_primary, server.router.clone()));
        self.held.0.borrow_mut().insert(partition, server.clone());
        Ok(server)
    }

    fn unmount(&self, server: &PartitionServer) {
        self.router
            .upgrade()
            .inspect(|router| router.unmount(server.partition, !server.is_primary));
        self.held.0.borrow_mut().remove(&server.partition);
    }

    fn set_senders(&self) {
        for server in self.held.primaries() {
            let sender =
                server.replicator.followers().next().map(|_| self.common.background.clone());
            server.stored.metadata.backlog.set_sender(sender);
        }
    }

    fn follow(self: &Rc<Self>, old: &ClusterMap, new: &ClusterMap) {
        let (Common { store, changes, background, .. }, wanted) = (&self.common, self.wanted());
        for server in self.held.all().iter().filter(|it| !wanted.contains(&(it.partition, it.copy)))
        {
            self.unmount(server);
            store.close_copy(&server.stored);
            self.has_spare_copies.set(self.common.rpc.roster().has_failover());
        }
        for (partition, copy) in wanted {
            let done = match self.held.get(partition) {
                None => self.open_copy(partition, copy).map(|server| server.open(false)),
                Some(server) if !server.is_primary && new.copies_of(partition).primary == copy => {
                    self.promote(&server, old.primary(partition))
                }
                Some(_) => Ok(()),
            };
            if let Err(error) = done {
                tracing::error!("cannot serve a copy that this node has been given: {error}");
            }
        }
        self.set_senders();
        if old.last_failover() != new.last_failover() {
            self.held.primaries().iter().for_each(|server| server.strays.schedule());
            // What a lost primary has logged may never have reached its successor.
            changes.end_watches();
        }
        background.wake();
    }

    fn promote(&self, follower: &PartitionServer, former: Rank) -> Result<()> {
        self.unmount(follower);
        follower.stored.promote();
        let server = self.mount(follower.partition, follower.copy, follower.stored.clone())?;
        let (recovery, expired) =
            (self.recovery.clone(), self.common.rpc.former_primary_expires(former));
        spawn_local(async move {
            join(recovery.after_promotion(&server, expired), server.entries.recount()).await;
            // A kill must not turn it into a follower again.
            _ = server.stored.metadata.journal().catch_up().await;
            server.open(true);
        });
        Ok(())
    }

    async fn welcome_back(&self, partitions: Vec<Partition>) -> Result<Vec<Ino>> {
        let (rpc, mut in_use) = (&self.common.rpc, Vec::new());
        for partition in partitions {
            in_use.extend(rpc.call(rpc.rank(), RecallAll(partition)).await?);
        }
        self.common.changes.signal.send_replace(());
        for server in self.held.primaries().iter().filter(|server| server.router.is_open()) {
            server.inodes.recheck_orphans();
        }
        Ok(in_use)
    }

    async fn truncate_cached(&self, TruncateCached(call, expiry): TruncateCached) -> Result<()> {
        let Common { rpc, store, .. } = &self.common;
        let lock = store.files.lock(Place::Backing, call.ino).await;
        expiry.check()?;
        let partition = rpc.placement().for_file(call.ino, rpc.rank());
        match self.held.get(partition).filter(|_| rpc.is_native(partition)) {
            Some(server) => server.chunks.truncate(lock, call).await,
            None => store.truncate_cached(&lock, call.size).await,
        }
    }

    /// Returns whether anything is left.
    pub fn run_background_tasks(self: &Rc<Self>) -> bool {
        if self.has_spare_copies.get()
            && let Some(lock) = self.removing.try_lock(())
        {
            let this = self.clone();
            task::start(async move {
                this.has_spare_copies.set(false);
                if let Err(error) = this.remove_spare_copies().await {
                    tracing::debug!("cannot remove a copy that has moved away: {error}");
                    this.has_spare_copies.set(true);
                    this.common.background.wake();
                }
                drop(lock);
            });
        }
        let primaries = self.held.primaries();
        primaries
            .iter()
            .fold(self.has_spare_copies.get(), |any, server| server.run_background_tasks() | any)
    }

    async fn remove_spare_copies(&self) -> Result<()> {
        for id in self.common.store.copies()? {
            if self.wanted().iter().all(|(_, copy)| copy.id != id) {
                self.common.store.remove_copy(id).await?;
            }
        }
        Ok(())
    }
}
