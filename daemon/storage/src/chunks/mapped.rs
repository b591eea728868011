//! What the store does for a file that programs on this node have mapped for writing.
//!
//! Whatever compares a backing file with its twin, or merges into either, is one piece of work for
//! the device, under the file's lock.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};

use super::allocator::Allocator;
use super::drives::Place;
use super::extent::{Content, Extent, Patch};
use super::files::{BackingFiles, FileLock};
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
    pub async fn allocate(&self, ino: Ino, range: Range<u64>) -> Result<()> {
        self.files.work_on((Place::Backing, ino), |file| Ok(file.allocate(range)?)).await
    }

    /// The first part of `range` that starts with a block of data, up to the end of its chunk, and its
    /// bytes. Those are short if the backing file is.
    pub async fn read_next(
        &self,
        lock: &FileLock,
        range: Range<u64>,
    ) -> Result<Option<(Range<u64>, Vec<u8>)>> {
        self.files
            .work_on(lock.key(), |file| {
                let Some(part) = file.next_data(range) else { return Ok(None) };
                Ok(Some((part.clone(), file.read(&part)?)))
            })
            .await
    }

    /// The files that have a twin.
    pub fn twinned(&self) -> Vec<Ino> {
        self.files.twins.inodes()
    }

    /// The file's lock, if it has a twin.
    async fn lock_twin(&self, ino: Ino) -> Option<(FileLock, Arc<Twin>)> {
        self.files.twin(ino)?;
        let lock = self.files.lock(Place::Backing, ino).await;
        Some((lock, self.files.twin(ino)?))
    }

    /// Has the twin cover the start of a range that no program can store to yet, up to the end of a
    /// chunk with data. Returns how far that is.
    pub async fn extend_twin(&self, ino: Ino, Range { start, end }: Range<u64>) -> Result<u64> {
        let lock = self.files.lock(Place::Backing, ino).await;
        let data =
            self.files.work_on(lock.key(), move |file| Ok(file.next_data(start..end))).await?;
        let data = data.unwrap_or(end..end);
        if !self.allocator.make_space(lock.key(), data.end - data.start).await {
            return Err(self.allocator.space.full("has no room for a copy of the mapping"));
        }
        let (twin, end) = (self.files.make_twin(&lock).await?, data.end);
        self.files.work_on(lock.key(), move |file| twin.cover(file, start..end, &data)).await?;
        self.recount_twin(ino).map(|()| end)
    }

    /// Merges make a twin grow, so its space is counted from time to time.
    pub fn recount_twin(&self, ino: Ino) -> Result<()> {
        if let Some(twin) = self.files.twin(ino) {
            let (bytes, counter) = (twin.bytes.allocated_bytes()?, &self.allocator.space.cached);
            counter.add(bytes);
            counter.subtract(twin.replace_counted_bytes(bytes));
        }
        Ok(())
    }

    /// What programs have changed in the next part of a range that a twin covers, each change with
    /// its offset, and where the part after that begins.
    pub async fn next_changes(
        &self,
        ino: Ino,
        range: Range<u64>,
    ) -> Result<Option<(Vec<(u64, Patch)>, u64)>> {
        let Some((lock, twin)) = self.lock_twin(ino).await else { return Ok(None) };
        self.files
            .work_on(lock.key(), move |file| {
                let Some(part) = file.next_data(range) else { return Ok(None) };
                let patch = twin.changes(file, &part)?;
                let changes =
                    patch.runs().map(|(place, patch)| (part.start + place, patch)).collect();
                Ok(Some((changes, part.end.next_multiple_of(BLOCK_BYTES))))
            })
            .await
    }

    /// Puts writes that are about to be flushed where a twin covers the backing file. From here on
    /// they are like stores to the mapping, and what comes in from elsewhere is merged around them.
    /// Returns whether a patch among them met another writer's change.
    pub async fn begin_writes(&self, ino: Ino, extents: &[Extent]) -> Result<bool> {
        let Some((lock, twin)) = self.lock_twin(ino).await else { return Ok(false) };
        let parts = covered_parts(&twin, extents);
        self.files
            .work_on(lock.key(), move |file| {
                let mut collided = false;
                for part in parts {
                    collided |= part.write_to(file)?;
                    let old = match &part.content {
                        Content::Patch(patch) => Some(&patch.old[..]),
                        _ => None,
                    };
                    if let Some(bytes) = part.bytes() {
                        twin.begin_write(part.offset, bytes.clone(), old)?;
                    }
                }
                Ok(collided)
            })
            .await
    }

    /// Takes those writes into the twin, in the chunks for which `keeps` says so.
    pub async fn end_writes(
        &self,
        ino: Ino,
        extents: &[Extent],
        keeps: impl Fn(u64) -> bool,
    ) -> Result<()> {
        let Some((lock, twin)) = self.lock_twin(ino).await else { return Ok(()) };
        let mut parts = covered_parts(&twin, extents);
        parts.retain(|part| keeps(part.offset / CHUNK_BYTES));
        self.files
            .work_on(lock.key(), move |_| {
                let kept = BTreeSet::from_iter(parts.iter().map(|part| part.offset / CHUNK_BYTES));
                twin.end_writes(|offset| kept.contains(&(offset / CHUNK_BYTES)))?;
                let mut holes = parts.iter().filter(|part| part.bytes().is_none());
                Ok(holes.try_for_each(|hole| twin.bytes.punch(hole.range()))?)
            })
            .await
    }

    /// Call once the twin has been refreshed since a kill.
    pub async fn forget_interrupted(&self, ino: Ino) {
        self.lock_twin(ino).await.inspect(|(_lock, twin)| twin.forget_interrupted());
    }

    /// Removes a twin. Changes that could not be sent leave the backing file, whose checksums do
    /// not cover them.
    pub async fn remove_twin(&self, ino: Ino) -> Result<()> {
        let Some((lock, twin)) = self.lock_twin(ino).await else { return Ok(()) };
        let removed = twin.clone();
        self.files.work_on(lock.key(), move |file| removed.undo_and_remove(file)).await?;
        self.files.twins.forget(ino);
        self.allocator.space.cached.subtract(twin.replace_counted_bytes(0));
        // Closing it frees its blocks.
        self.files.work_on(lock.key(), move |_| Ok(Arc::into_inner(twin).is_some())).await.map(drop)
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
