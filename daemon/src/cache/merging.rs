//! Writable mappings on a node that is not the file's mapper.
//!
//! Such a node keeps a twin of the mapped ranges. It sends the bytes that differ from the twin as
//! patches, which are ordinary writes, and other nodes' writes are merged into its image. So any
//! number of nodes can map a file, and only those after the first pay for a second copy.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use mayfly_protocol::layout::{Placeholder, WRITER_BYTE};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino};

use super::file::File;
use super::write::Origin;
use crate::blocks;
use crate::error::{Error, Result};
use crate::home::{Content, Piece};
use crate::images::{self, Twin};
use crate::node::Node;
use crate::store::Side;

impl Node {
    /// Has the twin cover a pinned range. The caller holds the file's mapping gate.
    pub(super) async fn extend_twin(&self, file: &File, range: Range<u64>) -> Result<()> {
        self.save_pins(file)?;
        let mut offset = range.start;
        while offset < range.end {
            // No write of this node's may be half way.
            let _turn = file.shipping.lock().await;
            let image = self.images.open(Side::Own, file.ino)?;
            let data = images::next_data(&image, offset..range.end).unwrap_or(range.end..range.end);
            if !self.make_room(data.end - data.start) {
                let cause = format!("node {} has no room for a copy of the mapping", self.rank());
                return Err(Error::new(Errno::ENOSPC, cause));
            }
            let twin = self.images.twin_or_new(file.ino)?;
            twin.cover(&image, offset..data.end, &data)?;
            self.recount_twin(&twin)?;
            offset = data.end;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(super) fn load_twins(&self) -> Result<()> {
        for ino in self.images.twinned() {
            self.file_or_new(ino).state_mut().pins.get_or_insert_default();
            self.images.twin(ino).map(|twin| self.recount_twin(&twin)).transpose()?;
        }
        Ok(())
    }

    fn recount_twin(&self, twin: &Twin) -> Result<()> {
        let (before, now) = twin.recount()?;
        self.room.cached.add(now);
        self.room.cached.subtract(before);
        Ok(())
    }

    /// Ships what programs have changed, and queues its commit. The caller holds the mapping gate.
    pub(super) async fn scan_twin(&self, file: &Rc<File>) -> Result<()> {
        let ino = file.ino;
        let Some(twin) = self.images.twin(ino) else { return Ok(()) };
        self.flush(file, false).await?;
        self.current(ino).await?;
        if twin.was_interrupted() {
            self.refresh_pins(file).await?;
            twin.forget_interrupted();
        }
        let image = self.images.open(Side::Own, ino)?;
        let (ranges, mut changed) = (twin.ranges().clone(), false);
        for Range { mut start, end } in ranges.0 {
            let end = || end.min(file.state().shipped_size());
            while let Some(part) = images::next_data(&image, start..end()) {
                for (place, patch) in twin.changes(&image, &part)?.runs() {
                    let piece =
                        Piece { offset: part.start + place, content: Content::Patch(patch) };
                    self.queue_mapped(file, piece);
                    changed = true;
                }
                self.flush(file, false).await?;
                tokio::task::yield_now().await;
                start = part.end.next_multiple_of(BLOCK_BYTES);
            }
        }
        if changed {
            // A mapper commits with a write that is no patch. Each commit has every node that maps
            // the file fetch it again, so there is one for all of them.
            self.queue_write(ino, Piece { offset: 0, content: Content::Zeros(0) }, Origin::Daemon);
        }
        file.state_mut().writes.collided |= twin.take_collision();
        self.recount_twin(&twin)
    }

    /// Puts writes that are about to be shipped where a twin covers the image. From here on they
    /// are like stores to the mapping, and what comes in from elsewhere is merged around them.
    pub(super) fn begin_twinned_writes(&self, file: &File, pieces: &[Piece]) -> Result<()> {
        let Some(twin) = self.images.twin(file.ino) else { return Ok(()) };
        let image = self.images.open(Side::Own, file.ino)?;
        for part in covered_parts(&twin, pieces) {
            file.state_mut().writes.collided |= part.write_to(&image)?;
            match (&part.content, part.bytes().cloned()) {
                (Content::Patch(patch), Some(new)) => {
                    twin.begin_write(part.offset, new, Some(&patch.old))?
                }
                (_, Some(bytes)) => twin.begin_write(part.offset, bytes, None)?,
                (_, None) => {}
            }
        }
        Ok(())
    }

    /// The twin of a chunk that is stored here has got the writes as their owner.
    pub(super) fn end_twinned_writes(
        &self,
        file: &File,
        pieces: &[Piece],
        shipped: bool,
    ) -> Result<()> {
        let Some(twin) = self.images.twin(file.ino) else { return Ok(()) };
        let keeps = |offset| shipped && !self.is_stored_here(file.ino, offset / CHUNK_BYTES);
        file.state_mut().blocks.discard_fetches();
        twin.end_writes(keeps)?;
        let mut holes = covered_parts(&twin, pieces).into_iter();
        holes.try_for_each(|part| match part.content {
            Content::Zeros(_) if keeps(part.offset) => twin.punch(&part.range()),
            _ => Ok(()),
        })
    }

    pub(super) fn cut_twin(&self, ino: Ino, size: u64) {
        // The owner of the last block has yet to check it, and then zeroes the rest.
        let is_owner = self.is_stored_here(ino, size / CHUNK_BYTES);
        let size = if is_owner { size.next_multiple_of(BLOCK_BYTES) } else { size };
        if let Some(Err(error)) = self.images.twin(ino).map(|twin| twin.cut(size)) {
            tracing::warn!("cannot truncate the twin of inode {ino}: {error}");
        }
    }

    /// Commits and removes the twin if its last writer has gone.
    pub(super) async fn check_twin(&self, file: &Rc<File>) -> Result<()> {
        let ino = file.ino;
        let is_unused = || !self.images.is_locked(Placeholder::BackingFile, ino, WRITER_BYTE);
        let Some(twin) = self.images.twin(ino) else { return Ok(()) };
        self.recount_twin(&twin)?;
        let _gate = self.cache.mappings.enter(ino).await;
        let Some(twin) = self.images.twin(ino).filter(|_| is_unused()) else { return Ok(()) };
        match self.scan_twin(file).await {
            Err(error) if error.errno != Errno::ESTALE => return Err(error),
            _ => self.flush(file, true).await?,
        }
        let _turn = file.shipping.lock().await;
        self.restore_image(file, &twin).await?;
        self.room.cached.subtract(self.images.remove_twin(ino)?);
        Ok(())
    }

    /// Takes changes that could not be sent out of the image, whose checksums do not cover them.
    async fn restore_image(&self, file: &File, twin: &Twin) -> Result<()> {
        let Some(image) = self.images.find(Side::Own, file.ino)? else { return Ok(()) };
        let ranges = twin.ranges().clone();
        for Range { mut start, end } in ranges.0 {
            while let Some(part) = images::next_data(&image, start..end) {
                for (place, patch) in twin.changes(&image, &part)?.runs() {
                    image.write_all_at(&patch.old, part.start + place)?;
                }
                tokio::task::yield_now().await;
                start = part.end;
            }
        }
        Ok(())
    }
}

/// The parts of the pieces that a twin covers, each within one chunk.
fn covered_parts(twin: &Twin, pieces: &[Piece]) -> Vec<Piece> {
    let parts = |piece: &Piece| {
        let ranges = twin.ranges().within(piece.range()).into_iter();
        let parts = ranges.flat_map(|range| blocks::split(range, CHUNK_BYTES));
        parts.map(|part| piece.part(&part)).collect::<Vec<_>>()
    };
    pieces.iter().flat_map(parts).collect()
}
