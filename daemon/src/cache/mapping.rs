//! Writable mappings, and any other way to change an image behind the daemon's back.
//!
//! The changes are found by comparing each block's hash with the one from the last scan, and go
//! out as ordinary writes of whole blocks. That harms no other writer, because the node becomes
//! the file's one *mapper*, and every other node's writes pass through its image. A node that
//! maps the file while another is the mapper keeps a twin instead (`merging`).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_protocol::layout::{Placeholder, WRITER_BYTE};
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::message::PinUse;
use mayfly_protocol::{AttrChange, Errno, Ino};
use nix::fcntl::{FallocateFlags, fallocate};
use xxhash_rust::xxh3::xxh3_64;

use super::file::{File, State};
use super::via_mapper::CheckMapping;
use super::write::Origin;
use crate::blocks::{self, BLOCK, BlockSet, HOLE, Ranges};
use crate::error::{Error, Result};
use crate::home::{Content, Piece, SetAttr, SetMapper, Tenant};
use crate::node::Node;
use crate::store::Side;
use crate::{images, raw};

/// Stand for the hash of a block of zeros, and of one that has to go out whatever it holds.
const ZEROS: u64 = 0;
const UNKNOWN: u64 = 1;

pub(super) struct Mapping {
    /// The image is the truth about these ranges, even past the end of the file.
    pub(super) ranges: Ranges,
    /// The image's length as the daemon left it.
    pub(super) length: u64,
    hashes: BTreeMap<u64, Box<[u64; BLOCKS_PER_CHUNK]>>,
    /// The hash of a block in a chunk that `hashes` lacks.
    assumed: u64,
    /// The chunks with changes that have been found, and lost on their way.
    lost: BTreeSet<u64>,
}

impl Mapping {
    /// After a restart, nothing is known to be unchanged.
    pub(super) fn resume(ranges: Ranges) -> Mapping {
        Mapping {
            ranges,
            length: 0,
            hashes: BTreeMap::new(),
            assumed: UNKNOWN,
            lost: BTreeSet::new(),
        }
    }

    fn hashes(&mut self, chunk: u64) -> &mut [u64; BLOCKS_PER_CHUNK] {
        self.hashes.entry(chunk).or_insert_with(|| Box::new([self.assumed; _]))
    }

    pub(super) fn cut(&mut self, size: u64) {
        self.length = self.length.min(size);
        self.hashes.split_off(&size.div_ceil(CHUNK_BYTES));
        self.forget_hashes(size..size.next_multiple_of(CHUNK_BYTES));
    }

    /// A mapping may put back the old bytes of a block that a write has changed.
    pub(super) fn note_written(&mut self, piece: &Piece) {
        if !matches!(piece.content, Content::Mapped(_)) {
            self.forget_hashes(piece.range());
        }
    }

    pub(super) fn note_lost(&mut self, pieces: &[Piece]) {
        let mapped = pieces.iter().filter(|piece| matches!(piece.content, Content::Mapped(_)));
        self.lost.extend(mapped.map(|piece| piece.offset / CHUNK_BYTES));
    }

    fn forget_hashes(&mut self, range: Range<u64>) {
        for (chunk, blocks) in blocks::split(range, CHUNK_BYTES).map(|part| blocks::locate(&part)) {
            if !self.ranges.blocks_in(chunk).is_empty() {
                self.hashes(chunk)[blocks].fill(UNKNOWN);
            }
        }
    }
}

impl State {
    pub(super) fn mapping(&self) -> Option<&Mapping> {
        self.pins.as_ref()?.mapping.as_ref()
    }

    pub(super) fn mapping_mut(&mut self) -> Option<&mut Mapping> {
        self.pins.as_mut()?.mapping.as_mut()
    }

    /// The pieces without the mapped bytes that a truncation has taken since their scan.
    pub(super) fn clip_mapped(&self, pieces: &[Piece]) -> Vec<Piece> {
        let clip = |piece: &Piece| {
            let length = match (&piece.content, self.mapping()) {
                (Content::Mapped(_), Some(mapping)) => mapping.length,
                (Content::Patch(patch), _) if patch.in_image => self.shipped_size(),
                _ => return Some(piece.clone()),
            };
            let kept = piece.offset..piece.range().end.min(length);
            (!kept.is_empty()).then(|| piece.part(&kept))
        };
        pieces.iter().filter_map(clip).collect()
    }
}

fn hash(block: &[u8]) -> u64 {
    if blocks::matches(block, HOLE) { ZEROS } else { xxh3_64(block).max(UNKNOWN + 1) }
}

