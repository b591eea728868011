//! Backfill: a primary copies a partition to another node, in the background and one at a time.
//!
//! First come those with no second copy. Each goes to a node of the first map if one is there, or else
//! to one with few such copies. Then copies move back to nodes that have returned.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::future::try_join_all;
use mayfly_base::{Counter, Error, Result};
use mayfly_cluster::{MapChange, PartitionCopy};
use mayfly_membership::Proposer;
use mayfly_protocol::limits::{BLOCK_BYTES, PAIR_BYTES};
use mayfly_protocol::{Ino, Partition, Rank};
use mayfly_rpc::Rpc;
use mayfly_storage::chunks::StoredChunks;
use mayfly_storage::metadata::{Key, Position, Table};
use tokio::time::{Instant, sleep, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use crate::partition::{Held, PartitionServer};
use crate::replication::{GetRoom, Piece};

/// So many nodes are asked for room at a time.
const CANDIDATES_MAX: usize = 8;
const PIECES_IN_FLIGHT: usize = 8;
const KEYS_PER_PIECE: usize = 256;
/// While programs move data on this node, a backfill rests this many times as long as it works.
const REST_FACTOR: u32 = 3;
/// A piece that a stalled disk has held up is no measure of its work.
const REST_MAX: Duration = Duration::from_secs(1);
/// After so many tries, a copy is made even if some chunks cannot be read.
const STRICT_TRIES: u32 = 3;
const PAUSE_DOUBLINGS_MAX: u32 = 5;

/// What has only one copy on a node. The field names are a promise to users.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct SingleCopies {
    pub single_copy_entries: u64,
    pub single_copy_bytes: u64,
    /// Until it all has two again, once the rate is known.
    pub recopy_seconds: Option<f64>,
    /// No node has room for some of it.
    pub recopy_lacks_room: bool,
}

/// Why a partition waits for another try.
#[derive(Clone)]
struct Setback {
    until: Instant,
    tries: u32,
    /// The node of the latest try, or `None` if none had room.
    target: Option<Rank>,
}

pub(crate) struct Backfiller {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) proposer: Proposer,
    pub(crate) held: Rc<Held>,
    /// File data that has been read or written here for programs.
    pub(crate) traffic: Rc<Counter>,
    pub(crate) progress: Progress,
}

#[derive(Default)]
pub(crate) struct Progress {
    setbacks: RefCell<BTreeMap<Partition, Setback>>,
    /// The bytes that have been copied since the work began, and when that was.
    run: Cell<Option<(u64, Instant)>>,
    /// Those of the current partition.
    copied_bytes: Cell<u64>,
}

impl Backfiller {
    pub(crate) async fn run(self: Rc<Self>) {
        let (roster, mut members) = (self.rpc.roster(), self.rpc.map().members());
        loop {
            let (change, now) = (roster.next_change(), Instant::now());
            if members != self.rpc.map().members() {
                members = self.rpc.map().members();
                self.progress.setbacks.take();
            }
            let due = |it: &Rc<PartitionServer>| {
                self.setback(it.partition).map_or(now, |it| it.until.max(now))
            };
            let wanting = self.held.primaries().into_iter().filter(|it| self.wants_copy(it));
            match wanting.min_by_key(|it| (due(it), it.replicator.replica().is_some())) {
                Some(server) if due(&server) == now => self.tend(&server).await,
                next => {
                    self.progress.run.take();
                    match next {
                        Some(server) => _ = timeout_at(due(&server), change).await,
                        None => change.await,
                    }
                }
            }
        }
    }

    fn setback(&self, partition: Partition) -> Option<Setback> {
        self.progress.setbacks.borrow().get(&partition).cloned()
    }

    fn wants_copy(&self, server: &PartitionServer) -> bool {
        let (map, partition) = (self.rpc.map(), server.partition);
        let copies = map.copies_of(partition);
        let is_misplaced = |replica: PartitionCopy| {
            map.is_extra(partition, replica.rank) && self.first_choice(partition).is_some()
        };
        self.rpc.roster().is_member()
            && (copies.backfill.is_some() || copies.replica.is_none_or(is_misplaced))
    }

