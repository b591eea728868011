//! Letting go of inodes and of cached blocks, by a second-chance clock or because the chunk store says so.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::task;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Ino, Kind, Partition};
use mayfly_server::api::{Release, Use};
use mayfly_storage::chunks::ChunkClient;
use rustc_hash::{FxHashMap, FxHashSet};

use super::inode::CachedInode;
use super::table::Cache;

/// A held inode costs about a kilobyte, here and at its owner; they get a quarter of the memory.
const MEMORY_BYTES_PER_INODE: u64 = 4096;
/// So many inodes make way at a time.
const RELEASE_BATCH: usize = 256;
/// Owners hear of ended holds this many at a time, to spare messages.
const HOLDS_PER_REPORT: usize = 64;
/// So that releases keep up when each turn of the calls makes many files.
const TURNS_MAX: usize = 1024;
const CHUNKS_PER_EVICTION: usize = 16;
/// A program often goes on to change the attributes or the name of what it has just made.
const LATEST_SPARED: usize = 16;

pub(crate) struct Evictor {
    cache: Rc<Cache>,
    inodes_max: usize,
    /// The inodes, in the order in which they face eviction.
    clock: RefCell<VecDeque<Ino>>,
    /// The files that were made here since the last background round, oldest first.
    created: RefCell<Vec<Ino>>,
    /// Holds that have ended, with their tickets, and whose owners have yet to be told.
    ended: RefCell<Vec<(Ino, u64)>>,
    is_releasing: Cell<bool>,
    is_making_way: Cell<bool>,
    /// The latest ticket of each owner under which an inode has been forgotten.
    forgotten_tickets: RefCell<FxHashMap<Partition, u64>>,
}

impl Evictor {
    pub(crate) fn new(cache: &Rc<Cache>, memory_bytes: u64) -> Rc<Evictor> {
        let (inodes_max, (clock, created, ended, is_releasing, is_making_way, forgotten_tickets)) =
            ((memory_bytes / MEMORY_BYTES_PER_INODE) as usize, Default::default());
        let this = Rc::new(Evictor {
            cache: cache.clone(),
            inodes_max,
            clock,
            created,
            ended,
            is_releasing,
            is_making_way,
            forgotten_tickets,
        });
        cache.chunks.attach(Rc::<Evictor>::downgrade(&this));
        this
    }

    /// Adds an inode to the cache, for which others may have to go.
    pub(super) fn admit(self: &Rc<Self>, ino: Ino) -> Rc<CachedInode> {
        let count = self.cache.inodes.borrow().len();
        if self.clock.borrow().len() > 2 * count + RELEASE_BATCH {
            let mut seen = FxHashSet::default();
            self.clock
                .borrow_mut()
                .retain(|ino| self.cache.inodes.borrow().contains_key(ino) && seen.insert(*ino));
        }
        if count >= self.inodes_max && !self.is_making_way.replace(true) {
            let this = self.clone();
            task::start(async move {
                this.release_some().await;
                this.is_making_way.set(false);
            });
        }
        self.clock.borrow_mut().push_back(ino);
        self.cache.insert(ino)
    }

    async fn release_some(&self) {
        let mut released = 0;
        for _ in 0..4 * RELEASE_BATCH {
            let Some(ino) = self.clock.borrow_mut().pop_front() else { break };
            let Some(file) = self.cache.get(ino) else { continue };
            if std::mem::take(&mut file.state_mut().hold.used)
                || !self.cache.withdraw_if_idle(&file).await
            {
                self.clock.borrow_mut().push_back(ino);
                continue;
            }
            self.release(&file);
            released += 1;
            if released == RELEASE_BATCH {
                break;
            }
        }
        self.tell_owners();
    }

    pub(crate) fn note_opened(&self, file: &CachedInode, created: bool) {
        file.state_mut().hold.just_created = created;
        if created {
            self.cache.mark_busy(file.ino);
            self.created.borrow_mut().push(file.ino);
        }
    }

