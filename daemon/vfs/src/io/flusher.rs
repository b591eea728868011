//! Write-behind: each file's queue, and when its batches leave.
//!
//! A long run of writes has a *window* of several batches on their way at once, so that neither this
//! node nor the network stands idle while an owner stores one. They never overlap, so owners may
//! apply them in any order. They count as flushed in the order of writing, which keeps the size short
//! of a batch that is lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use mayfly_base::clock::now_ns;
use mayfly_base::{Counter, Result, task};
use mayfly_protocol::Ino;
use mayfly_protocol::session::ARENA_BYTES;
use mayfly_rpc::Router;
use mayfly_server::api::{Quiesce, Use};
use mayfly_storage::chunks::Extent;
use tokio::time::timeout;

use super::batch::TakenWrites;
use super::refresher::Refresher;
use super::sender::{Exposed, Sender, check_may_flush, sum_with};
use crate::cache::{Cache, CachedInode, FLUSH_BYTES, Holds, Origin, State, WriteQueue};

/// Flushing also starts by itself at this many queued writes.
const FLUSH_WRITES: usize = 256;
const BATCH_BYTES_MAX: u64 = 4 << 20;
/// All that a writer's arena holds.
const WINDOW_BATCHES: usize = ARENA_BYTES / FLUSH_BYTES as usize;
/// Readers and commits of the file get their turn after this many batches, and the links run dry.
const BATCHES_PER_TURN: usize = 8 * WINDOW_BATCHES;

pub(crate) struct Flusher {
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) sender: Rc<Sender>,
    pub(crate) refresher: Rc<Refresher>,
    /// Bytes of queued writes that lie in this process, not in a client's arena.
    pub(crate) buffered_bytes: Counter,
}

impl Flusher {
    pub(crate) fn serve(self, router: &Router) -> Rc<Flusher> {
        let this = Rc::new(self);
        router.add(&this, async |this, call, _| this.quiesce(call).await);
        this
    }

    /// Queues a write. It shows on this node at once.
    pub(crate) fn queue(self: &Rc<Self>, ino: Ino, extent: Extent, origin: Origin) {
        let file = self.holds.entry(ino);
        let mut state = file.state_mut();
        let writes = &mut state.writes;
        let queued = writes.queued.get_or_insert_default();
        queued.add(extent.range(), extent.bytes().is_some());
        queued.written_ns = now_ns();
        match origin {
            Origin::Daemon => self.buffered_bytes.add(extent.byte_count()),
            Origin::Client(_) => {
                writes.behind_page_cache = true;
                self.cache.fronts.note_unpaged_write(ino, extent.range());
            }
        }
        writes.queued_bytes += extent.byte_count();
        writes.queue.push_back((extent, origin));
        let is_due = (writes.queued_bytes >= FLUSH_BYTES || writes.queue.len() >= FLUSH_WRITES)
            && !std::mem::replace(&mut writes.scheduled, true);
        drop(state);
        self.cache.publish(&file);
        self.cache.mark_busy(ino);
        if is_due {
            tokio::task::spawn_local(self.clone().flush_due(file));
        }
    }

    /// Queues what a scan of a mapping has found, before the writes that are waiting, which came
    /// later than the stores. The caller holds the file's `flushing`.
    pub(super) fn queue_mapped(self: &Rc<Self>, file: &CachedInode, extent: Extent) {
        let mut state = file.state_mut();
        (state.writes.behind_page_cache, state.writes.mapped_stores) = (true, true);
        drop(state);
        self.queue(file.ino, extent, Origin::Daemon);
        file.state_mut().writes.queue.rotate_right(1);
    }

    /// Flushes the writes that are queued now. One that is lost sticks to the file.
    pub(crate) async fn flush(self: &Rc<Self>, file: &Rc<CachedInode>) -> Result<()> {
        self.flush_first(file, false, |state| state.writes.queue.len()).await
    }

