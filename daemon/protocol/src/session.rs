//! A session: the memory that one client process shares with its daemon.
//!
//! *Slots* carry calls. *Posted writes* carry data: the bytes stay in the session's arena until
//! their owners have them, so neither a killed writer nor a killed daemon loses a write that
//! returned, and a process never has more dirty bytes than its arena holds. The daemon takes every
//! posted write on the node before it serves any call, which makes them visible at once.
//!
//! Nothing here takes a lock, so signal handlers and vfork children can use it.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use crate::Ino;
use crate::limits::BLOCK_BYTES;
use crate::shared_cache::SharedCache;

/// Calls that one process can have in flight.
pub const SLOTS: usize = 64;
/// Space in a slot for an encoded request or reply.
pub const MESSAGE_BYTES: usize = 192;
/// Space in a slot for the paths, names and values of a request, and then of its reply.
pub const SLOT_DATA_BYTES: usize = 72 << 10;
/// Writes that one process can have posted.
pub const POSTED_WRITES: usize = 1024;
/// Descriptors whose numbers differ by a multiple of this share a mark in [`Session::unclosed`].
pub const UNCLOSED_FILES: usize = 1024;
/// Space for the bytes of posted writes and of appends. The client decides what goes where.
pub const ARENA_BYTES: usize = 16 << 20;
/// A posted write of this size comes with the checksums of its whole blocks. The writer has the
/// bytes in its cache, and a node has many writers but one daemon.
const SUMMED_BYTES_MIN: usize = 32 << 10;

/// The values of [`Slot::state`], in the order in which they occur.
pub mod slot_state {
    pub const FREE: u32 = 0;
    /// A client is filling the slot. It gets here from `FREE` by compare-and-swap.
    pub const CLAIMED: u32 = 1;
    pub const REQUESTED: u32 = 2;
    /// As `REQUESTED`, and the client needs a `FUTEX_WAKE`. It gets here by compare-and-swap.
    pub const SLEEPING: u32 = 3;
    /// The client may read the reply. What a reply names (a backing file to open, a stream buffer)
    /// is kept for the client until it sets the slot `FREE`.
    pub const REPLIED: u32 = 4;
}

/// The values of [`PostedWrite::state`].
pub mod write_state {
    /// The daemon sets this once it no longer needs the bytes.
    pub const FREE: u32 = 0;
    pub const CLAIMED: u32 = 1;
    pub const POSTED: u32 = 2;
}

/// Bytes that the other process may change at any time.
#[repr(transparent)]
pub struct SharedBytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the bytes are only reached through raw pointers, whose users follow the protocol.
unsafe impl<const N: usize> Sync for SharedBytes<N> {}

impl<const N: usize> SharedBytes<N> {
    /// The address of `length` bytes from `start`, or `None` if they do not lie within.
    pub fn range(&self, start: usize, length: usize) -> Option<*mut u8> {
        (start.checked_add(length)? <= N).then(|| self.0.get().cast::<u8>().wrapping_add(start))
    }

    /// Copies bytes out. Returns `None` if they do not lie within.
    pub fn read(&self, start: usize, into: &mut [u8]) -> Option<()> {
        let from = self.range(start, into.len())?;
        // SAFETY: the range is in bounds, and any value is a valid byte.
        unsafe { core::ptr::copy(from, into.as_mut_ptr(), into.len()) };
        Some(())
    }

    /// Copies bytes in. Returns `None` if they do not fit.
    pub fn write(&self, start: usize, from: &[u8]) -> Option<()> {
        let into = self.range(start, from.len())?;
        // SAFETY: the range is in bounds, and inside an `UnsafeCell`.
        unsafe { core::ptr::copy(from.as_ptr(), into, from.len()) };
        Some(())
    }
}

#[repr(C, align(64))]
pub struct Slot {
    /// A futex word; see [`slot_state`].
    pub state: AtomicU32,
    /// Counts the slot's calls, so that a restarted daemon applies each once.
    pub serial: AtomicU32,
    pub request: SharedBytes<MESSAGE_BYTES>,
    pub reply: SharedBytes<MESSAGE_BYTES>,
    /// The daemon's id for the call with the serial number `op_of`, noted for its own restart.
    pub op: [AtomicU64; 2],
    pub op_of: AtomicU32,
}