    /// Whether the hold should end with the last close. A node seldom comes back to a small file
    /// that it has made, and holding it would cost whoever renames or removes it a recall.
    pub(crate) fn is_unwanted(&self, file: &CachedInode) -> bool {
        let state = file.state();
        let done_with = state.hold.just_created
            && state.attr().size <= CHUNK_BYTES
            && state.writes.error.is_none()
            && self.cache.use_of(file) == Use::Cached;
        state.hold.unlinked || state.hold.forgotten || done_with
    }

    /// Releases one file that was made here, if it is closed. Returns false if there is none to look at.
    pub(crate) fn release_one_created(&self) -> bool {
        let Some(place) = self.created.borrow().len().checked_sub(LATEST_SPARED + 1) else {
            return false;
        };
        let ino = self.created.borrow_mut().remove(place);
        if let Some(file) = self.cache.get(ino)
            && self.is_unwanted(&file)
            && self.cache.withdraw_if_idle_now(&file)
        {
            self.release(&file);
            self.cache.busy.borrow_mut().remove(&ino);
        }
        true
    }

    /// Releases those of the files that are unwanted and closed. It takes turns with calls, since a
    /// peer that waits out a batch would stand idle.
    pub(crate) fn release_closed(self: &Rc<Self>, files: Vec<Ino>) {
        self.created.take();
        // The files are offered again in the next round.
        if self.is_releasing.replace(true) {
            return;
        }
        let this = self.clone();
        task::start(async move {
            for turn in files.chunks(files.len() / TURNS_MAX + 1) {
                for ino in turn {
                    this.release_if_closed(*ino).await;
                }
                tokio::task::yield_now().await;
            }
            this.tell_owners();
            this.is_releasing.set(false);
        });
    }

    /// Its owner hears by the next background round.
    async fn release_if_closed(&self, ino: Ino) {
        if let Some(file) = self.cache.get(ino)
            && self.is_unwanted(&file)
            && self.cache.withdraw_if_idle(&file).await
        {
            self.release(&file);
        }
    }

    /// Forgets an inode that is not in use, and notes what its owner has to be told.
    fn release(&self, file: &CachedInode) {
        self.forget(file);
        let state = file.state();
        if !state.inode.attr.immutable {
            self.cache.fronts.abandon_pages(file.ino);
            self.ended
                .borrow_mut()
                .push((file.ino, state.hold.ticket.max(state.hold.recalled_ticket)));
        }
        if self.ended.borrow().len() >= HOLDS_PER_REPORT {
            self.tell_owners();
        }
    }

    fn tell_owners(&self) {
        let mut by_owner = BTreeMap::<Partition, Vec<_>>::new();
        for (ino, ticket) in self.ended.take() {
            by_owner.entry(ino.partition()).or_default().push((ino, ticket));
        }
        for (owner, tickets) in by_owner {
            let rpc = self.cache.rpc.clone();
            tokio::task::spawn_local(async move { _ = rpc.call(owner, Release(tickets)).await });
        }
    }

    /// Whether a later hold may have begun and ended while the reply with this ticket was on its way.
    pub(super) fn may_have_ended(&self, ino: Ino, ticket: u64) -> bool {
        self.forgotten_tickets.borrow().get(&ino.partition()).is_some_and(|latest| ticket < *latest)
    }

    /// Forgets an inode that is not in use, and frees what is cached of it.
    pub(super) fn forget(&self, file: &CachedInode) {
        let (cache, ino) = (&self.cache, file.ino);
        let ticket = file.state().hold.ticket.max(file.state().hold.recalled_ticket);
        self.forgotten_tickets
            .borrow_mut()
            .entry(ino.partition())
            .and_modify(|it| *it = ticket.max(*it))
            .or_insert(ticket);
        cache.drop_pins(file);
        if file.state().writes.error.is_some() {
            cache.forget_failure(ino);
        }
        cache.inodes.borrow_mut().remove(&ino);
        cache.shared.withdraw(ino);
        cache.streams.end_all(ino);
        cache.drop_names(&mut file.state_mut());
        let (attr, unlinked) = (file.state().inode.attr, file.state().hold.unlinked);
        let remove = |placeholder| cache.chunks.files.remove_placeholder(placeholder, ino);
        match attr.kind() {
            // A directory that lives may be somebody's working directory, which takes no lock.
            Kind::Directory if !unlinked => return,
            Kind::Directory => remove(Placeholder::Directory),
            Kind::Special if unlinked => remove(Placeholder::Special),
            Kind::File if attr.mode & 0o111 != 0 => remove(Placeholder::Executable),
            _ => {}
        }
        if cache.chunks.cached.has_any(ino) {
            self.withdraw_blocks(file);
        }
        cache.chunks.cached.release(ino);
    }

