//! Calls on the daemon, through this process's session.
//!
//! A wait outlasts a restart of the daemon, since the session does. It ends with `EIO` once the
//! daemon's pulse has stood still for the deadline; calls then fail at once until it moves again.

use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicU64};
use core::time::Duration;

use mayfly_protocol::message::{At, Message, Reply, Request, Span};
use mayfly_protocol::session::{SLOTS, Session, SharedBytes, Slot, slot_state, write_state};
use mayfly_protocol::shared_cache::{SharedCache, set_bits};
use mayfly_protocol::{Attr, Errno, Ino};

use crate::arena::Arena;
use crate::attach;
use crate::kernel::{self, Result};
use crate::process::{self, PROCESS};
use crate::scratch::Text;
use crate::signals::HeldSignals;

/// How long to poll for a reply before sleeping: enough for one that crosses to another node.
const POLL_TIME: Duration = Duration::from_micros(200);
/// How often a sleeping caller rings again and looks for signals.
const NAP_TIME: Duration = Duration::from_millis(100);
/// The longest that a caller who listens for signals leaves a reply unread.
const LISTEN_TIME_MAX: Duration = Duration::from_millis(10);

/// The pulse at which the daemon was given up on, plus one.
static SILENT_AT: AtomicU64 = AtomicU64::new(0);

/// One process's side of its session.
pub(crate) struct Link {
    session: AtomicPtr<Session>,
    /// A bit for each slot whose caller gave up waiting.
    abandoned: AtomicU64,
    /// For each such slot, the record of the arena that its request names, plus one.
    abandoned_pieces: [AtomicU16; SLOTS],
    /// Set by the first write.
    pub(crate) has_written: AtomicBool,
    /// Set by the first mark in [`Session::unclosed`].
    pub(crate) has_marked: AtomicBool,
    pub(crate) arena: Arena,
}

impl Link {
    pub(crate) fn current() -> &'static Link {
        if process::is_guest() { &PROCESS.guest_link } else { &PROCESS.link }
    }

    pub(crate) fn session(&self) -> Option<&'static Session> {
        // SAFETY: a published session is never unmapped.
        unsafe { self.session.load(Acquire).as_ref() }
    }
}

/// Why a call on a path has no result.
pub(crate) enum Stop {
    Failed(Errno),
    /// The path left the mount; see [`Reply::Escaped`].
    Escaped {
        path: Text,
        second: bool,
    },
}

impl From<Errno> for Stop {
    fn from(error: Errno) -> Stop {
        Stop::Failed(error)
    }
}

impl From<Stop> for Errno {
    fn from(stop: Stop) -> Errno {
        match stop {
            Stop::Failed(error) => error,
            Stop::Escaped { .. } => Errno::EXDEV,
        }
    }
}

/// A relative path and the inode that it starts from.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) start: Ino,
    pub(crate) path: &'a [u8],
}

impl Target<'_> {
    pub(crate) fn inode(ino: Ino) -> Target<'static> {
        Target { start: ino, path: b"" }
    }
}

/// The use of a session by one thread, whose signals wait meanwhile.
pub(crate) struct Client {
    pub(crate) shared_cache: &'static SharedCache,
    pub(crate) session: &'static Session,
    pub(crate) link: &'static Link,
    pub(crate) signals: HeldSignals,
}

impl Client {
    pub(crate) fn begin() -> Result<Client> {
        let (shared_cache, link) = (attach::shared_cache()?, Link::current());
        let silent = SILENT_AT.load(Relaxed);
        if shared_cache.closed.load(Relaxed) != 0
            || silent != 0 && silent == pulse(shared_cache) + 1
        {
            return Err(Errno::EIO);
        }
        let signals = HeldSignals::hold();
        let session = match link.session() {
            Some(session) => session,
            None => {
                let mut patience = Patience::new(shared_cache);
                attach::session(&link.session, || patience.check(shared_cache, &signals, 0))?
            }
        };
        if session.ended.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        Ok(Client { shared_cache, session, link, signals })
    }

    pub(crate) fn wake_daemon(&self) {
        kernel::futex_wake(&self.shared_cache.doorbell.asleep);
    }

    /// Makes a call that has no bytes beside it.
    pub(crate) fn ask(&self, request: Request) -> Result<Reply> {
        Ok(self.exchange()?.ask(request)?)
    }

