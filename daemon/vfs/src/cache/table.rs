//! The table of held inodes and their names, and what the shared cache shows of them to clients.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use mayfly_base::shared_memory::Shared;
use mayfly_base::{Background, Counter, Result, USER};
use mayfly_cluster::{Layout, in_dataset};
use mayfly_protocol::layout::{IN_USE_BYTE, Placeholder, WRITER_BYTE};
use mayfly_protocol::shared_cache::{SharedCache, View};
use mayfly_protocol::{Attr, Ino, Kind, Partition};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Inode, Name, Use};
use mayfly_storage::blocks::{self, BlockSet};
use mayfly_storage::chunks::ChunkStore;
use mayfly_storage::metadata::{Batch, MetadataStore};
use rustc_hash::FxHashMap;

use super::inode::{CachedInode, Claim, State};
use super::pins::SavedPins;
use super::streams::Streams;
use crate::fronts::{Fronts, PageUse};

/// A cache generation under which no range is ever published: readers have to ask.
const UNREADABLE: u64 = u64::MAX;

pub(crate) struct Cache {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) chunks: Rc<ChunkStore>,
    pub(crate) shared: Shared<SharedCache>,
    pub(crate) fronts: Rc<Fronts>,
    pub(crate) background: Background,
    pub(crate) inodes: RefCell<FxHashMap<Ino, Rc<CachedInode>>>,
    /// A name is valid while its inode is held: every change of the name also changes the inode's
    /// links, which recalls it. A missing name is never cached.
    pub(crate) names: RefCell<FxHashMap<(Ino, u64), Ino>>,
    /// Files with writes to commit, a pin to end, or a hold to give up at the last close.
    pub(crate) busy: RefCell<BTreeSet<Ino>>,
    pub(crate) generations: Counter,
    pub(crate) streams: Streams,
}

impl Cache {
    pub(crate) fn get(&self, ino: Ino) -> Option<Rc<CachedInode>> {
        self.inodes.borrow().get(&ino).cloned()
    }

    pub(super) fn insert(&self, ino: Ino) -> Rc<CachedInode> {
        let file = Rc::new(CachedInode::new(ino, self.next_generation()));
        self.inodes.borrow_mut().insert(ino, file.clone());
        file
    }

    pub(super) fn of_partition(&self, partition: Partition) -> Vec<Rc<CachedInode>> {
        self.inodes
            .borrow()
            .values()
            .filter(|file| file.ino.partition() == partition)
            .cloned()
            .collect()
    }

    pub(crate) fn mark_busy(&self, ino: Ino) {
        if self.busy.borrow_mut().insert(ino) {
            self.background.wake();
        }
    }

    pub(crate) fn busy_inodes(&self) -> Vec<Ino> {
        self.busy.borrow().iter().copied().collect()
    }

    /// An inode's attributes with this node's own writes.
    pub(crate) fn with_own_writes(&self, inode: &Inode) -> Attr {
        match self.get(inode.attr.ino) {
            Some(file) if file.state().inode.version > inode.version => file.attr(),
            Some(file) => file.state().writes.overlay(inode.attr),
            None => inode.attr,
        }
    }

    /// What a name led to when it was last seen.
    pub(crate) fn named(&self, name: &Name) -> Option<Ino> {
        self.names.borrow().get(&name.key()).copied()
    }

    pub(super) fn add_name(&self, state: &mut State, name: &Name) {
        state.hold.names.reserve_exact(1);
        state.hold.names.push(name.clone());
        self.names.borrow_mut().insert(name.key(), state.inode.attr.ino);
        self.shared.publish_name(name.directory, &name.bytes, state.inode.attr.ino);
    }

    pub(crate) fn drop_name(&self, name: &Name) {
        self.names.borrow_mut().remove(&name.key());
        self.shared.withdraw_name(name.directory, &name.bytes);
    }

    pub(super) fn drop_names(&self, state: &mut State) {
        for name in std::mem::take(&mut state.hold.names) {
            self.shared.withdraw_name(name.directory, &name.bytes);
            if self.named(&name) == Some(state.inode.attr.ino) {
                self.names.borrow_mut().remove(&name.key());
            }
        }
    }

