//! Remembers which of the program's descriptors are on placeholders.
//!
//! The table is only a cache of what the kernel knows. A row is forgotten when its descriptor is
//! closed or replaced and filled when it is next used, so descriptors may arrive by any route.

use core::cell::UnsafeCell;
use core::mem::{MaybeUninit, offset_of};
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Attr, Ino};

use super::placeholder;
use crate::process::fork;
use crate::sys::dirent;
use crate::sys::kernel::{self, sys};
use crate::sys::text::{Text, parse_decimal};

/// Descriptors from here on work too, but each use asks the kernel.
pub(crate) const ROWS: usize = 1 << 16;
const ATTR_ROWS: usize = 1 << 10;
const STREAMS: usize = 3;

/// What is known of a descriptor. One of the first five says what it is on.
pub(crate) mod fact {
    pub(crate) const FOREIGN: u64 = 1;
    pub(crate) const BACKING_FILE: u64 = 1 << 1;
    pub(crate) const WHOLE_FILE: u64 = 1 << 2;
    pub(crate) const DIRECTORY: u64 = 1 << 3;
    pub(super) const FIFO: u64 = 1 << 4;
    /// Opened with `O_PATH`. Its placeholder is a directory, whatever the inode is.
    pub(crate) const PATH_ONLY: u64 = 1 << 5;
    pub(crate) const READS: u64 = 1 << 6;
    pub(crate) const WRITES: u64 = 1 << 7;
    pub(crate) const APPENDS: u64 = 1 << 8;
    pub(crate) const SYNCS: u64 = 1 << 9;
    /// It has been written since the last commit.
    pub(crate) const DIRTY: u64 = 1 << 10;
    /// It can be written behind the shim's back, so it is always dirty.
    pub(crate) const EXPOSED: u64 = 1 << 11;
    /// It has taken a `flock` or OFD lock.
    pub(crate) const LOCKS: u64 = 1 << 12;
    pub(super) const HAS_ATTR: u64 = 1 << 13;
    /// It is foreign, and not the real directory at the mount's path either.
    pub(crate) const ELSEWHERE: u64 = 1 << 14;
}

const FACTS: u64 = (1 << 16) - 1;
/// A thread is writing the row's inode.
const BUSY: u64 = 1 << 16;
/// The rest of a row's state counts its changes, so that a stale answer is never stored.
const CHANGE: u64 = 1 << 17;

/// A descriptor on a placeholder.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub(crate) fd: i32,
    pub(crate) ino: Ino,
    facts: u64,
}

pub(crate) struct Row {
    state: AtomicU64,
    ino: AtomicU64,
}

pub(crate) const STATE_OFFSET: usize = offset_of!(Row, state);

struct AttrRows([UnsafeCell<MaybeUninit<Attr>>; ATTR_ROWS]);

// SAFETY: only the thread that opens a descriptor writes its row, before it publishes it.
unsafe impl Sync for AttrRows {}

pub(crate) static TABLE: [Row; ROWS] =
    [const { Row { state: AtomicU64::new(0), ino: AtomicU64::new(0) } }; _];
static ATTRS: AttrRows = AttrRows([const { UnsafeCell::new(MaybeUninit::uninit()) }; _]);
static HAS_UNREAD_RING: AtomicBool = AtomicBool::new(false);
static HIGHEST: AtomicI32 = AtomicI32::new(0);

/// Call before an io_uring gets requests that the shim cannot read, which may use and close any
/// descriptor. Returns whether that is new.
pub(super) fn note_unread_ring() -> bool {
    !HAS_UNREAD_RING.swap(true, SeqCst)
}

pub(super) fn forget_unread_ring() {
    HAS_UNREAD_RING.store(false, SeqCst);
}

pub(super) fn has_unread_ring() -> bool {
    HAS_UNREAD_RING.load(SeqCst)
}

#[inline]
fn row(fd: i32) -> Option<&'static Row> {
    TABLE.get(fd as usize).filter(|_| !fork::is_vfork_child())
}

fn is_on_placeholder(state: u64) -> bool {
    state & FACTS != 0 && state & fact::FOREIGN == 0
}

impl Row {
    /// Stores what was learnt while the state was `seen`.
    fn fill(&self, seen: u64, found: Descriptor) {
        if HIGHEST.load(Relaxed) < found.fd {
            HIGHEST.fetch_max(found.fd, Relaxed);
        }
        let swap = |from, to| self.state.compare_exchange(from, to, SeqCst, Relaxed).is_ok();
        let filled = cleared(seen) | found.facts;
        if found.is(fact::FOREIGN) {
            swap(seen, filled);
        } else if seen & BUSY == 0 && swap(seen, seen & !FACTS | BUSY) {
            self.ino.store(found.ino.0, Release);
            if !swap(seen & !FACTS | BUSY, filled) {
                self.state.fetch_and(!BUSY, SeqCst);
            }
        }
    }
}