    pub(crate) fn exchange(&self) -> Result<Exchange<'_>> {
        let claim = |slot: &Slot| {
            slot.state.compare_exchange(slot_state::FREE, slot_state::CLAIMED, Acquire, Relaxed)
        };
        let mut patience = None;
        loop {
            self.free_abandoned_slots();
            if let Some(index) = self.session.slots.iter().position(|slot| claim(slot).is_ok()) {
                return Ok(Exchange {
                    client: self,
                    index,
                    used: 0,
                    listens: false,
                    unanswered: false,
                });
            }
            self.pause(&mut patience)?;
        }
    }

    /// Waits a moment for another thread to give back a slot or a part of the arena.
    pub(crate) fn pause(&self, patience: &mut Option<Patience>) -> Result<()> {
        let patience = patience.get_or_insert_with(|| Patience::new(self.shared_cache));
        if kernel::now() - patience.rung < POLL_TIME {
            kernel::yield_processor();
        } else {
            kernel::sleep(Duration::from_millis(1));
        }
        self.free_abandoned_slots();
        self.keep_waiting(patience)
    }

    fn free_abandoned_slots(&self) {
        for index in set_bits(self.link.abandoned.load(Relaxed)) {
            let state = &self.session.slots[index].state;
            if self.link.abandoned.fetch_and(!(1 << index), SeqCst) & 1 << index == 0 {
                continue;
            }
            if state.load(SeqCst) != slot_state::REPLIED {
                self.link.abandoned.fetch_or(1 << index, SeqCst);
                continue;
            }
            if let Some(piece) = self.link.abandoned_pieces[index].swap(0, SeqCst).checked_sub(1) {
                self.session.writes[usize::from(piece)].state.store(write_state::FREE, Release);
            }
            state.store(slot_state::FREE, Release);
        }
    }

    fn keep_waiting(&self, patience: &mut Patience) -> Result<()> {
        if self.session.ended.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        patience.check(self.shared_cache, &self.signals, self.session.index.load(Relaxed) as usize)
    }
}

fn pulse(shared_cache: &SharedCache) -> u64 {
    shared_cache.doorbell.pulse.load(Relaxed).into()
}

/// Watches the daemon's pulse during one wait.
pub(crate) struct Patience {
    pulse: u64,
    moved: Duration,
    rung: Duration,
}

impl Patience {
    fn new(shared_cache: &SharedCache) -> Patience {
        let now = kernel::now();
        Patience { pulse: pulse(shared_cache), moved: now, rung: now }
    }

    /// Rings now and then, and fails once waiting is of no more use.
    fn check(
        &mut self,
        shared_cache: &SharedCache,
        signals: &HeldSignals,
        session_index: usize,
    ) -> Result<()> {
        let now = kernel::now();
        if shared_cache.closed.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        if now - self.rung < NAP_TIME {
            return Ok(());
        }
        let deadline = Duration::from_millis(shared_cache.deadline_ms.load(Relaxed).into());
        // A long gap means that this process was stopped, and did not ring meanwhile.
        if pulse(shared_cache) != self.pulse || now - self.rung > deadline.max(10 * NAP_TIME) {
            (self.pulse, self.moved) = (pulse(shared_cache), now);
        } else if now - self.moved >= deadline {
            SILENT_AT.store(self.pulse + 1, Relaxed);
            return Err(Errno::EIO);
        }
        self.rung = now;
        // A daemon that was killed may have left any value in the word that says it sleeps.
        let _ = shared_cache.doorbell.ring(session_index);
        kernel::futex_wake(&shared_cache.doorbell.asleep);
        signals.admit_unhandled();
        Ok(())
    }
}

/// One call and its reply. What the reply names is kept until this is dropped.
pub(crate) struct Exchange<'a> {
    client: &'a Client,
    index: usize,
    used: usize,
    unanswered: bool,
    /// The wait may be long, and signals for the whole process should come to this thread.
    pub(crate) listens: bool,
}

