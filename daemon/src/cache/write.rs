//! Writing: a queue per file, which is shipped behind the writer, and what shows of it here.
//!
//! A write is *queued*, then *shipped* (its owners have it), then *committed* (the home has the
//! size, and other nodes are recalled).

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, FILE_BYTES_MAX, PAIR_BYTES};
use mayfly_protocol::{Attr, Errno, Ino, Rank};

use super::file::{File, State};
use crate::clock::{Stamp, now_ns};
use crate::error::{Error, Result};
use crate::home::{Append, Commit, Committed, Content, Piece};
use crate::node::Node;
use crate::peer::Bulk;
use crate::store::Op;

/// Shipping starts by itself at this many queued bytes or writes. Less waits for a commit, so
/// that a small file needs one message, and the owner of a pair of chunks gets both at once.
pub(super) const SHIP_BYTES: u64 = PAIR_BYTES;
const SHIP_WRITES: usize = 256;
/// A writer whose bytes lie in this process waits while a file, or the node, has this much queued.
const BUFFERED_BYTES_PER_FILE_MAX: u64 = 8 << 20;
const BUFFERED_BYTES_MAX: u64 = 64 << 20;

/// Where a write's bytes lie.
pub(crate) enum Origin {
    /// In this process.
    Daemon,
    /// In a client's arena, until this is called.
    Client(Box<dyn FnOnce()>),
}

#[derive(Default)]
pub(super) struct Writes {
    pub(super) queue: VecDeque<(Piece, Origin)>,
    pub(super) queued_bytes: u64,
    /// The sum of what is queued or in flight.
    pub(super) queued: Option<Commit>,
    pub(super) shipped: Option<Commit>,
    /// Writes are committed at the home, and these nodes may still show the old bytes.
    pub(super) unrefreshed: Option<Vec<Rank>>,
    /// The nodes that the latest commit had to refresh.
    pub(super) last_exposed: Vec<Rank>,
    /// A task that ships the queue is on its way.
    scheduled: bool,
    /// The kernel's page cache for FUSE has not seen some of the writes.
    pub(super) behind_page_cache: bool,
    /// A mapping here has changed the file; see [`Node::has_mapped_stores`].
    pub(super) mapped_stores: bool,
    /// A mapping has changed a byte that another node or front changed too, unknown to it.
    pub(super) collided: bool,
    pub(super) quiesced_ticket: u64,
    /// When a program here last opened the file for writing, and last synced it.
    pub(super) opened: Stamp,
    pub(super) synced: Stamp,
    pub(super) error: Option<Error>,
    /// Where the writes that were dropped with that error belonged.
    pub(super) lost: Vec<Range<u64>>,
}

impl Writes {
    pub(super) fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    pub(super) fn is_dirty(&self) -> bool {
        self.queued.is_some() || self.shipped.is_some() || self.unrefreshed.is_some()
    }

