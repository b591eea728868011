//! Writing: a queue per file, shipped to the chunk owners behind the writer, and committed.
//!
//! A write is *queued*, then *shipped* (its owners have it), then *committed* (the home has the
//! size, and other nodes are recalled). What is shipped but not committed is journalled, so a
//! kill loses neither. A write that cannot be shipped is dropped with all that follow it: the size
//! stays short of the gap, and the error sticks.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Rank};

use super::file::{File, State};
use crate::clock::now_ns;
use crate::error::{Error, Result};
use crate::home::{Append, Commit, Committed, Content, Discard, Inode, Piece};
use crate::node::Node;
use crate::peer::Bulk;
use crate::store::{Batch, OpId};
use crate::task;

/// Shipping starts by itself at this many queued bytes or writes. Less waits for a commit, so
/// that a small file needs one message.
const SHIP_BYTES: u64 = 1 << 20;
const SHIP_WRITES: usize = 256;
const BATCH_BYTES_MAX: u64 = 4 << 20;
const BATCH_WRITES_MAX: usize = 1024;
/// Neighbouring writes below this size travel as one.
const MERGED_BYTES_MAX: usize = 32 << 10;
/// A writer whose bytes lie in this process waits while a file, or the node, has this much queued.
const BUFFERED_BYTES_PER_FILE_MAX: u64 = 8 << 20;
const BUFFERED_BYTES_MAX: u64 = 64 << 20;
const ANYWHERE: Range<u64> = 0..FILE_BYTES_MAX;

/// Where a write's bytes lie.
pub(crate) enum Origin {
    /// In this process.
    Daemon,
    /// In a client's arena, until this is called.
    Client(Box<dyn FnOnce()>),
}

#[derive(Default)]
pub(super) struct Writes {
    queue: VecDeque<(Piece, Origin)>,
    queued_bytes: u64,
    /// The sum of what is queued or in flight.
    queued: Option<Commit>,
    shipped: Option<Commit>,
    /// A task that ships the queue is on its way.
    scheduled: bool,
    /// The kernel's page cache for FUSE has not seen some of the writes.
    pub(super) behind_page_cache: bool,
    pub(super) quiesced_ticket: u64,
    pub(super) error: Option<Error>,
    /// Where the writes that were dropped with that error belonged.
    lost: Vec<Range<u64>>,
}

impl Writes {
    pub(super) fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    pub(super) fn is_dirty(&self) -> bool {
        self.queued.is_some() || self.shipped.is_some()
    }

    fn note_lost(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.lost.extend(ranges);
        if self.lost.len() > BATCH_WRITES_MAX {
            self.lost = vec![ANYWHERE];
        }
    }

    pub(super) fn overlay(&self, mut attr: Attr) -> Attr {
        self.shipped.iter().chain(&self.queued).for_each(|commit| commit.show(&mut attr));
        attr
    }
}

impl State {
    /// The size without the writes that are still queued: every byte below it can be fetched.
    pub(super) fn shipped_size(&self) -> u64 {
        self.inode.attr.size.max(self.writes.shipped.map_or(0, |shipped| shipped.end))
    }

    /// Fails if a read of `range` would show that a write is lost, as old bytes or an early end.
    pub(super) fn check_not_lost(&self, range: &Range<u64>) -> Result<()> {
        let size = self.shipped_size();
        let shows = |lost: &Range<u64>| {
            lost.start.min(size) < range.end && range.start.min(size) < lost.end
        };
        match &self.writes.error {
            Some(error) if self.writes.lost.iter().any(shows) => Err(Error::io(error)),
            _ => Ok(()),
        }
    }

    /// The file's mapper, and the commit that the next writes add to.
    fn prepare_shipment(&mut self) -> Result<(Option<Rank>, Commit)> {
        Node::check_writable(&self.inode.attr)?;
        if self.inode.uncut {
            self.may_write = false;
            return Err(Error::io("a truncation of the file is waiting for a node that is down"));
        }
        let written_ns = self.writes.queued.map_or_else(now_ns, |queued| queued.written_ns);
        Ok((self.inode.mapper, Commit { written_ns, ..self.next_commit() }))
    }

