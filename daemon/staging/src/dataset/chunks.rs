//! How a dataset's chunk reaches a reader: from the source to its owner, and perhaps by a relay.
//!
//! An owner keeps a chunk in the chunk store if there is space. A file of one chunk is also kept by
//! each node that reads it, and published in the shared cache, so that the shim opens it without a
//! message.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_base::{Error, KeyedLock, Result, ensure, task};
use mayfly_protocol::limits::BLOCKS_PER_CHUNK;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Bulk, Call, Router};
use mayfly_server::api::{Blocks, Finding, Offer, Report};
use mayfly_server::client::{Relays, accept_offer};
use mayfly_storage::blocks::BLOCK;
use mayfly_storage::chunks::{BlockRange, Checksummed, ChunkStore, Holding};
use mayfly_storage::metadata::Position;
use mayfly_vfs::Vfs;
use rkyv::{Archive, Deserialize, Serialize};

use super::catalog::Catalog;
use super::item::Item;
use super::throttle::Throttle;
use super::versions::SourceReader;
use crate::external::{Stat, changed};
use crate::report::printable;

/// Chunks that found no space stay in memory for a moment, for the reads that follow at once.
const PASSING_CHUNKS_MAX: usize = 8;
const SCRUBBED_PER_PAGE: usize = 16;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// From a reader that can ask a relay.
    ReadOrRefer,
    Read,
    /// The blocks did not match their checksums.
    Repair,
    /// Nobody waits for it: `ENOSPC` if the chunk could not be kept.
    Preload,
}

/// Asks a chunk's owner for some of its blocks.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct FetchFromSource {
    pub(super) item: Item,
    pub(crate) chunk: u64,
    pub(crate) blocks: Range<usize>,
    pub(super) purpose: Purpose,
}

impl Call for FetchFromSource {
    type Reply = Result<Offer>;

    fn reply_bulk(reply: &mut Result<Offer>) -> Option<&mut Bulk> {
        reply.as_mut().ok()?.bulk()
    }
}

/// To a relay: the blocks, as the owner has them in this generation.
#[derive(Archive, Serialize, Deserialize)]
struct PassOnFromSource {
    call: FetchFromSource,
    generation: u64,
}

impl Call for PassOnFromSource {
    type Reply = Blocks;

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
}

/// Asks a daemon to check a page of the datasets' chunks that it keeps, and to load corrupt ones
/// again. The reply says where the next page starts.
#[derive(Archive, Serialize, Deserialize)]
pub struct ScrubDatasets {
    pub holding: Holding,
    pub from: Position,
}

impl Call for ScrubDatasets {
    type Reply = (Report, Option<Position>);
}

pub(super) struct ChunkLoader {
    pub catalog: Rc<Catalog>,
    pub store: Rc<ChunkStore>,
    pub throttle: Throttle,
    reader: Rc<SourceReader>,
    vfs: Rc<Vfs>,
    relays: Relays,
    /// Held while a chunk is read from the source.
    locks: KeyedLock<(Ino, u64)>,
    passing: RefCell<VecDeque<((Ino, u64), Checksummed)>>,
}

impl ChunkLoader {
    pub(crate) fn serve(
        router: &Router,
        catalog: &Rc<Catalog>,
        reader: &Rc<SourceReader>,
        vfs: &Rc<Vfs>,
        store: &Rc<ChunkStore>,
    ) -> Rc<ChunkLoader> {
        let (catalog, reader, vfs, store) =
            (catalog.clone(), reader.clone(), vfs.clone(), store.clone());
        let (relays, (throttle, locks, passing)) = (Relays::new(&catalog.rpc), Default::default());
        let this =
            Rc::new(ChunkLoader { catalog, store, throttle, reader, vfs, relays, locks, passing });
        router.add(&this, async |this, call, from| Ok(this.offer(call, from).await));
        router.add(&this, async |this, call, _| this.pass_on(call).await);
        router.add(&this, async |this, call, _| this.scrub(call).await);
        this
    }