#[repr(C)]
pub struct PostedWrite {
    /// See [`write_state`].
    pub state: AtomicU32,
    pub arena_start: AtomicU32,
    pub length: AtomicU64,
    pub ino: AtomicU64,
    pub offset: AtomicU64,
    pub sequence: AtomicU64,
}

/// The layout of a session file. All zeros is a valid, idle session.
#[repr(C)]
pub struct Session {
    pub arena: Arena,
    /// This session's flag on the doorbell; set by the daemon.
    pub index: AtomicU32,
    /// Not zero once the daemon has ended the session: its calls fail with `EIO`.
    pub ended: AtomicU32,
    /// The client's process id and start time, noted by the daemon for its own restart.
    pub pid: AtomicU32,
    pub started: AtomicU64,
    /// A bit for each slot with a new request.
    pub new_requests: AtomicU64,
    /// A bit for each newly posted write.
    pub new_writes: [AtomicU64; POSTED_WRITES / 64],
    /// By descriptor: the file that the process has made, truncated or written through it, or zero.
    /// Close, exec and exit clear it, so what is left of an ended process was left unfinished by a
    /// kill.
    pub unclosed: [AtomicU64; UNCLOSED_FILES],
    /// Not zero once the process has begun an exit or an exec of its own.
    pub exited: AtomicU32,
    pub slots: [Slot; SLOTS],
    pub writes: [PostedWrite; POSTED_WRITES],
    /// What a request's spans point into. The daemon leaves it alone.
    pub request_data: [SharedBytes<SLOT_DATA_BYTES>; SLOTS],
    /// What a reply's spans point into.
    pub reply_data: [SharedBytes<SLOT_DATA_BYTES>; SLOTS],
    /// See [`Session::sums`].
    sums: [AtomicU32; ARENA_BYTES / BLOCK_BYTES as usize],
}

#[repr(C, align(4096))]
pub struct Arena(pub SharedBytes<ARENA_BYTES>);

impl Session {
    /// The checksums of a posted write's whole blocks, and how many bytes precede the first.
    ///
    /// `None` if the write is too small to have them, or does not lie within the arena.
    pub fn sums(&self, start: usize, length: usize, offset: u64) -> Option<(usize, &[AtomicU32])> {
        const BLOCK: usize = BLOCK_BYTES as usize;
        let skipped = offset.wrapping_neg() as usize % BLOCK;
        let count = (length >= SUMMED_BYTES_MIN).then(|| (length - skipped) / BLOCK)?;
        // Blocks do not overlap, so no two start within the same page of the arena.
        Some((skipped, self.sums.get((start + skipped) / BLOCK..)?.get(..count)?))
    }

    /// Submits the request in a claimed slot. Returns whether to wake the daemon.
    #[must_use]
    pub fn submit(&self, shared_cache: &SharedCache, slot: usize) -> bool {
        let slot = slot % SLOTS;
        self.slots[slot].serial.fetch_add(1, Relaxed);
        self.slots[slot].state.store(slot_state::REQUESTED, SeqCst);
        self.new_requests.fetch_or(1 << slot, SeqCst);
        self.ring(shared_cache)
    }

    /// Posts a claimed write whose other fields are filled. Returns whether to wake the daemon.
    ///
    /// Afterwards the client checks [`SharedCache::may_write_behind`].
    #[must_use]
    pub fn post(&self, shared_cache: &SharedCache, write: usize, ino: Ino) -> bool {
        let index = write % POSTED_WRITES;
        let write = &self.writes[index];
        write.ino.store(ino.0, Relaxed);
        write.sequence.store(shared_cache.doorbell.write_sequence.fetch_add(1, SeqCst), Relaxed);
        write.state.store(write_state::POSTED, SeqCst);
        self.new_writes[index / 64].fetch_or(1 << (index % 64), SeqCst);
        let wake = self.ring(shared_cache);
        shared_cache.count_posted(ino);
        wake
    }

    /// Flags this session on the doorbell. Returns whether to wake the daemon.
    #[must_use]
    pub fn ring(&self, shared_cache: &SharedCache) -> bool {
        shared_cache.doorbell.ring(self.index.load(Relaxed) as usize)
    }
}
