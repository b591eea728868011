//! Chunks at their owner: serving, changing and repairing what the chunk store holds.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::join;
use mayfly_base::{Counter, Error, Result};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::{Router, Rpc, Target};
use mayfly_storage::chunks::{BlockRange, ChunkWriter, FileLock, Role, Run, StoredChunks, Written};
use mayfly_storage::metadata::Batch;

use crate::api::{
    Blocks, Discard, Fetch, FetchFromRelay, FetchOrRefer, FindBlock, Inode, Offer, Reconcile,
    Repair, Stored, Truncate, WriteBatch,
};
use crate::client::{Relays, report_corruption};
use crate::replication::{Replicator, Room};
use crate::routes::Routes;

pub(crate) struct ChunkServer {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) writer: Rc<ChunkWriter>,
    pub(crate) replicator: Rc<Replicator>,
    pub(crate) room: Rc<Room>,
    pub(crate) relays: Rc<Relays>,
    pub(crate) traffic: Rc<Counter>,
}

/// Makes the node a relay for any owner.
pub(crate) fn serve_relay(router: &Router, rpc: &Rc<Rpc>) {
    let relay = Rc::new((rpc.clone(), Relays::new(rpc)));
    router.add(&relay, async |relay, FetchFromRelay { owner, range, generation }, _| {
        let (rpc, relays) = &**relay;
        relays.pass_on(owner, generation, rpc.call(owner, Fetch(range))).await
    });
}

impl ChunkServer {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<ChunkServer> {
        let this = Rc::new(self);
        routes.add_unconfirmed(&this, async |this, Fetch(range), _| this.read(&range).await);
        routes.add_unconfirmed(&this, async |this, call, _| this.find_block(call).await);
        routes.add_unconfirmed(&this, async |this, FetchOrRefer(range), from| {
            this.offer(&range, from).await
        });
        routes.add(&this, async |this, call: Truncate, _| {
            let lock = this.stored.lock(call.ino).await;
            this.replicator.copy(call.ino, this.truncate(lock, call)).await
        });
        routes.add(&this, async |this, Repair(range), _| this.repair(&range).await);
        routes.add(&this, async |this, Reconcile { ino, chunk }, _| {
            let lock = this.stored.lock(ino).await;
            this.relays.invalidate(ino, chunk..chunk + 1);
            this.writer.reconcile(&lock, chunk).await
        });
        routes.add(&this, async |this, Discard { ino }, _| {
            let _resident = this.stored.metadata.page_in(ChunkWriter::first_keys(ino)).await?;
            this.replicator.copy(ino, this.discard(ino, Batch::default())).await
        });
        this
    }

    async fn read(&self, range: &BlockRange) -> Result<Blocks> {
        let content = self.stored.read(range).await?;
        self.traffic.add(content.bytes.len() as u64);
        Ok(content.into())
    }

    async fn offer(&self, range: &BlockRange, reader: Rank) -> Result<Offer> {
        // A writable mapping changes bytes without ending a generation.
        let may_refer = reader != self.rpc.rank()
            && self.stored.role() == Role::Primary
            && !self.stored.is_mapped(range.ino);
        match may_refer.then(|| self.relays.refer(range, reader)).flatten() {
            Some(generation) => Ok(Offer::Referral { generation }),
            None => self.read(range).await.map(Offer::Blocks),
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
            .then(|| self.read(&range).now_or_never()?.ok())?
    }

    async fn find_block(
        &self,
        FindBlock { ino, layout, offset, end, hole }: FindBlock,
    ) -> Result<Option<u64>> {
        if !hole {
            return self.stored.find_data(ino, offset..end).await;
        }
        let here = self.rpc.partition();
        let chunks = self.rpc.placement().chunks(ino, layout);
        self.stored.find_hole(ino, offset..end, |chunk| chunks.owner(*chunk) == here).await
    }

    pub(crate) async fn write(
        &self,
        ino: Ino,
        truncate_seq: u32,
        batch: WriteBatch,
    ) -> Result<Stored> {
        // It takes its place in the file's queue at once, so that no later call overtakes it.
        let (lock, extents) = join(self.stored.lock(ino), batch.unpack(self.rpc.workers())).await;
        let extents = extents?;
        let bytes = extents.iter().map(|(extent, _)| extent.byte_count()).sum();
        self.traffic.add(bytes);
        self.room.make(bytes).await;
        self.writer.raise_fence(&lock, truncate_seq).await?;
        let mut stored = Stored::default();
        for run in Run::join(extents) {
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
        if let Some(written) = self.writer.write(lock, run).await? {
            return Ok(Some(written));
        }
        Box::pin(self.repair_locked(lock, &range)).await?;
        Box::pin(self.writer.write(lock, run)).await
    }

    async fn give_up_on(&self, lock: FileLock, run: &Run) -> Error {
        let range = BlockRange::around(lock.key().1, &run.range());
        // Finding the file's path takes calls on other daemons.
        drop(lock);
        Box::pin(report_corruption(&self.rpc, self.rpc.partition(), &range)).await
    }

    pub(crate) async fn truncate(&self, lock: FileLock, call: Truncate) -> Result<()> {
        let Truncate { ino, size, truncate_seq } = call;
        self.writer.raise_fence(&lock, truncate_seq).await?;
        self.relays.invalidate(ino, size / CHUNK_BYTES..u64::MAX);
        if let Some(zeros) = self.writer.begin_truncate(&lock, size).await?
            && self.write_run(&lock, &zeros).await?.is_none()
        {
            return Err(self.give_up_on(lock, &zeros).await);
        }
        self.writer.finish_truncate(&lock, size).await
    }

    /// See [`ChunkWriter::discard`].
    pub(crate) async fn discard(&self, ino: Ino, batch: Batch) -> Result<()> {
        self.relays.invalidate(ino, 0..u64::MAX);
        self.writer.discard(ino, batch).await
    }

    /// Mends the corrupt blocks of a range from the second copy, as far as that is sound.
    pub(crate) async fn repair(&self, range: &BlockRange) -> Result<()> {
        self.repair_locked(&self.stored.lock(range.ino).await, range).await
    }

    async fn repair_locked(&self, lock: &FileLock, range: &BlockRange) -> Result<()> {
        let Some(_) = self.replicator.replica() else { return Ok(()) };
        let replica = Target::Replica(self.rpc.partition());
        let copy = self.rpc.call(replica, Fetch(range.clone())).await?.unverified();
        self.writer.repair(lock, range, &copy.bytes).await
    }
}
