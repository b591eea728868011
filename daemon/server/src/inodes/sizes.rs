//! A file's size: commits, appends and truncation. Also its layout, and who may map it for writing.
//!
//! Writers send bytes straight to the chunk owners, and tell the inode's owner only when they commit.
//! So the size never covers bytes that have not arrived, and no message per write reaches that owner.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::clock::now_ns;
use mayfly_base::{Error, Result, ensure};
use mayfly_cluster::Layout;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Errno, Ino, Kind, Partition, Rank};
use mayfly_rpc::{Expiry, Rpc};
use mayfly_storage::chunks::{Extent, fenced};
use mayfly_storage::metadata::Batch;

use super::holders::Holders;
use super::table::InodeTable;
use crate::api::{
    Append, Commit, Committed, Inode, NoteBlocks, Outdated, PlaceChunks, Placing, SetMapper,
    Stored, Truncate, TruncateCached, WriteExtents,
};
use crate::change_log::ChangeLog;
use crate::chunks::ChunkServer;
use crate::client::write_extents;
use crate::replication::Replicator;
use crate::routes::Routes;
use crate::strays::Strays;

pub(crate) struct Sizes {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) table: Rc<InodeTable>,
    pub(crate) holders: Rc<Holders>,
    pub(crate) chunks: Rc<ChunkServer>,
    pub(crate) replicator: Rc<Replicator>,
    pub(crate) changes: Rc<ChangeLog>,
    pub(crate) strays: Rc<Strays>,
}

impl Sizes {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Sizes> {
        let this = Rc::new(self);
        routes.add(&this, async |this, commit, from| {
            this.commit(commit, Batch::default(), Some(from)).await
        });
        routes.add(&this, async |this, call: WriteExtents, from| {
            let (ino, writer) = (call.ino, this.rpc.map().tenure(from));
            let stored = this.write_and_commit(call, from).await;
            if !stored.as_ref().is_ok_and(|stored| stored.committed.is_some()) {
                this.strays.note(writer, ino);
            }
            stored
        });
        routes.add(&this, async |this, call, _| this.note_blocks(call).await);
        routes.add(&this, async |this, call, _| this.append(call).await);
        routes.add(&this, async |this, call, from| this.set_mapper(call, from).await);
        routes.add(&this, async |this, call, from| this.place_chunks(call, from).await);
        this
    }

    /// No holder is recalled: the new chunks are holes until a commit, which recalls them. It takes
    /// no lock, because a truncation holds that while it waits for the writers to flush.
    async fn place_chunks(
        &self,
        PlaceChunks { ino, placing }: PlaceChunks,
        from: Rank,
    ) -> Result<Layout> {
        let (inode, writer) = (self.table.fetch(ino).await?.ok_or(Errno::ESTALE)?, from);
        let layout = match placing {
            Placing::Here { until } => inode.layout.extended(writer, until),
            Placing::Full { lead } => inode.layout.spilled(writer, lead),
            Placing::Shared => inode.layout.closed(),
        };
        if layout != inode.layout {
            self.table.save(&Inode { layout, ..inode })?;
        }
        Ok(layout)
    }

    async fn note_blocks(&self, NoteBlocks(files): NoteBlocks) -> Result<Vec<Ino>> {
        let mut gone = Vec::new();
        for (ino, offset) in files {
            match self.table.fetch(ino).await? {
                Some(inode) if inode.high_water <= offset => {
                    self.table.save(&Inode { high_water: offset + BLOCK_BYTES, ..inode })?
                }
                Some(_) => {}
                None => gone.push(ino),
            }
        }
        Ok(gone)
    }

    async fn write_and_commit(&self, call: WriteExtents, from: Rank) -> Result<Stored> {
        let WriteExtents { ino, truncate_seq, batch, commit, expiry } = call;
        let mut stored =
            self.replicator.copy(ino, self.chunks.write(ino, truncate_seq, batch)).await?;
        if let Some(mut commit) = commit {
            commit.allocated -= stored.freed_bytes as i64;
            // A writer that is still waiting commits by itself otherwise.
            if expiry.check().is_ok() {
                stored.committed = Some(self.commit(commit, Batch::default(), Some(from)).await?);
            }
        }
        Ok(stored)
    }

