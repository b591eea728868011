//! Chunks of datasets: loading them from the source, keeping them, and letting them go.
//!
//! An owner keeps a chunk in the file's image, with checksums, if there is room. It never evicts
//! one chunk for another. So a dataset that is larger than the pool leaves a fixed part loaded,
//! which hits in every epoch whatever the order; evicting the least recently used would hardly hit.
//!
//! A file of one chunk is also kept by each node that reads it, until owners need the room, and is
//! published on the board, so that the shim opens it without a message.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use mayfly_protocol::layout::StandIn;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::Item;
use crate::blocks::{self, BLOCK};
use crate::control::{Finding, Report};
use crate::counters::Counter;
use crate::error::{Error, Result, ensure};
use crate::gate::Gates;
use crate::home::{Blocks, Run};
use crate::node::Node;
use crate::peer::{Bulk, Call};
use crate::staging::outside::{changed, flatten, join};
use crate::store::{Batch, Key, Record, Side, Table};
use crate::{images, raw};

/// Datasets leave one part in this many of the capacity to the cache of other nodes' blocks.
const CACHE_SHARE: u64 = 8;
/// Chunks that found no room stay in memory for a moment, for the reads that follow at once.
const PASSING_CHUNKS_MAX: usize = 8;
/// How many chunks an eviction looks at, in case some are mapped.
const CANDIDATES: usize = 64;
const EVICTION_ROUNDS_MAX: usize = 64;

/// The checksums of a kept chunk. [`Side::Mirror`] stands for a chunk of another owner.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Kept {
    sums: Vec<u32>,
    /// The chunk is the whole file, and the image is also its [`StandIn::Whole`].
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
    /// Held while a chunk is read from the source.
    loads: Gates<(Ino, u64)>,
    /// Room taken, by [`Side`]. It also counts as cached.
    kept_bytes: [Counter; 2],
    passing: RefCell<VecDeque<((Ino, u64), Bytes)>>,
}

fn chunk_range(item: &Item, chunk: u64) -> Range<u64> {
    let start = chunk.saturating_mul(CHUNK_BYTES).min(item.stat.size);
    start..item.stat.size.min(start + CHUNK_BYTES)
}

/// Some blocks of a chunk, as far as it goes.
fn part_of(bytes: &Bytes, blocks: &Range<usize>) -> Bytes {
    bytes.slice((blocks.start * BLOCK).min(bytes.len())..(blocks.end * BLOCK).min(bytes.len()))
}

fn checksums(bytes: &[u8]) -> Vec<u32> {
    bytes.chunks(BLOCK).map(blocks::checksum).collect()
}

/// What the cache uses.
impl Node {
    /// As [`Node::fetch`], for a file of a dataset.
    pub(crate) async fn fetch_from_dataset(&self, run: &Run) -> Result<Bytes> {
        let Run { ino, chunk, .. } = *run;
        let item = self.item(ino)?;
        let owner =
            if self.keeps_chunk(ino, chunk) { self.rank() } else { self.chunk_owner(&item, chunk) };
        let copied = owner != self.rank() && item.stat.size <= CHUNK_BYTES && chunk == 0;
        let blocks = if copied { 0..BLOCKS_PER_CHUNK } else { run.blocks.clone() };
        for purpose in [Purpose::Read, Purpose::Repair] {
            let call =
                FetchFromSource { item: item.clone(), chunk, blocks: blocks.clone(), purpose };
            let fetched = match self.ask_owner(owner, call.clone()).await {
                Err(error) if error.errno == Errno::EAGAIN => {
                    let relay = self.relay_for(owner);
                    self.ask_owner(relay, FetchFromSource { purpose: Purpose::Relay, ..call })
                        .await?
                }
                fetched => fetched?,
            };
            match fetched.verified() {
                Some(bytes) if copied => {
                    if !self.keeps_chunk(ino, 0)
                        && self.admit_chunk(ino, 0, (fetched.sums.len() * BLOCK) as u64)
                    {
                        // The reader has its bytes either way.
                        _ = self.keep_chunk(
                            ino,
                            &item,
                            0,
                            &bytes[..item.stat.size as usize],
                            fetched.sums,
                        );
                    }
                    return Ok(part_of(&bytes, &run.blocks));
                }
                Some(bytes) => return Ok(bytes),
                None => tracing::warn!(
                    "{} has rotted on node {owner}, and is loaded again",
                    self.describe_item(&item)
                ),
            }
        }
        Err(Error::io(format!("{} does not match its checksums", self.describe_item(&item))))
    }