impl Exchange<'_> {
    fn slot(&self) -> &Slot {
        &self.client.session.slots[self.index]
    }

    /// Lays bytes beside the request.
    pub(crate) fn put(&mut self, bytes: &[u8]) -> Result<Span> {
        let data = &self.client.session.request_data[self.index];
        data.write(self.used, bytes).ok_or(Errno::E2BIG)?;
        let span = Span { start: self.used as u32, length: bytes.len() as u32 };
        self.used += bytes.len();
        Ok(span)
    }

    pub(crate) fn at(&mut self, target: Target) -> Result<At> {
        Ok(At { start: target.start, path: self.put(target.path)? })
    }

    /// Bytes that the reply names.
    pub(crate) fn bytes(&self, span: Span) -> Result<&[u8]> {
        let data: &SharedBytes<_> = &self.client.session.reply_data[self.index];
        let start = data.range(span.start as usize, span.length as usize).ok_or(Errno::EIO)?;
        // SAFETY: the range is in bounds, and the daemon leaves it alone until the next call.
        Ok(unsafe { slice::from_raw_parts(start, span.length as usize) })
    }

    pub(crate) fn ask(&mut self, request: Request) -> Result<Reply, Stop> {
        let Client { shared_cache, session, .. } = *self.client;
        request.write_to(&self.slot().request).ok_or(Errno::EIO)?;
        let started = kernel::now();
        if session.submit(shared_cache, self.index) {
            self.client.wake_daemon();
        }
        let waited = self.wait(started);
        PROCESS.totals.count_wait(kernel::now() - started);
        self.unanswered = waited.is_err();
        waited?;
        match Reply::read_from(&self.slot().reply).ok_or(Errno::EIO)? {
            Reply::Failed(error) => Err(error.into()),
            Reply::Escaped { path, second } => {
                Err(Stop::Escaped { path: Text::of(&[self.bytes(path)?])?, second })
            }
            reply => Ok(reply),
        }
    }

    pub(crate) fn ask_bytes(&mut self, request: Request) -> Result<&[u8], Stop> {
        match self.ask(request)? {
            Reply::Bytes(span) => Ok(self.bytes(span)?),
            _ => Err(Errno::EIO.into()),
        }
    }

    /// Whether the daemon was given up on while it had the request.
    pub(crate) fn is_unanswered(&self) -> bool {
        self.unanswered
    }

    /// Frees a record of the arena once the daemon has answered after all.
    pub(crate) fn free_later(&self, piece: usize) {
        self.client.link.abandoned_pieces[self.index].store(piece as u16 + 1, SeqCst);
    }

    fn wait(&self, started: Duration) -> Result<()> {
        let state = &self.slot().state;
        let replied = || state.load(Acquire) == slot_state::REPLIED;
        let mut now = started;
        while now - started < POLL_TIME && PROCESS.polling.pays(now) {
            if replied() {
                return Ok(());
            }
            kernel::yield_processor();
            let before = core::mem::replace(&mut now, kernel::now());
            PROCESS.polling.note_yield(before, now);
        }
        let _ = state.compare_exchange(slot_state::REQUESTED, slot_state::SLEEPING, SeqCst, SeqCst);
        let (mut patience, mut listens) = (Patience::new(self.client.shared_cache), self.listens);
        while !replied() {
            if listens {
                let nap = ((kernel::now() - started) / 4).min(LISTEN_TIME_MAX);
                listens = !self.client.signals.listen(nap);
            } else {
                kernel::futex_wait(state, slot_state::SLEEPING, NAP_TIME);
            }
            if !replied() {
                self.client.keep_waiting(&mut patience)?;
            }
        }
        Ok(())
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if self.unanswered {
            self.client.link.abandoned.fetch_or(1 << self.index, SeqCst);
        } else {
            self.slot().state.store(slot_state::FREE, Release);
        }
    }
}

/// Makes one call that has no bytes beside it.
pub(crate) fn ask(request: Request) -> Result<Reply> {
    Client::begin()?.ask(request)
}

/// Makes one call on a path.
pub(crate) fn ask_at(target: Target, request: impl FnOnce(At) -> Request) -> Result<Reply, Stop> {
    let client = Client::begin()?;
    let mut exchange = client.exchange()?;
    let at = exchange.at(target)?;
    exchange.ask(request(at))
}

pub(crate) fn attr_in(reply: Reply) -> Result<Attr> {
    match reply {
        Reply::Attr(attr) => Ok(attr),
        _ => Err(Errno::EIO),
    }
}

pub(crate) fn offset_in(reply: Reply) -> Result<u64> {
    match reply {
        Reply::Offset(offset) => Ok(offset),
        _ => Err(Errno::EIO),
    }
}

/// The absolute path by which programs know an inode.
pub(crate) fn path_of(ino: Ino) -> Result<Text> {
    let mut path = Text::of(&[crate::settings::get().mount.to_bytes()])?;
    if ino != Ino::ROOT {
        path.push(b"/")?;
        path.push(Client::begin()?.exchange()?.ask_bytes(Request::PathOf { ino })?)?;
    }
    Ok(path)
}
