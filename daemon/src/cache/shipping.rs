//! Shipping: how queued writes reach their owners, and are committed.
//!
//! What is shipped but not committed is journalled, so a kill loses neither. A write that cannot be
//! shipped is dropped with all that follow it: the size stays short of the gap, and the error sticks.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Errno, Ino, Rank};
use tokio::time::timeout;

use super::file::{File, State};
use super::write::{Origin, SHIP_BYTES, Writes, add};
use crate::clock::now_ns;
use crate::error::{Error, Result};
use crate::home::{Commit, Committed, Content, Discard, Inode, Piece, Stored};
use crate::node::Node;
use crate::store::Batch;
use crate::task;

const BATCH_BYTES_MAX: u64 = 4 << 20;
const BATCH_WRITES_MAX: usize = 1024;
/// Neighbouring writes below this size travel as one.
const MERGED_BYTES_MAX: usize = 32 << 10;
const ANYWHERE: Range<u64> = 0..FILE_BYTES_MAX;

/// A batch of writes that has left the queue.
pub(super) struct Shipment {
    pub(super) pieces: Vec<Piece>,
    origins: Vec<Origin>,
    /// Those of its bytes that lie in this process.
    buffered_bytes: u64,
}

impl Shipment {
    pub(super) fn take(writes: &mut Writes, count: usize) -> Shipment {
        let (mut pieces, mut origins, mut buffered_bytes) = (Vec::new(), Vec::new(), 0);
        for (piece, origin) in writes.queue.drain(..count) {
            let bytes = piece.bytes().map_or(0, Bytes::len) as u64;
            writes.queued_bytes -= bytes;
            buffered_bytes += if matches!(origin, Origin::Daemon) { bytes } else { 0 };
            pieces.push(piece);
            origins.push(origin);
        }
        Shipment { pieces: merge(pieces), origins, buffered_bytes }
    }
}

impl Writes {
    /// How many writes, up to `limit`, make a batch of about `bytes`; and a range that holds them.
    /// A batch ends at a multiple of `bytes`, so that those of a long run are whole pairs of chunks.
    pub(super) fn next_batch(&self, bytes: u64, limit: usize) -> (usize, Range<u64>) {
        let (mut count, mut total, mut start, mut end) = (0, 0, u64::MAX, 0);
        for (piece, _) in self.queue.iter().take(limit.min(BATCH_WRITES_MAX)) {
            (start, end) = (start.min(piece.offset), end.max(piece.range().end));
            (count, total) = (count + 1, total + piece.bytes().map_or(0, Bytes::len) as u64);
            if total >= bytes || piece.range().end.is_multiple_of(bytes) {
                break;
            }
        }
        (count, start..end)
    }

    fn note_lost(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.lost.extend(ranges);
        if self.lost.len() > BATCH_WRITES_MAX {
            self.lost = vec![ANYWHERE];
        }
    }
}

impl State {
    pub(super) fn check_may_ship(&mut self) -> Result<()> {
        Node::check_writable(&self.inode.attr)?;
        if self.inode.uncut {
            self.may_write = false;
            return Err(Error::io("a truncation of the file is waiting for a node that is down"));
        }
        Ok(())
    }

