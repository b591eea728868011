//! Placing the chunks of a file that stays on its writer's node, before any byte is sent to them.
//!
//! The writer's node decides, since it knows its own space, and the inode's owner journals the
//! result. A node keeps chunks while that leaves it half of its part of the pool, or else half of
//! what other nodes have free. So hashed files, which need space on every node, keep at least half
//! of theirs, and nodes that all write checkpoints can all fill up.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::{KeyedLock, Result};
use mayfly_protocol::limits::{CHUNK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::Rpc;
use mayfly_server::api::{GetSpace, PlaceChunks, Placing};
use mayfly_storage::chunks::Extent;
use tokio::time::timeout;

use crate::cache::{Cache, CachedInode};

/// The local range doubles, up to this much at a time and this share of the node's part of the pool.
const AHEAD_BYTES_MAX: u64 = 256 << 20;
const AHEAD_SHARE: u64 = 32;
/// A writer that skips more than this, and a quarter of what it has written, is taken for one of
/// several. It covers the writes that are in flight, and threads that are out of step.
const SKIPPED_BYTES_MAX: u64 = 32 << 20;
/// So many other nodes stand for the pool.
const PEERS_ASKED: u32 = 4;

pub(crate) struct Placer {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    /// Where the local range ends, in each file that may still be being written here.
    pub(crate) claimed: RefCell<BTreeMap<Ino, u64>>,
    pub(crate) locks: KeyedLock<Ino>,
}

impl Placer {
    pub(super) async fn place_writes(&self, file: &CachedInode, extents: &[Extent]) -> Result<()> {
        let ranges = extents.iter().map(Extent::range).filter(|range| !range.is_empty());
        self.place(file, ranges.map(|range| range.end).max().unwrap_or(0), false).await
    }

    /// A program stores to a mapping unseen, so all of it has to be placed first.
    pub(super) async fn place_mapping(&self, file: &CachedInode, end: u64) -> Result<()> {
        self.place(file, end, true).await
    }

    async fn place(&self, file: &CachedInode, end: u64, may_skip: bool) -> Result<()> {
        let is_placed = || file.state().inode.layout.is_placed(end.saturating_sub(1) / CHUNK_BYTES);
        if is_placed() {
            return Ok(());
        }
        let _lock = self.locks.lock(file.ino).await;
        if is_placed() {
            return Ok(());
        }
        let call = PlaceChunks {
            ino: file.ino,
            placing: Box::pin(self.decide(file, end, may_skip)).await,
        };
        let layout = Box::pin(self.rpc.call(file.ino.partition(), call)).await?;
        self.cache.learn_layout(&mut file.state_mut(), layout);
        self.cache.publish(file);
        match layout.local_chunks().filter(|(writer, _)| *writer == self.rpc.rank()) {
            Some((_, local)) => self.claimed.borrow_mut().insert(file.ino, local.end * CHUNK_BYTES),
            None => self.claimed.borrow_mut().remove(&file.ino),
        };
        Ok(())
    }

    async fn decide(&self, file: &CachedInode, end: u64, may_skip: bool) -> Placing {
        let (written, pool_bytes) = (written_bytes(file), self.cache.chunks.space.pool_bytes());
        let skips = !may_skip && end > written + written / 4 + SKIPPED_BYTES_MAX;
        let is_home = self.rpc.is_local(self.rpc.placement().for_file(file.ino, self.rpc.rank()));
        if skips || !is_home || !file.state().inode.layout.is_open_to(self.rpc.rank()) {
            return Placing::Shared;
        }
        let room = self.cache.chunks.space.pool_free_bytes_for(file.ino).await;
        let ahead = end.min(AHEAD_BYTES_MAX).min(pool_bytes / AHEAD_SHARE);
        let until = (end + ahead).next_multiple_of(PAIR_BYTES);
        let leaves =
            |bytes: u64| self.free_bytes(file.ino) >= until.saturating_sub(written) + bytes;
        if !leaves(pool_bytes / 2) {
            let elsewhere = self.free_bytes_elsewhere().await;
            if !leaves(elsewhere / 2) {
                let lead = elsewhere.saturating_sub(self.free_bytes(file.ino)) / CHUNK_BYTES;
                return Placing::Full { lead };
            }
        }
        if self.cache.chunks.drives.all.len() > 1 && until.saturating_sub(written) > room / 4 {
            return Placing::Shared;
        }
        self.claimed.borrow_mut().insert(file.ino, until);
        Placing::Here { until: until / CHUNK_BYTES }
    }

    /// This node's free space, less what files other than `except` have yet to fill of their ranges.
    fn free_bytes(&self, except: Ino) -> u64 {
        let mut free = self.cache.chunks.space.pool_free_bytes();
        self.claimed.borrow_mut().retain(|ino, until| {
            let in_use = |file: &Rc<CachedInode>| {
                self.cache.may_be_open(file) || file.state().writes.is_dirty()
            };
            let Some(file) = self.cache.get(*ino).filter(in_use) else { return false };
            if *ino != except {
                free = free.saturating_sub(until.saturating_sub(written_bytes(&file)));
            }
            true
        });
        free
    }

    /// The mean of a few other nodes. Those that do not answer soon are left out.
    async fn free_bytes_elsewhere(&self) -> u64 {
        let (nodes, here) = (u32::from(self.rpc.map().nodes()), u32::from(self.rpc.rank().0));
        let count = PEERS_ASKED.min(nodes - 1);
        let peers = (1..=count).map(|it| Rank(((here + it * nodes / (count + 1)) % nodes) as u16));
        let ask = |rank| timeout(self.rpc.lease_term() / 4, self.rpc.call(rank, GetSpace));
        let spaces = Vec::from_iter(join_all(peers.map(ask)).await.into_iter().flatten().flatten());
        spaces.iter().map(|space| space.free_bytes / spaces.len() as u64).sum()
    }
}

/// About how many of the file's bytes their owners have.
fn written_bytes(file: &CachedInode) -> u64 {
    let state = file.state();
    let mut attr = state.inode.attr;
    state.writes.flushed.inspect(|flushed| flushed.show(&mut attr));
    attr.allocated
}
