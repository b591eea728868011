//! Chunks at their owner: serving, changing and repairing what the chunk store holds.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::join;
use mayfly_base::{Error, Result};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::Rpc;
use mayfly_storage::chunks::{BlockRange, ChunkStore, FileLock, Run, Written};
use mayfly_storage::metadata::{Batch, Side};

use crate::api::{
    Blocks, Discard, Fetch, FetchFromRelay, FetchOrRefer, FindBlock, Inode, Offer, Reconcile,
    Repair, Stored, Truncate, TruncateCached, WriteBatch,
};
use crate::client::{Relays, report_corruption};
use crate::replication::Replicator;
use crate::routes::Routes;

pub(crate) struct ChunkServer {
    rpc: Rc<Rpc>,
    store: Rc<ChunkStore>,
    replicator: Rc<Replicator>,
    relays: Relays,
}

impl ChunkServer {
    pub(crate) fn new(routes: &Routes, rpc: &Rc<Rpc>, store: &Rc<ChunkStore>) -> Rc<ChunkServer> {
        let (store, replicator) = (store.clone(), routes.replicator.clone());
        let this =
            Rc::new(ChunkServer { rpc: rpc.clone(), store, replicator, relays: Relays::new(rpc) });
        routes
            .add_device_read(&this, async |this, Fetch(range), side| this.read(side, &range).await);
        routes.add_read(&this, Self::find_block);
        routes.router.add_with_replica(
            &this,
            async |this, FetchOrRefer(range), from| this.offer(&range, from).await,
            async |this, FetchOrRefer(range)| {
                this.read(Side::Replica, &range).await.map(Offer::Blocks)
            },
        );
        routes.add(&this, async |this, FetchFromRelay { owner, range, generation }, _| {
            this.relays.pass_on(owner, generation, this.rpc.call(owner, Fetch(range))).await
        });
        routes.add(&this, async |this, call: Truncate, _| {
            let lock = this.lock(call.ino).await;
            this.replicator.copy(call.ino, this.truncate(lock, call)).await
        });
        routes.add(&this, async |this, TruncateCached(call, expiry), _| {
            let lock = this.lock(call.ino).await;
            expiry.check()?;
            this.truncate(lock, call).await
        });
        routes.add(&this, async |this, Repair(range), _| this.repair(&range).await);
        routes.add(&this, async |this, Reconcile { ino, chunk }, _| {
            let lock = this.lock(ino).await;
            this.relays.invalidate(ino, chunk..chunk + 1);
            this.store.writer.reconcile(&lock, chunk)
        });
        routes.add(&this, async |this, Discard { ino }, _| {
            this.discard(ino, Batch::default()).await?;
            // Space is freed even if the replica is down; otherwise it frees its copy now too.
            _ = this.replicator.sync().await;
            Ok(())
        });
        this
    }

    async fn lock(&self, ino: Ino) -> FileLock {
        self.store.files.lock(Side::Own, ino).await
    }

    async fn read(&self, side: Side, range: &BlockRange) -> Result<Blocks> {
        self.store.stored.read(side, range).await.map(Blocks::from)
    }

    async fn offer(&self, range: &BlockRange, reader: Rank) -> Result<Offer> {
        // A writable mapping changes bytes without ending a generation.
        let may_refer =
            reader != self.rpc.rank() && !self.store.files.is_mapped_for_writing(range.ino);
        match may_refer.then(|| self.relays.refer(range, reader)).flatten() {
            Some(generation) => Ok(Offer::Referral { generation }),
            None => self.read(Side::Own, range).await.map(Offer::Blocks),
        }
    }

    /// The bytes to send along with a small file's inode, if they are in memory.
    pub(crate) fn small_file(&self, inode: &Inode, reader: Rank) -> Option<Blocks> {
        let range = BlockRange::of_small_file(&inode.attr);
        let range = range.filter(|_| {
            reader != self.rpc.rank() && inode.mapper.is_none() && inode.stub.is_none()
        })?;
        self.relays
            .refer(&range, reader)
            .is_none()
            .then(|| self.read(Side::Own, &range).now_or_never()?.ok())?
    }

