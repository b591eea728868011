//! The primary's side: sends the backlog, in several messages at once.
//!
//! The replica may apply those in any order. So no two have the same chunk, and only one has
//! records. A record never depends on a chunk that is still on its way: whoever changes a size has
//! waited for the chunks' second copy, or the other way round.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use futures::future::try_join_all;
use futures::stream::{FuturesOrdered, StreamExt};
use mayfly_base::{Counter, Error, Result, task};
use mayfly_protocol::limits::PAIR_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Rpc, Target};
use mayfly_storage::blocks::BlockSet;
use mayfly_storage::chunks::{BlockRange, Checksummed, ChunkStore};
use mayfly_storage::metadata::{Key, MetadataStore, Side, Table};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::message::{Replicate, digest};

/// A message takes no further change once it has this many bytes or keys.
const MESSAGE_BYTES: u64 = PAIR_BYTES;
const MESSAGE_KEYS: usize = 256;
const MESSAGES_IN_FLIGHT: usize = 8;

pub(crate) struct Replicator {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) store: Rc<ChunkStore>,
    pub(crate) pump: Pump,
}

/// The one task that sends, and those that wait for it.
#[derive(Default)]
pub(crate) struct Pump {
    is_running: Cell<bool>,
    has_work: Notify,
    has_progressed: Notify,
    failures: Counter,
    last_failure: RefCell<Option<Error>>,
    /// The files that are being changed, each with why some of its blocks have no second copy.
    changing: RefCell<FxHashMap<Ino, Rc<Cell<Option<Errno>>>>>,
}

/// The part of the backlog that one message covers.
#[derive(Default)]
struct Flight {
    items: usize,
    chunks: BTreeMap<Key, BlockSet>,
    records: Vec<Key>,
}

impl Replicator {
    /// Where this partition's second copy is, if it has one.
    pub(crate) fn replica(&self) -> Option<Target> {
        self.rpc.map().has_replicas().then(|| Target::Replica(self.rpc.partition()))
    }

    /// Refuses a change that could not get its second copy.
    pub(crate) fn check(&self) -> Result<()> {
        self.replica().map_or(Ok(()), |replica| self.rpc.check(replica))
    }

    /// Returns once the replica has every change made so far.
    pub(crate) async fn sync(self: &Rc<Self>) -> Result<()> {
        let (backlog, pump) = (&self.metadata.backlog, &self.pump);
        let (wanted, failures) = (backlog.last_serial(), pump.failures.get());
        while backlog.first_serial().is_some_and(|serial| serial <= wanted) {
            if pump.failures.get() != failures {
                return Err(pump.last_failure.borrow().clone().unwrap_or(Errno::EIO.into()));
            }
            let progress = pump.has_progressed.notified();
            self.retry();
            progress.await;
        }
        Ok(())
    }

    /// Makes a change to a file's chunks, and waits for its second copy. A device at either end that
    /// fails over those blocks fails only this change, and holds up no other.
    pub(crate) async fn copy<T>(
        self: &Rc<Self>,
        ino: Ino,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if self.replica().is_none() {
            return change.await;
        }
        let failure = self.pump.changing.borrow_mut().entry(ino).or_default().clone();
        let changed = match change.await {
            Ok(result) => self.sync().await.map(|()| result),
            failed => failed,
        };
        if Rc::strong_count(&failure) == 2 {
            self.pump.changing.borrow_mut().remove(&ino);
        }
        let failure =
            failure.get().map(|errno| Error::new(errno, "the second copy could not be made"));
        failure.map_or(changed, Err)
    }

    fn note_uncopied(&self, (ino, errno): (Ino, Errno)) {
        self.pump.changing.borrow().get(&ino).inspect(|failure| failure.set(Some(errno)));
    }

    /// Has the backlog sent, also what a silent replica has held up. Returns whether there is any.
    pub(crate) fn retry(self: &Rc<Self>) -> bool {
        let is_behind = self.metadata.backlog.first_serial().is_some();
        if is_behind && self.pump.is_running.replace(true) {
            self.pump.has_work.notify_one();
        } else if is_behind {
            task::start(self.clone().run());
        }
        is_behind
    }