    /// A member that has the partition in the first map, and has no copy now.
    fn first_choice(&self, partition: Partition) -> Option<Rank> {
        let map = self.rpc.map();
        let first = map.first_copies(partition);
        let mut ranks = [first.primary].into_iter().chain(first.replica).map(|copy| copy.rank);
        ranks.find(|rank| !map.is_out(*rank) && map.copies_of(partition).on(*rank).is_none())
    }

    async fn choose(&self, server: &PartitionServer) -> Option<Rank> {
        let (map, partition) = (self.rpc.map(), server.partition);
        let failed = self.setback(partition).and_then(|setback| setback.target);
        let first_choice = self.first_choice(partition);
        if map.replica(partition).is_some() || first_choice.is_some() && first_choice != failed {
            return first_choice;
        }
        let (extras, mut others) = (map.extra_copies(), map.members());
        others.retain(|rank| *rank != self.rpc.rank() && self.rpc.check(*rank).is_ok());
        let draw =
            |rank: &Rank| xxh3_64([partition.0, rank.0].map(u16::to_le_bytes).as_flattened());
        others.sort_by_cached_key(|rank| {
            (Some(*rank) == failed, extras.get(rank).copied(), draw(rank))
        });
        for rank in others.into_iter().take(CANDIDATES_MAX) {
            let room =
                self.rpc.call_until(rank, GetRoom, Instant::now() + self.rpc.deadline() / 10).await;
            if room.is_ok_and(|bytes| bytes > server.stored.bytes()) {
                return Some(rank);
            }
        }
        None
    }

    async fn tend(&self, server: &Rc<PartitionServer>) {
        let (partition, earlier) = (server.partition, self.setback(server.partition));
        let tries = earlier.as_ref().map_or(0, |setback| setback.tries);
        server.router.opened().await;
        let target = match self.rpc.map().copies_of(partition).backfill {
            Some(copy) => Some(copy.rank),
            None => self.choose(server).await,
        };
        let pause = match target {
            Some(target) => match self.copy(server, target, tries >= STRICT_TRIES).await {
                Ok(()) => {
                    self.progress.setbacks.borrow_mut().remove(&partition);
                    return;
                }
                Err(error) => {
                    tracing::warn!("cannot make a second copy on node {target}: {error}");
                    self.rpc.deadline() / 4 * (1 << tries.min(PAUSE_DOUBLINGS_MAX))
                }
            },
            None => {
                if earlier.is_none_or(|setback| setback.target.is_some()) {
                    tracing::warn!(
                        "no node has room for a second copy of {} bytes",
                        server.stored.bytes()
                    );
                }
                self.rpc.deadline() / 2
            }
        };
        let setback = Setback {
            until: Instant::now() + pause,
            tries: tries + u32::from(target.is_some()),
            target,
        };
        self.progress.setbacks.borrow_mut().insert(partition, setback);
    }

    async fn copy(&self, server: &PartitionServer, target: Rank, is_lenient: bool) -> Result<()> {
        let (partition, copies) = (server.partition, || self.rpc.map().copies_of(server.partition));
        let target = self.rpc.map().tenure(target);
        self.proposer
            .propose(MapChange::Backfill { partition, primary: server.copy, target })
            .await?;
        let copy = copies().backfill.ok_or_else(|| Error::io("the cluster map has changed"))?;
        let is_lenient = is_lenient && copies().replica.is_none();
        let filled = self.fill(server, copy, is_lenient).await;
        self.progress.copied_bytes.take();
        let change = if filled.is_ok() {
            MapChange::Complete(partition, copy)
        } else {
            MapChange::Drop(partition, copy)
        };
        self.proposer.propose(change).await.and(filled)?;
        if copies().replica == Some(copy) {
            Ok(())
        } else {
            Err(Error::io("it has given the copy up"))
        }
    }

