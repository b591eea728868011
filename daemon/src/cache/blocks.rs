//! Cached blocks: which of other nodes' blocks an image holds, and fetching more.
//!
//! Outdated blocks are only marked absent, and refilled in place, so a program that has the image
//! mapped sees old bytes or new ones but never zeros.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino};

use super::file::{File, State};
use super::source::{SourceBytes, SourceChunks};
use crate::blocks::{self, BlockSet};
use crate::error::{Error, Result};
use crate::home::{Content, Fetch, Piece, Repair, Run};
use crate::node::Node;
use crate::placement::in_dataset;
use crate::store::Side;
use crate::task;

pub(super) struct Blocks {
    /// Names what the board may say of the image. It changes when a range stops being readable.
    pub(super) edition: u64,
    /// Set while the image has exactly this size and every byte of it.
    pub(super) complete_size: Option<u64>,
    /// All chunks before this one are wholly present.
    complete_chunks: u64,
    /// Moves whenever bytes that are being fetched may have become old.
    generation: u64,
    /// Moves whenever the file has been truncated, or may have been.
    pub(super) cuts: u64,
    pub(super) chunks: BTreeMap<u64, Chunk>,
    /// Where recent reads ended, to tell sequential readers from random ones.
    pub(super) read_ends: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Chunk {
    present: BlockSet,
    /// Takes room in the image, present or not.
    pub(super) occupied: BlockSet,
}

impl Blocks {
    pub(super) fn new(edition: u64) -> Blocks {
        Blocks {
            edition,
            complete_size: None,
            complete_chunks: 0,
            generation: 0,
            cuts: 0,
            chunks: BTreeMap::new(),
            read_ends: Vec::new(),
        }
    }

    /// Keeps the bytes that are being fetched out of the image.
    pub(super) fn discard_fetches(&mut self) {
        self.generation += 1;
    }
}

impl Node {
    /// Whether a chunk's bytes are in this node's image because they are stored here.
    pub(super) fn is_stored_here(&self, ino: Ino, chunk: u64) -> bool {
        if in_dataset(ino) {
            return self.keeps_chunk(ino, chunk);
        }
        self.placement.chunk(ino, chunk) == self.rank()
    }

    pub(super) fn present(&self, state: &State, chunk: u64) -> BlockSet {
        if self.is_stored_here(state.inode.attr.ino, chunk) {
            return BlockSet::ALL;
        }
        let cached = state.blocks.chunks.get(&chunk).map(|chunk| chunk.present).unwrap_or_default();
        let mapping = state.mapping();
        mapping.map_or(cached, |mapping| cached.with(mapping.ranges.blocks_in(chunk)))
    }

    /// The blocks of `part`, which lies within one chunk, that the image lacks.
    pub(super) fn missing(&self, file: &File, part: &Range<u64>) -> BlockSet {
        let (chunk, blocks) = blocks::locate(part);
        BlockSet::of(blocks).without(self.present(&file.state(), chunk))
    }

    /// Takes back all that the board says of the image's ranges. The caller publishes the file.
    pub(super) fn begin_edition(&self, state: &mut State) {
        state.blocks.edition = self.cache.editions.next();
        state.blocks.complete_size = None;
    }

    /// As [`Node::begin_edition`], after some ranges have become absent.
    pub(super) fn shrink_edition(&self, state: &mut State) {
        self.begin_edition(state);
        state.blocks.complete_chunks = 0;
    }

    /// Another node has changed the data.
    pub(super) fn outdate_blocks(&self, state: &mut State) {
        state.blocks.chunks.values_mut().for_each(|chunk| chunk.present = BlockSet::default());
        state.blocks.discard_fetches();
        self.shrink_edition(state);
        self.drop_streams(state.inode.attr.ino);
    }