    /// Brings the inode's view in the shared cache in line with its state.
    pub(crate) fn publish(&self, file: &CachedInode) {
        let state = file.state();
        let permission = match state.inode.attr.kind() {
            Kind::File => libc::S_IRUSR,
            Kind::Directory => libc::S_IXUSR,
            _ => return,
        };
        let paged = self.fronts.page_use(file.ino);
        if !state.hold.fresh
            || file.is_mapper()
            || paged == PageUse::Written
            || state.writes.error.is_some()
        {
            return self.shared.withdraw(file.ino);
        }
        file.note_chance();
        let (attr, settled) = (state.attr(), !state.writes.is_queued());
        self.shared.publish(&View {
            attr,
            generation: if settled { state.blocks.generation } else { UNREADABLE },
            complete: settled && state.blocks.complete_size == Some(attr.size),
            write_behind: state.pins.is_none() && paged == PageUse::Closed,
            // Nobody else can see the shared cache.
            findable: attr.uid == USER.uid
                && attr.mode & permission != 0
                && state.inode.mapper.is_none(),
        });
    }

    /// Withdraws the file's view, so that no program opens it without asking, unless one has it
    /// open or a task or a write needs it. Returns whether it did. The caller has one `Rc`.
    pub(super) async fn withdraw_if_idle(&self, file: &Rc<CachedInode>) -> bool {
        // First, or a program could open the file just after it was found closed.
        self.shared.withdraw(file.ino);
        let is_idle = !self.is_needed(file) && !self.is_open(file).await && !self.is_needed(file);
        if !is_idle {
            self.publish(file);
        }
        is_idle
    }

    /// As [`Cache::withdraw_if_idle`], if that can be told with no wait.
    pub(super) fn withdraw_if_idle_now(&self, file: &Rc<CachedInode>) -> bool {
        self.shared.withdraw(file.ino);
        let is_idle = !self.is_needed(file) && !self.may_be_open(file);
        if !is_idle {
            self.publish(file);
        }
        is_idle
    }

    fn is_needed(&self, file: &Rc<CachedInode>) -> bool {
        Rc::strong_count(file) > 2
            || file.state().writes.is_dirty()
            || self.is_mapped_for_writing(file)
    }

    /// `Err` with the placeholder, if only the disk can tell.
    fn is_open_now(&self, file: &CachedInode) -> Result<bool, Placeholder> {
        let mut state = file.state_mut();
        // Claims first: a client takes its lock before it lets go of its claim.
        state.hold.claims.retain(|claim| (claim.lasts)());
        let is_directory = state.inode.attr.kind() == Kind::Directory;
        let placeholder =
            if is_directory { Placeholder::Directory } else { Placeholder::BackingFile };
        match state.hold.claims.is_empty() {
            true => self
                .chunks
                .files
                .is_locked_now(placeholder, file.ino, IN_USE_BYTE)
                .ok_or(placeholder),
            false => Ok(true),
        }
    }

    /// One that programs have had a chance to open during the call counts as open.
    pub(crate) async fn is_open(&self, file: &CachedInode) -> bool {
        let (files, chances) = (&self.chunks.files, file.chances.get());
        match self.is_open_now(file) {
            Ok(is_open) => is_open,
            Err(placeholder) => {
                let opened = Box::pin(files.open_placeholder(placeholder, file.ino)).await;
                file.chances.get() != chances || opened.is_locked(IN_USE_BYTE)
            }
        }
    }

    pub(crate) fn may_be_open(&self, file: &CachedInode) -> bool {
        self.is_open_now(file).unwrap_or(true)
    }

    /// Whether a program on the shim has a description that can write the backing file.
    pub(crate) async fn has_writable_description(&self, ino: Ino) -> bool {
        self.chunks.files.is_locked(Placeholder::BackingFile, ino, WRITER_BYTE).await
    }

    /// Whether a program here has the file open for writing, or has left writes to commit.
    pub(crate) async fn has_writer(&self, ino: Ino) -> bool {
        let is_claimed = || {
            let lasts = |claim: &Claim| claim.writes && (claim.lasts)();
            self.get(ino).map(|file| file.state().hold.claims.iter().any(lasts))
        };
        let Some(was_claimed) = is_claimed() else { return false };
        if was_claimed || self.has_writable_description(ino).await || is_claimed() == Some(true) {
            return true;
        }
        self.fronts.take_posted_writes();
        let Some(file) = self.get(ino) else { return false };
        file.state().writes.is_dirty() || self.is_mapped_for_writing(&file)
    }

    pub(crate) fn is_mapped_for_writing(&self, file: &CachedInode) -> bool {
        file.is_mapper() || self.chunks.files.twin(file.ino).is_some()
    }

    pub(crate) fn use_of(&self, file: &CachedInode) -> Use {
        if self.fronts.pages_of(file.ino).is_some() || file.is_pinned() {
            Use::Exposed
        } else {
            Use::Cached
        }
    }

