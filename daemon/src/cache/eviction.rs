//! Eviction: letting go of files and of cached blocks, by a second-chance clock.
//!
//! Only [`Node::punch_cached`] takes bytes out of an image to make room, and it leaves owned and
//! pinned chunks alone. Datasets evict their own chunks, after [`Node::give_up_chunk`].

use std::collections::BTreeMap;

use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Kind, Rank};

use super::file::File;
use super::source::SourceChunks;
use crate::error::Result;
use crate::home::{Release, Use};
use crate::node::Node;
use crate::placement::in_dataset;
use crate::room::Evictor;
use crate::store::Side;
use crate::{images, task};

/// A held file costs about a kilobyte, here and at its home; they get a quarter of the memory.
const MEMORY_BYTES_PER_FILE: u64 = 4096;
/// So many files make way at a time.
const RELEASE_BATCH: usize = 256;
/// Homes hear of ended holds this many at a time, to spare messages.
const HOLDS_PER_REPORT: usize = 64;
const CHUNKS_PER_EVICTION: usize = 16;

impl Evictor for Node {
    fn evict(&self) -> bool {
        self.trim_datasets() || self.evict_some_blocks() || self.evict_from_datasets()
    }
}

impl Node {
    pub(super) fn make_room_for_file(&self) {
        let count = self.cache.files.borrow().len();
        for clock in [&self.cache.file_clock, &self.cache.block_clock] {
            if clock.borrow().len() > 2 * count + RELEASE_BATCH {
                let mut seen = rustc_hash::FxHashSet::default();
                clock
                    .borrow_mut()
                    .retain(|ino| self.cache.files.borrow().contains_key(ino) && seen.insert(*ino));
            }
        }
        if (count as u64) < self.settings.memory_bytes / MEMORY_BYTES_PER_FILE {
            return;
        }
        let mut released = 0;
        for _ in 0..4 * RELEASE_BATCH {
            let Some(ino) = self.cache.file_clock.borrow_mut().pop_front() else { break };
            let Some(file) = self.file(ino) else { continue };
            if std::mem::take(&mut file.state_mut().used) || !self.withdraw_if_idle(&file) {
                self.cache.file_clock.borrow_mut().push_back(ino);
            } else {
                self.let_go(&file);
                released += 1;
                if released == RELEASE_BATCH {
                    break;
                }
            }
        }
        self.tell_homes();
    }

    /// Whether the hold should end with the last close. A node seldom comes back to a small file
    /// that it has made, and holding it would cost whoever renames or removes it a recall.
    pub(super) fn is_unwanted(&self, file: &File) -> bool {
        let state = file.state();
        let done_with = state.newborn
            && state.attr().size <= CHUNK_BYTES
            && state.writes.error.is_none()
            && self.use_of(file) == Use::Cached;
        state.unlinked || state.forgotten || done_with
    }

    /// Releases those of the files that are unwanted and closed. It takes turns with calls, since a
    /// peer that waits out a batch would stand idle.
    pub(super) fn release_closed(&self, files: Vec<Ino>) {
        let node = self.clone();
        task::start(async move {
            for ino in files {
                node.release_if_closed(ino);
                tokio::task::yield_now().await;
            }
            node.tell_homes();
        });
    }

    /// Returns whether the file was unwanted and closed. Its home hears by the next chores.
    pub(super) fn release_if_closed(&self, ino: Ino) -> bool {
        let file = self.file(ino);
        let file = file.filter(|file| self.is_unwanted(file) && self.withdraw_if_idle(file));
        file.inspect(|file| self.let_go(file)).is_some()
    }

    /// Forgets a file that is not in use, and notes what its home has to be told.
    fn let_go(&self, file: &File) {
        self.forget(file);
        let state = file.state();
        if !state.inode.attr.immutable {
            self.abandon_page_cache(file.ino);
            self.cache.ended.borrow_mut().push((file.ino, state.ticket.max(state.recalled_ticket)));
        }
        if self.cache.ended.borrow().len() >= HOLDS_PER_REPORT {
            self.tell_homes();
        }
    }

    fn tell_homes(&self) {
        let mut by_home = BTreeMap::<Rank, Vec<_>>::new();
        for (ino, ticket) in self.cache.ended.take() {
            by_home.entry(ino.owner()).or_default().push((ino, ticket));
        }
        for (home, tickets) in by_home {
            let node = self.clone();
            tokio::task::spawn_local(async move { _ = node.call(home, Release(tickets)).await });
        }
    }

