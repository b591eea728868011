//! Shards: this partition's part of each directory, and what the directory's owner knows of it.

use std::cell::RefCell;
use std::rc::Rc;

use mayfly_base::clock::now_ns;
use mayfly_base::{Counter, KeyedLock, Result};
use mayfly_protocol::Ino;
use mayfly_rpc::Rpc;
use rustc_hash::FxHashMap;

use super::join_relay::JoinRelay;
use crate::api::Join;

/// What is known of shards is forgotten, at the cost of a message each, when there are more than
/// one for so many bytes of `--memory`.
const MEMORY_BYTES_PER_SHARD: u64 = 8 << 10;

pub(crate) struct Shards {
    rpc: Rc<Rpc>,
    relay: Rc<JoinRelay>,
    known: RefCell<FxHashMap<Ino, Shard>>,
    known_max: usize,
    stamps: Counter,
    /// Held while this partition joins a directory.
    joins: KeyedLock<Ino>,
}

/// The stamps tell whether the owner has spoken while a [`Join`] was in flight.
#[derive(Clone, Copy)]
struct Shard {
    joined: bool,
    announced: bool,
    dismissed_stamp: u64,
    polled_stamp: u64,
    changed_ns: i64,
}

impl Shards {
    pub(crate) fn new(rpc: &Rc<Rpc>, relay: Rc<JoinRelay>, memory_bytes: u64) -> Shards {
        let (known_max, (known, stamps, joins)) =
            ((memory_bytes / MEMORY_BYTES_PER_SHARD) as usize, Default::default());
        Shards { rpc: rpc.clone(), relay, known, known_max, stamps, joins }
    }

    fn with<T>(&self, directory: Ino, change: impl FnOnce(&mut Shard) -> T) -> T {
        let mut known = self.known.borrow_mut();
        if known.len() > self.known_max && !known.contains_key(&directory) {
            known.clear();
        }
        change(known.entry(directory).or_insert_with(|| {
            let stamp = self.stamps.next();
            Shard {
                joined: false,
                announced: false,
                dismissed_stamp: stamp,
                polled_stamp: stamp,
                changed_ns: 0,
            }
        }))
    }

    /// Returns once this partition may store an entry of `directory`, which it must do at once.
    pub(super) async fn join(&self, directory: Ino) -> Result<()> {
        self.join_for(directory, false).await
    }

    /// As [`Shards::join`], perhaps only for an import.
    pub(super) async fn join_for(&self, directory: Ino, is_import: bool) -> Result<()> {
        let joined = || self.with(directory, |shard| shard.joined);
        while !joined() {
            let _lock = self.joins.lock(directory).await;
            if !joined() {
                Box::pin(self.tell_owner(directory, is_import)).await?;
            }
        }
        Ok(())
    }

    pub(super) fn note_change(&self, directory: Ino) {
        self.with(directory, |shard| shard.changed_ns = now_ns());
    }

    /// Makes sure that the owner knows of a change. If it is down, only the times suffer.
    pub(super) async fn announce_change(&self, directory: Ino) {
        self.announce(directory, false).await
    }

    pub(super) async fn announce(&self, directory: Ino, is_import: bool) {
        if !self.with(directory, |shard| shard.announced) {
            _ = Box::pin(self.tell_owner(directory, is_import)).await;
        }
    }

    async fn tell_owner(&self, directory: Ino, is_import: bool) -> Result<()> {
        let before = self.with(directory, |shard| *shard);
        if before.joined || is_import || !self.relay.try_join(directory, self.rpc.partition()).await
        {
            self.rpc
                .call(
                    directory.partition(),
                    Join { directory, members: vec![self.rpc.partition()], is_import },
                )
                .await?;
        }
        self.with(directory, |shard| {
            shard.joined |= shard.dismissed_stamp == before.dismissed_stamp;
            shard.announced |= shard.polled_stamp == before.polled_stamp;
        });
        Ok(())
    }

    /// Notes that the owner has polled the shard, and returns the time of its last change.
    pub(super) fn poll(&self, directory: Ino, dismiss: bool) -> i64 {
        let stamp = self.stamps.next();
        self.with(directory, |shard| {
            (shard.announced, shard.polled_stamp) = (false, stamp);
            if dismiss {
                (shard.joined, shard.dismissed_stamp) = (false, stamp);
            }
            shard.changed_ns
        })
    }
}
