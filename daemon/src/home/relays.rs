//! Relays: how a chunk that all nodes want at once comes not to rest on its owner's bandwidth.
//!
//! The nodes form groups of about √N. Once an owner has sent a run of blocks to a few nodes, it
//! refers the others to one member of their group, which fetches the run once and passes it on. No
//! daemon then sends much more than √N copies, and a chunk that few want costs no extra hop.
//!
//! A referral names an *edition*, which ends when the chunk changes. Every reader asks the owner
//! first, so a relay's copy needs no recall: nobody asks for an old edition.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, timeout};

use super::chunks::{Blocks, Fetch, Run};
use super::tenant::Tenant;
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::gate::Gates;
use crate::node::Node;
use crate::peer::{Bulk, Call, Effect, Numbered};
use crate::store::Side;

/// How often an owner sends a run before it turns to relays.
const DIRECT_COPIES_MAX: u32 = 4;
/// Requests that are further apart than this do not add up.
const DEMAND_GAP_MAX: Duration = Duration::from_secs(1);
/// Beyond this many chunks, the counts start again.
const COUNTED_CHUNKS_MAX: usize = 1024;
/// Fewer blocks cost an owner little more than a referral does.
const RELAYED_BLOCKS_MIN: usize = 8;
const COPIES_MAX: usize = 16;

#[derive(Default)]
pub(super) struct Relays {
    /// As an owner.
    demand: RefCell<FxHashMap<(Ino, u64), Demand>>,
    editions: Counter,
    /// As a relay: the latest runs, each under its owner and edition.
    copies: RefCell<VecDeque<((Rank, u64), Blocks)>>,
    fetches: Gates<(Rank, u64)>,
}

struct Demand {
    blocks: Range<usize>,
    edition: u64,
    requests: u32,
    latest: Instant,
}

impl Node {
    pub(crate) fn relay_for(&self, owner: Rank) -> Rank {
        relay(self.rank(), owner, self.settings.nodes)
    }

    /// Counts a request for a run that this node owns. Returns its edition if it is one too many.
    pub(crate) fn refer(&self, run: &Run, reader: Rank) -> Option<u64> {
        if run.blocks.len() < RELAYED_BLOCKS_MIN
            || relay(reader, self.rank(), self.settings.nodes) == self.rank()
        {
            return None;
        }
        let (relays, now) = (&self.home.relays, Instant::now());
        let mut demands = relays.demand.borrow_mut();
        if demands.len() >= COUNTED_CHUNKS_MAX {
            demands.clear();
        }
        let fresh = || Demand {
            blocks: run.blocks.clone(),
            edition: u64::from(self.identity.incarnation) << 40 | relays.editions.next(),
            requests: 0,
            latest: now,
        };
        let demand = demands.entry((run.ino, run.chunk)).or_insert_with(fresh);
        if demand.blocks != run.blocks || now - demand.latest > DEMAND_GAP_MAX {
            *demand = fresh();
        }
        (demand.requests, demand.latest) = (demand.requests.saturating_add(1), now);
        (demand.requests > DIRECT_COPIES_MAX).then_some(demand.edition)
    }

    /// Call whenever a chunk's content changes.
    pub(super) fn end_edition(&self, ino: Ino, chunk: u64) {
        self.home.relays.demand.borrow_mut().remove(&(ino, chunk));
    }

    /// A run's bytes from its owner or a relay. `None`: they do not verify, or the relay is slow.
    pub(crate) async fn fetch_or_relay(&self, owner: Rank, run: &Run) -> Result<Option<Bytes>> {
        let offer = self.call(owner, FetchOrRefer(run.clone())).await?;
        let blocks =
            self.accept(owner, offer, |edition| PassOn { run: run.clone(), edition }).await;
        Ok(blocks.and_then(|blocks| blocks.verified()))
    }

    /// What `owner` has offered, from the relay if need be. `None`: that one fails, or is slow.
    pub(crate) async fn accept<C: Numbered<Reply = Blocks>>(
        &self,
        owner: Rank,
        offer: Offer,
        to_relay: impl FnOnce(u64) -> C,
    ) -> Option<Blocks> {
        match offer {
            Offer::Blocks(blocks) => Some(blocks),
            Offer::Referral { edition } => self.ask_relay(owner, to_relay(edition)).await,
        }
    }

    /// Makes a call on this node's relay for `owner`. `None`: that one fails, or is slow.
    pub(super) async fn ask_relay<C: Numbered>(&self, owner: Rank, call: C) -> Option<C::Reply> {
        let relayed = self.call(self.relay_for(owner), call);
        timeout(self.settings.deadline / 10, relayed).await.ok()?.ok()
    }

    /// As a relay: the copy of an edition, for which only the first reader has to `fetch`.
    pub(crate) async fn pass_on(
        &self,
        owner: Rank,
        edition: u64,
        fetch: impl Future<Output = Result<Blocks>>,
    ) -> Result<Blocks> {
        let (relays, key) = (&self.home.relays, (owner, edition));
        let _gate = relays.fetches.enter(key).await;
        if let Some((_, blocks)) = relays.copies.borrow().iter().find(|copy| copy.0 == key) {
            return Ok(blocks.clone());
        }
        let fetched = fetch.await?;
        let bytes = fetched.verified().ok_or_else(|| Error::io("a relay got damaged bytes"))?;
        // They may lie in a stream buffer, which readers need back.
        let blocks = Blocks { sums: fetched.sums, bytes: Bulk::of(Bytes::copy_from_slice(&bytes)) };
        let mut copies = relays.copies.borrow_mut();
        copies.push_front((key, blocks.clone()));
        copies.truncate(COPIES_MAX);
        Ok(blocks)
    }
}

/// As [`Fetch`], from a reader that can ask a relay.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FetchOrRefer(Run);

/// An owner's answer to a reader.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum Offer {
    Blocks(Blocks),
    Referral { edition: u64 },
}

impl Offer {
    pub(crate) fn bulk(&mut self) -> Option<&mut Bulk> {
        match self {
            Offer::Blocks(blocks) => Some(&mut blocks.bytes),
            Offer::Referral { .. } => None,
        }
    }
}

impl Call for FetchOrRefer {
    type Reply = Offer;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, from: Rank) -> Result<Offer> {
        // A writable mapping changes bytes without ending an edition.
        if from == node.rank() || node.is_mapped_for_writing(self.0.ino) {
            return node.read_blocks(Side::Own, &self.0).map(Offer::Blocks);
        }
        match node.refer(&self.0, from) {
            Some(edition) => Ok(Offer::Referral { edition }),
            None => node.offer_blocks(&self.0, u64::MAX).map(Offer::Blocks),
        }
    }

    fn serve_mirror(self, node: &Node) -> Result<Offer> {
        node.read_blocks(Side::Mirror, &self.0).map(Offer::Blocks)
    }

    fn reply_bulk(reply: &mut Offer) -> Option<&mut Bulk> {
        reply.bulk()
    }
}

/// To a relay: the run, as it was in this edition or later.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct PassOn {
    run: Run,
    edition: u64,
}

impl Call for PassOn {
    type Reply = Blocks;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Blocks> {
        let owner = node.placement.chunk(self.run.ino, self.run.chunk);
        node.pass_on(owner, self.edition, node.call(owner, Fetch(self.run))).await
    }

    fn reply_bulk(reply: &mut Blocks) -> Option<&mut Bulk> {
        Some(&mut reply.bytes)
    }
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
            let mut readers = FxHashMap::<Rank, u16>::default();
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
