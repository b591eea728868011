//! The chunks of datasets that this node keeps.
//!
//! An owner keeps a chunk if there is space, and never evicts one of its own for another. So a
//! dataset that is larger than the pool leaves a fixed part loaded, which hits in every epoch
//! whatever the order; evicting the least recently used would hardly hit.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::ready;
use std::rc::Rc;

use mayfly_base::{Counter, Result};
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use rkyv::{Archive, Deserialize, Serialize};

use super::client::ClientSlot;
use super::drives::Place;
use super::files::{BackingFiles, Freed};
use super::space::{Space, Usage};
use super::sums::{BlockRange, Checksummed, Sums};
use crate::device::Operation;
use crate::metadata::{Batch, Key, MetadataStore, Page, Position, Record, Resident, Table};

/// Datasets leave one part in this many of the capacity to the cache of other nodes' blocks.
const CACHE_SHARE: u64 = 8;
/// How many chunks an eviction looks at in a round, in case some are mapped.
const CANDIDATES: usize = 64;
const EVICTION_ROUNDS_MAX: usize = 64;
const NOTICED_AT_ONCE: usize = 256;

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
    /// Chunks that are kept, of the files that the client holds.
    noticed: RefCell<BTreeSet<(Ino, u64)>>,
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
            noticed: RefCell::default(),
        };
        for holding in Holding::ALL {
            chunks.records[holding as usize].visit_at_start(|kept: Kept| {
                chunks.counters(holding).iter().for_each(|counter| counter.add(kept.bytes()));
                true
            })?;
        }
        Ok(chunks)
    }

    fn counters(&self, holding: Holding) -> [&Counter; 2] {
        [&self.kept_bytes[holding as usize], &self.space.cached]
    }

    async fn page_in(&self, ino: Ino, chunk: u64) -> Result<[Resident; 2]> {
        let ([owned, copied], keys) = (&self.records, [Kept::TABLE.at(ino.0, chunk)]);
        Ok([owned.page_in(keys.clone()).await?, copied.page_in(keys).await?])
    }

    fn get(&self, ino: Ino, chunk: u64) -> Result<Option<Kept>> {
        let get = |holding: Holding| self.records[holding as usize].get(ino.0, chunk).transpose();
        Holding::ALL.into_iter().find_map(get).transpose()
    }

    pub async fn has(&self, ino: Ino, chunk: u64) -> Result<bool> {
        if self.is_noticed(ino, chunk) {
            return Ok(true);
        }
        let _resident = self.page_in(ino, chunk).await?;
        Ok(self.get(ino, chunk)?.inspect(|_| self.notice(ino, chunk)).is_some())
    }

    /// Whether a chunk of a held file is known to be kept, by [`DatasetChunks::has`] or otherwise.
    pub fn is_noticed(&self, ino: Ino, chunk: u64) -> bool {
        self.noticed.borrow().contains(&(ino, chunk))
    }

    fn notice(&self, ino: Ino, chunk: u64) {
        if self.client.get().holds(ino) {
            self.noticed.borrow_mut().insert((ino, chunk));
        }
    }

    /// Notices all that is kept of a held file.
    pub async fn notice_all(&self, ino: Ino) -> Result<()> {
        for records in &self.records {
            let mut next = Some(0);
            while let Some(first) = next {
                let keys = Kept::TABLE.under(ino.0, first);
                let chunks = records.first(keys, NOTICED_AT_ONCE, |key, _| Ok(key.minor)).await?;
                chunks.iter().for_each(|chunk| self.notice(ino, *chunk));
                next = chunks.get(NOTICED_AT_ONCE - 1).map(|last| last + 1);
            }
        }
        Ok(())
    }

    /// The client no longer holds the file.
    pub(super) fn forget(&self, ino: Ino) {
        self.noticed.borrow_mut().extract_if((ino, 0)..=(ino, u64::MAX), |_| true).for_each(drop);
    }

    /// The checksums of a chunk's blocks, if it is kept.
    pub async fn checksums(&self, ino: Ino, chunk: u64) -> Result<Vec<u32>> {
        let _resident = self.page_in(ino, chunk).await?;
        Ok(self.get(ino, chunk)?.map(|kept| kept.sums.0).unwrap_or_default())
    }

    pub(super) async fn has_any(&self, ino: Ino) -> Result<bool> {
        let ([owned, copied], keys) = (&self.records, Kept::TABLE.under(ino.0, 0));
        Ok(owned.has_any(keys.clone()).await? || copied.has_any(keys).await?)
    }

    /// Up to `limit` chunks from `from` on.
    pub async fn page(
        &self,
        holding: Holding,
        from: Position,
        limit: usize,
    ) -> Result<Page<BlockRange>> {
        let (records, next) = self.records[holding as usize].page::<Kept>(from, limit).await?;
        Ok((
            records.iter().map(|(key, _)| BlockRange::whole(Ino(key.major), key.minor)).collect(),
            next,
        ))
    }

    /// Blocks of a chunk, if it is kept. Their verification is left to whoever uses them.
    pub async fn read(&self, range: &BlockRange) -> Result<Option<Checksummed>> {
        range.check()?;
        let _lock = self.files.share(Place::Backing, range.ino).await;
        let _resident = self.page_in(range.ino, range.chunk).await?;
        let Some(kept) = self.get(range.ino, range.chunk)? else { return Ok(None) };
        let sums = kept.sums.of(&range.blocks);
        let bytes =
            self.files.read(Place::Backing, range.ino, range.first_bytes(sums.len())).await?;
        // Eviction waits for no reader.
        Ok(self.has(range.ino, range.chunk).await?.then_some(Checksummed { sums, bytes }))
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
        let displace = async |drive| may_displace && self.evict_one(Holding::Copied, drive).await;
        while !self.has_space(bytes, &Holding::ALL) {
            if !Box::pin(displace(None)).await {
                return false;
            }
        }
        let evict = async |drive| self.client.get().evict_cached(drive) || displace(drive).await;
        self.space.make((Place::Backing, ino), bytes, evict).await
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
        if self.has(ino, chunk).await? {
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
        self.notice(ino, chunk);
        if kept.whole {
            self.files.link_whole(ino).await?;
        }
        Ok(true)
    }

    /// Evicts a chunk if written data has pushed the datasets into the cache's share.
    pub(super) async fn trim(&self, drive: Option<usize>) -> bool {
        !self.has_space(0, &Holding::ALL) && self.evict(drive).await
    }

    /// Evicts a chunk from a drive, or from any. Returns false if none can go.
    pub(super) async fn evict(&self, drive: Option<usize>) -> bool {
        self.evict_one(Holding::Copied, drive).await || self.evict_one(Holding::Owned, drive).await
    }

    async fn evict_one(&self, holding: Holding, drive: Option<usize>) -> bool {
        let (mut from, records) = ((0, 0), &self.records[holding as usize]);
        for _ in 0..EVICTION_ROUNDS_MAX {
            let candidates =
                records.first(Kept::TABLE.starting_at(from), CANDIDATES, |key, _| Ok(key));
            let candidates = candidates.await.unwrap_or_default();
            let Some(last) = candidates.last() else { break };
            // The rest of a file that is mapped so far is likely to be mapped too.
            from = (last.major + 1, 0);
            for key in candidates {
                let its = self.files.drive_for(Place::Backing, Ino(key.major)).await;
                if drive.is_none_or(|drive| drive == its)
                    && self.discard(holding, key, its).await == Ok(true)
                {
                    return true;
                }
            }
        }
        false
    }

    /// Returns false if the chunk is needed, or has gone meanwhile.
    async fn discard(&self, holding: Holding, key: Key, drive: usize) -> Result<bool> {
        let (ino, chunk, records) = (Ino(key.major), key.minor, &self.records[holding as usize]);
        // While it is open here, the client can tell at once whether programs have it open.
        let _opened = match self.client.get().holds(ino) {
            true => self.files.find((Place::Backing, ino)).await.ok().map(|(opened, _)| opened),
            false => None,
        };
        let Some(kept) = records.fetch::<Kept>(ino.0, chunk).await? else { return Ok(false) };
        if self.files.arriving(ino) == Some(chunk)
            || !self.client.get().release_chunk(ino, chunk, kept.whole)
        {
            return Ok(false);
        }
        self.files.remove_placeholder(Placeholder::WholeFile, ino);
        records.commit(Batch::default().delete::<Kept>(ino.0, chunk))?;
        self.noticed.borrow_mut().remove(&(ino, chunk));
        self.counters(holding).iter().for_each(|counter| counter.subtract(kept.bytes()));
        // Programs may have a whole file open unbeknown to the daemon, so it is never punched.
        let freed = if kept.whole { Freed::File } else { Freed::Chunks(vec![chunk]) };
        self.files.free_soon(ino, (drive, kept.bytes()), ready(freed));
        Ok(true)
    }
}
