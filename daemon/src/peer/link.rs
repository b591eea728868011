//! Links: this daemon's connection to each peer that it calls.
//!
//! A link reconnects and sends its calls again for as long as the peer may only be restarting.
//! A peer that stays silent for the deadline is *down*: calls to it fail at once, and the link
//! keeps knocking until it is back.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use mayfly_protocol::Rank;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::calls::{Ping, request};
use super::expiry::ServerClock;
use super::frame::Frame;
use super::lease::{GrantedLease, HeldLease};
use super::outbox::Outbox;
use super::server::Caller;
use super::transport::{Connection, Transport};
use crate::counters::Counter;
use crate::error::{Error, Result};
use crate::node::Node;

const RETRY_MIN: Duration = Duration::from_millis(5);
const RETRY_MAX: Duration = Duration::from_secs(1);

/// What this daemon knows of the others.
pub(crate) struct Peers {
    pub(super) transport: Rc<dyn Transport>,
    known: RefCell<FxHashMap<Rank, Rc<Peer>>>,
}

struct Pending {
    request: Frame,
    asked: Instant,
    /// When the caller gives up, even if the peer is not silent.
    until: Option<Instant>,
    reply: oneshot::Sender<Result<Frame>>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) held: HeldLease,
    pub(super) granted: GrantedLease,
    pub(super) caller: Caller,
    pub(super) birth: Cell<Option<u64>>,
    pending: RefCell<BTreeMap<u64, Pending>>,
    ids: Counter,
    connections: Counter,
    outbox: RefCell<Option<Rc<Outbox>>>,
    driven: Cell<bool>,
    /// Why the peer counts as down.
    pub(super) down: RefCell<Option<Error>>,
    heard: Cell<Option<Instant>>,
    busy: Notify,
    candidate: Cell<usize>,
}

impl Peers {
    pub(crate) fn new(transport: Rc<dyn Transport>) -> Peers {
        Peers { transport, known: RefCell::default() }
    }

    pub(super) fn get(&self, rank: Rank) -> Rc<Peer> {
        self.known.borrow_mut().entry(rank).or_default().clone()
    }

    /// Fails if `rank` is down.
    pub(crate) fn check(&self, rank: Rank) -> Result<()> {
        self.known
            .borrow()
            .get(&rank)
            .and_then(|peer| peer.down.borrow().clone())
            .map_or(Ok(()), Err)
    }
}

impl Peer {
    fn submit(
        &self,
        mut request: Frame,
        until: Option<Instant>,
    ) -> oneshot::Receiver<Result<Frame>> {
        request.id = self.ids.next();
        if let Some(outbox) = &*self.outbox.borrow() {
            outbox.push(request.clone());
        }
        let (reply, receiver) = oneshot::channel();
        self.pending
            .borrow_mut()
            .insert(request.id, Pending { request, asked: Instant::now(), until, reply });
        self.busy.notify_one();
        receiver
    }

    /// Since when the peer has owed an answer without sending anything.
    fn silent_since(&self) -> Option<Instant> {
        let oldest = self.pending.borrow().first_key_value().map(|(_, pending)| pending.asked);
        oldest.map(|asked| asked.max(self.heard.get().unwrap_or(asked)))
    }

    fn declare_down(&self, error: Error) {
        tracing::warn!("{error}");
        for pending in self.pending.take().into_values() {
            _ = pending.reply.send(Err(error.clone()));
        }
        *self.down.borrow_mut() = Some(error);
    }
}

impl Node {
    /// Sends a request and waits for its reply. An error means that the peer is down.
    pub(super) async fn send(
        &self,
        rank: Rank,
        request: Frame,
        until: Option<Instant>,
    ) -> Result<Frame> {
        if !request.fits() || rank.0 >= self.settings.nodes {
            return Err(Error::io(format!("a request for node {rank} is out of bounds")));
        }
        self.peers.check(rank)?;
        self.counters.calls_sent.add(1);
        let peer = self.peers.get(rank);
        let reply = peer.submit(request, until);
        if !peer.driven.replace(true) {
            tokio::task::spawn_local(self.clone().drive(rank, peer));
        }
        reply.await.unwrap_or_else(|_| Err(Error::io("the daemon is stopping")))
    }

