//! Sends requests through the slots of the session, and waits for their replies.

use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::time::Duration;

use mayfly_protocol::Errno;
use mayfly_protocol::message::{At, Message, Reply, Request, Span};
use mayfly_protocol::session::{Session, SharedBytes, Slot, slot_state, write_state};
use mayfly_protocol::shared_cache::{SharedCache, set_bits};

use super::attach;
use super::link::{self, Link};
use super::target::{Stop, Target};
use super::timeout::{self, NAP_TIME, Timeout};
use crate::sys::kernel::{self, Result};
use crate::sys::signals::HeldSignals;
use crate::sys::text::Text;

/// How long to poll for a reply before sleeping: enough for one that crosses to another node.
const POLL_TIME: Duration = Duration::from_micros(200);
/// The longest that a caller who listens for signals leaves a reply unread.
const LISTEN_TIME_MAX: Duration = Duration::from_millis(10);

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
        if timeout::has_given_up(shared_cache) {
            return Err(Errno::EIO);
        }
        let signals = HeldSignals::hold();
        let session = match link.session() {
            Some(session) => session,
            None => {
                let mut timeout = Timeout::new(shared_cache);
                attach::session(&link.session, || timeout.check(shared_cache, &signals, 0))?
            }
        };
        if session.ended.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        Ok(Client { shared_cache, session, link, signals })
    }

    pub(super) fn wake_daemon(&self) {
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
        let mut timeout = None;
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
            self.pause(&mut timeout)?;
        }
    }

    /// Waits a moment for another thread to give back a slot or a part of the arena.
    pub(super) fn pause(&self, timeout: &mut Option<Timeout>) -> Result<()> {
        let timeout = timeout.get_or_insert_with(|| Timeout::new(self.shared_cache));
        if kernel::now() - timeout.rung < POLL_TIME {
            kernel::yield_processor();
        } else {
            kernel::sleep(Duration::from_millis(1));
        }
        self.free_abandoned_slots();
        self.keep_waiting(timeout)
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
            if let Some(buffer) = self.link.abandoned_writes[index].swap(0, SeqCst).checked_sub(1) {
                self.session.writes[usize::from(buffer)].state.store(write_state::FREE, Release);
            }
            state.store(slot_state::FREE, Release);
        }
    }

    fn keep_waiting(&self, timeout: &mut Timeout) -> Result<()> {
        if self.session.ended.load(Relaxed) != 0 {
            return Err(Errno::EIO);
        }
        timeout.check(self.shared_cache, &self.signals, self.session.index.load(Relaxed) as usize)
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
        link::totals().count_wait(kernel::now() - started);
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
    pub(super) fn is_unanswered(&self) -> bool {
        self.unanswered
    }

    /// Frees a record of the arena once the daemon has answered after all.
    pub(super) fn free_later(&self, buffer: usize) {
        self.client.link.abandoned_writes[self.index].store(buffer as u16 + 1, SeqCst);
    }

    fn wait(&self, started: Duration) -> Result<()> {
        let state = &self.slot().state;
        let replied = || state.load(Acquire) == slot_state::REPLIED;
        let mut now = started;
        while now - started < POLL_TIME && link::polling().pays(now) {
            if replied() {
                return Ok(());
            }
            kernel::yield_processor();
            let before = core::mem::replace(&mut now, kernel::now());
            link::polling().note_yield(before, now);
        }
        let _ = state.compare_exchange(slot_state::REQUESTED, slot_state::SLEEPING, SeqCst, SeqCst);
        let (mut timeout, mut listens) = (Timeout::new(self.client.shared_cache), self.listens);
        while !replied() {
            if listens {
                let nap = ((kernel::now() - started) / 4).min(LISTEN_TIME_MAX);
                listens = !self.client.signals.listen(nap);
            } else {
                kernel::futex_wait(state, slot_state::SLEEPING, NAP_TIME);
            }
            if !replied() {
                self.client.keep_waiting(&mut timeout)?;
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