    /// As [`Flusher::flush`], and commits them. An error means that this has to be tried again.
    pub(crate) async fn commit(self: &Rc<Self>, file: &Rc<CachedInode>) -> Result<()> {
        self.flush_first(file, true, |state| state.writes.queue.len()).await
    }

    /// Flushes the first batch, and the full ones behind it. The rest waits for its batch to fill,
    /// unless it goes through a mapper.
    async fn flush_due(self: Rc<Self>, file: Rc<CachedInode>) {
        let owed = |state: &State| match state.inode.mapper {
            None => state.writes.next_batch(FLUSH_BYTES, usize::MAX).0,
            Some(_) => state.writes.queue.len(),
        };
        while self.flush_first(&file, false, owed).await.is_ok()
            && file.state().writes.queued_bytes >= FLUSH_BYTES
        {}
        file.state_mut().writes.scheduled = false;
    }

    async fn quiesce(self: &Rc<Self>, Quiesce { ino, ticket }: Quiesce) -> Result<Use> {
        // A truncation must not fall between two batches of one write. The inode's owner is waiting,
        // so this gives up if flushing turns out to need it.
        self.cache.fronts.take_posted_writes();
        let is_direct = |state: &State| state.hold.may_write && state.inode.mapper.is_none();
        if let Some(file) = self.cache.get(ino).filter(|file| is_direct(&file.state())) {
            _ = timeout(self.cache.rpc.deadline() / 4, self.flush(&file)).await;
        }
        let file = self.holds.take_back(ino, ticket);
        file.state_mut().hold.may_write = false;
        let quiesced_ticket = file.state().writes.quiesced_ticket.max(ticket);
        file.state_mut().writes.quiesced_ticket = quiesced_ticket;
        // A refresh would wait for the inode's lock, so the writer's own commit sees to it.
        if let Some(exposed) = self.sender.commit_flushed(&file).await? {
            file.state_mut().writes.note_unrefreshed(exposed);
            self.cache.mark_busy(ino);
        }
        Ok(self.cache.use_of(&file))
    }

    async fn flush_first(
        self: &Rc<Self>,
        file: &Rc<CachedInode>,
        commit: bool,
        owed: fn(&State) -> usize,
    ) -> Result<()> {
        let wanted =
            |writes: &WriteQueue| if commit { writes.is_dirty() } else { writes.is_queued() };
        // A commit in progress may have taken this caller's writes, and not have refreshed all yet.
        if !wanted(&file.state().writes) && (!commit || file.committing.try_lock().is_ok()) {
            return Ok(());
        }
        let (this, file) = (self.clone(), file.clone());
        task::finish(Box::pin(async move {
            let _committing = if commit { Some(file.committing.lock().await) } else { None };
            let turn = file.flushing.lock().await;
            let (mut left, mut exposed) = (owed(&file.state()), None);
            while left > 0 {
                let mut count = this.flush_window(&file, left).await;
                if count == 0 {
                    count = file.state().writes.next_batch(BATCH_BYTES_MAX, left).0;
                    exposed = this.flush_batch(&file, count, commit && count == left).await;
                }
                left = left.saturating_sub(count);
            }
            if !commit {
                return Ok(());
            }
            if exposed.is_none() {
                exposed = this.sender.commit_flushed(&file).await?;
            }
            drop(turn);
            if let Some(exposed) = exposed {
                file.state_mut().writes.note_unrefreshed(exposed);
            }
            let unrefreshed = file.state_mut().writes.unrefreshed.take();
            if let Some(exposed) = unrefreshed {
                this.refresher.refresh_exposed(&file, exposed).await;
            }
            Ok(())
        }))
        .await
    }

    /// Commits what has been flushed, and leaves the refreshing to the next commit.
    pub(super) async fn commit_without_refresh(&self, file: &CachedInode) -> Result<()> {
        let _turn = file.flushing.lock().await;
        if let Some(exposed) = self.sender.commit_flushed(file).await? {
            file.state_mut().writes.note_unrefreshed(exposed);
        }
        Ok(())
    }

