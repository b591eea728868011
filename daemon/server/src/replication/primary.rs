//! The primary's side: sends the backlog, in several messages at once.
//!
//! Followers may apply those in any order. So no two have the same chunk, and only one has records:
//! all that are waiting, so that a follower never has a part of a batch. A record never depends on a
//! chunk that is still on its way: whoever changes a size has waited for the chunks' second copy, or
//! the other way round.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use futures::StreamExt;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use futures::stream::FuturesUnordered;
use mayfly_base::{Counter, Error, Result, ensure, task};
use mayfly_cluster::PartitionCopy;
use mayfly_protocol::limits::PAIR_BYTES;
use mayfly_protocol::{Errno, Ino, Partition, Rank};
use mayfly_rpc::{Origin, Rpc, Target};
use mayfly_storage::blocks::BlockSet;
use mayfly_storage::chunks::{BlockRange, Checksummed, StoredChunks};
use mayfly_storage::metadata::{Backlog, CHUNKS_PER_ITEM, Change, Key, Queue, Resident, Table};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};

use super::message::{Replicate, digest};

/// A message takes no further chunk once it has this many bytes.
const MESSAGE_BYTES: u64 = PAIR_BYTES;
const MESSAGES_IN_FLIGHT: usize = 8;
/// A change waits while this much of records has gathered, since they must fit one frame.
const RECORD_BYTES_MAX: usize = 2 << 20;

pub(crate) struct Replicator {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) partition: Partition,
    pub(crate) stored: Rc<StoredChunks>,
    pub(crate) pump: Pump,
}

/// The one task that sends, and those that wait for it.
#[derive(Default)]
pub(crate) struct Pump {
    is_running: Cell<bool>,
    has_work: Notify,
    has_progressed: Notify,
    /// Records leave only once somebody waits for this item, so that one message takes more.
    wanted_serial: Cell<u64>,
    failures: Counter,
    last_failure: RefCell<Option<Error>>,
    /// The files that are being changed, each with why some of its blocks have no second copy.
    changing: RefCell<FxHashMap<Ino, Rc<Cell<Option<Errno>>>>>,
    pieces: RefCell<VecDeque<(Piece, Receipt)>>,
    /// The records that have been paged in for the backlog, and for the next piece.
    resident: [Cell<Resident>; 2],
}

/// Some chunks, or some records, for a copy that is being filled.
pub(crate) struct Piece {
    pub(crate) copy: PartitionCopy,
    pub(crate) keys: Vec<Key>,
    /// A chunk that cannot be read goes as a corrupt one, and fails nothing.
    pub(crate) is_lenient: bool,
}

/// Tells the sender of a piece whether it has arrived.
type Receipt = oneshot::Sender<Result<()>>;

/// What one message covers.
#[derive(Default)]
struct Flight {
    serials: Vec<u64>,
    chunks: BTreeMap<Key, BlockSet>,
    /// As they were at one moment.
    records: Vec<Change>,
    piece: Option<(Piece, Cell<Option<Receipt>>)>,
    /// If so, it sends nothing: it pages in these records, for a piece or not.
    missing: Option<(Vec<Key>, bool)>,
}

impl Flight {
    fn has_records(&self) -> bool {
        !self.records.is_empty() || self.missing.is_some()
    }
}

impl Origin for Replicator {
    fn partition(&self) -> Partition {
        self.partition
    }

    fn check(&self) -> Result<()> {
        self.stored.metadata.check_open()
    }

    fn secure(self: Rc<Self>) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(async move { self.sync().await })
    }
}

impl Replicator {
    fn backlog(&self) -> &Backlog {
        &self.stored.metadata.backlog
    }

    pub(crate) fn followers(&self) -> impl Iterator<Item = PartitionCopy> + use<> {
        self.rpc.map().copies_of(self.partition).followers()
    }

    /// Where this partition's second copy is, if it has a whole one.
    pub(crate) fn replica(&self) -> Option<Rank> {
        self.rpc.map().replica(self.partition)
    }

    /// Refuses a change that could not get its second copy.
    pub(crate) async fn admit(self: &Rc<Self>) -> Result<()> {
        self.followers()
            .try_for_each(|copy| self.rpc.check(Target::Follower(self.partition, copy)))?;
        while self.backlog().record_bytes() > RECORD_BYTES_MAX {
            self.wait(self.backlog().last_serial(), 0).await?;
        }
        Ok(())
    }

    /// Returns once the journal and the followers have every record that a successor needs.
    pub(crate) async fn sync(self: &Rc<Self>) -> Result<()> {
        let sent = self.wait(self.backlog().needed_serial(), 0).await;
        self.stored.metadata.journal().catch_up().await.and(sent)
    }

    /// Returns once they have every change made so far.
    pub(crate) async fn flush(self: &Rc<Self>) -> Result<()> {
        self.wait(self.backlog().last_serial(), self.backlog().last_serial()).await
    }