    /// Whether the image holds this chunk of a dataset's file.
    pub(crate) fn keeps_chunk(&self, ino: Ino, chunk: u64) -> bool {
        matches!(self.kept(ino, chunk), Ok(Some(_)))
    }

    pub(crate) fn keeps_any_chunk(&self, ino: Ino) -> Result<bool> {
        let any = |side| self.store.scan::<Kept>(side, ino.0, 0, 1).map(|found| !found.is_empty());
        Ok(any(Side::Own)? || any(Side::Mirror)?)
    }

    /// Evicts if written data has pushed the datasets into the cache's share. Says whether it did.
    pub(crate) fn trim_datasets(&self) -> bool {
        !self.has_dataset_room(0, &[Side::Own, Side::Mirror]) && self.evict_from_datasets()
    }

    /// Lets go of a kept chunk. Returns false if there is none that can go.
    pub(crate) fn evict_from_datasets(&self) -> bool {
        self.evict_kept(Side::Mirror) || self.evict_kept(Side::Own)
    }

    /// Verifies a kept chunk, and loads it again if it has rotted.
    pub(crate) async fn audit_kept(&self, key: Key, kept: Kept) -> Result<Report> {
        let (ino, chunk) = (Ino(key.major), key.minor);
        let mut report = Report { bytes: kept.bytes(), ..Report::default() };
        let run = Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK };
        if !self.keeps_chunk(ino, chunk) || self.read_kept(&run, kept)?.verified().is_some() {
            return Ok(report);
        }
        let item = self.item(ino)?;
        let path = join(&self.dataset(item.dataset)?.spec.path, &item.path);
        let finding = |problem: String| Finding {
            path: String::from_utf8_lossy(&path).into_owned(),
            node: self.rank().0,
            problem: format!("the chunk at offset {} {problem}", run.bytes().start),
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
}

impl Node {
    pub(super) fn chunk_owner(&self, item: &Item, chunk: u64) -> Rank {
        self.placement.chunk(self.natural_id(item.dataset, &item.path), chunk)
    }

    fn side_of(&self, ino: Ino, chunk: u64) -> Side {
        if self.placement.chunk(ino, chunk) == self.rank() { Side::Own } else { Side::Mirror }
    }

