//! The chunks of datasets that this node keeps.
//!
//! An owner keeps a chunk if there is space, and never evicts one of its own for another. So a
//! dataset that is larger than the pool leaves a fixed part loaded, which hits in every epoch
//! whatever the order; evicting the least recently used would hardly hit.

use std::rc::Rc;

use mayfly_base::{Counter, Result};
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use rkyv::{Archive, Deserialize, Serialize};

use super::client::{ClientSlot, Helps};
use super::drives::Place;
use super::files::BackingFiles;
use super::space::{Space, Usage};
use super::sums::{BlockRange, Checksummed, Sums};
use crate::device::Operation;
use crate::metadata::{Batch, MetadataStore, Page, Position, Record, Table};

/// Datasets leave one part in this many of the capacity to the cache of other nodes' blocks.
const CACHE_SHARE: u64 = 8;
/// How many chunks an eviction looks at in a round, in case some are mapped.
const CANDIDATES: usize = 64;
const EVICTION_ROUNDS_MAX: usize = 64;

/// Why a node keeps a chunk.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Owned,
    /// It is another node's, and gives way first.
    Copied,
}

impl Holding {
    pub const ALL: [Holding; 2] = [Holding::Owned, Holding::Copied];
}

#[derive(Archive, Serialize, Deserialize)]
struct Kept {
    sums: Sums,
    /// The chunk is the whole file, whose backing file is also its [`Placeholder::WholeFile`].
    whole: bool,
}

impl Record for Kept {
    const TABLE: Table = Table::DatasetChunk;
}

impl Kept {
    fn bytes(&self) -> u64 {
        self.sums.0.len() as u64 * BLOCK_BYTES
    }
}

pub struct DatasetChunks {
    /// By [`Holding`].
    records: [Rc<MetadataStore>; 2],
    files: Rc<BackingFiles>,
    space: Rc<Space>,
    client: ClientSlot,
    /// By [`Holding`]. They also count as cached.
    kept_bytes: [Counter; 2],
}

impl DatasetChunks {
    pub(super) fn load(
        metadata: &Rc<MetadataStore>,
        files: &Rc<BackingFiles>,
        space: &Rc<Space>,
        client: &ClientSlot,
    ) -> Result<DatasetChunks> {
        let (files, space, client) = (files.clone(), space.clone(), client.clone());
        let chunks = DatasetChunks {
            records: [metadata.clone(), Rc::new(metadata.of_copied_datasets())],
            files,
            space,
            client,
            kept_bytes: Default::default(),
        };
        for holding in Holding::ALL {
            chunks.records[holding as usize].visit((0, 0), |_, kept: Kept| {
                chunks.counters(holding).iter().for_each(|counter| counter.add(kept.bytes()));
                true
            })?;
        }
        Ok(chunks)
    }

    fn counters(&self, holding: Holding) -> [&Counter; 2] {
        [&self.kept_bytes[holding as usize], &self.space.cached]
    }

    fn get(&self, ino: Ino, chunk: u64) -> Result<Option<Kept>> {
        let get = |holding: Holding| self.records[holding as usize].get(ino.0, chunk).transpose();
        Holding::ALL.into_iter().find_map(get).transpose()
    }

    pub fn has(&self, ino: Ino, chunk: u64) -> bool {
        matches!(self.get(ino, chunk), Ok(Some(_)))
    }

    /// The checksums of a chunk's blocks, if it is kept.
    pub fn checksums(&self, ino: Ino, chunk: u64) -> Result<Vec<u32>> {
        Ok(self.get(ino, chunk)?.map(|kept| kept.sums.0).unwrap_or_default())
    }

    pub(super) fn has_any(&self, ino: Ino) -> Result<bool> {
        let any = |holding: Holding| {
            self.records[holding as usize].scan::<Kept>(ino.0, 0, 1).map(|found| !found.is_empty())
        };
        Ok(any(Holding::Owned)? || any(Holding::Copied)?)
    }

    /// Up to `limit` chunks from `from` on.
    pub fn page(&self, holding: Holding, from: Position, limit: usize) -> Result<Page<BlockRange>> {
        let (records, next) = self.records[holding as usize].page::<Kept>(from, limit)?;
        Ok((
            records.iter().map(|(key, _)| BlockRange::whole(Ino(key.major), key.minor)).collect(),
            next,
        ))
    }

    /// Blocks of a chunk, if it is kept. Their verification is left to whoever uses them.
    pub async fn read(&self, range: &BlockRange) -> Result<Option<Checksummed>> {
        range.check()?;
        let _lock = self.files.share(Place::Backing, range.ino).await;
        let Some(kept) = self.get(range.ino, range.chunk)? else { return Ok(None) };
        let sums = kept.sums.of(&range.blocks);
        let bytes =
            self.files.read(Place::Backing, range.ino, range.first_bytes(sums.len())).await?;
        // Eviction waits for no reader.
        Ok(self.has(range.ino, range.chunk).then_some(Checksummed { sums, bytes }))
    }