    /// The copy gets every change meanwhile, so one pass over all keys makes it whole.
    async fn fill(
        &self,
        server: &PartitionServer,
        copy: PartitionCopy,
        is_lenient: bool,
    ) -> Result<()> {
        let (progress, mut is_busy) = (&self.progress, false);
        progress.run.update(|run| run.or(Some((0, Instant::now()))));
        for table in Table::REPLICATED {
            let mut next = Some((0, 0));
            while next.is_some()
                && self.rpc.map().copies_of(server.partition).backfill == Some(copy)
            {
                let (began, traffic) = (Instant::now(), self.traffic.get());
                let (mut pieces, mut bytes) = (Vec::new(), 0);
                while pieces.len() < if is_busy { 1 } else { PIECES_IN_FLIGHT }
                    && let Some(from) = next
                {
                    let (keys, more);
                    (keys, more, next) = piece_at(&server.stored, table, from).await?;
                    pieces.extend((!keys.is_empty()).then_some(Piece { copy, keys, is_lenient }));
                    bytes += more;
                }
                try_join_all(pieces.into_iter().map(|piece| server.replicator.fill(piece))).await?;
                progress.copied_bytes.update(|copied| copied + bytes);
                progress.run.update(|run| run.map(|(copied, began)| (copied + bytes, began)));
                is_busy = self.traffic.get() - traffic > bytes / 8;
                if is_busy {
                    sleep(REST_MAX.min(began.elapsed() * REST_FACTOR)).await;
                }
            }
        }
        server.replicator.flush().await
    }

    pub(crate) fn status(&self) -> SingleCopies {
        let (map, mut status) = (self.rpc.map(), SingleCopies::default());
        for server in self.held.all().into_iter().filter(|_| map.has_replicas()) {
            let copies = map.copies_of(server.partition);
            let other = match server.is_primary {
                true => copies.replica,
                false if copies.replica == Some(server.copy) => Some(copies.primary),
                false => continue,
            };
            if other.is_none_or(|other| self.rpc.check(other.rank).is_err()) {
                status.single_copy_entries += server.entries.count();
                status.single_copy_bytes += server.stored.bytes();
                status.recopy_lacks_room |=
                    self.setback(server.partition).is_some_and(|it| it.target.is_none());
            }
        }
        let left = status.single_copy_bytes.saturating_sub(self.progress.copied_bytes.get());
        let run = self
            .progress
            .run
            .get()
            .filter(|(copied, _)| *copied > 0 && status.single_copy_bytes > 0);
        status.recopy_seconds =
            run.map(|(copied, began)| began.elapsed().as_secs_f64() * left as f64 / copied as f64);
        status
    }
}

/// The keys for one message, their bytes of file data, and where the next ones begin.
async fn piece_at(
    stored: &StoredChunks,
    table: Table,
    from: Position,
) -> Result<(Vec<Key>, u64, Option<Position>)> {
    let length = |key, bytes: &[u8]| Ok((key, bytes.len()));
    let lengths = stored.metadata.first(table.starting_at(from), KEYS_PER_PIECE, length).await?;
    let (mut keys, mut data_bytes, mut record_bytes) = (Vec::new(), 0, 0);
    for (key, length) in lengths {
        keys.push(key);
        record_bytes += length as u64;
        if table == Table::Chunk {
            // Holes before the last block travel too.
            let data = stored.data(Ino(key.major), key.minor).await?;
            let blocks = data.runs().last().unwrap_or_default();
            data_bytes += blocks.end as u64 * BLOCK_BYTES;
        }
        if data_bytes.max(record_bytes) >= PAIR_BYTES || keys.len() == KEYS_PER_PIECE {
            return Ok((keys, data_bytes, Some(key.following())));
        }
    }
    Ok((keys, data_bytes, None))
}
