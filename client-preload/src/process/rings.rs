//! Remembers the process's io_urings, and where the program has mapped their submission queues.
//!
//! The table passes to a forked child along with those mappings. A row lasts until they end.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, SeqCst};
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use crate::sys::kernel::{self, Result};
use crate::sys::memory;

const ROWS: usize = 1 << 10;

pub(crate) const SETUP_IOPOLL: u32 = 1;
pub(crate) const SETUP_SQPOLL: u32 = 1 << 1;
pub(crate) const SETUP_SQ_AFF: u32 = 1 << 2;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// The flags from here on change how the queue is laid out, or are newer than this code.
const SETUP_FIRST_UNKNOWN: u32 = 1 << 19;
/// It came in Linux 6.10, as did the request that only reports a result.
const FEATURE_RECVSEND_BUNDLE: u32 = 1 << 14;
const SQ_NEED_WAKEUP: u32 = 1;
const OFFSET_OF_QUEUE: usize = 0;
const OFFSET_OF_REQUESTS: usize = 0x1000_0000;

/// `struct io_uring_params`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Parameters {
    entries: u32,
    _completions: u32,
    pub(crate) flags: u32,
    _thread: [u32; 2],
    features: u32,
    _reserved: [u32; 4],
    /// Where these lie in the queue's mapping: head, tail, mask, entries, flags, dropped, array.
    offsets: [u32; 8],
    own_requests: u64,
    _completion_offsets: [u32; 8],
    own_queue: u64,
}

pub(crate) struct Ring {
    /// Zero in a free row.
    entries: AtomicU32,
    /// Negative while the row is being filled, and once another ring has the number.
    fd: AtomicI32,
    /// The thread that has registered the ring, and above it the index that it got.
    registration: AtomicU64,
    flags: AtomicU32,
    features: AtomicU32,
    offsets: [AtomicU32; 8],
    queue: AtomicUsize,
    requests: AtomicUsize,
}

// SAFETY: a row is made of atomic numbers.
static TABLE: [Ring; ROWS] = unsafe { core::mem::zeroed() };
static ROWS_USED: AtomicUsize = AtomicUsize::new(0);

fn rings() -> impl Iterator<Item = &'static Ring> {
    TABLE[..ROWS_USED.load(SeqCst)].iter().filter(|ring| ring.entries.load(SeqCst) != 0)
}

fn registration(index: u32) -> u64 {
    u64::from(index) << 32 | u64::from(kernel::query(libc::SYS_gettid))
}

/// Takes a row for a ring that is about to be made, if the shim will be able to read its queue.
pub(crate) fn claim(flags: u32) -> Option<&'static Ring> {
    let claim = |ring: &Ring| ring.entries.compare_exchange(0, 1, SeqCst, SeqCst).is_ok();
    let index = (flags < SETUP_FIRST_UNKNOWN).then(|| TABLE.iter().position(claim))??;
    TABLE[index].fd.store(-1, SeqCst);
    ROWS_USED.fetch_max(index + 1, SeqCst);
    Some(&TABLE[index])
}

pub(crate) fn with_descriptor(fd: i32) -> Option<&'static Ring> {
    rings().find(|ring| fd >= 0 && ring.fd.load(SeqCst) == fd)
}

/// The ring that this thread has registered under `index`.
pub(crate) fn with_index(index: u32) -> Option<&'static Ring> {
    let wanted = registration(index);
    rings().find(|ring| ring.registration.load(SeqCst) == wanted)
}

/// Call for addresses that are about to be unmapped.
pub(crate) fn forget_within(addresses: &Range<usize>) {
    let is_within = |place: &AtomicUsize| match place.load(SeqCst) {
        0 => false,
        address => addresses.contains(&address),
    };
    rings()
        .filter(|ring| is_within(&ring.queue) || is_within(&ring.requests))
        .for_each(Ring::forget);
}