    /// The verified bytes of a range, for a reader on this node.
    pub(crate) async fn fetch(&self, range: &BlockRange) -> Result<Bytes> {
        let (&BlockRange { ino, chunk, .. }, rpc) = (range, &self.catalog.rpc);
        let item = self.catalog.item(ino).await?;
        let (owner, is_here) =
            (self.catalog.chunk_owner(&item, chunk), self.store.datasets.has(ino, chunk).await?);
        let copies = !is_here && !rpc.is_local(owner) && item.is_opened_by_path() && chunk == 0;
        let blocks = if copies { 0..BLOCKS_PER_CHUNK } else { range.blocks.clone() };
        let path = || printable(&self.catalog.mount_path(&item));
        for purpose in [Purpose::ReadOrRefer, Purpose::Read, Purpose::Repair] {
            let call =
                FetchFromSource { item: item.clone(), chunk, blocks: blocks.clone(), purpose };
            let offer = match is_here {
                true => rpc.call(rpc.rank(), call.clone()).await??,
                false => self.catalog.ask_owner(owner, call.clone()).await?,
            };
            let to_relay = |generation| PassOnFromSource { call, generation };
            let Some(fetched) = accept_offer(rpc, owner, offer, to_relay).await else { continue };
            let fetched = fetched.unverified();
            match fetched.clone().verify(rpc.workers()).await {
                Some(bytes) if copies => {
                    if !self.store.datasets.has(ino, 0).await? {
                        // The reader has its bytes either way.
                        _ = self.keep(ino, &item, 0, fetched).await;
                    }
                    return Ok(part_of(&bytes, &range.blocks));
                }
                Some(bytes) => return Ok(bytes),
                None if purpose == Purpose::Read => {
                    let node = if is_here { rpc.rank() } else { rpc.map().primary(owner) };
                    tracing::warn!("{} has rotted on node {node}, and is loaded again", path())
                }
                None => {}
            }
        }
        Err(Error::io(format!("{} does not match its checksums", path())))
    }

    async fn offer(&self, call: FetchFromSource, from: Rank) -> Result<Offer> {
        let FetchFromSource { item: asked, chunk, blocks, purpose } = call;
        let (ino, item) = self.catalog.adopt_item(asked.clone()).await?;
        let range = BlockRange { ino, chunk, blocks };
        range.check()?;
        // Two daemons can have seen different files while the name's owner was away.
        let version = |stat: &Stat| (stat.size, stat.mtime_ns, stat.tag.clone());
        if version(&item.stat) != version(&asked.stat) {
            return Err(self.catalog.dataset(item.dataset)?.failure(&item.path, changed()));
        }
        let bytes = item.chunk_range(chunk);
        if bytes.is_empty() {
            return Ok(Offer::Blocks(Blocks::default()));
        }
        if purpose == Purpose::ReadOrRefer
            && let Some(generation) = self.relays.refer(&range, from)
        {
            return Ok(Offer::Referral { generation });
        }
        let _permit = match purpose {
            Purpose::Preload => Some(self.throttle.admit(bytes.end - bytes.start).await),
            _ => None,
        };
        let _lock = self.locks.lock((ino, chunk)).await;
        if purpose != Purpose::Repair
            && let Some(kept) = self.store.datasets.read(&range).await.ok().flatten()
        {
            return Ok(Offer::Blocks(kept.into()));
        }
        if purpose == Purpose::Preload {
            let (holding, length) = (self.holding(&item, chunk), bytes.end - bytes.start);
            ensure(self.store.datasets.admit(holding, ino, length).await, Errno::ENOSPC)?;
        }
        let loaded = self.load(ino, &item, chunk, purpose).await?;
        let sums = loaded.sums.iter().take(range.blocks.end).skip(range.blocks.start);
        let (sums, bytes) = (sums.copied().collect(), part_of(&loaded.bytes, &range.blocks));
        Ok(Offer::Blocks(Checksummed { sums, bytes }.into()))
    }

    async fn pass_on(
        &self,
        PassOnFromSource { call, generation }: PassOnFromSource,
    ) -> Result<Blocks> {
        let owner = self.catalog.chunk_owner(&call.item, call.chunk);
        let fetch = async {
            let call = FetchFromSource { purpose: Purpose::Read, ..call };
            match self.catalog.rpc.call(owner, call).await?? {
                Offer::Blocks(blocks) => Ok(blocks),
                Offer::Referral { .. } => Err(Error::io("a relay was referred to another")),
            }
        };
        self.relays.pass_on(owner, generation, fetch).await
    }