    /// The most that datasets and written data together take of this node.
    pub fn limit_bytes(&self) -> u64 {
        self.space.capacity_bytes() - self.space.capacity_bytes() / CACHE_SHARE
    }

    fn has_space(&self, bytes: u64, counted: &[Holding]) -> bool {
        let Usage { stored_bytes, replica_bytes, .. } = self.space.usage();
        let kept: u64 =
            counted.iter().map(|holding| self.kept_bytes[*holding as usize].get()).sum();
        stored_bytes + replica_bytes + kept + bytes <= self.limit_bytes()
    }

    /// Makes space for a chunk if it deserves any: only copies give way, and only to an own chunk.
    pub async fn admit(&self, holding: Holding, ino: Ino, bytes: u64) -> bool {
        let bytes = bytes.next_multiple_of(BLOCK_BYTES);
        let may_displace = holding == Holding::Owned && self.has_space(bytes, &[Holding::Owned]);
        let displace = |helps: Helps| may_displace && self.evict_one(Holding::Copied, helps);
        while !self.has_space(bytes, &Holding::ALL) {
            if !displace(&|_| true) {
                return false;
            }
        }
        self.space
            .make((Place::Backing, ino), bytes, |helps| {
                self.client.get().evict_cached(helps) || displace(helps)
            })
            .await
    }

    /// Keeps a chunk of a file of `size` bytes if it is admitted, and says whether it is kept now.
    /// One that is kept already is written again, which repairs it. This must be awaited to its end.
    ///
    /// A file of one chunk also gets its [`Placeholder::WholeFile`].
    pub async fn keep(
        &self,
        holding: Holding,
        ino: Ino,
        chunk: u64,
        size: u64,
        content: Checksummed,
    ) -> Result<bool> {
        let Checksummed { sums, bytes } = content;
        let start = chunk * CHUNK_BYTES;
        let bytes = bytes.slice(..bytes.len().min(size.saturating_sub(start) as usize));
        let lock = self.files.lock(Place::Backing, ino).await;
        let (length, write) = (bytes.len() as u64, vec![Operation::Write(start, bytes)]);
        if self.has(ino, chunk) {
            return self.files.bring_in(&lock, chunk, write).await.map(|()| true);
        } else if !self.admit(holding, ino, length).await {
            return Ok(false);
        }
        let kept = Kept { sums: Sums(sums), whole: size <= CHUNK_BYTES };
        self.counters(holding).iter().for_each(|counter| counter.add(kept.bytes()));
        let record = Batch::default().set(ino.0, chunk, Some(&kept));
        let written = self.files.bring_in(&lock, chunk, write).await;
        if let Err(error) = written.and_then(|()| self.records[holding as usize].commit(record)) {
            self.counters(holding).iter().for_each(|counter| counter.subtract(kept.bytes()));
            return Err(error);
        }
        if kept.whole {
            self.files.link_whole(ino).await?;
        }
        Ok(true)
    }

    /// Evicts a chunk if written data has pushed the datasets into the cache's share.
    pub(super) fn trim(&self, helps: Helps) -> bool {
        !self.has_space(0, &Holding::ALL) && self.evict(helps)
    }

    /// Returns false if no chunk can go.
    pub(super) fn evict(&self, helps: Helps) -> bool {
        self.evict_one(Holding::Copied, helps) || self.evict_one(Holding::Owned, helps)
    }

    fn evict_one(&self, holding: Holding, helps: Helps) -> bool {
        let (mut from, client) = ((0, 0), self.client.get());
        for _ in 0..EVICTION_ROUNDS_MAX {
            let Ok((candidates, _)) = self.records[holding as usize].page::<Kept>(from, CANDIDATES)
            else {
                break;
            };
            let Some((last, _)) = candidates.last() else { break };
            // The rest of a file that is mapped so far is likely to be mapped too.
            from = (last.major + 1, 0);
            let free = candidates.iter().find(|(key, kept)| {
                self.files.arriving(Ino(key.major)) != Some(key.minor)
                    && helps(Ino(key.major))
                    && client.release_chunk(Ino(key.major), key.minor, kept.whole)
            });
            if free.is_some_and(|(key, kept)| {
                self.discard(holding, Ino(key.major), key.minor, kept).is_ok()
            }) {
                return true;
            }
        }
        false
    }

    fn discard(&self, holding: Holding, ino: Ino, chunk: u64, kept: &Kept) -> Result<()> {
        self.files.remove_placeholder(Placeholder::WholeFile, ino);
        self.records[holding as usize].commit(Batch::default().set::<Kept>(ino.0, chunk, None))?;
        self.counters(holding).iter().for_each(|counter| counter.subtract(kept.bytes()));
        // Programs may have a whole file open unbeknown to the daemon, so it is never punched.
        match kept.whole {
            true => self.files.remove_soon(ino, kept.bytes()),
            false => self.files.punch_soon(ino, vec![chunk], kept.bytes()),
        }
        Ok(())
    }
}