impl Ring {
    /// Fills the row from what `io_uring_setup` has returned, with the flags that the program gave.
    pub(crate) fn begin(&self, result: usize, made: &Parameters) {
        self.flags.store(made.flags, SeqCst);
        self.features.store(made.features, SeqCst);
        self.offsets
            .iter()
            .zip(made.offsets)
            .for_each(|(place, offset)| place.store(offset, SeqCst));
        self.entries.store(made.entries, SeqCst);
        if self.has(SETUP_NO_MMAP) {
            self.note_mapped(OFFSET_OF_QUEUE, made.own_queue as usize);
            self.note_mapped(OFFSET_OF_REQUESTS, made.own_requests as usize);
        }
        if self.has(SETUP_REGISTERED_FD_ONLY) {
            return self.note_registered(result as u32);
        }
        with_descriptor(result as i32).inspect(|closed| closed.lose_descriptor());
        self.fd.store(result as i32, SeqCst);
    }

    fn lose_descriptor(&self) {
        self.fd.store(-1, SeqCst);
        if self.registration.load(SeqCst) == 0 {
            self.forget();
        }
    }

    pub(crate) fn forget(&self) {
        self.fd.store(-1, SeqCst);
        self.registration.store(0, SeqCst);
        self.queue.store(0, SeqCst);
        self.requests.store(0, SeqCst);
        self.entries.store(0, SeqCst);
    }

    pub(crate) fn note_registered(&self, index: u32) {
        with_index(index).inspect(|earlier| earlier.registration.store(0, SeqCst));
        self.registration.store(registration(index), SeqCst);
    }

    fn place_of(&self, offset: usize) -> Option<&AtomicUsize> {
        match offset {
            OFFSET_OF_QUEUE => Some(&self.queue),
            OFFSET_OF_REQUESTS => Some(&self.requests),
            _ => None,
        }
    }

    pub(crate) fn awaits_mapping(&self, offset: usize) -> bool {
        self.place_of(offset).is_some_and(|place| place.load(SeqCst) == 0)
    }

    pub(crate) fn note_mapped(&self, offset: usize, address: usize) {
        self.place_of(offset).inspect(|place| place.store(address, SeqCst));
        // The program believes in a polling thread, and makes a call only if that is asleep.
        if offset == OFFSET_OF_QUEUE && self.has(SETUP_SQPOLL) {
            let _ = self.word(4).map(|flags| flags.fetch_or(SQ_NEED_WAKEUP, SeqCst));
        }
    }

    pub(crate) fn is_mapped(&self) -> bool {
        !self.awaits_mapping(OFFSET_OF_QUEUE) && !self.awaits_mapping(OFFSET_OF_REQUESTS)
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags.load(SeqCst) & flag != 0
    }

    pub(crate) fn can_report_any_result(&self) -> bool {
        self.features.load(SeqCst) & FEATURE_RECVSEND_BUNDLE != 0
    }

    fn address_of(&self, field: usize) -> usize {
        self.queue.load(SeqCst) + self.offsets[field].load(SeqCst) as usize
    }

    fn word(&self, field: usize) -> Result<&AtomicU32> {
        let word = memory::bytes_mut(self.address_of(field), size_of::<u32>())?;
        // SAFETY: the kernel has aligned the word, which it and the program use atomically.
        Ok(unsafe { AtomicU32::from_ptr(word.as_mut_ptr().cast()) })
    }

    /// The position of the first request that the kernel has yet to take, and how many there are.
    pub(crate) fn pending(&self) -> Result<(u32, u32)> {
        let (head, tail) = (self.word(0)?.load(Acquire), self.word(1)?.load(Acquire));
        Ok((head, tail.wrapping_sub(head).min(self.entries.load(SeqCst))))
    }

    /// The address of the request at a position. The kernel drops one that has none.
    pub(crate) fn request_at(&self, position: u32) -> Option<usize> {
        let entries = self.entries.load(SeqCst);
        let mut index = position & entries.wrapping_sub(1);
        if !self.has(SETUP_NO_SQARRAY) {
            index = memory::load(self.address_of(6) + index as usize * size_of::<u32>()).ok()?;
        }
        let bytes = if self.has(SETUP_SQE128) { 128 } else { 64 };
        (index < entries).then(|| self.requests.load(SeqCst) + index as usize * bytes)
    }
}