    /// Leaves it to the next commit to refresh these nodes.
    pub(super) fn note_unrefreshed(&mut self, ranks: impl IntoIterator<Item = Rank>) {
        let unrefreshed = self.unrefreshed.get_or_insert_default();
        unrefreshed.extend(ranks);
        unrefreshed.sort_unstable();
        unrefreshed.dedup();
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
}

/// Adds a write to the sum of some others.
pub(super) fn add(commit: &mut Commit, piece: &Piece) {
    let range = piece.range();
    commit.start = Some(commit.start.map_or(range.start, |start| start.min(range.start)));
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
            Origin::Client(_) => {
                writes.behind_page_cache = true;
                self.note_unpaged_write(ino, piece.range());
            }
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
                while node.ship_due(&file).await.is_ok()
                    && file.state().writes.queued_bytes >= SHIP_BYTES
                {}
                file.state_mut().writes.scheduled = false;
            });
        }
    }

    /// Writes behind the caller, which waits only if too much is queued.
    pub(crate) async fn write(&self, ino: Ino, offset: u64, bytes: Bytes) -> Result<()> {
        self.write_content(ino, offset, Content::Data(bytes)).await
    }

    /// As [`Node::write`], for what a mapping has changed in the kernel's page cache.
    pub(crate) async fn write_mapped(&self, ino: Ino, offset: u64, content: Content) -> Result<()> {
        self.file_or_new(ino).state_mut().writes.mapped_stores = true;
        self.write_content(ino, offset, content).await
    }

    async fn write_content(&self, ino: Ino, offset: u64, content: Content) -> Result<()> {
        let piece = Piece { offset, content };
        let end = offset
            .checked_add(piece.bytes().map_or(0, Bytes::len) as u64)
            .filter(|end| *end <= FILE_BYTES_MAX)
            .ok_or(Errno::EFBIG)?;
        let file = self.file_or_new(ino);
        self.check_writes(ino)?;
        for part in crate::blocks::split(offset..end, SHIP_BYTES) {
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

    /// Whether this node has writes to the file that are not committed.
    pub(crate) fn has_writes(&self, ino: Ino) -> bool {
        self.file(ino).is_some_and(|file| file.state().writes.is_dirty())
    }

    /// Fails if one of this node's writes to the file was lost.
    pub(crate) fn check_writes(&self, ino: Ino) -> Result<()> {
        self.file(ino).and_then(|file| file.state().writes.error.clone()).map_or(Ok(()), Err)
    }

    /// Fails if the file is being used as memory that is shared with another node or front. That
    /// lasts until every program here has closed it.
    pub(crate) fn check_no_collision(&self, ino: Ino) -> Result<()> {
        if self.file(ino).is_some_and(|file| file.state().writes.collided) {
            let cause = format!(
                "mappings on two nodes or fronts have changed the same byte of inode {ino} with \
                 no commit in between, and one of the changes is lost"
            );
            return Err(Error::new(Errno::EBUSY, cause));
        }
        Ok(())
    }

    /// Whether a mapping here has changed the file since [`Node::forget_mapped_stores`].
    pub(crate) fn has_mapped_stores(&self, ino: Ino) -> bool {
        self.file(ino).is_some_and(|file| file.state().writes.mapped_stores)
    }

    pub(crate) fn forget_mapped_stores(&self, ino: Ino) {
        self.file(ino).inspect(|file| file.state_mut().writes.mapped_stores = false);
    }

    /// Lets writing begin anew after a failure: on a truncation, or when every writer has gone.
    pub(crate) fn clear_write_error(&self, file: &File, even_if_open: bool) {
        let failed = file.state().writes.error.is_some() || file.state().writes.collided;
        if failed && (even_if_open || !self.is_open(file)) {
            let writes = &mut file.state_mut().writes;
            (writes.error, writes.lost, writes.collided) = (None, Vec::new(), false);
        }
    }

    /// Ships what is queued, and shows it in this node's mappings.
    async fn settle(&self, file: &Rc<File>) -> Result<()> {
        self.flush(file, false).await?;
        self.check_writes(file.ino)?;
        self.refresh_pins(file).await
    }

    /// Reports a lost write, and shows the shim's writes wherever programs read without asking.
    pub(crate) async fn settle_pinned(&self, ino: Ino) -> Result<()> {
        self.drop_overwritten_pages(ino).await?;
        match self.file(ino).filter(|file| self.is_pinned(file)) {
            Some(file) => self.settle(&file).await,
            None => self.check_writes(ino),
        }
    }

    /// Returns once the file's oldest write that is queued or in flight has been shipped.
    pub(crate) async fn ship_oldest(&self, ino: Ino) -> Result<()> {
        let Some(file) = self.file(ino) else { return Ok(()) };
        let progress = file.progress.notified();
        let flush = async {
            // A flush that has begun to wait for its turn cannot be called off.
            drop(file.shipping.lock().await);
            self.flush(&file, false).await
        };
        tokio::select! {
            biased;
            flushed = flush => flushed,
            () = progress => Ok(()),
        }
    }

    /// Sets what takes the writes that clients have posted and this daemon has not seen yet.
    pub(crate) fn set_posted_writes(&self, take: impl Fn() + 'static) {
        _ = self.cache.take_posted_writes.set(Box::new(take));
    }

    pub(crate) fn take_posted_writes(&self) {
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

    /// Appends atomically, and commits. Returns the end of the bytes.
    pub(crate) async fn append(&self, ino: Ino, bytes: Bytes) -> Result<u64> {
        let op = self.begin_op();
        self.append_once(*op, ino, bytes).await
    }

    pub(crate) async fn append_once(&self, op: Op, ino: Ino, bytes: Bytes) -> Result<u64> {
        let file = self.file_or_new(ino);
        self.flush(&file, true).await?;
        self.check_writes(ino)?;
        let digest = xxhash_rust::xxh3::xxh3_64(&bytes);
        let (Committed { inode, exposed }, end) = self
            .call(ino.owner(), Append { op, ino, digest, bytes: Bulk::of(bytes.clone()) })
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
}
