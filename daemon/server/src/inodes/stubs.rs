//! Loading and evicting the files of a buffer. Both hold the inode's lock, for which new holders wait.

use std::rc::Rc;

use futures::StreamExt;
use mayfly_base::{Error, Result};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Kind};
use mayfly_rpc::Rpc;
use mayfly_storage::blocks;
use mayfly_storage::chunks::{BlockRange, Extent};

use super::holders::Holders;
use super::sizes::Sizes;
use super::table::InodeTable;
use crate::api::{
    Binding, ChangeStub, Evict, Facts, Imported, Inode, Load, Outdated, Stat, Stub, StubChange,
};
use crate::change_log::ChangeLog;
use crate::client::{fetch_stub, write_extents};
use crate::routes::Routes;

const CHUNKS_AT_ONCE: usize = 16;

pub(crate) struct Stubs {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) table: Rc<InodeTable>,
    pub(crate) holders: Rc<Holders>,
    pub(crate) sizes: Rc<Sizes>,
    pub(crate) changes: Rc<ChangeLog>,
}

impl Stubs {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Stubs> {
        let this = Rc::new(self);
        routes.add(&this, async |this, Load(ino), _| {
            let _lock = this.table.lock(ino).await?;
            this.load(ino).await
        });
        routes.add(&this, async |this, call, _| this.evict(call).await);
        routes.add(&this, async |this, call, _| this.change(call).await);
        this
    }

    /// Ends a file's stub, if it has one. The caller has locked the inode.
    ///
    /// What a failed load has stored stays, unread, until the next one or an eviction.
    pub(super) async fn load(&self, ino: Ino) -> Result<()> {
        self.sizes.finish_truncate(ino).await?;
        let mut inode = self.table.get(ino)?;
        let Some(stub) = inode.stub.clone().filter(|_| inode.attr.kind() != Kind::Directory) else {
            return Ok(());
        };
        if inode.attr.kind() == Kind::File && inode.attr.size > 0 {
            // Whatever happens next, a deletion has to find these bytes.
            (inode.layout, inode.high_water) = (inode.layout.closed(), inode.attr.size);
            self.table.save(&inode)?;
            self.changes.log_content(&inode.attr);
            self.copy(&inode, &stub).await?;
        }
        let inode = self.table.get(ino)?;
        self.table.save(&Inode { stub: None, version: inode.version + 1, ..inode })?;
        self.holders.recall(ino, Outdated::Attributes, None).await;
        Ok(())
    }

    async fn copy(&self, inode: &Inode, stub: &Stub) -> Result<()> {
        let (ino, failure) = (inode.attr.ino, std::cell::OnceCell::<Error>::new());
        let copy = async |part: std::ops::Range<u64>| {
            let bytes =
                fetch_stub(&self.rpc, stub.clone(), &BlockRange::around(ino, &part)).await?;
            let bytes = blocks::slice_padded(&bytes, part.start, &part);
            if stub.stat.allocated < stub.stat.size && blocks::matches(&bytes, blocks::HOLE) {
                return Ok(());
            }
            let extents = [Extent::data(part.start, bytes)];
            write_extents(&self.rpc, (ino, inode.layout), inode.truncate_seq, &extents, None)
                .await?;
            Ok(())
        };
        // After a failure the rest is still awaited, so that no write outlasts the lock.
        let parts =
            blocks::split(0..inode.attr.size, CHUNK_BYTES).take_while(|_| failure.get().is_none());
        futures::stream::iter(parts)
            .for_each_concurrent(CHUNKS_AT_ONCE, async |part| {
                _ = copy(part).await.map_err(|error| failure.set(error));
            })
            .await;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Has all holders let go of a locked inode, and says whether they have.
    async fn is_unused(&self, ino: Ino) -> bool {
        self.holders.recall(ino, Outdated::Hold, None).await;
        !self.holders.has_any(ino) && !self.holders.may_miss_members()
    }

    /// Saves an unused file as a stub, and frees its chunks.
    async fn free(&self, mut inode: Inode) -> Result<()> {
        inode.is_truncating = inode.high_water > 0;
        inode.truncate_seq += u32::from(inode.is_truncating);
        inode.version += 1;
        self.table.save(&inode)?;
        self.sizes.finish_truncate(inode.attr.ino).await
    }

    async fn evict(&self, Evict { ino, version, stub }: Evict) -> Result<bool> {
        let _resident = self.table.page_in(ino).await?;
        // Whoever has the lock may be waiting for the room that this call is to make.
        let Some(_lock) = self.table.locks.try_lock(ino) else { return Ok(false) };
        if self.table.get(ino)?.high_water == 0 {
            return Ok(true);
        } else if !self.is_unused(ino).await {
            return Ok(false);
        }
        let inode = self.table.get(ino)?;
        if Facts::of(inode.clone()).version() != version || inode.failed.is_some() {
            return Ok(false);
        }
        self.free(Inode { stub: Some(Box::new(stub)), ..inode }).await.map(|()| true)
    }

    async fn change(&self, ChangeStub { ino, old, change }: ChangeStub) -> Result<bool> {
        let _lock = self.table.lock(ino).await?;
        let inode = self.table.get(ino)?;
        if inode.stub.as_deref() != Some(&old) {
            return Ok(false);
        }
        let stub = match change {
            StubChange::Rewritten(stat) => return self.rewrite(ino, old, stat).await,
            StubChange::Moved(stub) => Some(Box::new(stub)),
            StubChange::Complete => None,
        };
        self.table.save(&Inode { stub, ..inode })?;
        self.holders.recall(ino, Outdated::Attributes, None).await;
        Ok(true)
    }

    async fn rewrite(&self, ino: Ino, old: Stub, stat: Stat) -> Result<bool> {
        if !self.is_unused(ino).await {
            return Ok(false);
        }
        let (mut inode, stub) = (self.table.get(ino)?, Stub { stat, ..old });
        inode.take_stub(stub.clone());
        inode.history.rewrites += 1;
        let facts = Facts::of(inode.clone());
        let freed = self.free(inode).await;
        let binding = Binding::fixed(ino, libc::S_IFREG);
        self.changes.log_imported(&Imported::new(stub, binding, &facts, self.rpc.clock().tick()));
        freed.map(|()| true)
    }
}