    fn kept(&self, ino: Ino, chunk: u64) -> Result<Option<Kept>> {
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
    fn admit_chunk(&self, ino: Ino, chunk: u64, bytes: u64) -> bool {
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

    fn keep_chunk(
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
            self.board().publish_whole_file(&path, &self.attr_of(ino, item));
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
        self.images.remove_stand_in(StandIn::Whole, ino);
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
    fn read_kept(&self, run: &Run, kept: Kept) -> Result<Blocks> {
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

    async fn read_source(&self, item: &Item, chunk: u64) -> Result<Bytes> {
        let (dataset, range) = (self.dataset(item.dataset)?, chunk_range(item, chunk));
        let read = async {
            let (folder, name) = dataset.locate(self, &item.path).await?;
            folder.read(name, &item.stat, range.clone()).await
        };
        let extents = read.await.map_err(|error| dataset.failure(&item.path, error))?;
        self.datasets.source_bytes.add(extents.iter().map(|(_, bytes)| bytes.len() as u64).sum());
        Ok(flatten(extents, &range))
    }

    /// A whole chunk from its owner, for a relay.
    async fn read_owner(&self, item: &Item, chunk: u64) -> Result<Bytes> {
        let (blocks, range) = (0..BLOCKS_PER_CHUNK, chunk_range(item, chunk));
        let call = FetchFromSource { item: item.clone(), chunk, blocks, purpose: Purpose::Supply };
        match self
            .call(self.chunk_owner(item, chunk), call)
            .await
            .flatten()
            .map(|blocks| blocks.verified())
        {
            Ok(Some(bytes)) if bytes.len() as u64 >= range.end - range.start => {
                Ok(bytes.slice(..(range.end - range.start) as usize))
            }
            _ => self.read_source(item, chunk).await,
        }
    }

    /// The bytes of a chunk that is not kept, or is rotten. They are kept if there is room.
    async fn load_chunk(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        purpose: Purpose,
    ) -> Result<Bytes> {
        let passing = &self.datasets.chunks.passing;
        if let Some((_, bytes)) = passing.borrow().iter().find(|(key, _)| *key == (ino, chunk)) {
            return Ok(bytes.clone());
        }
        let bytes = match purpose {
            Purpose::Relay if self.chunk_owner(item, chunk) != self.rank() => {
                self.read_owner(item, chunk).await?
            }
            _ => self.read_source(item, chunk).await?,
        };
        if purpose == Purpose::Preload {
            self.datasets.preloads.give_way().await;
        }
        if self.keeps_chunk(ino, chunk) {
            self.images.open(Side::Own, ino)?.write_all_at(&bytes, chunk * CHUNK_BYTES)?;
        } else if !self.admit_chunk(ino, chunk, bytes.len().next_multiple_of(BLOCK) as u64)
            || self.keep_chunk(ino, item, chunk, &bytes, checksums(&bytes)).is_err()
        {
            let mut passing = passing.borrow_mut();
            passing.push_front(((ino, chunk), bytes.clone()));
            passing.truncate(PASSING_CHUNKS_MAX);
        }
        Ok(bytes)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// `EAGAIN` if the caller is to ask its relay.
    Read,
    /// To a relay.
    Relay,
    /// From a relay.
    Supply,
    /// The blocks did not match their checksums.
    Repair,
    /// Nobody waits for it: `ENOSPC` if the chunk could not be kept.
    Preload,
}

/// Asks a chunk's owner for some of its blocks.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct FetchFromSource {
    pub(super) item: Item,
    pub(super) chunk: u64,
    pub(super) blocks: Range<usize>,
    pub(super) purpose: Purpose,
}

impl FetchFromSource {
    async fn answer(self, node: &Node, from: Rank) -> Result<Blocks> {
        let FetchFromSource { item: asked, chunk, blocks, purpose } = self;
        ensure(blocks.start <= blocks.end && blocks.end <= BLOCKS_PER_CHUNK, Errno::EINVAL)?;
        let (ino, item) = node.adopt_item(asked.clone())?;
        // Two daemons can have seen different files while the name's owner was away.
        if (item.stat.version(), &item.stat.tag) != (asked.stat.version(), &asked.stat.tag) {
            return Err(node.dataset(item.dataset)?.failure(&item.path, changed()));
        }
        let range = chunk_range(&item, chunk);
        if range.is_empty() {
            return Ok(Blocks::default());
        }
        // A few blocks are not worth the relay's fetching the whole chunk.
        let relayed = purpose == Purpose::Read
            && blocks.len() > BLOCKS_PER_CHUNK / 2
            && node.refer(&Run { ino, chunk, blocks: 0..BLOCKS_PER_CHUNK }, from).is_some();
        ensure(!relayed, Errno::EAGAIN)?;
        let _turn = match purpose {
            Purpose::Preload => Some(node.datasets.preloads.source_reads.acquire().await),
            _ => None,
        };
        let _gate = node.datasets.chunks.loads.enter((ino, chunk)).await;
        if let Some(kept) = node.kept(ino, chunk)?.filter(|_| purpose != Purpose::Repair) {
            return node.read_kept(&Run { ino, chunk, blocks }, kept);
        }
        let wanted = purpose != Purpose::Preload
            || node.admit_chunk(
                ino,
                chunk,
                (range.end - range.start).next_multiple_of(BLOCK_BYTES),
            );
        ensure(wanted, Errno::ENOSPC)?;
        let bytes = part_of(&node.load_chunk(ino, &item, chunk, purpose).await?, &blocks);
        Ok(Blocks { sums: checksums(&bytes), bytes: Bulk::of(bytes) })
    }
}

impl Call for FetchFromSource {
    type Reply = Result<Blocks>;

    async fn serve(self, node: &Node, from: Rank) -> Result<Result<Blocks>> {
        Ok(self.answer(node, from).await)
    }

    fn reply_bulk(reply: &mut Result<Blocks>) -> Option<&mut Bulk> {
        reply.as_mut().ok().map(|blocks| &mut blocks.bytes)
    }
}
