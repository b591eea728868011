//! The shared cache: memory that a daemon shares with every client on its node.
//!
//! It carries the doorbell, and tables that let a client read a backing file without asking. The
//! tables are a lossy copy of what the daemon knows: a miss only means "ask". The daemon trusts
//! nothing that it reads here, and a restarted daemon keeps the same shared cache.
//!
//! A client that reads without the daemon takes these steps:
//!
//! 1. take [`SharedCache::stamp`];
//! 2. find the range with [`SharedCache::view`] and [`SharedCache::has_range`], or ask the daemon for it;
//! 3. read the backing file;
//! 4. if the stamp has moved, bytes may have been evicted meanwhile: read again.
//!
//! A file that [`SharedCache::find`] gives may be opened without asking: open its backing file,
//! lock it, and find it again. The daemon withdraws a view before it looks for locks, so one of the
//! two notices.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::{
    AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst, fence,
};

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::block_sums::BlockSums;
use crate::busy_files::BusyFiles;
use crate::limits::{
    BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNK_BYTES, NODES_MAX, PATH_BYTES_MAX, SESSIONS_MAX,
};
use crate::missing_names::MissingNames;
use crate::seqlock::Seqlock;
use crate::spread::spread;
use crate::{Attr, Ino, Kind, Partition};

const BUCKETS: usize = 1 << 10;
const VIEWS: usize = 1 << 15;
const DENTRIES: usize = 1 << 16;
const BLOCK_MASKS: usize = 1 << 16;
const WHOLE_SETS: usize = 1 << 18;
const WHOLE_WAYS: usize = 4;

/// The number of buffers through which large reads of remote chunks stream.
pub const STREAM_BUFFERS: usize = 64;
/// The size of a stream buffer.
pub const STREAM_BUFFER_BYTES: usize = CHUNK_BYTES as usize;

/// One bit for each block of a chunk.
pub type BlockMask = [u64; BLOCKS_PER_CHUNK / 64];

/// What a client may assume of a file or directory while the daemon publishes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// The attributes, with this node's own writes.
    pub attr: Attr,
    /// Names the set of present ranges; never zero, and never used twice.
    pub generation: u64,
    /// Every byte is present and the backing file has the file's size: a plain `read` is right.
    pub complete: bool,
    /// A write may return once it is posted. Otherwise it must be followed by `Request::Settle`.
    pub write_behind: bool,
    /// [`SharedCache::find`] may give this file, or pass through this directory.
    pub findable: bool,
}

/// A path that does not change while clients read it.
#[repr(C)]
pub struct SharedPath {
    length: AtomicU32,
    bytes: [AtomicU8; PATH_BYTES_MAX + 1],
}

impl SharedPath {
    pub fn set(&self, path: &[u8]) {
        for (byte, value) in self.bytes.iter().zip(path) {
            byte.store(*value, Relaxed);
        }
        self.length.store(path.len().min(PATH_BYTES_MAX) as u32, SeqCst);
    }

    /// Copies the path into `buffer`, or returns `None` if it does not fit.
    pub fn get<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let path = buffer.get_mut(..self.length.load(SeqCst) as usize)?;
        for (value, byte) in path.iter_mut().zip(&self.bytes) {
            *value = byte.load(Relaxed);
        }
        Some(path)
    }
}

/// The state of the files whose ids hash alike.
#[repr(C, align(32))]
struct Bucket {
    stamp: AtomicU64,
    posted: AtomicU64,
    taken: AtomicU64,
}

/// What clients did without the daemon, for its reports. Clients add to it now and then.
#[repr(C, align(64))]
pub struct ClientTotals {
    pub native_read_bytes: AtomicU64,
    pub native_opens: AtomicU64,
    /// The part of those two that falls on files from a source.
    pub source_read_bytes: AtomicU64,
    pub source_opens: AtomicU64,
    /// Time spent waiting for the daemon.
    pub waited_ns: AtomicU64,
}

/// How clients get the daemon's attention.
#[repr(C, align(64))]
pub struct Doorbell {
    /// A futex word: 1 while the daemon needs a `FUTEX_WAKE` to notice new work.
    pub asleep: AtomicU32,
    /// Moves whenever the daemon answers the doorbell. A client that has rung every second for
    /// [`SharedCache::deadline_ms`] without seeing it move gives up with `EIO`.
    pub pulse: AtomicU32,
    /// Orders the posted writes of all sessions.
    pub write_sequence: AtomicU64,
    summary: AtomicU64,
    sessions: [AtomicU64; SESSIONS_MAX / 64],
}

