//! Chunks of datasets: which ones a daemon keeps, and letting them go.
//!
//! An owner keeps a chunk in the file's image, with checksums, if there is room. It never evicts
//! one chunk for another. So a dataset that is larger than the pool leaves a fixed part loaded,
//! which hits in every epoch whatever the order; evicting the least recently used would hardly hit.
//!
//! A file of one chunk is also kept by each node that reads it, until owners need the room, and is
//! published on the board, so that the shim opens it without a message.

use std::os::unix::fs::FileExt;

use bytes::Bytes;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::Item;
use super::loading::Purpose;
use crate::blocks::BLOCK;
use crate::cache::SourceChunks;
use crate::counters::Counter;
use crate::error::Result;
use crate::home::{Blocks, Run};
use crate::home::{Finding, Position, Report};
use crate::node::Node;
use crate::peer::{Bulk, Call};
use crate::staging::paths::join;
use crate::store::{Batch, Key, Record, Side, Table};
use crate::{images, raw};

/// Datasets leave one part in this many of the capacity to the cache of other nodes' blocks.
const CACHE_SHARE: u64 = 8;
/// How many chunks an eviction looks at, in case some are mapped.
const CANDIDATES: usize = 64;
const AUDITED_PER_PAGE: usize = 16;
const EVICTION_ROUNDS_MAX: usize = 64;

/// The checksums of a kept chunk. [`Side::Mirror`] stands for a chunk of another owner.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Kept {
    sums: Vec<u32>,
    /// The chunk is the whole file, and the image is also its [`Placeholder::WholeFile`].
    whole: bool,
}

impl Record for Kept {
    const TABLE: Table = Table::DatasetChunk;
}

impl Kept {
    fn bytes(&self) -> u64 {
        self.sums.len() as u64 * BLOCK_BYTES
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    /// Room taken, by [`Side`]. It also counts as cached.
    kept_bytes: [Counter; 2],
}

impl SourceChunks for Node {
    fn keeps_chunk(&self, ino: Ino, chunk: u64) -> bool {
        matches!(self.kept(ino, chunk), Ok(Some(_)))
    }

    fn keeps_any_chunk(&self, ino: Ino) -> Result<bool> {
        let any = |side| self.store.scan::<Kept>(side, ino.0, 0, 1).map(|found| !found.is_empty());
        Ok(any(Side::Own)? || any(Side::Mirror)?)
    }

    fn trim_datasets(&self) -> bool {
        !self.has_dataset_room(0, &[Side::Own, Side::Mirror]) && self.evict_from_datasets()
    }

    fn evict_from_datasets(&self) -> bool {
        self.evict_kept(Side::Mirror) || self.evict_kept(Side::Own)
    }
}

impl Node {
    /// Verifies a kept chunk, and loads it again if it has rotted.
    async fn audit_kept(&self, key: Key, kept: Kept) -> Result<Report> {
        let (ino, chunk) = (Ino(key.major), key.minor);
        let mut report = Report { bytes: kept.bytes(), ..Report::default() };
        let run = Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK };
        if !self.keeps_chunk(ino, chunk) || self.read_kept(&run, kept)?.verified().is_some() {
            return Ok(report);
        }
        let item = self.item(ino)?;
        let path = join(&self.dataset(item.dataset)?.spec.path, &item.path);
        let finding = |reason: String| Finding {
            path: String::from_utf8_lossy(&path).into_owned(),
            rank: self.rank().0,
            reason: format!("the chunk at offset {} {reason}", run.bytes().start),
        };
        match self.load_chunk(ino, &item, chunk, Purpose::Repair).await {
            Ok(_) => report.add_repair(finding("had rotted".into())),
            Err(error) => report.add_damage(finding(format!("has rotted: {error}"))),
        }
        Ok(report)
    }

    /// After a kill: counts what is kept.
    pub(super) fn count_kept_chunks(&self) -> Result<()> {
        [Side::Own, Side::Mirror].into_iter().try_for_each(|side| {
            self.store.visit(side, (0, 0), |_, kept: Kept| {
                self.datasets.chunks.kept_bytes[side as usize].add(kept.bytes());
                self.room.cached.add(kept.bytes());
                true
            })
        })
    }

    fn side_of(&self, ino: Ino, chunk: u64) -> Side {
        if self.placement.chunk(ino, chunk) == self.rank() { Side::Own } else { Side::Mirror }
    }

    pub(super) fn kept(&self, ino: Ino, chunk: u64) -> Result<Option<Kept>> {
        self.store.get(self.side_of(ino, chunk), ino.0, chunk)
    }