impl Node {
    /// Starts to look for changes to a pinned range. Only the mapper follows the image's length, so
    /// an exposed descriptor gets `EBUSY` on any other node.
    pub(super) async fn begin_mapping(
        &self,
        file: &Rc<File>,
        range: Range<u64>,
        usage: PinUse,
    ) -> Result<()> {
        let ino = file.ino;
        Node::check_writable(&file.attr())?;
        let _gate = self.cache.mappings.enter(ino).await;
        if file.state().mapping().is_some_and(|mapping| mapping.ranges.covers(&range)) {
            return Ok(());
        }
        let twin = self.images.twin(ino);
        if twin.is_some() || !self.is_mapper(ino) && !self.become_mapper(ino).await? {
            if usage == PinUse::Expose {
                let cause =
                    "another node has mapped the file for writing, or writes it without the shim";
                return Err(Error::new(Errno::EBUSY, cause));
            }
            if twin.is_some_and(|twin| twin.ranges().covers(&range)) {
                return Ok(());
            }
            self.allocate_image(file, &range);
            return self.extend_twin(file, range).await;
        }
        self.flush(file, true).await?;
        self.refresh_pins(file).await?;
        self.allocate_image(file, &range);
        // Changes in the ranges that are watched already must not be taken for the old content.
        let watched =
            file.state().mapping().map(|mapping| mapping.ranges.clone()).unwrap_or_default();
        let length = file.state().shipped_size();
        {
            let mut state = file.state_mut();
            let fresh = Mapping {
                ranges: Ranges::default(),
                length,
                hashes: BTreeMap::new(),
                assumed: ZEROS,
                lost: BTreeSet::new(),
            };
            state
                .pins
                .get_or_insert_default()
                .mapping
                .get_or_insert(fresh)
                .ranges
                .add(range.clone());
        }
        self.publish(file);
        self.scan(file, range, Some(&watched)).await?;
        self.save_pins(file)
    }

