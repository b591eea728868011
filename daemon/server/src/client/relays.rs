//! Relays: how a chunk that all nodes want at once comes not to rest on its owner's bandwidth.
//!
//! The nodes form groups of about √N. Once an owner has sent a range of blocks to a few nodes, it
//! refers the others to one member of their group, which fetches the range once and passes it on. No
//! daemon then sends much more than √N copies, and a chunk that few want costs no extra hop.
//!
//! A referral names a *generation*, which ends when the chunk changes. Every reader asks the owner
//! first, so a relay's copy needs no recall: nobody asks for an old generation.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use mayfly_base::{Error, KeyedLock, Result};
use mayfly_protocol::{Ino, Partition, Rank};
use mayfly_rpc::{Call, Rpc};
use mayfly_storage::chunks::{BlockRange, Checksummed};
use tokio::time::{Instant, timeout};

use crate::api::{Blocks, Offer};

/// How often an owner sends a range before it turns to relays.
const DIRECT_COPIES_MAX: u32 = 4;
/// Requests that are further apart than this do not add up.
const DEMAND_GAP_MAX: Duration = Duration::from_secs(1);
/// Beyond this many chunks, the counts start again.
const COUNTED_CHUNKS_MAX: usize = 1024;
/// Fewer blocks cost an owner little more than a referral does.
const RELAYED_BLOCKS_MIN: usize = 8;
const COPIES_MAX: usize = 16;

/// A node's part as an owner and as a relay, for one kind of chunk.
pub struct Relays {
    rpc: Rc<Rpc>,
    demand: RefCell<BTreeMap<(Ino, u64), Demand>>,
    /// The latest ranges that it has passed on, each under its owner and generation.
    copies: RefCell<VecDeque<((Partition, u64), Blocks)>>,
    fetches: KeyedLock<(Partition, u64)>,
}

struct Demand {
    blocks: Range<usize>,
    generation: u64,
    requests: u32,
    latest: Instant,
}

impl Relays {
    pub fn new(rpc: &Rc<Rpc>) -> Relays {
        let (demand, copies, fetches) = Default::default();
        Relays { rpc: rpc.clone(), demand, copies, fetches }
    }

    /// Counts a request for a range that this node owns. Returns its generation if it is one too many.
    pub fn refer(&self, range: &BlockRange, reader: Rank) -> Option<u64> {
        let here = self.rpc.rank();
        if range.blocks.len() < RELAYED_BLOCKS_MIN
            || relay(reader, here, self.rpc.map().nodes()) == here
        {
            return None;
        }
        let (mut demands, now) = (self.demand.borrow_mut(), Instant::now());
        if demands.len() >= COUNTED_CHUNKS_MAX {
            demands.clear();
        }
        let fresh = || Demand {
            blocks: range.blocks.clone(),
            generation: self.rpc.clock().tick(),
            requests: 0,
            latest: now,
        };
        let demand = demands.entry((range.ino, range.chunk)).or_insert_with(fresh);
        if demand.blocks != range.blocks || now - demand.latest > DEMAND_GAP_MAX {
            *demand = fresh();
        }
        (demand.requests, demand.latest) = (demand.requests.saturating_add(1), now);
        (demand.requests > DIRECT_COPIES_MAX).then_some(demand.generation)
    }

    /// Call whenever the content of these chunks changes.
    pub(crate) fn invalidate(&self, ino: Ino, chunks: Range<u64>) {
        let keys = (ino, chunks.start)..(ino, chunks.end);
        self.demand.borrow_mut().extract_if(keys, |_, _| true).for_each(drop);
    }

    /// As a relay: the copy of a generation, for which only the first reader has to `fetch`.
    pub async fn pass_on(
        &self,
        owner: Partition,
        generation: u64,
        fetch: impl Future<Output = Result<Blocks>>,
    ) -> Result<Blocks> {
        let key = (owner, generation);
        let _fetching = self.fetches.lock(key).await;
        if let Some((_, blocks)) = self.copies.borrow().iter().find(|copy| copy.0 == key) {
            return Ok(blocks.clone());
        }
        let fetched = fetch.await?.unverified();
        let length = fetched.bytes.len();
        let copy = move || {
            let bytes = fetched.clone().verified()?;
            // They may lie in a stream buffer, which readers need back.
            Some(Blocks::from(Checksummed { bytes: Bytes::copy_from_slice(&bytes), ..fetched }))
        };
        let blocks = self.rpc.workers().run_on(length, copy).await;
        let blocks = blocks.ok_or_else(|| Error::io("a relay got damaged bytes"))?;
        let mut copies = self.copies.borrow_mut();
        copies.push_front((key, blocks.clone()));
        copies.truncate(COPIES_MAX);
        Ok(blocks)
    }
}

/// What `owner` has offered, from the relay if need be. `None`: that one fails, or is slow.
pub async fn accept_offer<C: Call<Reply = Blocks>>(
    rpc: &Rpc,
    owner: Partition,
    offer: Offer,
    to_relay: impl FnOnce(u64) -> C,
) -> Option<Blocks> {
    match offer {
        Offer::Blocks(blocks) => Some(blocks),
        Offer::Referral { generation } => ask_relay(rpc, owner, to_relay(generation)).await,
    }
}

/// Makes a call on this node's relay for `owner`. `None`: that one fails, or is slow.
pub(crate) async fn ask_relay<C: Call>(rpc: &Rpc, owner: Partition, call: C) -> Option<C::Reply> {
    timeout(rpc.deadline() / 10, rpc.call(relay_for(rpc, owner), call)).await.ok()?.ok()
}

/// The node that passes on `owner`'s chunks to this one.
pub fn relay_for(rpc: &Rpc, owner: Partition) -> Rank {
    relay(rpc.rank(), rpc.map().primary(owner), rpc.map().nodes())
}

/// The member of `reader`'s group that passes on `owner`'s chunks. In its own group, the owner.
fn relay(reader: Rank, owner: Rank, nodes: u16) -> Rank {
    let group_size = nodes.isqrt().max(DIRECT_COPIES_MAX as u16);
    let first = reader.0 / group_size * group_size;
    Rank(first + owner.0 % group_size % (nodes - first).min(group_size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_daemon_serves_many_more_than_the_root_of_the_nodes() {
        for (nodes, owner) in [(2, 1), (16, 5), (130, 129), (1250, 0), (1250, 700)] {
            let mut readers = BTreeMap::<Rank, u16>::new();
            for reader in 0..nodes {
                *readers.entry(relay(Rank(reader), Rank(owner), nodes)).or_default() += 1;
            }
            let limit = nodes.isqrt() + 2;
            assert_eq!(relay(Rank(owner), Rank(owner), nodes), Rank(owner));
            assert!(readers.len() <= limit.into());
            assert!(readers.iter().all(|(relay, count)| relay.0 < nodes && *count <= limit));
        }
    }
}