impl Descriptor {
    /// `flags` are the ones that the program opened it with.
    pub(crate) fn new(fd: i32, kind: Placeholder, ino: Ino, flags: i32) -> Descriptor {
        let when = |flag: i32, fact: u64| if flags & flag != 0 { fact } else { 0 };
        let access = match flags & libc::O_ACCMODE {
            libc::O_RDONLY => fact::READS,
            libc::O_WRONLY => fact::WRITES,
            _ => fact::READS | fact::WRITES,
        };
        let facts = match kind {
            _ if flags & libc::O_PATH != 0 => fact::PATH_ONLY,
            Placeholder::BackingFile => fact::BACKING_FILE | access,
            Placeholder::WholeFile | Placeholder::Executable => fact::WHOLE_FILE | access,
            Placeholder::Directory => fact::DIRECTORY | access,
            Placeholder::Special => fact::FIFO | access,
        };
        let facts = facts | when(libc::O_APPEND, fact::APPENDS) | when(libc::O_DSYNC, fact::SYNCS);
        Descriptor { fd, ino, facts }
    }

    fn foreign(fd: i32, elsewhere: bool) -> Descriptor {
        let facts = fact::FOREIGN | if elsewhere { fact::ELSEWHERE } else { 0 };
        Descriptor { fd, ino: Ino(0), facts }
    }

    /// Whether any of these facts holds.
    pub(crate) fn is(self, facts: u64) -> bool {
        self.facts & facts != 0
    }

    /// Records a descriptor that has just been opened.
    pub(crate) fn remember(self) -> Descriptor {
        if let Some(row) = row(self.fd) {
            row.fill(row.state.load(Acquire), self);
        }
        self
    }

    /// Records a descriptor on a file that never changes, with its attributes.
    pub(crate) fn remember_with(mut self, attr: &Attr) -> Descriptor {
        if let Some(place) = ATTRS.0.get(self.fd as usize).filter(|_| !fork::is_vfork_child()) {
            // SAFETY: the program does not have the descriptor yet, so nobody reads this row.
            unsafe { place.get().write(MaybeUninit::new(*attr)) };
            self.facts |= fact::HAS_ATTR;
        }
        self.remember()
    }

    pub(super) fn fixed_attr(self) -> Option<Attr> {
        let place = ATTRS.0.get(self.fd as usize).filter(|_| self.is(fact::HAS_ATTR))?;
        // SAFETY: `remember_with` filled the row before it set the fact.
        Some(unsafe { place.get().read().assume_init() })
    }

    /// The same description under another number.
    pub(crate) fn duplicate(self, fd: i32) -> Descriptor {
        Descriptor { fd, facts: self.facts & !fact::HAS_ATTR, ..self }
    }

    pub(crate) fn set(self, fact: u64, holds: bool) {
        let Some(row) = row(self.fd) else { return };
        let _ = row.state.fetch_update(SeqCst, SeqCst, |state| {
            let same = is_on_placeholder(state) && row.ino.load(Acquire) == self.ino.0;
            (same && (state & fact != 0) != holds).then_some(state ^ fact)
        });
    }
}

/// The placeholder that `fd` is on, if any.
#[inline]
pub(crate) fn get(fd: i32) -> Option<Descriptor> {
    let row = row(fd);
    let state = row.map_or(0, |row| row.state.load(Acquire));
    if state & fact::FOREIGN != 0 || fd < 0 {
        return None;
    }
    known(fd, row, state).or_else(|| learn(fd, row, state))
}

fn known(fd: i32, row: Option<&Row>, state: u64) -> Option<Descriptor> {
    let row = row.filter(|_| is_on_placeholder(state))?;
    let ino = Ino(row.ino.load(Acquire));
    let is_marked = |flags| flags & (placeholder::MARK | libc::O_PATH) != 0;
    if has_unread_ring() && !kernel::status_flags(fd).is_ok_and(is_marked) {
        return None;
    }
    let unchanged = (row.state.load(Acquire) ^ state) & !FACTS == 0;
    unchanged.then_some(Descriptor { fd, ino, facts: state & FACTS })
}

/// As [`get`], but `None` for a descriptor that this process has not used.
pub(crate) fn get_if_used(fd: i32) -> Option<Descriptor> {
    match row(fd) {
        Some(row) => known(fd, Some(row), row.state.load(Acquire)),
        None => get(fd),
    }
}

#[inline(never)]
fn learn(fd: i32, row: Option<&Row>, seen: u64) -> Option<Descriptor> {
    let flags = kernel::status_flags(fd).ok()?;
    let mut found = identify(fd, flags);
    match (row, &mut found) {
        (Some(row), found) => row.fill(seen, found.unwrap_or(Descriptor::foreign(fd, false))),
        // There is nowhere to note a write, so assume one.
        (None, Some(found)) if found.is(fact::WRITES) => found.facts |= fact::DIRTY,
        (None, _) => {}
    }
    found
}