    fn next_commit(&self) -> Commit {
        let Inode { attr, epoch, .. } = self.inode;
        self.writes.shipped.unwrap_or(Commit {
            ino: attr.ino.0,
            epoch,
            written_ns: now_ns(),
            ..Commit::default()
        })
    }
}

/// Adds a write to the sum of some others.
fn add(commit: &mut Commit, piece: &Piece) {
    let range = piece.range();
    commit.end = commit.end.max(range.end);
    if piece.bytes().is_some() {
        commit.reach = commit.reach.max(range.end);
        commit.allocated += (range.end.next_multiple_of(BLOCK_BYTES)
            - range.start / BLOCK_BYTES * BLOCK_BYTES) as i64;
    }
}

impl Node {
    /// Queues a write. It shows on this node at once. An empty piece only extends the file.
    pub(crate) fn queue_write(&self, ino: Ino, piece: Piece, origin: Origin) {
        let file = self.file_or_new(ino);
        let mut state = file.state_mut();
        let writes = &mut state.writes;
        let bytes = piece.bytes().map_or(0, Bytes::len) as u64;
        let queued = writes.queued.get_or_insert_default();
        add(queued, &piece);
        queued.written_ns = now_ns();
        match origin {
            Origin::Daemon => self.cache.buffered_bytes.add(bytes),
            Origin::Client(_) => writes.behind_page_cache = true,
        }
        writes.queue.push_back((piece, origin));
        writes.queued_bytes += bytes;
        let ship = (writes.queued_bytes >= SHIP_BYTES || writes.queue.len() >= SHIP_WRITES)
            && !std::mem::replace(&mut writes.scheduled, true);
        drop(state);
        self.publish(&file);
        self.mark_busy(ino);
        if ship {
            let node = self.clone();
            tokio::task::spawn_local(async move {
                while node.flush(&file, false).await.is_ok()
                    && file.state().writes.queued_bytes >= SHIP_BYTES
                {}
                file.state_mut().writes.scheduled = false;
            });
        }
    }