    fn find_block(
        &self,
        FindBlock { ino, layout, offset, end, hole }: FindBlock,
        side: Side,
    ) -> Result<Option<u64>> {
        if !hole {
            return self.store.stored.find_data(side, ino, offset..end);
        }
        let here = match side {
            Side::Own => self.rpc.partition(),
            Side::Replica => self.rpc.map().replicated_on(self.rpc.rank()).ok_or(Errno::EINVAL)?,
        };
        let chunks = self.rpc.placement().chunks(ino, layout);
        self.store.stored.find_hole(side, ino, offset..end, |chunk| chunks.owner(*chunk) == here)
    }

    pub(crate) async fn write(
        &self,
        ino: Ino,
        truncate_seq: u32,
        batch: WriteBatch,
    ) -> Result<Stored> {
        // It takes its place in the file's queue at once, so that no later call overtakes it.
        let (lock, extents) = join(self.lock(ino), batch.unpack(self.rpc.workers())).await;
        self.store.writer.raise_fence(&lock, truncate_seq)?;
        let mut stored = Stored::default();
        for run in Run::join(extents?) {
            let Some(written) = self.write_run(&lock, &run).await? else {
                return Err(self.give_up_on(lock, &run).await);
            };
            stored.freed_bytes += written.freed_bytes;
            stored.collided |= written.collided;
        }
        Ok(stored)
    }

    /// If the rest of a block that it touches is corrupt, that is repaired first. `None`: in vain.
    async fn write_run(&self, lock: &FileLock, run: &Run) -> Result<Option<Written>> {
        let range = BlockRange::around(lock.key().1, &run.range());
        self.relays.invalidate(range.ino, range.chunk..range.chunk + 1);
        if let Some(written) = self.store.writer.write(lock, run).await? {
            return Ok(Some(written));
        }
        Box::pin(self.repair_locked(lock, &range)).await?;
        Box::pin(self.store.writer.write(lock, run)).await
    }

    async fn give_up_on(&self, lock: FileLock, run: &Run) -> Error {
        let range = BlockRange::around(lock.key().1, &run.range());
        // Finding the file's path takes calls on other daemons.
        drop(lock);
        Box::pin(report_corruption(&self.rpc, self.rpc.partition(), &range)).await
    }

    async fn truncate(&self, lock: FileLock, call: Truncate) -> Result<()> {
        let Truncate { ino, size, truncate_seq } = call;
        self.store.writer.raise_fence(&lock, truncate_seq)?;
        self.relays.invalidate(ino, size / CHUNK_BYTES..u64::MAX);
        if let Some(zeros) = self.store.writer.begin_truncate(&lock, size)?
            && self.write_run(&lock, &zeros).await?.is_none()
        {
            return Err(self.give_up_on(lock, &zeros).await);
        }
        self.store.writer.finish_truncate(&lock, size).await
    }

    /// Frees all that this node has of a deleted file, and commits `batch` with that.
    pub(crate) async fn discard(&self, ino: Ino, batch: Batch) -> Result<()> {
        self.relays.invalidate(ino, 0..u64::MAX);
        self.store.writer.discard(ino, batch).await
    }

    /// Mends the corrupt blocks of a range from the second copy, as far as that is sound.
    pub(crate) async fn repair(&self, range: &BlockRange) -> Result<()> {
        self.repair_locked(&self.lock(range.ino).await, range).await
    }

    async fn repair_locked(&self, lock: &FileLock, range: &BlockRange) -> Result<()> {
        let Some(replica) = self.replicator.replica() else { return Ok(()) };
        let copy = self.rpc.call(replica, Fetch(range.clone())).await?.unverified();
        self.store.writer.repair(lock, range, &copy.bytes).await
    }
}