    /// Saves a commit with `batch`, and recalls every holder but `writer`.
    async fn commit(
        &self,
        commit: Commit,
        batch: Batch,
        writer: Option<Rank>,
    ) -> Result<Committed> {
        let ino = Ino(commit.ino);
        let mut inode = self.table.fetch(ino).await?.ok_or(Errno::ESTALE)?;
        // The bytes of a commit that is refused may have been stored all the same.
        inode.high_water = inode.high_water.max(commit.high_water);
        inode.version += 1;
        if commit.truncate_seq != inode.truncate_seq {
            self.table.save(&inode)?;
            self.holders.recall(ino, Outdated::Attributes, writer).await;
            return Err(fenced());
        }
        let rewrites = commit.start.is_some_and(|start| start < inode.attr.size);
        inode.history.commit(commit.opened, rewrites, self.rpc.clock().tick());
        commit.show(&mut inode.attr);
        inode.failed = commit.failed.map(|loss| loss.after(inode.failed)).or(inode.failed);
        self.table.save_with(batch, &inode)?;
        self.changes.log_content(&inode.attr);
        let exposed = self.holders.recall(ino, Outdated::Attributes, writer).await;
        Ok(Committed { inode: inode.abridged(), exposed })
    }

    async fn append(
        &self,
        Append { op, ino, digest, mut bytes }: Append,
    ) -> Result<(Committed, Option<u64>)> {
        let bytes = bytes.take_all()?;
        if xxhash_rust::xxh3::xxh3_64(&bytes) != digest {
            return Err(Error::garbled("appended bytes"));
        }
        let _lock = self.table.lock(ino).await?;
        self.finish_truncate(ino).await?;
        let mut inode = self.table.get(ino)?;
        let done = self.table.metadata.saved_reply(op)?;
        if done.is_some() || inode.mapper.is_some() {
            return Ok((Committed { inode: inode.abridged(), exposed: Vec::new() }, done));
        }
        inode.check_loaded()?;
        let extent = Extent::data(inode.attr.size, bytes);
        let (range, truncate_seq) = (extent.range(), inode.truncate_seq);
        let end = range.end;
        ensure(end <= FILE_BYTES_MAX, Errno::EFBIG)?;
        let is_first = !std::mem::replace(&mut inode.history.appended, true);
        // Appended bytes pass through this node, so keeping them on their writer's saves nothing.
        let is_placed = inode.layout.is_placed(end.saturating_sub(1) / CHUNK_BYTES);
        if !is_placed {
            inode.layout = inode.layout.closed();
        }
        if is_first || !is_placed || end > inode.high_water.next_multiple_of(CHUNK_BYTES) {
            // Whatever happens next, a deletion has to find these bytes.
            inode.high_water = inode.high_water.max(end);
            self.table.save(&inode)?;
        }
        if let Err(error) =
            write_extents(&self.rpc, (ino, inode.layout), truncate_seq, &[extent], None).await
        {
            // Some of the bytes may have arrived, and a truncation has to find them.
            let mut inode = self.table.get(ino)?;
            inode.history.abandon(self.rpc.clock().tick());
            self.changes.log_content(&inode.attr);
            self.table.save(&Inode { high_water: inode.high_water.max(end), ..inode })?;
            return Err(error);
        }
        let opened = self.rpc.clock().now();
        let mut commit =
            Commit { ino: ino.0, truncate_seq, opened, written_ns: now_ns(), ..Commit::default() };
        commit.add(range, true);
        Ok((self.commit(commit, Batch::default().save_reply(op, end), None).await?, Some(end)))
    }