impl Doorbell {
    /// Flags a session. If this returns true, the caller must `FUTEX_WAKE` [`Doorbell::asleep`].
    #[must_use]
    pub fn ring(&self, session_index: usize) -> bool {
        let word = session_index / 64 % self.sessions.len();
        self.sessions[word].fetch_or(1 << (session_index % 64), SeqCst);
        self.summary.fetch_or(1 << word, SeqCst);
        self.asleep.load(SeqCst) != 0 && self.asleep.swap(0, SeqCst) != 0
    }

    pub fn is_ringing(&self) -> bool {
        self.summary.load(SeqCst) != 0
    }

    /// Clears the flags, and visits the sessions that had one.
    pub fn answer(&self, mut visit: impl FnMut(usize)) {
        for word in set_bits(self.summary.swap(0, SeqCst)) {
            set_bits(self.sessions[word].swap(0, SeqCst)).for_each(|bit| visit(word * 64 + bit));
        }
    }
}

/// The positions of the ones in `word`.
pub fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let bit = word.trailing_zeros() as usize;
        word &= word.wrapping_sub(1);
        (bit < 64).then_some(bit)
    })
}

/// The layout of the shared cache file. All zeros is a valid, empty shared cache.
#[repr(C)]
pub struct SharedCache {
    /// [`VERSION`](crate::VERSION), once the shared cache is ready.
    pub version: AtomicU32,
    /// Not zero once the instance is gone for good: calls fail at once.
    pub closed: AtomicU32,
    /// The minor device number of the FUSE mount at the mount's path, or zero while there is none.
    pub fuse_minor: AtomicU32,
    pub deadline_ms: AtomicU32,
    /// Not zero once `whole_files` has a row. Even a look at the table takes memory for its pages.
    has_whole_files: AtomicU32,
    pub doorbell: Doorbell,
    pub totals: ClientTotals,
    pub busy_files: BusyFiles,
    /// They take turns, so that none is read while it changes.
    backing_dirs: [SharedPath; 2],
    backing_dir_moves: AtomicU32,
    /// With several devices, the last names of the node's directory on the first and on each other.
    /// All have a backing directory, and the one that clients use has links to the files there.
    pub device_names: [SharedPath; 2],
    pub block_sums: BlockSums,
    pub missing_names: MissingNames,
    leases_ms: [AtomicU64; NODES_MAX],
    buckets: [Bucket; BUCKETS],
    views: [Seqlock<{ Attr::WORDS + 2 }>; VIEWS],
    dentries: [Seqlock<3>; DENTRIES],
    block_masks: [Seqlock<6>; BLOCK_MASKS],
    whole_files: [[Seqlock<{ Attr::WORDS + 2 }>; WHOLE_WAYS]; WHOLE_SETS],
    stream_buffers: StreamBuffers,
}

#[repr(C, align(4096))]
struct StreamBuffers {
    bytes: UnsafeCell<[u8; STREAM_BUFFERS * STREAM_BUFFER_BYTES]>,
}

// SAFETY: the bytes are only reached through raw pointers, whose users follow the protocol.
unsafe impl Sync for StreamBuffers {}

/// Its first word is never zero, which marks an empty row.
fn row_key(hash: u128) -> [u64; 2] {
    [hash as u64 | 1, (hash >> 64) as u64]
}

/// What clients use.
impl SharedCache {
    pub fn backing_dir(&self) -> &SharedPath {
        &self.backing_dirs[self.backing_dir_moves.load(SeqCst) as usize % 2]
    }

    /// A number that moves before any byte is taken out of the file's backing file.
    pub fn stamp(&self, ino: Ino) -> u64 {
        // Or a processor could make this load before those of the bytes that it vouches for.
        fence(Acquire);
        self.bucket(ino).stamp.load(SeqCst)
    }

    /// The file as this node sees it, if that is known without asking the daemon.
    ///
    /// `now_ms` is `CLOCK_MONOTONIC_COARSE`.
    pub fn view(&self, ino: Ino, now_ms: u64) -> Option<View> {
        let view = self.current(ino, |owner| self.has_lease(owner, now_ms))?;
        (view.attr.kind() == Kind::File).then_some(view)
    }