    /// Lets the image reach the file's size, and notes whether it is complete.
    pub(super) fn fit_image(&self, file: &File) -> Result<()> {
        let mut state = file.state_mut();
        let size = state.shipped_size();
        if state.blocks.complete_size == Some(size) {
            return Ok(());
        }
        let image = self.images.open(Side::Own, file.ino)?;
        let length = image.metadata()?.len();
        if length < size {
            image.set_len(size)?;
        }
        let (last_chunk, last_blocks) = blocks::locate(&(size / CHUNK_BYTES * CHUNK_BYTES..size));
        while state.blocks.complete_chunks < last_chunk
            && self.present(&state, state.blocks.complete_chunks) == BlockSet::ALL
        {
            state.blocks.complete_chunks += 1;
        }
        let whole = state.blocks.complete_chunks >= last_chunk
            && BlockSet::of(last_blocks).without(self.present(&state, last_chunk)).is_empty();
        state.blocks.complete_size = (whole && length <= size).then_some(size);
        if let Some(mapping) = state.mapping_mut() {
            mapping.length = mapping.length.max(size);
        }
        Ok(())
    }

    /// A run's bytes from their owner, verified, without the holes at their end.
    pub(crate) async fn fetch(&self, run: &Run) -> Result<Bytes> {
        if in_dataset(run.ino) {
            return Box::pin(self.fetch_from_dataset(run)).await;
        }
        let owner = self.placement.chunk(run.ino, run.chunk);
        if let Some(bytes) = self.fetch_or_relay(owner, run).await? {
            return Ok(bytes);
        }
        // Damage on the wire does not strike twice.
        for _ in 0..2 {
            if let Some(bytes) = self.call(owner, Fetch(run.clone())).await?.verified() {
                return Ok(bytes);
            }
        }
        if self.has_mirror()
            && let Some(bytes) = self.call_mirror(owner, Fetch(run.clone())).await?.verified()
        {
            let (node, run) = (self.clone(), run.clone());
            task::start(async move { _ = node.call(owner, Repair(run)).await });
            return Ok(bytes);
        }
        Err(self.report_rot(run).await)
    }

    /// Counts bytes of a chunk that were fetched for a program, without a last block's padding.
    pub(super) fn count_fetched(&self, file: &File, start: u64, bytes: u64) {
        if self.placement.chunk(file.ino, start / CHUNK_BYTES) != self.rank() {
            self.counters.fetched_bytes.add(bytes.min(file.attr().size.saturating_sub(start)));
        }
    }

    /// Fetches what the image lacks of `part`, which lies within one chunk.
    ///
    /// Fails with `ENOSPC` if there is no room. A recall can outdate the bytes at any time, so the
    /// caller checks what is present.
    pub(super) async fn fill(&self, file: &File, part: Range<u64>) -> Result<()> {
        let (chunk, _) = blocks::locate(&part);
        let _gate = self.cache.fills.enter((file.ino, chunk)).await;
        let _traffic = file.traffic.read().await;
        let missing = self.missing(file, &part);
        let (Some(first), Some(last)) = (missing.runs().next(), missing.runs().last()) else {
            return Ok(());
        };
        let run = Run { ino: file.ino, chunk, blocks: first.start..last.end };
        let generation = file.state().blocks.generation;
        let bytes = self.fetch(&run).await?;
        self.count_fetched(file, run.bytes().start, bytes.len() as u64);
        // Fetching a dataset's chunk may have stored it here.
        if file.state().blocks.generation == generation && !self.is_stored_here(file.ino, chunk) {
            self.put_in_image(file, &run, &bytes)?;
        }
        Ok(())
    }

    /// Keeps the bytes that came with a file's first description, if they are sound and fit.
    pub(super) fn keep_first_blocks(&self, file: &File, blocks: &crate::home::Blocks) {
        if let Some(run) = Run::of_small_file(&file.attr()).filter(|_| file.state().fresh)
            && let Some(bytes) = blocks.verified()
        {
            self.count_fetched(file, 0, bytes.len() as u64);
            _ = self.put_in_image(file, &run, &bytes);
        }
    }