    /// The most that datasets and written data together take of this node.
    pub(super) fn dataset_limit_bytes(&self) -> u64 {
        self.settings.capacity_bytes - self.settings.capacity_bytes / CACHE_SHARE
    }

    fn has_dataset_room(&self, bytes: u64, counted: &[Side]) -> bool {
        let kept: u64 =
            counted.iter().map(|side| self.datasets.chunks.kept_bytes[*side as usize].get()).sum();
        self.room.stored.get() + self.room.mirrored.get() + kept + bytes
            <= self.dataset_limit_bytes()
    }

    /// Makes room for a chunk if it deserves any: only other owners' chunks give way to an own one.
    pub(super) fn admit_chunk(&self, ino: Ino, chunk: u64, bytes: u64) -> bool {
        let may_displace =
            self.side_of(ino, chunk) == Side::Own && self.has_dataset_room(bytes, &[Side::Own]);
        let displace = || may_displace && self.evict_kept(Side::Mirror);
        while !self.has_dataset_room(bytes, &[Side::Own, Side::Mirror]) {
            if !displace() {
                return false;
            }
        }
        self.make_room_by(bytes, || self.evict_some_blocks() || displace())
    }

    pub(super) fn keep_chunk(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        bytes: &[u8],
        sums: Vec<u32>,
    ) -> Result<()> {
        let (side, kept) =
            (self.side_of(ino, chunk), Kept { sums, whole: item.stat.size <= CHUNK_BYTES });
        self.images.open(Side::Own, ino)?.write_all_at(bytes, chunk * CHUNK_BYTES)?;
        self.store.commit(Batch::default().set(side, ino.0, chunk, Some(&kept)))?;
        self.datasets.chunks.kept_bytes[side as usize].add(kept.bytes());
        self.room.cached.add(kept.bytes());
        if kept.whole {
            self.images.link_whole(ino)?;
            let path = join(&self.dataset(item.dataset)?.spec.path, &item.path);
            self.shared_cache().publish_whole_file(&path, &self.attr_of(ino, item));
        }
        Ok(())
    }

    fn evict_kept(&self, side: Side) -> bool {
        let mut from = (0, 0);
        for _ in 0..EVICTION_ROUNDS_MAX {
            let mut candidates = Vec::new();
            let listed = self.store.visit(side, from, |key, kept: Kept| {
                candidates.push((Ino(key.major), key.minor, kept));
                candidates.len() < CANDIDATES
            });
            let (Ok(()), Some((last, ..))) = (listed, candidates.last()) else { break };
            // The rest of a file that is mapped so far is likely to be mapped too.
            from = (last.0 + 1, 0);
            let free = candidates
                .iter()
                .filter(|(ino, chunk, kept)| self.give_up_chunk(*ino, *chunk, kept.whole));
            if free
                .take(1)
                .any(|(ino, chunk, kept)| self.discard_kept(side, *ino, *chunk, kept).is_ok())
            {
                return true;
            }
        }
        false
    }

    fn discard_kept(&self, side: Side, ino: Ino, chunk: u64, kept: &Kept) -> Result<()> {
        self.images.remove_stand_in(Placeholder::WholeFile, ino);
        self.store.commit(Batch::default().set::<Kept>(side, ino.0, chunk, None))?;
        self.datasets.chunks.kept_bytes[side as usize].subtract(kept.bytes());
        self.room.cached.subtract(kept.bytes());
        // Programs may have a whole file open unbeknown to the daemon, so it is never punched.
        if kept.whole {
            self.images.remove(Side::Own, ino);
            return Ok(());
        }
        images::punch(
            &*self.images.open(Side::Own, ino)?,
            &(chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES),
        )
    }

    /// Blocks of a kept chunk. Their verification is left to the receiver.
    pub(super) fn read_kept(&self, run: &Run, kept: Kept) -> Result<Blocks> {
        let sums: Vec<u32> =
            kept.sums.into_iter().take(run.blocks.end).skip(run.blocks.start).collect();
        if sums.is_empty() {
            return Ok(Blocks::default());
        }
        let bytes = raw::read_padded(
            &*self.images.open(Side::Own, run.ino)?,
            run.bytes().start,
            sums.len() * BLOCK,
        )?;
        Ok(Blocks { sums, bytes: Bulk::of(Bytes::from(bytes)) })
    }
}

/// Asks a daemon to check a page of the chunks that it keeps, as `home::Audit` does.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct AuditKept {
    pub(crate) side: Side,
    pub(crate) from: Position,
}

impl Call for AuditKept {
    type Reply = (Report, Option<Position>);

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let audit = async |key, kept| node.audit_kept(key, kept).await;
        node.audit_page(self.side, self.from, AUDITED_PER_PAGE, audit).await
    }
}