    /// Waits for the records and the chunks up to these serial numbers.
    async fn wait(self: &Rc<Self>, records: u64, chunks: u64) -> Result<()> {
        let (backlog, pump) = (self.backlog(), &self.pump);
        let failures = pump.failures.get();
        pump.wanted_serial.update(|wanted| wanted.max(records));
        while backlog.lacks(Queue::Records, records) || backlog.lacks(Queue::Chunks, chunks) {
            if pump.failures.get() != failures {
                return Err(pump.last_failure.borrow().clone().unwrap_or(Errno::EIO.into()));
            }
            let progress = pump.has_progressed.notified();
            self.wake();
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
        if !self.rpc.map().has_replicas() {
            return change.await;
        }
        let failure = self.pump.changing.borrow_mut().entry(ino).or_default().clone();
        let changed = match change.await {
            Ok(result) => self
                .wait(self.backlog().needed_serial(), self.backlog().last_serial())
                .await
                .map(|()| result),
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

    /// Sends the current content of a piece, in its turn among the changes.
    pub(crate) async fn fill(self: &Rc<Self>, piece: Piece) -> Result<()> {
        let (done, result) = oneshot::channel();
        self.pump.pieces.borrow_mut().push_back((piece, done));
        self.wake();
        result.await.unwrap_or_else(|_| Err(Error::io("a follower does not answer")))
    }

    /// Has the backlog sent, also what a silent follower has held up. Returns whether there is any.
    pub(crate) fn retry(self: &Rc<Self>) -> bool {
        let needed = self.backlog().needed_serial();
        let is_behind = self.backlog().lacks(Queue::Records, needed)
            || self.backlog().lacks(Queue::Chunks, u64::MAX);
        if is_behind {
            self.pump.wanted_serial.update(|wanted| wanted.max(needed));
            self.wake();
        }
        is_behind
    }

    fn wake(self: &Rc<Self>) {
        match self.pump.is_running.replace(true) {
            true => self.pump.has_work.notify_one(),
            false => task::start(self.clone().run()),
        }
    }

    /// Sends until nothing is wanted, or a message has failed and the others have ended.
    async fn run(self: Rc<Self>) {
        let (mut replies, mut flying) = (FuturesUnordered::new(), Vec::<Rc<Flight>>::new());
        let (this, pump, mut failure, mut taken_serial) = (&self, &self.pump, None, 0);
        loop {
            while failure.is_none() {
                match self.next_flight(&flying, &mut taken_serial).map(|next| next.map(Rc::new)) {
                    Ok(Some(flight)) => {
                        flying.push(flight.clone());
                        replies.push(async move { (this.send(&flight).await, flight) });
                    }
                    Ok(None) => break,
                    Err(error) => failure = Some(error),
                }
            }
            tokio::select! {
                biased;
                reply = replies.next() => {
                    let Some((reply, flight)) = reply else { break };
                    flying.retain(|other| !Rc::ptr_eq(other, &flight));
                    if let Some(done) = flight.piece.as_ref().and_then(|(_, done)| done.take()) {
                        _ = done.send(reply);
                        continue;
                    }
                    let noted = reply.and_then(|()| self.stored.metadata.note_replicated(&flight.serials));
                    failure = failure.or(noted.err());
                    pump.has_progressed.notify_waiters();
                }
                () = pump.has_work.notified() => {}
            }
        }
        pump.is_running.set(false);
        if failure.is_some() {
            pump.failures.add(1);
            pump.last_failure.replace(failure);
            pump.pieces.take();
        }
        pump.has_progressed.notify_waiters();
    }

    /// What can leave beside `flying`. Chunks have been taken up to `taken_serial`.
    fn next_flight(&self, flying: &[Rc<Flight>], taken_serial: &mut u64) -> Result<Option<Flight>> {
        let has_to_wait = |key: &Key| {
            flying.iter().any(|flight| match key.is_in(Table::Chunk) {
                true => flight.chunks.contains_key(key),
                false => flight.has_records(),
            })
        };
        let free = self
            .pump
            .pieces
            .borrow_mut()
            .pop_front_if(|(piece, _)| !piece.keys.iter().any(has_to_wait));
        if let Some((piece, done)) = free {
            let flight = self.flight_of(&piece.keys.iter().copied().collect(), true)?;
            if flight.missing.is_some() {
                self.pump.pieces.borrow_mut().push_front((piece, done));
                return Ok(Some(flight));
            }
            return Ok(Some(Flight { piece: Some((piece, Some(done).into())), ..flight }));
        }
        if self.backlog().lacks(Queue::Records, self.pump.wanted_serial.get())
            && !flying.iter().any(|flight| flight.has_records())
        {
            let mut keys = BTreeSet::new();
            let serials = self.backlog().take_while(Queue::Records, 0, |item| {
                keys.extend(&item.keys);
                true
            });
            if !keys.iter().any(has_to_wait) {
                let flight = self.flight_of(&keys, false)?;
                let serials = if flight.missing.is_some() { Vec::new() } else { serials };
                return Ok(Some(Flight { serials, ..flight }));
            }
        }
        let (mut chunks, mut bytes) = (BTreeMap::<Key, BlockSet>::new(), 0);
        let has_turn = flying.iter().filter(|it| !it.has_records() && it.piece.is_none()).count()
            < MESSAGES_IN_FLIGHT;
        let serials = self.backlog().take_while(Queue::Chunks, *taken_serial, |item| {
            let fits = has_turn
                && bytes < MESSAGE_BYTES
                && chunks.len() < CHUNKS_PER_ITEM
                && !item.keys.iter().any(has_to_wait);
            for key in item.keys.iter().filter(|_| fits) {
                let known = chunks.entry(*key).or_default();
                (*known, bytes) = (known.with(item.blocks), bytes + item.blocks.bytes());
            }
            fits
        });
        let Some(last) = serials.last() else { return Ok(None) };
        *taken_serial = *last;
        Ok(Some(Flight { serials, chunks, ..Flight::default() }))
    }

    /// Whole chunks, and records as they are now.
    fn flight_of(&self, keys: &BTreeSet<Key>, is_piece: bool) -> Result<Flight> {
        let (metadata, mut flight) = (&self.stored.metadata, Flight::default());
        let (chunks, records): (Vec<Key>, _) = keys.iter().partition(|it| it.is_in(Table::Chunk));
        let Some(_resident) = metadata.try_page_in(records.iter().map(|key| key.alone())) else {
            return Ok(Flight { missing: Some((records, is_piece)), ..flight });
        };
        drop(self.pump.resident[usize::from(is_piece)].take());
        flight.chunks.extend(chunks.into_iter().map(|key| (key, BlockSet::ALL)));
        for key in records {
            flight.records.push((key, metadata.read(key, <[u8]>::to_vec)?));
        }
        Ok(flight)
    }

    async fn send(&self, flight: &Flight) -> Result<()> {
        if let Some((keys, is_piece)) = &flight.missing {
            let resident = self.stored.metadata.page_in(keys.iter().map(|key| key.alone())).await?;
            self.pump.resident[usize::from(*is_piece)].set(resident);
            return Ok(());
        }
        let piece = flight.piece.as_ref().map(|(piece, _)| piece);
        let copies =
            Vec::from_iter(self.followers().filter(|copy| piece.is_none_or(|it| it.copy == *copy)));
        if copies.is_empty() {
            return Ok(());
        }
        let message = self.current_content(flight, piece).await?;
        // After a kill, this node must not lack what a follower has.
        self.stored.metadata.journal().catch_up().await?;
        // A corrupt block must not take the place of a replica's sound one.
        let may_vouch = piece.is_none() || self.replica().is_none();
        for failed in
            join_all(copies.into_iter().map(|copy| self.send_to(copy, &message, may_vouch))).await
        {
            for (ino, errno) in failed? {
                ensure(piece.is_none(), errno)?;
                self.note_uncopied((ino, errno));
            }
        }
        Ok(())
    }

    async fn send_to(
        &self,
        copy: PartitionCopy,
        message: &Replicate,
        may_vouch: bool,
    ) -> Result<Vec<(Ino, Errno)>> {
        for vouches in [false, may_vouch] {
            let digest = vouches.then(|| digest(&message.bytes));
            let message = Replicate { copy: Some(copy.id), digest, ..message.clone() };
            match self.rpc.call(Target::Follower(self.partition, copy), message).await {
                Ok(Some(failed)) => return Ok(failed),
                Ok(None) => {}
                // If it is this node that has lost its place, its records are closed.
                Err(error) if error.is_moved() => return self.check().map(|()| Vec::new()),
                Err(error) => return Err(error),
            }
        }
        Err(Error::io("the second copy's node has refused a change"))
    }

    async fn current_content(&self, flight: &Flight, piece: Option<&Piece>) -> Result<Replicate> {
        let read = async |key: &Key, blocks| {
            let range = BlockRange { ino: Ino(key.major), chunk: key.minor, blocks };
            let _resident = self.stored.page_in(range.ino, range.chunk).await?;
            let content = match self.stored.metadata.read(*key, |_| ())? {
                Some(()) => self.stored.read(&range).await,
                None => Ok(Checksummed::default()),
            };
            let content = match (content, piece) {
                (Err(_), Some(piece)) if piece.is_lenient => self.stored.as_corrupt(&range).await?,
                (Err(error), None) => {
                    self.note_uncopied((range.ino, error.errno));
                    return Ok(None);
                }
                (content, _) => content?,
            };
            Ok::<_, Error>(Some((range, content)))
        };
        let runs = flight.chunks.iter().flat_map(|(key, all)| all.runs().map(move |it| (key, it)));
        let mut message = Replicate { records: flight.records.clone(), ..Replicate::default() };
        for (range, content) in
            try_join_all(runs.map(|(key, blocks)| read(key, blocks))).await?.into_iter().flatten()
        {
            message.ranges.push((range, content.sums));
            message.bytes.push(content.bytes);
        }
        Ok(message)
    }
}
