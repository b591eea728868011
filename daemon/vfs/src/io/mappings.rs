//! Mappings: pinning their ranges, and choosing how their changes are found.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, KeyedLock, Result, ensure};
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::message::PinUse;
use mayfly_protocol::shared_cache::STREAM_BUFFERS;
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_rpc::{Router, expelled};
use mayfly_storage::blocks::{self, BlockSet};
use mayfly_storage::chunks::ChunkStore;
use tokio::time::Instant;

use super::flusher::Flusher;
use super::mapper::Mapper;
use super::placer::Placer;
use super::refresher::Refresher;
use super::sender::check_writable;
use super::twins::TwinScanner;
use super::verifier::Verifier;
use crate::buffers::Buffers;
use crate::cache::{Cache, CachedInode, CheckMapping, Holds};

/// Half of the stream buffers, which keeps as many owners busy as one link can take.
const FETCHES_IN_FLIGHT: usize = STREAM_BUFFERS / 2;
/// Mappings are also scanned unasked, at about this rate: a small one a few times a second.
const SCANNED_BYTES_PER_SECOND: u64 = 16 << 20;

/// How long changes to so many mapped bytes may wait for a commit before they are looked for.
pub fn scan_interval(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SCANNED_BYTES_PER_SECOND as f64)
}

pub struct Mappings {
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) flusher: Rc<Flusher>,
    pub(crate) refresher: Rc<Refresher>,
    pub(crate) mapper: Rc<Mapper>,
    pub(crate) placer: Rc<Placer>,
    pub(crate) twins: Rc<TwinScanner>,
    pub(crate) verifier: Rc<Verifier>,
    pub(crate) buffers: Rc<Buffers>,
    /// Held while a file's writable mapping begins, is scanned or ends.
    pub(crate) locks: KeyedLock<Ino>,
}

impl Mappings {
    pub(crate) fn serve(self, router: &Router) -> Rc<Mappings> {
        let this = Rc::new(self);
        router.add(&this, async |this, CheckMapping(ino), _| {
            let file = this.holds.current(ino).await?;
            let goes_on = this.check_mapper(&file).await?;
            this.flusher.commit(&file).await.map(|()| goes_on)
        });
        this
    }

    /// If so, the file's backing file changes at any moment.
    pub fn is_writable(&self, ino: Ino) -> bool {
        self.chunks.files.is_mapped_for_writing(ino)
    }

    /// Keeps a range of the backing file present and current; see `Request::Pin`.
    pub async fn pin(&self, ino: Ino, offset: u64, length: u64, usage: PinUse) -> Result<()> {
        let file = self.holds.current(ino).await?;
        ensure(file.attr().kind() == Kind::File, Errno::ENODEV)?;
        ensure(!self.chunks.files.is_uncut(ino), Errno::EIO)?;
        let end = offset.saturating_add(length).min(FILE_BYTES_MAX).next_multiple_of(BLOCK_BYTES);
        let range = offset.min(end) / BLOCK_BYTES * BLOCK_BYTES..end;
        let (before, after) = {
            let mut state = file.state_mut();
            let pins = state.pins.get_or_insert_default();
            let before = pins.ranges.clone();
            pins.ranges.add(range.clone());
            pins.filled.take_if(|_| pins.ranges != before);
            (before, pins.ranges.clone())
        };
        self.cache.mark_busy(ino);
        // From here on writers wait for their bytes to show; these are the ones that did not.
        self.cache.publish(&file);
        self.cache.fronts.take_posted_writes();
        let pinned = async {
            self.flusher.flush(&file).await?;
            file.state().check_not_lost(&range)?;
            if usage != PinUse::Read {
                self.placer.place_mapping(&file, range.end).await?;
            }
            for part in before.outside(range.clone()) {
                self.verifier.prepare_mapping(&file, part).await?;
            }
            self.buffers
                .with_space(async || self.refresher.fill_pins(&file, FETCHES_IN_FLIGHT).await)
                .await?;
            if usage != PinUse::Read {
                self.begin_writable(&file, range, usage).await?;
            }
            if before != after {
                self.cache.save_pins(&file)?;
            }
            self.cache.metadata.journal().catch_up().await
        };
        pinned.await.inspect_err(|_| {
            // What a twin has come to cover must stay in the backing file.
            if self.chunks.files.twin(ino).is_none()
                && let Some(pins) =
                    file.state_mut().pins.as_mut().filter(|pins| pins.ranges == after)
            {
                pins.ranges = before.clone();
            }
        })
    }

