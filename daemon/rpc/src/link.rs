//! A link: this daemon's connection to one peer that it calls, and its failure detector.
//!
//! A link reconnects and sends its calls again for as long as the peer may only be restarting.
//! A peer that stays silent for the deadline is *down*: calls to it fail at once, and the link
//! keeps trying to connect until it is back.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Counter, Error, Result};
use mayfly_protocol::Rank;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::call::{Ping, encode_request};
use crate::endpoint::Endpoint;
use crate::expiry::ServerClock;
use crate::frame::Frame;
use crate::greeting::{Greeting, greet_server};
use crate::lanes::Lanes;
use crate::lease::Leases;
use crate::outbox::Outbox;
use crate::transport::Connection;

const RETRY_MIN: Duration = Duration::from_millis(5);
const RETRY_MAX: Duration = Duration::from_secs(1);

pub(crate) struct Link {
    local: Rc<Endpoint>,
    leases: Rc<Leases>,
    peer: Rank,
    pending: RefCell<BTreeMap<u64, Pending>>,
    ids: Counter,
    connections: Counter,
    outbox: RefCell<Option<Rc<Outbox>>>,
    is_driven: Cell<bool>,
    heard: Cell<Option<Instant>>,
    /// Its silence until then was due to a disk.
    excused: Cell<Option<Instant>>,
    busy: Notify,
    /// The peer's address that worked last.
    candidate: Cell<usize>,
}

struct Pending {
    request: Frame,
    asked: Instant,
    /// When the caller gives up, even if the peer is not silent.
    until: Option<Instant>,
    reply: oneshot::Sender<Result<Frame>>,
}

impl Link {
    pub(crate) fn new(local: Rc<Endpoint>, leases: Rc<Leases>, peer: Rank) -> Link {
        let (pending, ids, connections, outbox, is_driven, heard, excused, busy, candidate) =
            Default::default();
        Link {
            local,
            leases,
            peer,
            pending,
            ids,
            connections,
            outbox,
            is_driven,
            heard,
            excused,
            busy,
            candidate,
        }
    }

    /// Sends a request and waits for its reply. An error means that the peer is down.
    pub(crate) async fn send(
        self: Rc<Self>,
        request: Frame,
        until: Option<Instant>,
    ) -> Result<Frame> {
        self.local.check(self.peer)?;
        self.local.counters.calls_sent.add(1);
        let reply = self.submit(request, until);
        if !self.is_driven.replace(true) {
            tokio::task::spawn_local(self.drive());
        }
        reply.await.unwrap_or_else(|_| Err(Error::io("the daemon is stopping")))
    }

    fn submit(
        &self,
        mut request: Frame,
        until: Option<Instant>,
    ) -> oneshot::Receiver<Result<Frame>> {
        request.id = self.ids.next();
        if let Some(outbox) = &*self.outbox.borrow() {
            outbox.push(request.clone());
        }
        let ((reply, receiver), asked) = (oneshot::channel(), Instant::now());
        self.pending.borrow_mut().insert(request.id, Pending { request, asked, until, reply });
        self.busy.notify_one();
        receiver
    }

    async fn drive(self: Rc<Self>) {
        let (peer, mut pause) = (self.peer, RETRY_MIN);
        let last_failure = RefCell::new(String::from("no answer"));
        while !self.pending.borrow().is_empty() || self.local.check(peer).is_err() {
            let attempt = async {
                let heard = self.heard.get();
                let Err(failure) = self.converse().await;
                self.outbox.take();
                tracing::debug!("link to node {peer}: {failure}");
                *last_failure.borrow_mut() = failure.to_string();
                pause =
                    if self.heard.get() == heard { RETRY_MAX.min(pause * 2) } else { RETRY_MIN };
                sleep(pause.min(self.local.config.deadline / 10)).await;
            };
            tokio::select! {
                biased;
                () = attempt => {}
                () = self.watch() => self.declare_down(&last_failure.borrow()),
            }
        }
        self.is_driven.set(false);
    }

    fn declare_down(&self, reason: &str) {
        self.outbox.take();
        let error = Error::io(format!("node {} is down: {reason}", self.peer));
        for pending in self.pending.take().into_values() {
            _ = pending.reply.send(Err(error.clone()));
        }
        self.local.mark_down(self.peer, error);
    }

    /// Since when the peer has owed an answer without sending anything.
    fn silent_since(&self) -> Option<Instant> {
        let oldest = self.pending.borrow().first_key_value().map(|(_, pending)| pending.asked);
        oldest.and(oldest.max(self.heard.get()).max(self.excused.get()))
    }

    fn silence_max(&self) -> Duration {
        self.local.config.deadline * 8 / 10
    }

    /// The soonest that the caller of a request that leaves now may give up on it.
    fn soonest_failure(&self, request: &Frame) -> Instant {
        let down = self.silent_since().map(|since| since + self.silence_max());
        let until = self.pending.borrow().get(&request.id).and_then(|call| call.until);
        down.into_iter()
            .chain(until)
            .fold(Instant::now() + self.local.request_lifetime(), Instant::min)
    }