    /// Forgets a file that is not in use, and frees its image unless chunks are stored in it.
    pub(super) fn forget(&self, file: &File) {
        let ino = file.ino;
        self.drop_pins(file);
        self.cache.files.borrow_mut().remove(&ino);
        self.shared_cache().withdraw(ino);
        self.drop_streams(ino);
        self.drop_names(&mut file.state_mut());
        let (kind, mode, unlinked) = {
            let state = file.state();
            (state.inode.attr.kind(), state.inode.attr.mode, state.unlinked)
        };
        match kind {
            // A directory that lives may be somebody's working directory, which takes no lock.
            Kind::Directory if unlinked => self.images.remove_stand_in(Placeholder::Directory, ino),
            Kind::Directory => return,
            Kind::Special if unlinked => self.images.remove_stand_in(Placeholder::Special, ino),
            Kind::File if mode & 0o111 != 0 => {
                self.images.remove_stand_in(Placeholder::Executable, ino)
            }
            _ => {}
        }
        if self.stores_chunks_of(ino).unwrap_or(true) {
            self.punch_cached(file, usize::MAX);
        } else {
            self.images.remove(Side::Own, ino);
            let chunks = std::mem::take(&mut file.state_mut().blocks.chunks);
            self.room.cached.subtract(chunks.values().map(|chunk| chunk.occupied.bytes()).sum());
        }
    }

    /// Frees some cached blocks. Returns false if there are none to free.
    pub(crate) fn evict_some_blocks(&self) -> bool {
        let turns = 2 * self.cache.block_clock.borrow().len();
        for _ in 0..turns {
            let Some(ino) = self.cache.block_clock.borrow_mut().pop_front() else { break };
            let Some(file) = self.file(ino) else { continue };
            let spared = std::mem::take(&mut file.state_mut().used);
            if !spared {
                self.drop_pins_if_closed(&file);
            }
            let freed = !spared && self.punch_cached(&file, CHUNKS_PER_EVICTION);
            if !file.state().blocks.chunks.is_empty() {
                self.cache.block_clock.borrow_mut().push_back(ino);
            }
            if freed {
                return true;
            }
        }
        false
    }

    /// Takes up to `limit` cached chunks out of an image. Returns whether there were any.
    fn punch_cached(&self, file: &File, limit: usize) -> bool {
        let mut state = file.state_mut();
        let unpinned = |chunk: &u64| {
            state.pins.as_ref().is_none_or(|pins| pins.ranges.blocks_in(*chunk).is_empty())
        };
        let victims: Vec<u64> =
            state.blocks.chunks.keys().copied().filter(unpinned).take(limit).collect();
        if victims.is_empty() {
            return false;
        }
        for chunk in &victims {
            self.room.cached.subtract(
                state.blocks.chunks.remove(chunk).map_or(0, |chunk| chunk.occupied.bytes()),
            );
        }
        self.shrink_edition(&mut state);
        drop(state);
        self.shared_cache().withdraw(file.ino);
        self.shared_cache().advance_stamp(file.ino);
        if let Err(error) = self.punch_chunks(file.ino, victims) {
            tracing::warn!("cannot free cached blocks of inode {}: {error}", file.ino);
        }
        true
    }

    /// Takes back what clients know of a dataset's chunk, before it leaves the image, alone or with
    /// the `whole` image. Returns false if it is needed where it is.
    pub(crate) fn give_up_chunk(&self, ino: Ino, chunk: u64, whole: bool) -> bool {
        let Some(file) = self.file(ino) else { return true };
        self.drop_pins_if_closed(&file);
        let pinned =
            file.state().pins.as_ref().is_some_and(|pins| !pins.ranges.blocks_in(chunk).is_empty());
        if pinned || (whole && !self.withdraw_if_idle(&file)) {
            return false;
        }
        let mut state = file.state_mut();
        let cached = state.blocks.chunks.remove(&chunk);
        self.room.cached.subtract(cached.map_or(0, |chunk| chunk.occupied.bytes()));
        self.shrink_edition(&mut state);
        self.shared_cache().withdraw(ino);
        self.shared_cache().advance_stamp(ino);
        true
    }

    fn stores_chunks_of(&self, ino: Ino) -> Result<bool> {
        if in_dataset(ino) {
            self.keeps_any_chunk(ino)
        } else {
            self.owns_chunks_of(Side::Own, ino)
        }
    }

    fn punch_chunks(&self, ino: Ino, chunks: impl IntoIterator<Item = u64>) -> Result<()> {
        let Some(image) = self.images.find(Side::Own, ino)? else { return Ok(()) };
        let mut foreign = chunks.into_iter().filter(|chunk| !self.is_stored_here(ino, *chunk));
        foreign.try_for_each(|chunk| {
            images::punch(&image, &(chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES))
        })
    }

    /// After a kill: frees whatever an image that nobody has open had cached.
    pub(super) fn drop_unknown_blocks(&self, ino: Ino) -> Result<()> {
        if !self.stores_chunks_of(ino)? {
            self.images.remove(Side::Own, ino);
            return Ok(());
        }
        let length = self.images.open(Side::Own, ino)?.metadata()?.len();
        self.punch_chunks(ino, 0..length.div_ceil(CHUNK_BYTES))
    }
}