    /// A chunk that is not known to be placed counts as a hole that is stored here. It must not be
    /// cached: it may be this node's by now, and the cached hole would erase another writer's bytes.
    pub(crate) fn owner_of(&self, state: &State, chunk: u64) -> Partition {
        match state.inode.layout.is_placed(chunk) {
            true => state.inode.chunks(self.rpc.placement()).owner(chunk),
            false => self.rpc.placement().for_file(state.inode.attr.ino, self.rpc.rank()),
        }
    }

    /// Takes in a layout, unless a later one is known. The caller publishes the file.
    pub(crate) fn learn_layout(&self, state: &mut State, heard: Layout) {
        let known = state.inode.layout;
        state.inode.layout = known.merged(heard);
        if known != Layout::Hashed && known != state.inode.layout {
            self.invalidate_blocks(state);
        }
    }

    /// Takes in an inode, and returns the version that it replaces. The caller publishes the file.
    pub(crate) fn replace_inode(&self, state: &mut State, inode: Inode) -> u64 {
        // The version does not tell which of two layouts is the later one.
        self.learn_layout(state, inode.layout);
        let inode = Inode { layout: state.inode.layout, ..inode };
        std::mem::replace(&mut state.inode, inode).version
    }

    /// Whether a chunk's bytes are in the backing file because they are stored here. Of a dataset's
    /// file that has just been taken in, that may not be known yet.
    pub(crate) fn is_stored_here(&self, state: &State, chunk: u64) -> bool {
        match state.inode.attr.ino {
            ino if in_dataset(ino) => self.chunks.datasets.is_noticed(ino, chunk),
            _ if state.inode.stub.is_some() => false,
            _ => {
                !state.inode.layout.is_placed(chunk)
                    || self.rpc.is_native(self.owner_of(state, chunk))
            }
        }
    }

    pub(crate) fn present(&self, state: &State, chunk: u64) -> BlockSet {
        if self.is_stored_here(state, chunk) {
            return BlockSet::ALL;
        }
        self.chunks.cached.present(state.inode.attr.ino, chunk).with(state.mapped_blocks(chunk))
    }

    /// The blocks of `part`, which lies within one chunk, that the backing file lacks.
    pub(crate) fn missing(&self, file: &CachedInode, part: &Range<u64>) -> BlockSet {
        let (chunk, blocks) = blocks::locate(part);
        BlockSet::of(blocks).without(self.present(&file.state(), chunk))
    }

    pub(crate) fn has_all(&self, file: &CachedInode, part: &Range<u64>) -> bool {
        self.missing(file, part).is_empty()
    }

    /// Never one that an earlier incarnation has published.
    fn next_generation(&self) -> u64 {
        u64::from(self.rpc.incarnation()) << 40 | self.generations.next()
    }

    /// Takes back all that the shared cache says of the file's ranges. The caller publishes the file.
    pub(crate) fn begin_generation(&self, state: &mut State) {
        (state.blocks.generation, state.blocks.complete_size) = (self.next_generation(), None);
    }

    /// As [`Cache::begin_generation`], after some ranges have become absent.
    pub(crate) fn note_absent_blocks(&self, state: &mut State) {
        self.begin_generation(state);
        state.blocks.complete_chunks = 0;
    }

    /// Another node has changed the data.
    pub(crate) fn invalidate_blocks(&self, state: &mut State) {
        self.chunks.cached.invalidate(state.inode.attr.ino);
        state.blocks.invalidations += 1;
        self.note_absent_blocks(state);
        self.streams.end_all(state.inode.attr.ino);
    }

    pub(crate) fn save_pins(&self, file: &CachedInode) -> Result<()> {
        let saved = file.state().pins.as_deref().map(SavedPins::of);
        self.metadata.commit(Batch::default().set(file.ino.0, 0, saved.as_ref()))
    }

    pub(crate) async fn drop_pins_if_closed(&self, file: &CachedInode) {
        let has_read_pins = || file.is_pinned() && !self.is_mapped_for_writing(file);
        if has_read_pins() && !self.is_open(file).await && has_read_pins() {
            self.drop_pins(file);
        }
    }

    pub(super) fn drop_pins_if_closed_now(&self, file: &CachedInode) {
        if file.is_pinned() && !self.is_mapped_for_writing(file) && !self.may_be_open(file) {
            self.drop_pins(file);
        }
    }

    pub(super) fn drop_pins(&self, file: &CachedInode) {
        if file.state_mut().pins.take().is_some() {
            // A record that stays is dropped after the next restart.
            _ = self.save_pins(file);
            self.publish(file);
        }
    }
}