    /// Flushes the first `count` writes, or drops them if an earlier one was lost.
    async fn flush_batch(&self, file: &CachedInode, count: usize, commit: bool) -> Exposed {
        let taken = TakenWrites::take(&mut file.state_mut().writes, count);
        let failure = file.state().writes.error.clone();
        let sent = match failure {
            Some(error) => Err(error),
            None => self.sender.send(file, &taken.extents, commit).await,
        };
        if let Err(error) = &sent {
            self.sender.note_lost(file, &taken.extents, error.clone()).await;
        }
        self.finish(file, taken, true);
        sent.ok().flatten()
    }

    /// Flushes a run of writes, if there is one, and returns how many. The first `owed` need not
    /// wait for a batch to fill. The caller holds the file's `flushing`.
    async fn flush_window(&self, file: &CachedInode, owed: usize) -> usize {
        if file.state().writes.queued_bytes < FLUSH_BYTES
            || self.cache.chunks.files.twin(file.ino).is_some()
        {
            return 0;
        }
        let _traffic = file.traffic.write().await;
        let (mut flying, mut spans) = (FuturesOrdered::new(), VecDeque::<Range<u64>>::new());
        let (mut count, mut batches, mut failure) = (0, 0, None);
        loop {
            while flying.len() < WINDOW_BATCHES && batches < BATCHES_PER_TURN && failure.is_none() {
                let mut state = file.state_mut();
                let Some(truncate_seq) = steady_truncate_seq(&mut state) else { break };
                let (next, span) = state.writes.next_batch(FLUSH_BYTES, usize::MAX);
                let due = next > 0 && (count < owed || state.writes.queued_bytes >= FLUSH_BYTES);
                if !due || spans.iter().any(|sent| sent.start < span.end && span.start < sent.end) {
                    break;
                }
                let taken = TakenWrites::take(&mut state.writes, next);
                (count, batches) = (count + next, batches + 1);
                spans.push_back(span);
                flying.push_back(async move {
                    let stored = self.sender.store(file, truncate_seq, &taken.extents, None).await;
                    (taken, stored)
                });
            }
            let Some((taken, stored)) = flying.next().await else { return count };
            spans.pop_front();
            let noted = match failure.take().map_or(stored, Err) {
                Ok(stored) => {
                    let sum = sum_with(&file.state(), &taken.extents);
                    self.sender.note_stored(file, &taken.extents, sum, stored).await
                }
                Err(error) => Err(error),
            };
            if let Err(error) = noted {
                self.sender.note_lost(file, &taken.extents, error.clone()).await;
                failure = Some(error);
            }
            self.finish(file, taken, flying.is_empty());
        }
    }

    /// Lets go of writes that are flushed or lost. `last`: no others are on their way.
    fn finish(&self, file: &CachedInode, taken: TakenWrites, last: bool) {
        if file.state().writes.error.is_some() {
            file.state_mut().writes.note_lost(taken.extents.iter().map(Extent::range));
            if let Some(mapping) = file.state_mut().mapping_mut() {
                mapping.note_lost(&taken.extents);
            }
        }
        self.buffered_bytes.subtract(taken.buffered_bytes);
        taken.free();
        let mut state = file.state_mut();
        if last && state.writes.queue.is_empty() {
            (state.writes.queued, state.writes.queue) = (None, VecDeque::new());
        }
        drop(state);
        self.cache.streams.end_all(file.ino);
        self.cache.publish(file);
        file.progress.notify_waiters();
    }
}

/// The truncate sequence to write in, if the next batches need no more than to be sent to their
/// owners. The first after a commit does: it may have to learn of a truncation, and go again.
fn steady_truncate_seq(state: &mut State) -> Option<u32> {
    let is_steady = state.hold.may_write
        && state.writes.error.is_none()
        && state.inode.mapper.is_none()
        && check_may_flush(state).is_ok();
    state.writes.flushed.filter(|_| is_steady).map(|flushed| flushed.truncate_seq)
}