    /// Returns when the peer has been silent too long. Pings tell a slow call from a dead peer.
    async fn watch(&self) {
        let tick = self.local.tick();
        loop {
            let silence = self.silent_since().map_or(Duration::ZERO, |since| since.elapsed());
            if silence >= self.silence_max() {
                return;
            } else if silence >= tick && self.outbox.borrow().is_some() {
                self.submit(encode_request(Ping), None);
            } else if self.pending.borrow().is_empty() {
                self.busy.notified().await;
            }
            let (due, transport) = (Instant::now() + tick, &self.local.config.transport);
            let is_held_up = silence >= 2 * tick
                && timeout_at(due, transport.is_held_up(self.peer)).await == Ok(true);
            sleep_until(due).await;
            // Nor is the peer to blame for a time in which this daemon stood still.
            if is_held_up || due.elapsed() > 2 * tick {
                self.excused.set(Some(Instant::now()));
            }
        }
    }

    async fn connect(&self) -> io::Result<(Connection, Greeting)> {
        let config = &self.local.config;
        let candidates = config.transport.candidates(self.peer);
        let mut failure = io::Error::other("it has no address");
        for candidate in (0..candidates).map(|turn| (self.candidate.get() + turn) % candidates) {
            let attempt = async {
                let mut connection = config.transport.connect(self.peer, candidate).await?;
                let serial = self.connections.next();
                let greeting =
                    greet_server(&self.local, &mut connection, self.peer, serial).await?;
                Ok::<_, io::Error>((connection, greeting))
            };
            match timeout(config.deadline / 4, attempt).await {
                Ok(Ok(connection)) => {
                    self.candidate.set(candidate);
                    return Ok(connection);
                }
                Ok(Err(error)) => failure = error,
                Err(_) => failure = io::Error::other("no answer"),
            }
        }
        Err(failure)
    }

    async fn converse(self: &Rc<Self>) -> io::Result<Infallible> {
        let (Connection { mut reader, writer }, greeting) = self.connect().await?;
        let (config, clock) = (&self.local.config, ServerClock::new(greeting.clock_us));
        let (outbox, lanes) =
            (Rc::new(Outbox::default()), Lanes::new(config.transport.lane_limits()));
        self.pending.borrow().values().for_each(|pending| outbox.push(pending.request.clone()));
        *self.outbox.borrow_mut() = Some(outbox.clone());
        let (last_repeat, repeats_left) = (self.ids.get(), Cell::new(self.pending.borrow().len()));
        let received = Cell::new(0u32);
        let complete = |request: &mut Frame| {
            request.clock_us = clock.least_at(self.soonest_failure(request));
            (request.stamp, request.received) = (config.clock.now(), received.get());
            (request.epoch, request.follows_repeats) =
                (config.map.epoch(), repeats_left.get() == 0);
            repeats_left.update(|left| left - usize::from(request.id <= last_repeat));
        };
        let receive = async {
            loop {
                let reply = Frame::read(&mut reader, config.buffers.as_ref()).await?;
                clock.note(reply.clock_us, Instant::now());
                lanes.keep_up(self.local.tick()).await;
                received.update(|count| count.wrapping_add(1));
                self.take_reply(reply, &lanes)?;
            }
        };
        let grow = async {
            let open = || config.transport.open_lane(self.peer, self.candidate.get());
            if let Err(error) = lanes.grow(config.rank, &greeting.lane_key, open).await {
                tracing::debug!("link to node {}: {error}", self.peer);
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            failure = outbox.write_to(&lanes, writer, complete) => failure,
            failure = receive => failure,
            failure = lanes.failure() => Err(failure),
            failure = grow => failure,
        }
    }

    fn take_reply(self: &Rc<Self>, reply: Frame, lanes: &Rc<Lanes>) -> io::Result<()> {
        self.local.config.clock.observe(reply.stamp);
        let asked = self.pending.borrow().get(&reply.id).map(|pending| pending.asked);
        asked.inspect(|asked| self.leases.renew(self.peer, reply.lease_epoch, *asked));
        lanes.note(reply.parcel.map_or(reply.bulk.len(), |(_, length)| length));
        let Some(parcel) = reply.parcel else {
            self.deliver(reply);
            return Ok(());
        };
        let this = self.clone();
        let deliver = move |bulk| {
            this.deliver(Frame { bulk, ..reply });
            Ok(())
        };
        lanes.receive(parcel, self.local.config.buffers.as_ref(), deliver)
    }

    fn deliver(&self, reply: Frame) {
        self.heard.set(Some(Instant::now()));
        if let Some(pending) = self.pending.borrow_mut().remove(&reply.id) {
            _ = pending.reply.send(Ok(reply));
        }
    }
}