    /// Returns false if another node is the mapper, and still has a writer.
    async fn become_mapper(&self, ino: Ino) -> Result<bool> {
        while let Some(other) = self.call(ino.owner(), SetMapper { ino, mapped: true }).await? {
            if self.call(other, CheckMapping { ino }).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Backs a range with disk blocks, or a store into it could kill the program with `SIGBUS`.
    /// One that cannot fit, as key-value stores map them, is left sparse.
    fn allocate_image(&self, file: &File, range: &Range<u64>) {
        let range = range.start..range.end.min(file.state().shipped_size());
        if range.is_empty() || range.end - range.start > self.own_space().free_bytes / 2 {
            return;
        }
        let cached = blocks::split(range.clone(), CHUNK_BYTES).map(|part| blocks::locate(&part));
        let mut cached = cached.filter(|(chunk, _)| !self.is_stored_here(file.ino, *chunk));
        if cached
            .try_for_each(|(chunk, blocks)| self.occupy(file, chunk, BlockSet::of(blocks)))
            .is_ok()
            && let Ok(image) = self.images.open(Side::Own, file.ino)
        {
            _ = fallocate(
                &*image,
                FallocateFlags::FALLOC_FL_KEEP_SIZE,
                range.start as i64,
                (range.end - range.start) as i64,
            );
        }
    }

    /// Queues every change to the mapped ranges.
    pub(super) async fn scan_mapping(&self, file: &Rc<File>) -> Result<()> {
        if !self.is_mapped_for_writing(file.ino) {
            return Ok(());
        }
        let _gate = self.cache.mappings.enter(file.ino).await;
        if self.is_mapper(file.ino) {
            self.scan_all(file).await
        } else {
            self.scan_twin(file).await
        }
    }

    /// Queues what a scan has found.
    pub(super) fn queue_mapped(&self, file: &File, piece: Piece) {
        let mut state = file.state_mut();
        (state.writes.behind_page_cache, state.writes.mapped_stores) = (true, true);
        drop(state);
        self.queue_write(file.ino, piece, Origin::Daemon);
    }

    async fn scan_all(&self, file: &Rc<File>) -> Result<()> {
        self.follow_length(file).await?;
        let ranges =
            file.state().mapping().map(|mapping| mapping.ranges.clone()).unwrap_or_default();
        for range in ranges.0 {
            self.scan(file, range, None).await?;
        }
        Ok(())
    }

    /// Notices that a program without the shim has extended or truncated the image.
    pub(super) async fn absorb_growth(&self, file: &Rc<File>) -> Result<()> {
        if file.state().mapping().is_none() {
            return Ok(());
        }
        let _gate = self.cache.mappings.enter(file.ino).await;
        self.follow_length(file).await
    }

    pub(super) async fn follow_length(&self, file: &Rc<File>) -> Result<()> {
        let ino = file.ino;
        self.flush(file, false).await?;
        let (known, length) = {
            // The daemon's own writes change the length too.
            let _traffic = file.traffic.read().await;
            let length = self.images.open(Side::Own, ino)?.metadata()?.len();
            let mut state = file.state_mut();
            let Some(mapping) = state.mapping_mut() else { return Ok(()) };
            (std::mem::replace(&mut mapping.length, length), length)
        };
        if length > known {
            self.scan(file, known / BLOCK_BYTES * BLOCK_BYTES..length, None).await?;
            self.queue_write(
                ino,
                Piece { offset: length, content: Content::Zeros(0) },
                Origin::Daemon,
            );
        } else if length < known {
            let change = AttrChange { size: Some(length), ..AttrChange::default() };
            let op = self.begin_op();
            let committed = self.call(ino.owner(), SetAttr { op: *op, ino, change }).await?;
            self.refresh_exposed(file, committed.exposed).await;
        }
        Ok(())
    }

    /// Hashes the mapped blocks in `range`, and queues those that changed. With `watched`, it only
    /// notes the hashes of the blocks outside those ranges.
    async fn scan(
        &self,
        file: &Rc<File>,
        range: Range<u64>,
        watched: Option<&Ranges>,
    ) -> Result<()> {
        let image = self.images.open(Side::Own, file.ino)?;
        let mut offset = range.start;
        let length = || file.state().mapping().map_or(0, |mapping| mapping.length);
        while let Some(part) = images::next_data(&image, offset..range.end.min(length())) {
            let (chunk, blocks) = blocks::locate(&part);
            // The image may have grown. Bytes that are not queued must not count as seen.
            let mut bytes = raw::read_up_to(&image, part.start, (part.end - part.start) as usize)?;
            bytes.resize(blocks.len() * BLOCK, 0);
            let bytes = Bytes::from(bytes);
            let changed: BlockSet = {
                let mut state = file.state_mut();
                let Some(mapping) = state.mapping_mut() else { break };
                let wanted = mapping
                    .ranges
                    .blocks_in(chunk)
                    .without(watched.map(|watched| watched.blocks_in(chunk)).unwrap_or_default());
                let hashes = mapping.hashes(chunk);
                let wanted =
                    blocks.zip(bytes.chunks(BLOCK)).filter(|(block, _)| wanted.contains(*block));
                wanted
                    .filter(|(block, bytes)| {
                        std::mem::replace(&mut hashes[*block], hash(bytes)) != hashes[*block]
                    })
                    .map(|(block, _)| block)
                    .collect()
            };
            let whole = Piece { offset: part.start, content: Content::Mapped(bytes) };
            for run in changed
                .runs()
                .filter(|_| watched.is_none())
                .map(|blocks| blocks::byte_range(chunk, &blocks))
            {
                self.queue_mapped(file, whole.part(&(run.start..run.end.min(part.end))));
            }
            self.flush(file, false).await?;
            tokio::task::yield_now().await;
            offset = part.end.next_multiple_of(BLOCK_BYTES);
        }
        Ok(())
    }

    /// Ends the mapping if its last writer has gone. Returns whether it goes on.
    pub(super) async fn check_mapping(&self, file: &Rc<File>) -> Result<bool> {
        let ino = file.ino;
        if file.state().mapping().is_none() && file.state().inode.mapper != Some(self.rank()) {
            return Ok(false);
        }
        let _gate = self.cache.mappings.enter(ino).await;
        if file.state().mapping().is_some()
            && self.images.is_locked(Placeholder::BackingFile, ino, WRITER_BYTE)
        {
            self.follow_length(file).await?;
            return Ok(true);
        }
        self.scan_all(file).await?;
        self.flush(file, true).await?;
        self.end_mapping(file).await.map(|()| false)
    }

    pub(super) async fn end_mapping(&self, file: &File) -> Result<()> {
        let lost = file.state().mapping().map(|mapping| mapping.lost.clone()).unwrap_or_default();
        for chunk in lost {
            self.outdate_blocks(&mut file.state_mut());
            if self.is_stored_here(file.ino, chunk) {
                self.reconcile_chunk(file.ino, chunk)?;
            }
        }
        if file.state_mut().pins.as_mut().and_then(|pins| pins.mapping.take()).is_some() {
            self.shrink_edition(&mut file.state_mut());
            self.save_pins(file)?;
        }
        match self.call(file.ino.owner(), SetMapper { ino: file.ino, mapped: false }).await {
            Err(error) if error.errno != Errno::ESTALE => return Err(error),
            _ => file.state_mut().inode.mapper = None,
        }
        Ok(())
    }
}