    /// Comes before bytes leave a backing file. A client that is reading them finds the stamp moved.
    fn withdraw_blocks(&self, file: &CachedInode) {
        self.cache.note_absent_blocks(&mut file.state_mut());
        self.cache.shared.withdraw(file.ino);
        self.cache.shared.advance_stamp(file.ino);
    }
}

impl ChunkClient for Evictor {
    fn storing(&self, ino: Ino, range: &Range<u64>) {
        self.cache.shared.block_sums.withdraw(ino, range);
        let Some(file) = self.cache.get(ino) else { return };
        // A plain `read` would run past the size, through holes where other bytes are yet to come.
        if file.state_mut().blocks.complete_size.take_if(|size| range.end > *size).is_some() {
            self.cache.publish(&file);
            self.cache.shared.advance_stamp(ino);
        }
    }

    fn truncating(&self, ino: Ino, size: u64) {
        let Some(file) = self.cache.get(ino) else { return };
        let mut state = file.state_mut();
        state.inode.attr.size = state.inode.attr.size.min(size);
        state.blocks.truncations += 1;
        state.hold.truncated_ticket = Some(state.hold.recalled_ticket);
        self.cache.invalidate_blocks(&mut state);
        if let Some(mapping) = state.mapping_mut() {
            mapping.truncate(size);
        }
        drop(state);
        self.cache.publish(&file);
        self.cache.shared.advance_stamp(ino);
    }

    fn deleted(&self, ino: Ino) {
        let Some(file) = self.cache.get(ino) else { return };
        let mut state = file.state_mut();
        (state.hold.fresh, state.hold.may_write, state.hold.unlinked) = (false, false, true);
        self.cache.drop_names(&mut state);
        self.cache.shared.withdraw(ino);
        self.cache.mark_busy(ino);
    }

    fn holds(&self, ino: Ino) -> bool {
        self.cache.get(ino).is_some()
    }

    fn is_mapper(&self, ino: Ino) -> bool {
        self.cache.get(ino).is_some_and(|file| file.is_mapper())
    }

    fn showing(&self, ino: Ino, range: Range<u64>) {
        if let Some(file) = self.cache.get(ino)
            && let Some(mapping) = file.state_mut().mapping_mut()
        {
            mapping.forget_hashes(range);
        }
    }

    fn evict_cached(&self, drive: Option<usize>) -> bool {
        let cached = &self.cache.chunks.cached;
        cached.sweep(drive, |ino| {
            let Some(file) =
                self.cache.get(ino).filter(|file| !std::mem::take(&mut file.state_mut().hold.used))
            else {
                return false;
            };
            self.cache.drop_pins_if_closed_now(&file);
            let victims =
                cached.chunks(ino, CHUNKS_PER_EVICTION, |chunk| !file.state().is_pinned_in(*chunk));
            let any = !victims.is_empty();
            if any {
                self.withdraw_blocks(&file);
                cached.evict(ino, victims);
            }
            any
        })
    }

    fn release_chunk(&self, ino: Ino, chunk: u64, whole: bool) -> bool {
        let Some(file) = self.cache.get(ino) else { return true };
        self.cache.drop_pins_if_closed_now(&file);
        if file.state().is_pinned_in(chunk) || (whole && !self.cache.withdraw_if_idle_now(&file)) {
            return false;
        }
        self.cache.chunks.cached.forget(ino, chunk..chunk + 1);
        self.withdraw_blocks(&file);
        true
    }
}