fn identify(fd: i32, mut flags: i32) -> Option<Descriptor> {
    if flags & (placeholder::MARK | libc::O_PATH) == 0 {
        return None;
    }
    let link = Text::numbered(b"/proc/thread-self/fd/", fd as u64).ok()?;
    let (kind, ino) = placeholder::behind_link(link.c_str())?;
    if kind == Placeholder::BackingFile && flags & placeholder::WRITE_ONLY_MARK != 0 {
        flags = flags & !libc::O_ACCMODE | libc::O_WRONLY;
    }
    Some(Descriptor::new(fd, kind, ino, flags))
}

/// Records a descriptor that has just been opened on something else. `elsewhere`: that is sure not
/// to be the real directory at the mount's path.
#[inline(always)]
pub(crate) fn remember_foreign(fd: i32, elsewhere: bool) {
    Descriptor::foreign(fd, elsewhere).remember();
}

#[inline(always)]
pub(crate) fn is_elsewhere(fd: i32) -> bool {
    row(fd).is_some_and(|row| row.state.load(Acquire) & fact::ELSEWHERE != 0)
}

/// Whether standard input, output or error is on a placeholder.
#[inline(always)]
pub(crate) fn has_stream_in_mount() -> bool {
    let shared = TABLE[..STREAMS].iter().fold(u64::MAX, |all, row| all & row.state.load(Acquire));
    (shared & fact::FOREIGN == 0 || fork::is_vfork_child()) && find_stream_in_mount()
}

#[cold]
fn find_stream_in_mount() -> bool {
    (0..STREAMS as i32).any(|stream| get(stream).is_some())
}

/// Keeps a yes from `look`, unless the descriptor has been closed meanwhile.
#[inline(always)]
pub(crate) fn note_if_elsewhere(fd: i32, look: impl FnOnce() -> bool) {
    let seen = row(fd).map(|row| (row, row.state.load(Acquire)));
    if look()
        && let Some((row, seen)) = seen.filter(|(_, seen)| seen & fact::FOREIGN != 0)
    {
        row.fill(seen, Descriptor::foreign(fd, true));
    }
}

/// Has `duplicate` copy a descriptor that is known to be elsewhere, and notes the same of the copy.
#[inline(always)]
pub(crate) fn copy_if_elsewhere(
    fd: i32,
    duplicate: impl FnOnce() -> kernel::Result<usize>,
) -> Option<kernel::Result<usize>> {
    let row = row(fd)?;
    let seen = row.state.load(Acquire);
    (seen & fact::ELSEWHERE != 0).then(|| {
        duplicate().inspect(|&copy| {
            if row.state.load(Acquire) == seen {
                remember_foreign(copy as i32, true);
            }
        })
    })
}

fn cleared(state: u64) -> u64 {
    (state & !FACTS).wrapping_add(CHANGE)
}

pub(crate) fn forget(fd: i32) {
    if let Some(row) = row(fd) {
        let _ = row.state.fetch_update(SeqCst, Relaxed, |state| Some(cleared(state)));
    }
}

/// Returns whether the descriptor was known to be foreign.
#[inline(always)]
pub(crate) fn forget_if_foreign(fd: i32) -> bool {
    let Some(row) = row(fd) else { return false };
    let state = row.state.load(Acquire);
    let is_foreign = state & (fact::FOREIGN | BUSY) == fact::FOREIGN;
    if is_foreign {
        // While it is open, all that another thread can store here is `ELSEWHERE`.
        row.state.store(cleared(state), Release);
    }
    is_foreign
}

/// The part of `first..=last` that the table may know something of.
pub(crate) fn used_among(first: u32, last: u32) -> RangeInclusive<i32> {
    let clamp = |fd: u32| fd.min(i32::MAX as u32) as i32;
    clamp(first)..=clamp(last).min(HIGHEST.load(Relaxed))
}

/// Visits every descriptor on a placeholder, used or not.
pub(crate) fn each(mut visit: impl FnMut(Descriptor) -> kernel::Result<()>) -> kernel::Result<()> {
    let Ok(dir) = kernel::open(c"/proc/thread-self/fd", libc::O_DIRECTORY) else {
        // With no `/proc` or no descriptor to spare, a call outside the mount must still work.
        return (0..=HIGHEST.load(Relaxed).max(libc::STDERR_FILENO))
            .filter_map(get)
            .try_for_each(visit);
    };
    loop {
        let records = Text::filled(|space| {
            // SAFETY: the kernel writes within the slice.
            unsafe { sys!(SYS_getdents64, dir.0, space.as_mut_ptr(), space.len()) }
        })?;
        if records.is_empty() {
            return Ok(());
        }
        dirent::records(&records)
            .filter_map(|record| parse_decimal(record.name()))
            .filter_map(|fd| get(fd as i32))
            .try_for_each(&mut visit)?;
    }
}