    /// Writes behind the caller, which waits only if too much is queued.
    pub(crate) async fn write(&self, ino: Ino, offset: u64, bytes: Bytes) -> Result<()> {
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|end| *end <= FILE_BYTES_MAX)
            .ok_or(Errno::EFBIG)?;
        let file = self.file_or_new(ino);
        self.check_writes(ino)?;
        let piece = Piece { offset, content: Content::Data(bytes) };
        for part in crate::blocks::split(offset..end, BATCH_BYTES_MAX) {
            self.queue_write(ino, piece.part(&part), Origin::Daemon);
        }
        let crowded = file.state().writes.queued_bytes > BUFFERED_BYTES_PER_FILE_MAX
            || self.cache.buffered_bytes.get() > BUFFERED_BYTES_MAX;
        if crowded || file.state().pins.is_some() {
            self.settle(&file).await?;
        }
        Ok(())
    }

    /// Gives the writes that are queued this time, which spares a copy a change of attributes.
    pub(crate) fn date_queued_writes(&self, ino: Ino, mtime_ns: i64) {
        if let Some(file) = self.file(ino)
            && let Some(queued) = &mut file.state_mut().writes.queued
        {
            queued.written_ns = mtime_ns;
        }
    }

    /// Fails if one of this node's writes to the file was lost.
    pub(crate) fn check_writes(&self, ino: Ino) -> Result<()> {
        self.file(ino).and_then(|file| file.state().writes.error.clone()).map_or(Ok(()), Err)
    }

    /// Lets writing begin anew after a failure: on a truncation, or when every writer has gone.
    pub(crate) fn clear_write_error(&self, file: &File, even_if_open: bool) {
        let failed = file.state().writes.error.is_some();
        if failed && (even_if_open || !self.is_open(file)) {
            let writes = &mut file.state_mut().writes;
            (writes.error, writes.lost) = (None, Vec::new());
        }
    }

    /// Ships what is queued, and shows it in this node's mappings.
    async fn settle(&self, file: &Rc<File>) -> Result<()> {
        self.flush(file, false).await?;
        self.check_writes(file.ino)?;
        self.refresh_pins(file).await
    }

    /// Reports a lost write, and settles the file if it is pinned.
    pub(crate) async fn settle_pinned(&self, ino: Ino) -> Result<()> {
        match self.file(ino).filter(|file| self.is_pinned(file)) {
            Some(file) => self.settle(&file).await,
            None => self.check_writes(ino),
        }
    }

    /// Returns once the file's oldest write that is queued or in flight has been shipped.
    pub(crate) async fn ship_oldest(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.file(ino) else { return Ok(()) };
        let progress = file.progress.notified();
        tokio::select! {
            biased;
            flushed = self.flush(&file, false) => flushed,
            () = progress => Ok(()),
        }
    }

    /// Sets what takes the writes that clients have posted and this daemon has not seen yet.
    pub(crate) fn set_posted_writes(&self, take: impl Fn() + 'static) {
        _ = self.cache.take_posted_writes.set(Box::new(take));
    }

    pub(super) fn take_posted_writes(&self) {
        self.cache.take_posted_writes.get().inspect(|take| take());
    }

    /// Ships a file's queue, if it has one.
    pub(crate) async fn ship(&self, ino: Ino) -> Result<()> {
        match self.file(ino) {
            Some(file) => self.flush(&file, false).await,
            None => Ok(()),
        }
    }

    /// Returns once every node sees this node's writes to the file.
    pub(crate) async fn commit(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.file(ino) else { return Ok(()) };
        self.scan_mapping(&file).await?;
        self.flush(&file, true).await?;
        self.check_writes(ino)
    }

    /// Commits every file that has been written on this node.
    pub(crate) async fn commit_all(&self) -> Result<()> {
        self.take_posted_writes();
        let busy: Vec<Ino> = self.cache.busy.borrow().iter().copied().collect();
        futures::future::join_all(busy.into_iter().map(|ino| self.commit(ino)))
            .await
            .into_iter()
            .collect()
    }

    /// Ships the writes that are queued now, and commits them if asked. A write that is lost
    /// sticks to the file; an error from here means that the commit has to be tried again.
    pub(super) async fn flush(&self, file: &Rc<File>, commit: bool) -> Result<()> {
        let wanted = |writes: &Writes| if commit { writes.is_dirty() } else { writes.is_queued() };
        // A commit in progress may have taken this caller's writes, and not have refreshed all yet.
        if !wanted(&file.state().writes) && (!commit || file.committing.try_lock().is_ok()) {
            return Ok(());
        }
        let (node, file) = (self.clone(), file.clone());
        task::finish(Box::pin(async move {
            let _committing = if commit { Some(file.committing.lock().await) } else { None };
            let turn = file.shipping.lock().await;
            let mut left = file.state().writes.queue.len();
            let mut exposed = None;
            while left > 0 {
                let batch = take_batch(&mut file.state_mut().writes, left);
                left -= batch.len();
                exposed = node.ship_batch(&file, batch, commit && left == 0).await;
            }
            if commit && exposed.is_none() {
                let _traffic = file.traffic.write().await;
                exposed = node.commit_shipped(&file).await?;
            }
            drop(turn);
            if let Some(exposed) = exposed {
                node.refresh_exposed(&file, exposed).await;
            }
            Ok(())
        }))
        .await
    }

    /// Returns the nodes to refresh, if the commit rode along.
    async fn ship_batch(
        &self,
        file: &File,
        batch: Vec<(Piece, Origin)>,
        commit: bool,
    ) -> Option<Vec<Rank>> {
        let (pieces, origins): (Vec<Piece>, Vec<Origin>) = batch.into_iter().unzip();
        let buffered =
            pieces.iter().zip(&origins).filter(|(_, origin)| matches!(origin, Origin::Daemon));
        let buffered_bytes =
            buffered.map(|(piece, _)| piece.bytes().map_or(0, Bytes::len) as u64).sum();
        let pieces = merge(pieces);
        let failed_before = file.state().writes.error.is_some();
        let shipped =
            if failed_before { Ok(None) } else { self.ship_pieces(file, &pieces, commit).await };
        let exposed = shipped.unwrap_or_else(|error| {
            self.lose_writes(file, &pieces, error);
            None
        });
        if file.state().writes.error.is_some() {
            file.state_mut().writes.note_lost(pieces.iter().map(Piece::range));
        }
        self.cache.buffered_bytes.subtract(buffered_bytes);
        // In order, so that a kill in between leaves only the latest ones to be repeated.
        for origin in origins {
            if let Origin::Client(free) = origin {
                free();
            }
        }
        let mut state = file.state_mut();
        if state.writes.queue.is_empty() {
            (state.writes.queued, state.writes.queue) = (None, VecDeque::new());
        }
        self.drop_streams(file.ino);
        drop(state);
        self.publish(file);
        file.progress.notify_waiters();
        exposed
    }

    async fn ship_pieces(
        &self,
        file: &File,
        pieces: &[Piece],
        commit: bool,
    ) -> Result<Option<Vec<Rank>>> {
        loop {
            if !file.state().may_write {
                self.revalidate(file.ino).await?;
                self.peers.check(file.ino.home())?;
            }
            let traffic = file.traffic.write().await;
            if !file.state().may_write {
                continue;
            }
            let (mapper, mut sum) = file.state_mut().prepare_shipment()?;
            let pieces = file.state().clip_mapped(pieces);
            if let Some(mapper) = mapper.filter(|mapper| *mapper != self.rank()) {
                drop(traffic);
                return self.write_via_mapper(file.ino, mapper, pieces).await.map(|()| None);
            }
            pieces.iter().for_each(|piece| add(&mut sum, piece));
            match self.scatter(file.ino, sum.epoch, pieces.clone(), commit.then_some(sum)).await {
                Ok(stored) => {
                    sum.allocated -= stored.freed_bytes as i64;
                    return self.note_shipped(file, &pieces, sum, stored.committed);
                }
                Err(error)
                    if error.errno == Errno::EAGAIN && file.state().writes.shipped.is_none() =>
                {
                    file.state_mut().may_write = false
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn note_shipped(
        &self,
        file: &File,
        pieces: &[Piece],
        sum: Commit,
        committed: Option<Committed>,
    ) -> Result<Option<Vec<Rank>>> {
        if sum.end > file.state().shipped_size() {
            self.begin_edition(&mut file.state_mut());
        }
        if pieces.iter().try_for_each(|piece| self.write_through(file, piece)).is_err() {
            self.outdate_blocks(&mut file.state_mut());
        }
        if let Some(committed) = committed {
            return self.note_committed(file, committed).map(Some);
        }
        self.store.commit(Batch::default().put(sum.ino, 0, &sum))?;
        file.state_mut().writes.shipped = Some(sum);
        Ok(None)
    }

    fn lose_writes(&self, file: &File, pieces: &[Piece], error: Error) {
        tracing::warn!("a write to inode {} is lost: {error}", file.ino);
        let error = if matches!(error.errno, Errno::EAGAIN) { Error::io(error) } else { error };
        let mut state = file.state_mut();
        let mut sum = state.next_commit();
        sum.reach = pieces.iter().map(|piece| piece.range().end).fold(sum.reach, u64::max);
        sum.failed = Some(error.errno);
        // If even this fails, the commit that follows still tells the home.
        _ = self.store.commit(Batch::default().put(sum.ino, 0, &sum));
        (state.writes.shipped, state.writes.error, state.fresh) = (Some(sum), Some(error), false);
        self.outdate_blocks(&mut state);
    }

    /// Commits what has been shipped. The caller holds the file's traffic lock.
    pub(super) async fn commit_shipped(&self, file: &File) -> Result<Option<Vec<Rank>>> {
        let Some(shipped) = file.state().writes.shipped else { return Ok(None) };
        let error = match self.call(file.ino.home(), shipped).await {
            Ok(committed) => return self.note_committed(file, committed).map(Some),
            Err(error) => error,
        };
        file.state_mut().fresh = false;
        self.publish(file);
        match error.errno {
            // Deleted while this node was cut off: its home does not know of these bytes.
            Errno::ESTALE => {
                let owners =
                    self.placement.chunk_owners(file.ino, 0..shipped.reach.div_ceil(CHUNK_BYTES));
                self.call_each(owners, Discard { ino: file.ino }).await?;
            }
            Errno::EAGAIN => {}
            _ => return Err(error),
        }
        self.store.commit(Batch::default().delete::<Commit>(shipped.ino, 0))?;
        let mut state = file.state_mut();
        (state.writes.shipped, state.may_write) = (None, false);
        state.writes.error.get_or_insert(Error::io(error));
        state.writes.note_lost([ANYWHERE]);
        self.outdate_blocks(&mut state);
        Ok(None)
    }

    fn note_committed(
        &self,
        file: &File,
        Committed { inode, exposed }: Committed,
    ) -> Result<Vec<Rank>> {
        if file.state().writes.shipped.is_some() {
            self.store.commit(Batch::default().delete::<Commit>(file.ino.0, 0))?;
        }
        let mut state = file.state_mut();
        state.writes.shipped = None;
        if inode.version > state.inode.version {
            let alone = inode.version == state.inode.version + 1;
            state.inode = inode;
            if !alone {
                state.fresh = false;
                self.outdate_blocks(&mut state);
            }
        }
        drop(state);
        self.publish(file);
        Ok(exposed)
    }

    /// Appends atomically, and commits. Returns the end of the bytes.
    pub(crate) async fn append(&self, ino: Ino, bytes: Bytes) -> Result<u64> {
        self.append_once(self.new_op(), ino, bytes).await
    }

    pub(crate) async fn append_once(&self, op: OpId, ino: Ino, bytes: Bytes) -> Result<u64> {
        let file = self.file_or_new(ino);
        self.flush(&file, true).await?;
        self.check_writes(ino)?;
        let digest = xxhash_rust::xxh3::xxh3_64(&bytes);
        let (Committed { inode, exposed }, end) = self
            .call(ino.home(), Append { op, ino, digest, bytes: Bulk::of(bytes.clone()) })
            .await?;
        match (end, inode.mapper) {
            (Some(end), _) => {
                self.refresh_exposed(&file, exposed).await;
                Ok(end)
            }
            (None, Some(mapper)) => self.append_via_mapper(op, ino, mapper, bytes).await,
            (None, None) => Err(Errno::EIO.into()),
        }
    }

    /// Says that the next change of the file comes from the shim, behind FUSE's page cache.
    pub(crate) fn bypass_page_cache(&self, ino: Ino) {
        if self.cache.page_cache.get().is_some_and(|cache| cache.holds(ino)) {
            self.file_or_new(ino).state_mut().writes.behind_page_cache = true;
        }
    }

    pub(super) fn load_uncommitted(&self) -> Result<()> {
        for (_, shipped) in self.store.all::<Commit>()? {
            let file = self.file_or_new(Ino(shipped.ino));
            let writes = &mut file.state_mut().writes;
            (writes.shipped, writes.error) = (Some(shipped), shipped.failed.map(Error::from));
            writes.note_lost(shipped.failed.map(|_| ANYWHERE));
            self.mark_busy(file.ino);
        }
        Ok(())
    }
}

/// Takes writes off the front of the queue: at least one, and at most `limit`.
fn take_batch(writes: &mut Writes, limit: usize) -> Vec<(Piece, Origin)> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while bytes < BATCH_BYTES_MAX && batch.len() < limit.min(BATCH_WRITES_MAX) {
        let Some(write) = writes.queue.pop_front() else { break };
        bytes += write.0.bytes().map_or(0, Bytes::len) as u64;
        batch.push(write);
    }
    writes.queued_bytes -= bytes;
    batch
}

/// Joins small writes that follow each other, so that an owner handles each block once.
fn merge(pieces: Vec<Piece>) -> Vec<Piece> {
    let small = |piece: &Piece| matches!(&piece.content, Content::Data(bytes) if bytes.len() < MERGED_BYTES_MAX);
    let runs = pieces.chunk_by(|before, after| {
        small(before) && small(after) && before.range().end == after.offset
    });
    let join = |run: &[Piece]| match run {
        [only] => only.clone(),
        _ => {
            let mut joined =
                BytesMut::with_capacity(run.iter().filter_map(Piece::bytes).map(Bytes::len).sum());
            run.iter().filter_map(Piece::bytes).for_each(|bytes| joined.extend_from_slice(bytes));
            Piece { offset: run[0].offset, content: Content::Data(joined.freeze()) }
        }
    };
    runs.map(join).collect()
}
