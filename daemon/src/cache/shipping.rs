//! Shipping: how queued writes reach their owners, and are committed.
//!
//! What is shipped but not committed is journalled, so a kill loses neither. A write that cannot be
//! shipped is dropped with all that follow it: the size stays short of the gap, and the error sticks.

use super::file::{File, State};
use super::write::{Origin, Writes, add};
use crate::clock::now_ns;
use crate::error::{Error, Result};
use crate::home::{Commit, Committed, Content, Discard, Inode, Piece};
use crate::node::Node;
use crate::store::Batch;
use crate::task;
use bytes::{Bytes, BytesMut};
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Errno, Ino, Rank};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

pub(super) const BATCH_BYTES_MAX: u64 = 4 << 20;
const BATCH_WRITES_MAX: usize = 1024;
/// Neighbouring writes below this size travel as one.
const MERGED_BYTES_MAX: usize = 32 << 10;
const ANYWHERE: Range<u64> = 0..FILE_BYTES_MAX;

impl Writes {
    fn note_lost(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.lost.extend(ranges);
        if self.lost.len() > BATCH_WRITES_MAX {
            self.lost = vec![ANYWHERE];
        }
    }
}

impl State {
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

impl Node {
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
