//! What the store does for a file that programs on this node have mapped for writing.

use std::ops::Range;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_protocol::limits::CHUNK_BYTES;

use super::allocator::Allocator;
use super::drives::Place;
use super::extent::{Content, Extent};
use super::files::BackingFiles;
use super::twin::Twin;
use crate::blocks;

pub struct MappedFiles {
    files: Rc<BackingFiles>,
    allocator: Allocator,
}

impl MappedFiles {
    pub(super) fn load(files: &Rc<BackingFiles>, allocator: &Allocator) -> Result<MappedFiles> {
        let mapped = MappedFiles { files: files.clone(), allocator: allocator.clone() };
        mapped.twinned().into_iter().try_for_each(|ino| mapped.recount_twin(ino))?;
        Ok(mapped)
    }

    /// Backs a range with disk blocks, or a store into it could kill the program with `SIGBUS`.
    pub fn allocate(&self, ino: Ino, range: Range<u64>) -> Result<()> {
        Ok(self.files.open_now(ino)?.allocate(range)?)
    }

    /// The files that have a twin.
    pub fn twinned(&self) -> Vec<Ino> {
        self.files.twins.inodes()
    }

    /// Has the twin cover the start of a range that no program can store to yet, up to the end of a
    /// chunk with data. Returns how far that is.
    pub async fn extend_twin(&self, ino: Ino, range: Range<u64>) -> Result<u64> {
        let _lock = self.files.lock(Place::Backing, ino).await;
        let file = self.files.open_now(ino)?;
        let data = file.next_data(range.clone()).unwrap_or(range.end..range.end);
        if !self.allocator.make_space((Place::Backing, ino), data.end - data.start) {
            return Err(self.allocator.space.full("has no room for a copy of the mapping"));
        }
        self.files.make_twin(ino)?.cover(&file, range.start..data.end, &data)?;
        self.recount_twin(ino).map(|()| data.end)
    }

    /// Merges make a twin grow, so its space is counted from time to time.
    pub fn recount_twin(&self, ino: Ino) -> Result<()> {
        if let Some(twin) = self.files.twin(ino) {
            let (bytes, counter) = (twin.bytes.allocated_bytes()?, &self.allocator.space.cached);
            counter.add(bytes);
            counter.subtract(twin.counted_bytes.replace(bytes));
        }
        Ok(())
    }

    /// Puts writes that are about to be flushed where a twin covers the backing file. From here on
    /// they are like stores to the mapping, and what comes in from elsewhere is merged around them.
    /// Returns whether a patch among them met another writer's change.
    pub fn begin_writes(&self, ino: Ino, extents: &[Extent]) -> Result<bool> {
        let Some(twin) = self.files.twin(ino) else { return Ok(false) };
        let (file, mut collided) = (self.files.open_now(ino)?, false);
        for part in covered_parts(&twin, extents) {
            collided |= part.write_to(&file)?;
            let old =
                if let Content::Patch(patch) = &part.content { Some(&patch.old[..]) } else { None };
            if let Some(bytes) = part.bytes() {
                twin.begin_write(part.offset, bytes.clone(), old)?;
            }
        }
        Ok(collided)
    }

    /// Takes those writes into the twin, in the chunks for which `keeps` says so.
    pub fn end_writes(
        &self,
        ino: Ino,
        extents: &[Extent],
        keeps: impl Fn(u64) -> bool,
    ) -> Result<()> {
        let Some(twin) = self.files.twin(ino) else { return Ok(()) };
        let keeps = |offset| keeps(offset / CHUNK_BYTES);
        twin.end_writes(keeps)?;
        let holes = covered_parts(&twin, extents).into_iter().filter(|part| part.bytes().is_none());
        let mut holes = holes.filter(|hole| keeps(hole.offset));
        Ok(holes.try_for_each(|hole| twin.bytes.punch(hole.range()))?)
    }

    /// Removes a twin. Changes that could not be sent leave the backing file, whose checksums do
    /// not cover them.
    pub async fn remove_twin(&self, ino: Ino) -> Result<()> {
        let Some(twin) = self.files.twin(ino) else { return Ok(()) };
        let ranges = twin.ranges().clone();
        if let Some(file) = self.files.find_now(Place::Backing, ino)? {
            for Range { mut start, end } in ranges.0 {
                while let Some(part) = file.next_data(start..end) {
                    for (place, patch) in twin.changes(&file, &part)?.runs() {
                        file.write(part.start + place, &patch.old)?;
                    }
                    tokio::task::yield_now().await;
                    start = part.end;
                }
            }
        }
        self.files.twins.remove(ino)?;
        self.allocator.space.cached.subtract(twin.counted_bytes.get());
        Ok(())
    }
}

/// The parts of the extents that a twin covers, each within one chunk.
fn covered_parts(twin: &Twin, extents: &[Extent]) -> Vec<Extent> {
    let parts = |extent: &Extent| {
        let ranges = twin.ranges().within(extent.range()).into_iter();
        let parts = ranges.flat_map(|range| blocks::split(range, CHUNK_BYTES));
        parts.map(|part| extent.part(&part)).collect::<Vec<_>>()
    };
    extents.iter().flat_map(parts).collect()
}