    async fn drive(self, rank: Rank, peer: Rc<Peer>) {
        let mut pause = RETRY_MIN;
        let last_failure = RefCell::new(String::from("no answer"));
        while !peer.pending.borrow().is_empty() || peer.down.borrow().is_some() {
            let attempt = async {
                let heard = peer.heard.get();
                let Err(failure) = self.converse(rank, &peer).await;
                peer.outbox.take();
                tracing::debug!("link to node {rank}: {failure}");
                *last_failure.borrow_mut() = failure.to_string();
                pause =
                    if peer.heard.get() == heard { RETRY_MAX.min(pause * 2) } else { RETRY_MIN };
                sleep(pause.min(self.settings.deadline / 10)).await;
            };
            tokio::select! {
                biased;
                () = attempt => {}
                () = self.watch(&peer) => {
                    peer.outbox.take();
                    peer.declare_down(Error::io(format!("node {rank} is down: {}", last_failure.borrow())));
                }
            }
        }
        peer.driven.set(false);
    }

    fn silence_max(&self) -> Duration {
        self.settings.deadline * 8 / 10
    }

    /// The soonest that the caller of a request that leaves now may give up on it.
    fn soonest_failure(&self, peer: &Peer, request: &Frame) -> Instant {
        let now = Instant::now();
        let down = peer.silent_since().map(|since| since + self.silence_max());
        let until = peer.pending.borrow().get(&request.id).and_then(|call| call.until);
        down.into_iter().chain(until).fold(now + self.request_lifetime(), Instant::min)
    }

    /// Returns when the peer has been silent too long. Pings tell a slow call from a dead peer.
    async fn watch(&self, peer: &Peer) {
        let tick = self.settings.deadline / 10;
        loop {
            let silence = peer.silent_since().map_or(Duration::ZERO, |since| since.elapsed());
            if silence >= self.silence_max() {
                return;
            } else if silence >= tick && peer.outbox.borrow().is_some() {
                peer.submit(request(Ping), None);
            } else if peer.pending.borrow().is_empty() {
                peer.busy.notified().await;
            }
            sleep(tick).await;
        }
    }

    async fn connect(&self, rank: Rank, peer: &Peer) -> io::Result<(Connection, ServerClock)> {
        let candidates = self.peers.transport.candidates(rank);
        let mut failure = io::Error::other("it has no address");
        for candidate in (0..candidates).map(|turn| (peer.candidate.get() + turn) % candidates) {
            let attempt = async {
                let mut connection = self.peers.transport.connect(rank, candidate).await?;
                let serial = peer.connections.next();
                let greeting = self.greet_server(&mut connection, rank, serial).await?;
                Ok::<_, io::Error>((connection, ServerClock::new(greeting.clock_us)))
            };
            match timeout(self.settings.deadline / 4, attempt).await {
                Ok(Ok(connection)) => {
                    peer.candidate.set(candidate);
                    return Ok(connection);
                }
                Ok(Err(error)) => failure = error,
                Err(_) => failure = io::Error::other("no answer"),
            }
        }
        Err(failure)
    }

    async fn converse(&self, rank: Rank, peer: &Peer) -> io::Result<Infallible> {
        let (Connection { mut reader, writer }, clock) = self.connect(rank, peer).await?;
        let (outbox, received) = (Rc::new(Outbox::default()), Cell::new(0u32));
        peer.pending.borrow().values().for_each(|pending| outbox.push(pending.request.clone()));
        *peer.outbox.borrow_mut() = Some(outbox.clone());
        let complete = |request: &mut Frame| {
            request.clock_us = clock.least_at(self.soonest_failure(peer, request));
            (request.stamp, request.received) = (self.clock.now(), received.get());
        };
        let receive = async {
            loop {
                let reply = Frame::read(&mut reader, Some(&self.stream_pool)).await?;
                let now = Instant::now();
                peer.heard.set(Some(now));
                self.clock.observe(reply.stamp);
                clock.note(reply.clock_us, now);
                received.update(|count| count.wrapping_add(1));
                let pending = peer.pending.borrow_mut().remove(&reply.id);
                if let Some(pending) = pending {
                    self.renew_lease(rank, &peer.held, reply.era, pending.asked);
                    _ = pending.reply.send(Ok(reply));
                }
            }
        };
        tokio::select! {
            biased;
            failure = outbox.write_to(writer, complete) => failure,
            failure = receive => failure,
        }
    }
}