    async fn set_mapper(
        &self,
        SetMapper { ino, mapped }: SetMapper,
        from: Rank,
    ) -> Result<Option<Rank>> {
        let mapper_since = self.rpc.map().tenure(from).since;
        let _lock = self.table.lock(ino).await?;
        let mapper = self.table.get(ino)?.mapper;
        if mapper.is_some_and(|mapper| mapper != from) {
            return Ok(mapper);
        }
        if mapper.is_some() != mapped {
            let is_quiet = self.holders.quiesce(ino).await;
            let mut inode = self.table.get(ino)?;
            (inode.mapper, inode.mapper_since) = (mapped.then_some(from), mapper_since);
            // The mapper would write whole blocks over what a silent writer has yet to commit.
            inode.truncate_seq += u32::from(mapped && !is_quiet);
            self.table.save(&inode)?;
        }
        Ok(None)
    }

    /// The partitions that may hold bytes of the file from `offset` on.
    pub(super) fn owners_past(&self, inode: &Inode, offset: u64) -> Vec<Partition> {
        inode.chunks(self.rpc.placement()).owners(offset..inode.high_water)
    }

    /// Stops the file's writers, and returns its inode with the new size. The caller has locked the inode, and loaded a stub unless the size is 0; it saves that, and calls [`Sizes::finish_truncate`].
    pub(super) async fn resize(&self, ino: Ino, size: u64) -> Result<Inode> {
        let kind = self.table.get(ino)?.attr.kind();
        ensure(
            kind == Kind::File,
            if kind == Kind::Directory { Errno::EISDIR } else { Errno::EINVAL },
        )?;
        self.finish_truncate(ino).await?;
        let is_quiet = self.holders.quiesce(ino).await;
        let mut inode = self.table.get(ino)?;
        ensure(size <= FILE_BYTES_MAX, Errno::EFBIG)?;
        self.owners_past(&inode, size).into_iter().try_for_each(|owner| self.rpc.check(owner))?;
        inode.is_truncating = size < inode.attr.size.max(inode.high_water);
        // A silent writer may still have bytes in flight.
        inode.truncate_seq += u32::from(!is_quiet);
        inode.version += 1;
        inode.failed = inode.failed.filter(|loss| size > inode.attr.size.min(loss.start));
        inode.history.resize(inode.attr.size, size, self.rpc.clock().tick());
        (inode.attr.size, inode.stub) = (size, None);
        inode.attr.allocated = inode.attr.allocated.min(size.next_multiple_of(BLOCK_BYTES));
        Ok(inode)
    }

    /// Takes the bytes past the size out of every backing file. The caller has locked the inode.
    pub(super) async fn finish_truncate(&self, ino: Ino) -> Result<()> {
        let inode = self.table.get(ino)?;
        if !inode.is_truncating {
            return Ok(());
        }
        // Or the second copy could lose the bytes while its size still covers them.
        self.replicator.sync().await?;
        let size = inode.kept_bytes();
        let call = Truncate { ino, size, truncate_seq: inode.truncate_seq };
        let owners = self.owners_past(&inode, size);
        let (map, placement) = (self.rpc.map(), self.rpc.placement());
        let stores_in_backing_file = |holder: &Rank| {
            let partition = placement.for_file(ino, *holder);
            owners.contains(&partition) && map.is_native(partition, *holder)
        };
        let others = self.holders.ranks(ino).filter(|holder| !stores_in_backing_file(holder));
        let at_holders = join_all(others.map(|holder| {
            self.rpc.call_holder(holder, TruncateCached(call.clone(), Expiry::default()))
        }));
        tokio::join!(self.rpc.call_each(owners.iter().copied(), call.clone()), at_holders).0?;
        let now = self.table.get(ino)?;
        // A late commit may meanwhile have told of bytes at other owners, which a deletion must find.
        let high_water = match now.high_water > inode.high_water {
            true => now.high_water,
            false => now.high_water.min(size),
        };
        self.table.save(&Inode { is_truncating: false, high_water, ..now })
    }
}