    /// Only the mapper follows the backing file's length, so an exposed descriptor gets `EBUSY` on
    /// any other node.
    async fn begin_writable(
        &self,
        file: &Rc<CachedInode>,
        range: Range<u64>,
        usage: PinUse,
    ) -> Result<()> {
        check_writable(&file.attr())?;
        let _lock = self.locks.lock(file.ino).await;
        if file.state().mapping().is_some_and(|mapping| mapping.ranges.covers(&range)) {
            return Ok(());
        }
        let (twin, tenure) = (self.chunks.files.twin(file.ino), self.cache.rpc.roster().tenure());
        if twin.is_none() && (file.is_mapper() || self.mapper.try_become(file.ino).await?) {
            self.flusher.commit(file).await?;
            self.refresher.refresh_pins(file).await?;
            self.allocate(file, &range).await;
            self.refresher.refresh_pins(file).await?;
            // What the device is still writing would pass for the mapping's doing.
            while self.chunks.files.is_changing(file.ino) {
                drop(self.refresher.blocks.hold_still(file).await);
                self.refresher.refresh_pins(file).await?;
            }
            if self.cache.rpc.roster().tenure() != tenure {
                return Err(expelled());
            }
            self.mapper.watch(file, range).await
        } else if usage == PinUse::Expose {
            Err(Error::new(
                Errno::EBUSY,
                "another node has mapped the file for writing, or writes it without the shim",
            ))
        } else if twin.is_some_and(|twin| twin.ranges().covers(&range)) {
            Ok(())
        } else {
            self.allocate(file, &range).await;
            self.twins.watch(file, range).await
        }
    }

    /// Backs a range with disk blocks. One that cannot fit, as key-value stores map them, is left sparse.
    async fn allocate(&self, file: &CachedInode, range: &Range<u64>) {
        let range = range.start..range.end.min(file.state().flushed_size());
        if range.is_empty()
            || range.end - range.start > self.chunks.space.pool_free_bytes_for(file.ino).await / 2
        {
            return;
        }
        for (chunk, blocks) in
            blocks::split(range.clone(), CHUNK_BYTES).map(|it| blocks::locate(&it))
        {
            if !self.cache.is_stored_here(&file.state(), chunk)
                && self.chunks.cached.reserve(file.ino, chunk, BlockSet::of(blocks)).await.is_err()
            {
                return;
            }
        }
        _ = self.chunks.mapped.allocate(file.ino, range).await;
    }

    /// Queues every change that mappings here have made.
    pub(super) async fn scan(&self, file: &Rc<CachedInode>) -> Result<()> {
        if !self.cache.is_mapped_for_writing(file) {
            return Ok(());
        }
        let _lock = self.locks.lock(file.ino).await;
        if file.is_mapper() {
            Box::pin(self.mapper.scan(file)).await
        } else {
            Box::pin(self.twins.scan(file)).await
        }
    }

    /// Notices that a program without the shim has extended or truncated the backing file.
    pub(super) async fn follow_length(&self, file: &Rc<CachedInode>) -> Result<()> {
        if !file.is_mapper() {
            return Ok(());
        }
        let _lock = self.locks.lock(file.ino).await;
        Box::pin(self.mapper.follow_length(file)).await
    }

    /// Resigns as the mapper if the last writer has gone. Returns whether the mapping goes on.
    async fn check_mapper(&self, file: &Rc<CachedInode>) -> Result<bool> {
        if !file.is_mapper() && file.state().inode.mapper != Some(self.cache.rpc.rank()) {
            return Ok(false);
        }
        let _lock = self.locks.lock(file.ino).await;
        if file.is_mapper() && self.cache.has_writable_description(file.ino).await {
            return self.mapper.follow_length(file).await.map(|()| true);
        }
        self.mapper.scan(file).await?;
        self.flusher.commit(file).await?;
        self.mapper.resign(file).await.map(|()| false)
    }

    /// Ends what nobody uses any more, scans the rest when that is due, and refreshes pins whose
    /// committer did not see to it.
    pub(crate) async fn tend(&self, file: &Rc<CachedInode>) -> Result<()> {
        self.check_mapper(file).await?;
        let has_twin = || self.chunks.files.twin(file.ino).is_some();
        if has_twin() {
            self.chunks.mapped.recount_twin(file.ino)?;
            let _lock = self.locks.lock(file.ino).await;
            if has_twin() && !self.cache.has_writable_description(file.ino).await {
                self.twins.end(file).await?;
            }
        }
        if self.cache.is_mapped_for_writing(file) && take_due_scan(file) {
            self.scan(file).await?;
        }
        if Rc::strong_count(file) <= 2 {
            self.cache.drop_pins_if_closed(file).await;
        }
        if file.state().hold.fresh { Ok(()) } else { self.refresher.refresh_pins(file).await }
    }
}

fn take_due_scan(file: &CachedInode) -> bool {
    let mut state = file.state_mut();
    let size = state.flushed_size();
    let Some(pins) = &mut state.pins else { return false };
    let bytes = pins.ranges.within(0..size).iter().map(|part| part.end - part.start).sum();
    let waited = pins.scanned.get_or_insert_with(Instant::now).elapsed();
    pins.scanned.take_if(|_| waited >= scan_interval(bytes)).is_some()
}