    /// Puts the absent blocks of a run into the image.
    fn put_in_image(&self, file: &File, run: &Run, bytes: &[u8]) -> Result<()> {
        let data =
            BlockSet::of(run.blocks.start..run.blocks.start + bytes.len().div_ceil(blocks::BLOCK));
        self.occupy(file, run.chunk, data)?;
        let mut state = file.state_mut();
        let (start, size) = (run.bytes().start, state.shipped_size());
        if start == 0 {
            self.images.open_to_fill(file.ino, data.bytes())?;
        }
        // Not past the size: what an owner has there is not committed, and not for this node yet.
        let wanted = BlockSet::of(run.blocks.clone()).within(
            0..size.saturating_sub(run.chunk * CHUNK_BYTES).min(CHUNK_BYTES).div_ceil(BLOCK_BYTES)
                as usize,
        );
        let missing = wanted.without(self.present(&state, run.chunk));
        for blocks in missing.runs() {
            let range = blocks::byte_range(run.chunk, &blocks);
            let data_end = range.end.min(size).min(start + bytes.len() as u64).max(range.start);
            if range.start < data_end {
                let data = &bytes[(range.start - start) as usize..(data_end - start) as usize];
                self.images.write_stored(file.ino, range.start, data)?;
            }
            if data_end < range.end.min(size) {
                self.images.punch_stored(file.ino, data_end..range.end)?;
            }
        }
        let chunk = state.blocks.chunks.entry(run.chunk).or_default();
        chunk.present = chunk.present.with(missing);
        Ok(())
    }

    /// Accounts for blocks that are about to take room in the image.
    pub(super) fn occupy(&self, file: &File, chunk: u64, blocks: BlockSet) -> Result<()> {
        let added = |state: &State| {
            blocks
                .without(
                    state.blocks.chunks.get(&chunk).map(|chunk| chunk.occupied).unwrap_or_default(),
                )
                .bytes()
        };
        let needed = added(&file.state());
        if needed > 0 && !self.make_room(needed) {
            return Err(Error::new(
                Errno::ENOSPC,
                format!("node {} has no room for a copy of the file", self.rank()),
            ));
        }
        let mut state = file.state_mut();
        self.room.cached.add(added(&state));
        if state.blocks.chunks.is_empty() {
            self.cache.block_clock.borrow_mut().push_back(file.ino);
        }
        let chunk = state.blocks.chunks.entry(chunk).or_default();
        chunk.occupied = chunk.occupied.with(blocks);
        Ok(())
    }

    /// Shows a write that its owners have taken in the blocks of the image that are present.
    pub(super) fn write_through(&self, file: &File, piece: &Piece) -> Result<()> {
        let mut state = file.state_mut();
        if state.blocks.chunks.is_empty() && state.pins.is_none() {
            return Ok(());
        }
        if let Some(mapping) = state.mapping_mut() {
            mapping.note_written(piece);
        }
        for part in blocks::split(piece.range(), CHUNK_BYTES) {
            let (chunk, blocks) = blocks::locate(&part);
            if self.is_stored_here(file.ino, chunk) {
                continue;
            }
            // Where there is a twin, the image got the write before its owner did.
            let twinned = self.images.twin(file.ino).map(|twin| twin.ranges().blocks_in(chunk));
            let present = self.present(&state, chunk).without(twinned.unwrap_or_default());
            for blocks in present.within(blocks).runs() {
                let range = blocks::byte_range(chunk, &blocks);
                let image = self.images.open(Side::Own, file.ino)?;
                state.writes.collided |= piece
                    .part(&(range.start.max(part.start)..range.end.min(part.end)))
                    .write_to(&image)?;
            }
        }
        if let Content::Data(_) | Content::Summed(_) | Content::Patch(_) = piece.content
            && let Some(mapping) = state.mapping_mut()
        {
            // Only as far as the image has grown: the rest would pass for a truncation.
            let length = self.images.open(Side::Own, file.ino)?.metadata()?.len();
            mapping.length = mapping.length.max(length.min(piece.range().end));
        }
        Ok(())
    }
}
