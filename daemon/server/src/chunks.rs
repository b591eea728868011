//! Chunks at their owner: serving, changing and repairing what the chunk store holds.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Expiry, Rpc};
use mayfly_storage::chunks::{BlockRange, ChunkStore, Extent, Written};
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
        routes.add_read(&this, |this, Fetch(range), side| this.read(side, &range));
        routes.add_read(&this, Self::find_block);
        routes.router.add_with_replica(
            &this,
            async |this, FetchOrRefer(range), from| this.offer(&range, from),
            |this, FetchOrRefer(range)| this.read(Side::Replica, &range).map(Offer::Blocks),
        );
        routes.add(&this, async |this, FetchFromRelay { owner, range, generation }, _| {
            this.relays.pass_on(owner, generation, this.rpc.call(owner, Fetch(range))).await
        });
        routes.add(&this, async |this, call, _| this.truncate(call).await);
        routes.add(&this, async |this, TruncateCached(call), _| this.truncate(call).await);
        routes.add(&this, async |this, Repair(range), _| this.repair(&range).await);
        routes.add(&this, async |this, Reconcile { ino, chunk }, _| {
            this.relays.invalidate(ino, chunk..chunk + 1);
            this.store.writer.reconcile(ino, chunk)
        });
        routes.add(&this, async |this, Discard { ino }, _| {
            this.discard(ino, Batch::default()).await?;
            // Space is freed even if the replica is down; otherwise it frees its copy now too.
            _ = this.replicator.sync().await;
            Ok(())
        });
        this
    }

    fn read(&self, side: Side, range: &BlockRange) -> Result<Blocks> {
        self.store.stored.read(side, range).map(Blocks::from)
    }

    fn offer(&self, range: &BlockRange, reader: Rank) -> Result<Offer> {
        // A writable mapping changes bytes without ending a generation.
        let may_refer =
            reader != self.rpc.rank() && !self.store.stored.is_mapped_for_writing(range.ino);
        match may_refer.then(|| self.relays.refer(range, reader)).flatten() {
            Some(generation) => Ok(Offer::Referral { generation }),
            None => self.read(Side::Own, range).map(Offer::Blocks),
        }
    }

    /// The bytes to send along with a small file's inode. The read itself reports a failure.
    pub(crate) fn small_file(&self, inode: &Inode, reader: Rank) -> Option<Blocks> {
        let range = BlockRange::of_small_file(&inode.attr);
        let range = range.filter(|_| reader != self.rpc.rank() && inode.mapper.is_none())?;
        self.relays.refer(&range, reader).is_none().then(|| self.read(Side::Own, &range).ok())?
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
        expiry: &Expiry,
    ) -> Result<Stored> {
        self.store.writer.raise_fence(ino, truncate_seq)?;
        let (extents, mut stored) = (batch.unpack()?, Stored::default());
        for (index, (extent, sums)) in extents.iter().enumerate() {
            self.store.writer.expect(ino, extents[index..].iter().map(|(extent, _)| extent))?;
            let written = self.write_extent(ino, extent, sums.as_deref(), expiry).await?;
            stored.freed_bytes += written.freed_bytes;
            stored.collided |= written.collided;
        }
        Ok(stored)
    }

    /// If the rest of a block that it touches is corrupt, that is repaired first.
    async fn write_extent(
        &self,
        ino: Ino,
        extent: &Extent,
        sums: Option<&[u32]>,
        expiry: &Expiry,
    ) -> Result<Written> {
        let range = BlockRange::around(ino, &extent.range());
        let write = || {
            self.relays.invalidate(ino, range.chunk..range.chunk + 1);
            self.store.writer.write(ino, extent, sums)
        };
        if let Some(written) = write()? {
            return Ok(written);
        }
        Box::pin(self.repair(&range)).await?;
        expiry.check()?;
        match write()? {
            Some(written) => Ok(written),
            None => Err(report_corruption(&self.rpc, self.rpc.partition(), &range).await),
        }
    }

    async fn truncate(&self, Truncate { ino, size, truncate_seq, expiry }: Truncate) -> Result<()> {
        self.store.writer.raise_fence(ino, truncate_seq)?;
        if let Some(zeros) = self.store.writer.begin_truncate(ino, size)? {
            self.write_extent(ino, &zeros, None, &expiry).await?;
        }
        self.relays.invalidate(ino, size / CHUNK_BYTES..u64::MAX);
        self.store.writer.finish_truncate(ino, size)
    }

    /// Frees all that this node has of a deleted file, and commits `batch` with that.
    pub(crate) async fn discard(&self, ino: Ino, batch: Batch) -> Result<()> {
        self.relays.invalidate(ino, 0..u64::MAX);
        self.store.writer.discard(ino, batch).await
    }

    /// Mends the corrupt blocks of a range from the second copy, as far as that is sound.
    pub(crate) async fn repair(&self, range: &BlockRange) -> Result<()> {
        let Some(replica) = self.replicator.replica() else { return Ok(()) };
        let copy = self.rpc.call(replica, Fetch(range.clone())).await?.unverified();
        self.store.writer.repair(range, &copy.bytes)
    }
}