    /// A chunk that is not kept, or cannot be read. It is kept if there is space.
    async fn load(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        purpose: Purpose,
    ) -> Result<Checksummed> {
        let is_kept = self.store.datasets.has(ino, chunk).await?;
        let passing = self.passing.borrow().iter().find(|it| it.0 == (ino, chunk)).cloned();
        if let Some((_, content)) = passing.filter(|_| !is_kept) {
            return Ok(content);
        }
        if purpose != Purpose::Preload {
            self.throttle.note_demand();
        }
        let bytes = self.reader.read(ino, item, chunk).await?;
        match purpose {
            Purpose::Preload => self.throttle.give_way().await,
            _ => self.throttle.note_demand(),
        }
        let content = Checksummed::of(self.catalog.rpc.workers(), bytes).await;
        match self.keep(ino, item, chunk, content.clone()).await {
            Ok(true) => {}
            Err(error) if is_kept && purpose == Purpose::Repair => return Err(error),
            _ => {
                let mut passing = self.passing.borrow_mut();
                passing.push_front(((ino, chunk), content.clone()));
                passing.truncate(PASSING_CHUNKS_MAX);
            }
        }
        Ok(content)
    }

    fn holding(&self, item: &Item, chunk: u64) -> Holding {
        let is_own = self.catalog.rpc.is_local(self.catalog.chunk_owner(item, chunk));
        if is_own { Holding::Owned } else { Holding::Copied }
    }

    /// Returns whether there was space.
    async fn keep(&self, ino: Ino, item: &Item, chunk: u64, content: Checksummed) -> Result<bool> {
        let (store, vfs) = (self.store.clone(), self.vfs.clone());
        let (holding, size) = (self.holding(item, chunk), item.stat.size);
        let whole =
            item.is_opened_by_path().then(|| (self.catalog.mount_path(item), item.attr(ino)));
        let sums = whole.as_ref().map(|_| content.sums.clone()).unwrap_or_default();
        task::finish(Box::pin(async move {
            let is_kept = store.datasets.keep(holding, ino, chunk, size, content).await?;
            if let Some((path, attr)) = whole
                && store.datasets.has(ino, chunk).await?
            {
                vfs.shared_cache().block_sums.publish(ino, 0..sums.len() as u64, &sums);
                vfs.shared_cache().publish_whole_file(&path, &attr);
            }
            Ok(is_kept)
        }))
        .await
    }

    async fn scrub(&self, call: ScrubDatasets) -> Result<(Report, Option<Position>)> {
        let (chunks, next) =
            self.store.datasets.page(call.holding, call.from, SCRUBBED_PER_PAGE).await?;
        Ok((Report::gather(chunks.iter().map(|range| self.scrub_chunk(range))).await, next))
    }

    async fn scrub_chunk(&self, range: &BlockRange) -> Result<Report> {
        let kept = self.store.datasets.read(range).await?.unwrap_or_default();
        let mut report = Report { bytes: (kept.sums.len() * BLOCK) as u64, ..Report::default() };
        if kept.verify(self.catalog.rpc.workers()).await.is_some() {
            return Ok(report);
        }
        let item = self.catalog.item(range.ino).await?;
        let finding = |reason: String| Finding {
            path: String::from_utf8_lossy(&self.catalog.mount_path(&item)).into_owned(),
            rank: self.catalog.rpc.rank().0,
            reason: format!("the chunk at offset {} {reason}", range.bytes().start),
        };
        match self.load(range.ino, &item, range.chunk, Purpose::Repair).await {
            Ok(_) => report.add_repair(finding("had rotted".into())),
            Err(error) => report.add_damage(finding(format!("has rotted: {error}"))),
        }
        Ok(report)
    }
}

/// Some blocks of a chunk, as far as it goes.
fn part_of(bytes: &Bytes, blocks: &Range<usize>) -> Bytes {
    bytes.slice((blocks.start * BLOCK).min(bytes.len())..(blocks.end * BLOCK).min(bytes.len()))
}
