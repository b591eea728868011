//! A link: this daemon's connection to one peer that it calls, and its failure detector.
//!
//! A link reconnects and sends its calls again for as long as the peer may only be restarting.
//! A peer that stays silent for the deadline is *down*: calls to it fail at once, and the link
//! keeps trying to connect until it is back. Where the map can change, the link first reports the
//! peer to the voters, and the calls for what moves to another node go there instead.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Counter, Error, Result, assemble};
use mayfly_cluster::Epoch;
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
use crate::target::Target;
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
    /// Set once its present silence has been reported.
    report: RefCell<Option<Report>>,
    busy: Notify,
    /// The peer's address that worked last.
    candidate: Cell<usize>,
}

struct Report {
    due: Instant,
    is_decided: Rc<Cell<bool>>,
}

/// How a request is to be sent.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) target: Target,
    pub(crate) is_for_outsiders: bool,
    /// When the caller gives up, even if the peer is not silent.
    pub(crate) until: Option<Instant>,
}

struct Pending {
    request: Frame,
    asked: Instant,
    terms: Terms,
    reply: oneshot::Sender<Result<Frame>>,
}

impl Link {
    pub(crate) fn new(local: &Rc<Endpoint>, leases: &Rc<Leases>, peer: Rank) -> Link {
        assemble!(Link { local, leases, peer; pending, ids, connections, outbox, is_driven, heard, excused, report, busy, candidate })
    }

    /// Ends the calls that a new map sends elsewhere, or that this node has made in an earlier tenure.
    pub(crate) fn follow(&self, has_new_tenure: bool) {
        let is_over = |_: &u64, Pending { terms, .. }: &mut Pending| {
            has_new_tenure && !terms.is_for_outsiders
                || terms.target.resolve(&self.local.roster) != Ok(self.peer)
        };
        for (_, pending) in self.pending.borrow_mut().extract_if(.., is_over) {
            _ = pending.reply.send(Err(Error::moved()));
        }
    }

    /// Takes the peer for up, and counts its silence from now.
    pub(crate) fn forgive(&self) {
        self.excused.set(Some(Instant::now()));
        self.report.take();
        self.local.mark_up(self.peer);
    }

    /// Sends a request and waits for its reply. An error means that the peer is down, or no longer the target.
    pub(crate) async fn send(self: Rc<Self>, request: Frame, terms: Terms) -> Result<Frame> {
        self.local.check(self.peer)?;
        self.local.counters.calls_sent.add(1);
        let reply = self.submit(request, terms);
        if !self.is_driven.replace(true) {
            tokio::task::spawn_local(self.drive());
        }
        reply.await.unwrap_or_else(|_| Err(Error::io("the daemon is stopping")))
    }

    fn submit(&self, mut request: Frame, terms: Terms) -> oneshot::Receiver<Result<Frame>> {
        request.id = self.ids.next();
        if let Some(outbox) = &*self.outbox.borrow() {
            outbox.push(request.clone());
        }
        let ((reply, receiver), asked) = (oneshot::channel(), Instant::now());
        self.pending.borrow_mut().insert(request.id, Pending { request, asked, terms, reply });
        self.busy.notify_one();
        receiver
    }

    async fn drive(self: Rc<Self>) {
        let (peer, mut pause) = (self.peer, RETRY_MIN);
        let last_failure = RefCell::new(String::from("no answer"));
        // A node that is out and holds nothing makes itself heard when it is back.
        let is_gone = || {
            self.local.roster.is_out(peer) && self.local.roster.map().partitions_on(peer).is_empty()
        };
        while !self.pending.borrow().is_empty() || self.local.check(peer).is_err() && !is_gone() {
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
        self.report.take();
        let error = Error::io(format!("node {} is down: {reason}", self.peer));
        if !self.may_be_starting() {
            self.local.mark_down(self.peer, error.clone());
        }
        for pending in self.pending.take().into_values() {
            _ = pending.reply.send(Err(error.clone()));
        }
    }

    /// Whether the peer has never been met, and no caller has counted on it.
    fn may_be_starting(&self) -> bool {
        let is_casual = |pending: &Pending| matches!(pending.terms.target, Target::Anyone(_));
        self.local.roster.store_of(self.peer).is_none()
            && self.pending.borrow().values().all(is_casual)
    }

    pub(crate) fn silence(&self) -> Duration {
        self.silent_since().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Has a silent peer reported, once. Returns until when its calls wait for what comes of that.
    fn await_verdict(&self) -> Option<Instant> {
        let roster = &self.local.roster;
        let arbiter =
            roster.arbiter().filter(|_| roster.has_failover() && !self.may_be_starting())?;
        let mut report = self.report.borrow_mut();
        let report = report.get_or_insert_with(|| {
            let (is_decided, silent) = (Rc::new(Cell::new(false)), roster.map().tenure(self.peer));
            let decided = is_decided.clone();
            tokio::task::spawn_local(async move {
                arbiter.report(silent).await;
                decided.set(true);
            });
            Report { due: Instant::now() + self.local.verdict_time(), is_decided }
        });
        // The partitions of a node that is out are about to move.
        (!report.is_decided.get() || roster.is_out(self.peer)).then_some(report.due)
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
        // One that is no longer pending has been given up.
        let until = self
            .pending
            .borrow()
            .get(&request.id)
            .map_or(Some(self.local.started), |call| call.terms.until);
        down.into_iter()
            .chain(until)
            .fold(Instant::now() + self.local.request_lifetime(), Instant::min)
    }

    /// Returns when the peer has been silent too long. Pings tell a slow call from a dead peer.
    async fn watch(&self) {
        let tick = self.local.tick();
        loop {
            let (silence, now) = (self.silence(), Instant::now());
            let verdict_due = match silence >= self.local.suspicion_time() {
                true => self.await_verdict().filter(|due| now < *due),
                false => self.report.take().and(None),
            };
            if silence >= self.silence_max() && verdict_due.is_none() {
                return;
            } else if silence >= tick && self.outbox.borrow().is_some() {
                let terms = Terms { target: self.peer.into(), is_for_outsiders: true, until: None };
                self.submit(encode_request(Ping), terms);
            } else if self.pending.borrow().is_empty() {
                self.busy.notified().await;
            }
            let marks = [self.local.suspicion_time(), self.silence_max()];
            let marks = marks.into_iter().filter(|mark| *mark > self.silence());
            let pause =
                marks.map(|mark| mark.saturating_sub(self.silence())).fold(tick, Duration::min);
            let due = verdict_due.into_iter().fold(Instant::now() + pause, Instant::min);
            let transport = &self.local.config.transport;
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
        let (received, carried) = (Cell::new(0u32), Cell::new(Epoch::FIRST));
        let complete = |request: &mut Frame| {
            request.clock_us = clock.least_at(self.soonest_failure(request));
            (request.stamp, request.received) = (config.clock.now(), received.get());
            request.follows_repeats = repeats_left.get() == 0;
            self.local.roster.complete(request, &carried);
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
        self.local.roster.take_in(&reply)?;
        let asked = self.pending.borrow().get(&reply.id).map(|pending| pending.asked);
        asked.inspect(|asked| self.leases.renew(self.peer, &reply, *asked));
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