    /// What there is to commit once `pieces` have been shipped too.
    pub(super) fn sum_with(&self, pieces: &[Piece]) -> Commit {
        let written_ns = self.writes.queued.map_or_else(now_ns, |queued| queued.written_ns);
        let mut sum = Commit { written_ns, opened: self.writes.opened, ..self.next_commit() };
        pieces.iter().for_each(|piece| add(&mut sum, piece));
        sum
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

impl Node {
    /// Ships the writes that are queued now, and commits them if asked. A write that is lost
    /// sticks to the file; an error from here means that the commit has to be tried again.
    pub(super) async fn flush(&self, file: &Rc<File>, commit: bool) -> Result<()> {
        self.flush_first(file, commit, |state| state.writes.queue.len()).await
    }

    /// Ships the first batch, and the full ones behind it. The rest waits for its batch to fill,
    /// unless it goes through a mapper.
    pub(super) async fn ship_due(&self, file: &Rc<File>) -> Result<()> {
        let owed = |state: &State| match state.inode.mapper {
            None => state.writes.next_batch(SHIP_BYTES, usize::MAX).0,
            Some(_) => state.writes.queue.len(),
        };
        self.flush_first(file, false, owed).await
    }

    /// Ships the queue before a truncation, which must not fall between two batches of one write.
    /// Its home is waiting, so this gives up if shipping turns out to need that home.
    pub(super) async fn ship_before_cut(&self, ino: Ino) {
        self.take_posted_writes();
        let is_direct = |state: &State| state.may_write && state.inode.mapper.is_none();
        if let Some(file) = self.file(ino).filter(|file| is_direct(&file.state())) {
            _ = timeout(self.settings.deadline / 4, self.flush(&file, false)).await;
        }
    }

    async fn flush_first(
        &self,
        file: &Rc<File>,
        commit: bool,
        owed: fn(&State) -> usize,
    ) -> Result<()> {
        let wanted = |writes: &Writes| if commit { writes.is_dirty() } else { writes.is_queued() };
        // A commit in progress may have taken this caller's writes, and not have refreshed all yet.
        if !wanted(&file.state().writes) && (!commit || file.committing.try_lock().is_ok()) {
            return Ok(());
        }
        let (node, file) = (self.clone(), file.clone());
        task::finish(Box::pin(async move {
            let _committing = if commit { Some(file.committing.lock().await) } else { None };
            let turn = file.shipping.lock().await;
            let mut left = owed(&file.state());
            let mut exposed = None;
            while left > 0 {
                let mut count = node.ship_run(&file, left).await;
                if count == 0 {
                    count = file.state().writes.next_batch(BATCH_BYTES_MAX, left).0;
                    exposed = node.ship_batch(&file, count, commit && count == left).await;
                }
                left = left.saturating_sub(count);
            }
            if commit && exposed.is_none() {
                let _traffic = file.traffic.write().await;
                exposed = node.commit_shipped(&file).await?;
            }
            drop(turn);
            if commit {
                let writes = &mut file.state_mut().writes;
                if let Some(exposed) = exposed.take() {
                    writes.note_unrefreshed(exposed);
                }
                exposed = writes.unrefreshed.take();
            }
            if let Some(exposed) = exposed {
                node.refresh_exposed(&file, exposed).await;
            }
            Ok(())
        }))
        .await
    }

    /// Ships the first `count` writes. Returns the nodes to refresh, if the commit rode along.
    async fn ship_batch(&self, file: &File, count: usize, commit: bool) -> Option<Vec<Rank>> {
        let shipment = Shipment::take(&mut file.state_mut().writes, count);
        let (pieces, failed_before) = (&shipment.pieces, file.state().writes.error.is_some());
        let shipped =
            match self.begin_twinned_writes(file, if failed_before { &[] } else { pieces }) {
                Ok(()) if !failed_before => self.ship_pieces(file, pieces, commit).await,
                begun => begun.map(|()| None),
            };
        let is_stored = !failed_before && shipped.is_ok();
        let shipped = self.end_twinned_writes(file, pieces, is_stored).and(shipped);
        let exposed = shipped.unwrap_or_else(|error| {
            self.lose_writes(file, pieces, error);
            None
        });
        self.end_shipment(file, shipment, true);
        exposed
    }

    /// Lets go of writes that are shipped or lost. `last`: no others are on their way.
    pub(super) fn end_shipment(&self, file: &File, shipment: Shipment, last: bool) {
        let Shipment { pieces, origins, buffered_bytes } = shipment;
        if file.state().writes.error.is_some() {
            file.state_mut().writes.note_lost(pieces.iter().map(Piece::range));
            if let Some(mapping) = file.state_mut().mapping_mut() {
                mapping.note_lost(&pieces);
            }
        }
        self.cache.buffered_bytes.subtract(buffered_bytes);
        // In order, so that a kill in between leaves only the latest ones to be repeated.
        for origin in origins {
            if let Origin::Client(free) = origin {
                free();
            }
        }
        let mut state = file.state_mut();
        if last && state.writes.queue.is_empty() {
            (state.writes.queued, state.writes.queue) = (None, VecDeque::new());
        }
        self.drop_streams(file.ino);
        drop(state);
        self.publish(file);
        file.progress.notify_waiters();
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
                self.peers.check(file.ino.owner())?;
            }
            let traffic = file.traffic.write().await;
            if !file.state().may_write {
                continue;
            }
            file.state_mut().check_may_ship()?;
            let (mapper, pieces) = (file.state().inode.mapper, file.state().clip_mapped(pieces));
            if let Some(mapper) = mapper.filter(|mapper| *mapper != self.rank()) {
                drop(traffic);
                return self.write_via_mapper(file, mapper, pieces).await.map(|()| None);
            }
            let sum = file.state().sum_with(&pieces);
            match self.scatter(file.ino, sum.epoch, pieces.clone(), commit.then_some(sum)).await {
                Ok(stored) => return self.note_shipped(file, &pieces, sum, stored),
                Err(error)
                    if error.errno == Errno::EAGAIN && file.state().writes.shipped.is_none() =>
                {
                    file.state_mut().may_write = false
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn note_shipped(
        &self,
        file: &File,
        pieces: &[Piece],
        mut sum: Commit,
        Stored { freed_bytes, committed, collided }: Stored,
    ) -> Result<Option<Vec<Rank>>> {
        file.state_mut().writes.collided |= collided;
        sum.allocated -= freed_bytes as i64;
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

    pub(super) fn lose_writes(&self, file: &File, pieces: &[Piece], error: Error) {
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
        let error = match self.call(file.ino.owner(), shipped).await {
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
        state.writes.last_exposed.clone_from(&exposed);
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