    pub fn has_lease(&self, owner: Partition, now_ms: u64) -> bool {
        self.leases_ms.get(owner.index()).is_some_and(|lease| now_ms < lease.load(SeqCst))
    }

    /// The readable file or unchanging directory at a relative path, if this node holds every name on the way.
    pub fn find(
        &self,
        start: Ino,
        path: &[u8],
        has_lease: impl Fn(Partition) -> bool,
    ) -> Option<View> {
        let findable = |ino| self.current(ino, &has_lease).filter(|view| view.findable);
        let mut view = findable(start)?;
        for name in path.split(|byte| *byte == b'/') {
            if view.attr.kind() != Kind::Directory {
                return None;
            } else if name != b"." {
                let directory = view.attr.ino;
                let ino = self.named(directory, name)?;
                // Only a name that outlasts the look at its lease is covered by that lease.
                view = findable(ino).filter(|_| self.named(directory, name) == Some(ino))?;
            }
        }
        match view.attr.kind() {
            Kind::File => Some(view),
            // The times of any other lie with the nodes that have its entries.
            Kind::Directory if view.attr.immutable => Some(view),
            _ => None,
        }
    }

    /// Whether a write that has just been posted may return without `Request::Settle`.
    pub fn may_write_behind(&self, ino: Ino) -> bool {
        self.published(ino).is_some_and(|view| view.write_behind)
    }

    /// Whether the backing file holds `length` bytes from `offset`, which lie within the view's
    /// size.
    pub fn has_range(&self, view: &View, offset: u64, length: u64) -> bool {
        let end = offset.saturating_add(length);
        let mut block = offset / BLOCK_BYTES;
        while !view.complete && block * BLOCK_BYTES < end {
            let chunk = block / BLOCKS_PER_CHUNK as u64;
            let Some([generation, row_chunk, mask @ ..]) =
                self.block_mask(view.generation, chunk).read()
            else {
                return false;
            };
            let stop = end.div_ceil(BLOCK_BYTES).min((chunk + 1) * BLOCKS_PER_CHUNK as u64);
            let present =
                |block: u64| mask[block as usize % BLOCKS_PER_CHUNK / 64] >> (block % 64) & 1 != 0;
            if (generation, row_chunk) != (view.generation, chunk) || !(block..stop).all(present) {
                return false;
            }
            block = stop;
        }
        true
    }

    /// The immutable file at `path`, if this node may have a `Placeholder::WholeFile` for it.
    ///
    /// `path` is relative to the mount, with single slashes and no `.` or `..`.
    pub fn whole_file(&self, path: &[u8]) -> Option<Attr> {
        if self.has_whole_files.load(Relaxed) == 0 {
            return None;
        }
        let (key, set) = self.whole_set(path);
        let [low, high, attr @ ..] = set.iter().find(|row| row.key() == key[0])?.read()?;
        ([low, high] == key).then(|| Attr::from_words(attr))
    }

    /// The first byte of the stream buffers, which follow each other.
    pub fn stream_buffers(&self) -> *mut u8 {
        self.stream_buffers.bytes.get().cast()
    }

    pub(crate) fn count_posted(&self, ino: Ino) {
        self.bucket(ino).posted.fetch_add(1, SeqCst);
    }

    fn current(&self, ino: Ino, has_lease: impl Fn(Partition) -> bool) -> Option<View> {
        let bucket = self.bucket(ino);
        let settled = bucket.posted.load(SeqCst) == bucket.taken.load(SeqCst);
        let view = self.published(ino).filter(|view| settled || view.attr.kind() != Kind::File)?;
        (view.attr.immutable || has_lease(ino.partition())).then_some(view)
    }

    fn named(&self, directory: Ino, name: &[u8]) -> Option<Ino> {
        let (key, row) = self.dentry(directory, name);
        let [low, high, ino] = row.read()?;
        ([low, high] == key).then_some(Ino(ino))
    }

    fn dentry(&self, directory: Ino, name: &[u8]) -> ([u64; 2], &Seqlock<3>) {
        let key = row_key(xxh3_128_with_seed(name, directory.0));
        (key, &self.dentries[key[1] as usize % DENTRIES])
    }

    fn published(&self, ino: Ino) -> Option<View> {
        let [attr @ .., generation, flags] = self.views[spread(ino.0, VIEWS)].read()?;
        let attr = Attr::from_words(attr);
        (attr.ino == ino).then_some(View {
            attr,
            generation,
            complete: flags & 1 != 0,
            write_behind: flags & 2 != 0,
            findable: flags & 4 != 0,
        })
    }

