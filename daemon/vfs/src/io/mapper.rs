//! This node as a file's *mapper*: the first node with a writable mapping of it, or with any other
//! way to change its backing file behind the daemon's back.
//!
//! The changes are found by comparing each block's hash with the one from the last scan, and go
//! out as ordinary writes of whole blocks. That harms no other writer, because every other node's
//! writes pass through the mapper's backing file. The caller holds the file's mapping lock.

use std::ops::Range;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{AttrChange, Errno, Ino};
use mayfly_rpc::{Rpc, Target};
use mayfly_server::api::{Reconcile, SetAttr, SetMapper};
use mayfly_server::client::Ops;
use mayfly_storage::blocks::{self, BLOCK, Ranges};
use mayfly_storage::chunks::{ChunkStore, Content, Extent, Place};

use super::flusher::Flusher;
use super::refresher::Refresher;
use crate::cache::{Cache, CachedInode, CheckMapping, Mapping, Origin};

pub(crate) struct Mapper {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) flusher: Rc<Flusher>,
    pub(crate) refresher: Rc<Refresher>,
}

impl Mapper {
    /// Returns false if another node is the mapper, and still has a writer.
    pub(super) async fn try_become(&self, ino: Ino) -> Result<bool> {
        while let Some(other) =
            self.rpc.call(ino.partition(), SetMapper { ino, mapped: true }).await?
        {
            if self.rpc.call_unless_lost(other, CheckMapping(ino)).await? == Some(true) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Starts to look for changes to a pinned range, which is present and current.
    pub(super) async fn watch(&self, file: &Rc<CachedInode>, range: Range<u64>) -> Result<()> {
        // Changes in the ranges that are watched already must not be taken for the old content.
        let watched = mapped_ranges(file);
        let fresh = Mapping::new(file.state().flushed_size());
        file.state_mut()
            .pins
            .get_or_insert_default()
            .mapping
            .get_or_insert(fresh)
            .ranges
            .add(range.clone());
        self.cache.publish(file);
        self.scan_range(file, range, Some(&watched)).await?;
        self.cache.save_pins(file)
    }

    /// Queues every change to the mapped ranges.
    pub(super) async fn scan(&self, file: &Rc<CachedInode>) -> Result<()> {
        self.follow_length(file).await?;
        for range in mapped_ranges(file).0 {
            self.scan_range(file, range, None).await?;
        }
        Ok(())
    }

    /// Notices that a program without the shim has extended or truncated the backing file.
    pub(super) async fn follow_length(&self, file: &Rc<CachedInode>) -> Result<()> {
        let ino = file.ino;
        self.flusher.flush(file).await?;
        let (known, length) = {
            // The daemon's own writes change the length too.
            let _traffic = file.traffic.read().await;
            let lock = self.chunks.files.lock(Place::Backing, ino).await;
            let length = self.chunks.files.length(&lock).await?;
            let mut state = file.state_mut();
            let Some(mapping) = state.mapping_mut() else { return Ok(()) };
            (std::mem::replace(&mut mapping.length, length), length)
        };
        if length > known {
            self.scan_range(file, known / BLOCK_BYTES * BLOCK_BYTES..length, None).await?;
            self.flusher.queue(ino, Extent::zeros(length..length), Origin::Daemon);
        } else if length < known {
            let (op, change) =
                (self.ops.begin(), AttrChange { size: Some(length), ..AttrChange::default() });
            let committed =
                self.rpc.call(ino.partition(), SetAttr { op: *op, ino, change }).await?;
            self.refresher.refresh_exposed(file, committed.exposed).await;
        }
        Ok(())
    }

    /// Hashes the mapped blocks in `range`, and queues those that changed. With `watched`, it only
    /// notes the hashes of the blocks outside those ranges.
    async fn scan_range(
        &self,
        file: &Rc<CachedInode>,
        range: Range<u64>,
        watched: Option<&Ranges>,
    ) -> Result<()> {
        let mut offset = range.start;
        let length = || file.state().mapping().map_or(0, |mapping| mapping.length);
        loop {
            // No write of the daemon's may fall between the read and what is queued for it.
            let turn = file.flushing.lock().await;
            let traffic = file.traffic.read().await;
            let still = self.chunks.files.share(Place::Backing, file.ino).await;
            let next = self.chunks.mapped.read_next(&still, offset..range.end.min(length()));
            let Some((part, mut bytes)) = next.await? else { break };
            let (chunk, blocks) = (part.start / CHUNK_BYTES, blocks::locate(&part).1);
            // The backing file may have grown. Bytes that are not queued must not count as seen.
            bytes.resize(blocks.len() * BLOCK, 0);
            let skip = watched.map(|watched| watched.blocks_in(chunk)).unwrap_or_default();
            let changed =
                file.state_mut().mapping_mut().map(|mapping| mapping.rehash(&part, &bytes, skip));
            let Some(changed) = changed else { break };
            let whole = Extent { offset: part.start, content: Content::Mapped(bytes.into()) };
            for run in changed
                .runs()
                .filter(|_| watched.is_none())
                .map(|blocks| blocks::byte_range(chunk, &blocks))
            {
                self.flusher.queue_mapped(file, whole.part(&(run.start..run.end.min(part.end))));
            }
            drop((still, traffic, turn));
            self.flusher.flush(file).await?;
            tokio::task::yield_now().await;
            offset = part.end.next_multiple_of(BLOCK_BYTES);
        }
        Ok(())
    }

    pub(super) async fn resign(&self, file: &CachedInode) -> Result<()> {
        let (ino, lost) = (file.ino, file.state().mapping().map(|mapping| mapping.lost.clone()));
        for chunk in lost.unwrap_or_default() {
            self.cache.invalidate_blocks(&mut file.state_mut());
            if self.cache.is_stored_here(&file.state(), chunk) {
                let here = self.rpc.placement().for_file(ino, self.rpc.rank());
                self.rpc.call(Target::Native(here), Reconcile { ino, chunk }).await?;
            }
        }
        if file.state_mut().pins.as_mut().and_then(|pins| pins.mapping.take()).is_some() {
            self.cache.note_absent_blocks(&mut file.state_mut());
            self.cache.save_pins(file)?;
            self.cache.metadata.journal().catch_up().await?;
        }
        match self.rpc.call(ino.partition(), SetMapper { ino, mapped: false }).await {
            Err(error) if error.errno != Errno::ESTALE => return Err(error),
            // The next mapper may be known here already, and writes must not go around it.
            _ => _ = file.state_mut().inode.mapper.take_if(|mapper| *mapper == self.rpc.rank()),
        }
        Ok(())
    }
}

fn mapped_ranges(file: &CachedInode) -> Ranges {
    file.state().mapping().map(|mapping| mapping.ranges.clone()).unwrap_or_default()
}
