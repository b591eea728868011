//! How a dataset's chunk reaches a reader: from the source to its owner, and perhaps by a relay.

use super::Item;
use super::source::chunk_range;
use crate::blocks::{self, BLOCK};
use crate::cache::{SourceBytes, SourceChunks};
use crate::error::{Error, Result, ensure};
use crate::gate::Gates;
use crate::home::Offer;
use crate::home::{Blocks, Run};
use crate::node::Node;
use crate::peer::{Bulk, Call};
use crate::store::Side;
use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES};
use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::staging::external::{Stat, changed};

/// Chunks that found no room stay in memory for a moment, for the reads that follow at once.
const PASSING_CHUNKS_MAX: usize = 8;

#[derive(Default)]
pub(super) struct Loads {
    /// Held while a chunk is read from the source.
    gates: Gates<(Ino, u64)>,
    passing: RefCell<VecDeque<((Ino, u64), Bytes)>>,
}

/// Some blocks of a chunk, as far as it goes.
fn part_of(bytes: &Bytes, blocks: &Range<usize>) -> Bytes {
    bytes.slice((blocks.start * BLOCK).min(bytes.len())..(blocks.end * BLOCK).min(bytes.len()))
}

fn checksums(bytes: &[u8]) -> Vec<u32> {
    bytes.chunks(BLOCK).map(blocks::checksum).collect()
}

impl SourceBytes for Node {
    async fn fetch_from_dataset(&self, run: &Run) -> Result<Bytes> {
        let Run { ino, chunk, .. } = *run;
        let item = self.item(ino)?;
        let owner =
            if self.keeps_chunk(ino, chunk) { self.rank() } else { self.chunk_owner(&item, chunk) };
        let copied = owner != self.rank() && item.stat.size <= CHUNK_BYTES && chunk == 0;
        let blocks = if copied { 0..BLOCKS_PER_CHUNK } else { run.blocks.clone() };
        for purpose in [Purpose::ReadOrRefer, Purpose::Read, Purpose::Repair] {
            let call =
                FetchFromSource { item: item.clone(), chunk, blocks: blocks.clone(), purpose };
            let offer = self.ask_owner(owner, call.clone()).await?;
            let fetched = self.accept(owner, offer, |edition| PassOnFromSource { call, edition });
            let Some(fetched) = fetched.await else { continue };
            match fetched.verified() {
                Some(bytes) if copied => {
                    let room = (fetched.sums.len() * BLOCK) as u64;
                    if !self.keeps_chunk(ino, 0) && self.admit_chunk(ino, 0, room) {
                        let whole = &bytes[..item.stat.size as usize];
                        // The reader has its bytes either way.
                        _ = self.keep_chunk(ino, &item, 0, whole, fetched.sums);
                    }
                    return Ok(part_of(&bytes, &run.blocks));
                }
                Some(bytes) => return Ok(bytes),
                None if purpose == Purpose::Read => tracing::warn!(
                    "{} has rotted on node {owner}, and is loaded again",
                    self.describe_item(&item)
                ),
                None => {}
            }
        }
        Err(Error::io(format!("{} does not match its checksums", self.describe_item(&item))))
    }
}

impl Node {
    pub(super) fn chunk_owner(&self, item: &Item, chunk: u64) -> Rank {
        self.placement.chunk(self.placement.dataset_id(item.dataset, &item.path), chunk)
    }

    /// The bytes of a chunk that is not kept, or is rotten. They are kept if there is room.
    pub(super) async fn load_chunk(
        &self,
        ino: Ino,
        item: &Item,
        chunk: u64,
        purpose: Purpose,
    ) -> Result<Bytes> {
        let passing = &self.datasets.loads.passing;
        if let Some((_, bytes)) = passing.borrow().iter().find(|(key, _)| *key == (ino, chunk)) {
            return Ok(bytes.clone());
        }
        let bytes = self.read_source(ino, item, chunk).await?;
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
pub(crate) struct FetchFromSource {
    pub(super) item: Item,
    pub(super) chunk: u64,
    pub(super) blocks: Range<usize>,
    pub(super) purpose: Purpose,
}

impl FetchFromSource {
    async fn answer(self, node: &Node, from: Rank) -> Result<Offer> {
        let FetchFromSource { item: asked, chunk, blocks, purpose } = self;
        ensure(blocks.start <= blocks.end && blocks.end <= BLOCKS_PER_CHUNK, Errno::EINVAL)?;
        let (ino, item) = node.adopt_item(asked.clone())?;
        // Two daemons can have seen different files while the name's owner was away.
        let version = |stat: &Stat| (stat.size, stat.mtime_ns, stat.tag.clone());
        if version(&item.stat) != version(&asked.stat) {
            return Err(node.dataset(item.dataset)?.failure(&item.path, changed()));
        }
        let range = chunk_range(&item, chunk);
        if range.is_empty() {
            return Ok(Offer::Blocks(Blocks::default()));
        }
        let run = Run { ino, chunk, blocks };
        if purpose == Purpose::ReadOrRefer
            && let Some(edition) = node.refer(&run, from)
        {
            return Ok(Offer::Referral { edition });
        }
        let _turn = match purpose {
            Purpose::Preload => Some(node.datasets.preloads.source_reads.acquire().await),
            _ => None,
        };
        let _gate = node.datasets.loads.gates.enter((ino, chunk)).await;
        if let Some(kept) = node.kept(ino, chunk)?.filter(|_| purpose != Purpose::Repair) {
            return node.read_kept(&run, kept).map(Offer::Blocks);
        }
        let wanted = purpose != Purpose::Preload
            || node.admit_chunk(
                ino,
                chunk,
                (range.end - range.start).next_multiple_of(BLOCK_BYTES),
            );
        ensure(wanted, Errno::ENOSPC)?;
        let bytes = part_of(&node.load_chunk(ino, &item, chunk, purpose).await?, &run.blocks);
        Ok(Offer::Blocks(Blocks { sums: checksums(&bytes), bytes: Bulk::of(bytes) }))
    }
}

impl Call for FetchFromSource {
    type Reply = Result<Offer>;

    async fn serve(self, node: &Node, from: Rank) -> Result<Result<Offer>> {
        Ok(self.answer(node, from).await)
    }

    fn reply_bulk(reply: &mut Result<Offer>) -> Option<&mut Bulk> {
        reply.as_mut().ok()?.bulk()
    }
}

/// To a relay, as `home::PassOn`.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct PassOnFromSource {
    call: FetchFromSource,
    edition: u64,
}

impl Call for PassOnFromSource {
    type Reply = Blocks;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Blocks> {
        let owner = node.chunk_owner(&self.call.item, self.call.chunk);
        let fetch = async {
            match node
                .call(owner, FetchFromSource { purpose: Purpose::Read, ..self.call })
                .await??
            {
                Offer::Blocks(blocks) => Ok(blocks),
                Offer::Referral { .. } => Err(Error::io("a relay was referred to another")),
            }
        };
        node.pass_on(owner, self.edition, fetch).await
    }

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
}
