//! Freeing chunks at their owner: those past a file's new end, or all of a file that is gone.

use super::chunks::{Fence, Sums};
use super::pieces::{Content, Piece};
use super::size::fenced;
use super::tenant::Tenant;
use crate::blocks::BlockSet;
use crate::error::Result;
use crate::node::Node;
use crate::peer::Mirrored;
use crate::peer::{Call, Effect, Expiry};
use crate::store::{Batch, Side, Table};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};
use std::cmp::Ordering;
use std::rc::Rc;

/// An image with this many chunks is freed on another thread.
const SLOW_FREE_CHUNKS: usize = 8;

impl Node {
    /// Refuses what comes from an older epoch than the file's newest here. A newer one
    /// takes its place, so that a writer that was cut off cannot overwrite what came after it.
    pub(super) fn raise_fence(&self, ino: Ino, epoch: u32) -> Result<()> {
        let Fence(newest) = self.store.get(Side::Own, ino.0, 0)?.unwrap_or(Fence(0));
        match epoch.cmp(&newest) {
            Ordering::Less => Err(fenced()),
            Ordering::Equal => Ok(()),
            Ordering::Greater => self.store.commit(Batch::default().put(ino.0, 0, &Fence(epoch))),
        }
    }

    /// Deletes the records of a file's chunks from `first_chunk` on, with `batch`.
    fn drop_chunks(&self, mut batch: Batch, ino: Ino, first_chunk: u64) -> Result<usize> {
        let (mut count, mut freed) = (0, 0);
        self.store.visit(Side::Own, (ino.0, first_chunk), |key, sums: Sums| {
            if key.major == ino.0 {
                self.end_edition(ino, key.minor);
                batch.0.push((key, None));
                (count, freed) = (count + 1, freed + sums.data().bytes());
            }
            key.major == ino.0
        })?;
        self.save_with_blocks(batch, BlockSet::ALL)?;
        self.room.stored.subtract(freed);
        Ok(count)
    }

    /// Frees all that this node has of a deleted file.
    pub(super) async fn discard_here(&self, ino: Ino, batch: Batch) -> Result<()> {
        let chunks =
            self.drop_chunks(self.store.delete_under(batch, Table::Fence, ino.0)?, ino, 0)?;
        self.forget_deleted(ino);
        let slow =
            if chunks < SLOW_FREE_CHUNKS { None } else { self.images.find(Side::Own, ino)? };
        self.images.remove(Side::Own, ino);
        if let Some(image) = slow.and_then(Rc::into_inner) {
            _ = tokio::task::spawn_blocking(move || drop(image)).await;
        }
        Ok(())
    }
}

/// To a file's chunk owners: nothing lies past `size` any more.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Cut {
    pub(super) ino: Ino,
    pub(super) size: u64,
    pub(super) epoch: u32,
    #[rkyv(with = Skip)]
    pub(super) expiry: Expiry,
}

impl Call for Cut {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let Cut { ino, size, epoch, expiry } = self;
        node.raise_fence(ino, epoch)?;
        node.cut_cached(ino, size);
        let tail = size..size.next_multiple_of(CHUNK_BYTES);
        if !tail.is_empty() && !node.sums(Side::Own, ino, size / CHUNK_BYTES)?.0.is_empty() {
            node.store_piece(
                ino,
                &Piece { offset: size, content: Content::Zeros(tail.end - size) },
                None,
                &mut None,
                &expiry,
            )
            .await?;
        }
        // The image first: after a kill in between, the home asks again.
        if let Some(image) = node.images.find(Side::Own, ino)?
            && image.metadata()?.len() > size
        {
            image.set_len(size)?;
        }
        node.drop_chunks(Batch::default(), ino, size.div_ceil(CHUNK_BYTES))?;
        node.drop_unused_image(ino)
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// As [`Cut`], to a holder that owns none of those chunks, and so can do without its mirror. An
/// error would cost it its lease.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct CutCached(pub(super) Cut);

impl Call for CutCached {
    type Reply = ();

    async fn serve(self, node: &Node, from: Rank) -> Result<()> {
        self.0.serve(node, from).await
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        self.0.expiry()
    }
}

/// To the chunk owners of a file that is gone.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Discard {
    pub(crate) ino: Ino,
}

impl Call for Discard {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        node.discard_here(self.ino, Batch::default()).await?;
        // Space is freed even if the mirror is down; otherwise it frees its copy now too.
        _ = node.mirror_changes().await;
        Ok(())
    }
}