    /// Sends until the backlog is empty, or a message has failed and the others have ended.
    async fn run(self: Rc<Self>) {
        let (mut replies, mut flights) = (FuturesOrdered::new(), VecDeque::new());
        let (pump, mut failure) = (&self.pump, None);
        loop {
            while failure.is_none()
                && flights.len() < MESSAGES_IN_FLIGHT
                && let Some(flight) = self.next_flight(&flights).map(Rc::new)
            {
                flights.push_back(flight.clone());
                replies.push_back(self.send(flight));
            }
            tokio::select! {
                biased;
                reply = replies.next() => {
                    let Some((reply, flight)) = reply.zip(flights.pop_front()) else { break };
                    let note = |()| self.metadata.note_replicated(flight.items);
                    failure = failure.or_else(|| reply.and_then(note).err());
                    pump.has_progressed.notify_waiters();
                }
                () = pump.has_work.notified() => {}
            }
        }
        pump.is_running.set(false);
        if failure.is_some() {
            pump.failures.add(1);
            pump.last_failure.replace(failure);
        }
        pump.has_progressed.notify_waiters();
    }

    /// The front of the backlog behind `flying`, as far as it does not have to wait for those.
    fn next_flight(&self, flying: &VecDeque<Rc<Flight>>) -> Option<Flight> {
        let has_to_wait = |key: &Key| {
            flying.iter().any(|flight| match key.is_in(Table::Chunk) {
                true => flight.chunks.contains_key(key),
                false => !flight.records.is_empty(),
            })
        };
        let (mut flight, mut bytes) = (Flight::default(), 0);
        let skipped = flying.iter().map(|flight| flight.items).sum();
        flight.items = self.metadata.backlog.take_while(skipped, |keys, blocks| {
            let fits = bytes < MESSAGE_BYTES
                && flight.chunks.len() + flight.records.len() < MESSAGE_KEYS
                && !keys.iter().any(has_to_wait);
            for key in keys.iter().filter(|_| fits) {
                if key.is_in(Table::Chunk) {
                    let known = flight.chunks.entry(*key).or_default();
                    (*known, bytes) = (known.with(blocks), bytes + blocks.bytes());
                } else if !flight.records.contains(key) {
                    flight.records.push(*key);
                    let length = self.metadata.read(*key, <[u8]>::len);
                    bytes += length.ok().flatten().unwrap_or(0) as u64;
                }
            }
            fits
        });
        (flight.items > 0).then_some(flight)
    }

    async fn send(&self, flight: Rc<Flight>) -> Result<()> {
        self.check()?;
        let replica: Rank = self.rpc.map().replica(self.rpc.partition()).ok_or(Errno::EINVAL)?;
        for with_digest in [false, true] {
            let mut message = self.current_content(&flight).await?;
            message.digest = with_digest.then(|| digest(&message.bytes));
            if let Some(failed) = self.rpc.call(replica, message).await? {
                failed.into_iter().for_each(|failure| self.note_uncopied(failure));
                return Ok(());
            }
        }
        Err(Error::io("the second copy's node has refused a change"))
    }

    async fn current_content(&self, flight: &Flight) -> Result<Replicate> {
        let read = async |key: &Key, blocks| {
            let range = BlockRange { ino: Ino(key.major), chunk: key.minor, blocks };
            let content = match self.metadata.read(*key, |_| ())? {
                Some(()) => self.store.stored.read(Side::Own, &range).await,
                None => Ok(Checksummed::default()),
            };
            let content = content.inspect_err(|error| self.note_uncopied((range.ino, error.errno)));
            Ok::<_, Error>(content.ok().map(|content| (range, content)))
        };
        let runs = flight.chunks.iter().flat_map(|(key, all)| all.runs().map(move |it| (key, it)));
        let mut message = Replicate::default();
        for (range, content) in
            try_join_all(runs.map(|(key, blocks)| read(key, blocks))).await?.into_iter().flatten()
        {
            message.ranges.push((range, content.sums));
            message.bytes.push(content.bytes);
        }
        for key in &flight.records {
            message.records.push((*key, self.metadata.read(*key, <[u8]>::to_vec)?));
        }
        Ok(message)
    }
}
