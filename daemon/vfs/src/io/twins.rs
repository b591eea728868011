//! Writable mappings on a node that is not the file's mapper.
//!
//! Such a node keeps a *twin* of the mapped ranges. It sends the bytes that differ from the twin as
//! patches, which are ordinary writes, and other nodes' writes are merged into its backing file. So
//! any number of nodes can map a file, and only those after the first pay for a second copy. The
//! caller holds the file's mapping lock.

use std::ops::Range;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Errno;
use mayfly_storage::chunks::{ChunkStore, Content, Extent};

use super::flusher::Flusher;
use super::refresher::Refresher;
use crate::cache::{Cache, CachedInode, Holds, Origin};

pub(crate) struct TwinScanner {
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) flusher: Rc<Flusher>,
    pub(crate) refresher: Rc<Refresher>,
}

impl TwinScanner {
    /// Has the twin cover a pinned range.
    pub(super) async fn watch(
        &self,
        file: &CachedInode,
        Range { mut start, end }: Range<u64>,
    ) -> Result<()> {
        self.cache.save_pins(file)?;
        while start < end {
            // No write of this node's may be half way.
            let _turn = file.flushing.lock().await;
            start = self.chunks.mapped.extend_twin(file.ino, start..end).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Flushes what programs have changed, and queues its commit.
    pub(super) async fn scan(&self, file: &Rc<CachedInode>) -> Result<()> {
        let ino = file.ino;
        let Some(twin) = self.chunks.files.twin(ino) else { return Ok(()) };
        self.flusher.flush(file).await?;
        self.holds.current(ino).await?;
        if twin.was_interrupted() {
            self.refresher.refresh_pins(file).await?;
            self.chunks.mapped.forget_interrupted(ino).await;
        }
        let mut changed = false;
        for Range { mut start, end } in twin.ranges().0 {
            loop {
                // The backing file shows no write that is queued, and must show none half way.
                let turn = file.flushing.lock().await;
                let range = start..end.min(file.state().flushed_size());
                let Some((changes, next)) = self.chunks.mapped.next_changes(ino, range).await?
                else {
                    break;
                };
                for (offset, patch) in changes {
                    self.flusher
                        .queue_mapped(file, Extent { offset, content: Content::Patch(patch) });
                    changed = true;
                }
                drop(turn);
                self.flusher.flush(file).await?;
                tokio::task::yield_now().await;
                start = next;
            }
        }
        if changed {
            // A mapper commits with a write that is no patch. Each commit has every node that maps
            // the file fetch it again, so there is one for all of them.
            self.flusher.queue(ino, Extent::zeros(0..0), Origin::Daemon);
        }
        file.state_mut().writes.collided |= twin.take_collision();
        self.chunks.mapped.recount_twin(ino)
    }

    /// Commits the last changes, and removes the twin.
    pub(super) async fn end(&self, file: &Rc<CachedInode>) -> Result<()> {
        match self.scan(file).await {
            Err(error) if error.errno != Errno::ESTALE => return Err(error),
            // The changes are flushed or lost by then, and the journal has a commit that must wait.
            _ => _ = self.flusher.commit(file).await,
        }
        let _turn = file.flushing.lock().await;
        self.chunks.mapped.remove_twin(file.ino).await
    }
}