    fn bucket(&self, ino: Ino) -> &Bucket {
        &self.buckets[spread(ino.0, BUCKETS)]
    }

    fn block_mask(&self, generation: u64, chunk: u64) -> &Seqlock<6> {
        &self.block_masks[(spread(generation, BLOCK_MASKS) + chunk as usize) % BLOCK_MASKS]
    }

    fn whole_set(&self, path: &[u8]) -> ([u64; 2], &[Seqlock<{ Attr::WORDS + 2 }>; WHOLE_WAYS]) {
        let key = row_key(xxh3_128(path));
        (key, &self.whole_files[key[1] as usize % WHOLE_SETS])
    }
}

/// What only the daemon uses.
impl SharedCache {
    pub fn set_backing_dir(&self, path: &[u8]) {
        let moves = self.backing_dir_moves.load(SeqCst).wrapping_add(1);
        self.backing_dirs[moves as usize % 2].set(path);
        self.backing_dir_moves.store(moves, SeqCst);
    }

    pub fn publish(&self, view: &View) {
        let mut words = [0; Attr::WORDS + 2];
        words[..Attr::WORDS].copy_from_slice(&view.attr.to_words());
        words[Attr::WORDS] = view.generation;
        words[Attr::WORDS + 1] = u64::from(view.complete)
            | u64::from(view.write_behind) << 1
            | u64::from(view.findable) << 2;
        self.views[spread(view.attr.ino.0, VIEWS)].write(words);
    }

    pub fn is_published(&self, ino: Ino) -> bool {
        self.views[spread(ino.0, VIEWS)].key() == ino.0
    }

    pub fn withdraw(&self, ino: Ino) {
        if self.is_published(ino) {
            self.views[spread(ino.0, VIEWS)].write([0; _]);
        }
    }

    pub fn publish_name(&self, directory: Ino, name: &[u8], ino: Ino) {
        let ([low, high], row) = self.dentry(directory, name);
        if row.read() != Some([low, high, ino.0]) {
            row.write([low, high, ino.0]);
        }
    }

    pub fn withdraw_name(&self, directory: Ino, name: &[u8]) {
        let (key, row) = self.dentry(directory, name);
        if row.key() == key[0] {
            row.write([0; _]);
        }
    }

    /// Withdraws every view and name, and voids every read in flight, as a restarted daemon must.
    pub fn withdraw_all(&self) {
        self.views.iter().filter(|row| row.key() != 0).for_each(|row| row.write([0; _]));
        self.dentries.iter().filter(|row| row.key() != 0).for_each(|row| row.write([0; _]));
        for bucket in &self.buckets {
            bucket.stamp.fetch_add(1, SeqCst);
        }
    }

    pub fn publish_block_mask(&self, generation: u64, chunk: u64, present: BlockMask) {
        let [a, b, c, d] = present;
        self.block_mask(generation, chunk).write([generation, chunk, a, b, c, d]);
    }

    pub fn publish_whole_file(&self, path: &[u8], attr: &Attr) {
        self.has_whole_files.store(1, Relaxed);
        let (key, set) = self.whole_set(path);
        let free = set.iter().find(|row| row.key() == key[0] || row.key() == 0);
        let mut words = [0; Attr::WORDS + 2];
        words[..2].copy_from_slice(&key);
        words[2..].copy_from_slice(&attr.to_words());
        free.unwrap_or(&set[(key[0] >> 1) as usize % WHOLE_WAYS]).write(words);
    }

    /// Call after withdrawing a range and before taking its bytes out of the backing file.
    pub fn advance_stamp(&self, ino: Ino) {
        self.bucket(ino).stamp.fetch_add(1, SeqCst);
    }

    /// Lets clients use the views of `owner`'s files until `until_ms`.
    pub fn set_lease(&self, owner: Partition, until_ms: u64) {
        self.leases_ms[owner.index()].store(until_ms, SeqCst);
    }

    /// Runs `take`, which takes every posted write, and lets clients trust the file's view again.
    pub fn catch_up(&self, ino: Ino, take: impl FnOnce()) {
        let bucket = self.bucket(ino);
        let posted = bucket.posted.load(SeqCst);
        take();
        bucket.taken.store(posted, SeqCst);
    }
}
