//! The listener: accepts peers and answers their calls. Whatever goes wrong ends one connection.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_base::task;
use mayfly_cluster::Epoch;
use mayfly_protocol::Rank;
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::endpoint::Endpoint;
use crate::expiry::Expiry;
use crate::frame::Frame;
use crate::greeting::{Greeting, greet_caller};
use crate::lanes::{LaneKey, Lanes, TICKET_BYTES};
use crate::lease::Leases;
use crate::reply_cache::{Channel, ReplyCache};
use crate::router::{Envelope, Router};
use crate::transport::{Arrival, Connection, Lane};

/// Connections that have not proved themselves yet.
const STRANGERS_MAX: usize = 512;
/// A peer's further requests wait in the network while this many are being served.
const CALLS_PER_PEER_MAX: usize = 1 << 16;
/// They also wait while the replies that it has yet to read take this part of `--memory`.
const MEMORY_PER_REPLY_BYTE: u64 = 64;
const RETRY: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    local: Rc<Endpoint>,
    leases: Rc<Leases>,
    router: Rc<Router>,
    /// By rank and store id.
    callers: RefCell<BTreeMap<(Rank, u64), Rc<Caller>>>,
}

/// A peer that calls this daemon.
#[derive(Default)]
pub(crate) struct Caller {
    /// The incarnation and serial number of its newest connection.
    newest: Cell<(u32, u64)>,
    /// Of that connection.
    lanes: RefCell<(LaneKey, Weak<Lanes>)>,
    /// Ends the connection before that one.
    superseded: Notify,
    pub(crate) replies: RefCell<Rc<ReplyCache>>,
    /// Each call that is being served has a reference.
    at_work: Rc<()>,
}

impl Caller {
    /// Goes on with a new connection. Requests that linger in an older one are never read.
    fn switch_to(&self, greeting: &Greeting) -> io::Result<()> {
        let (old, new) = (self.newest.get(), (greeting.incarnation, greeting.serial));
        if new <= old {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        self.newest.set(new);
        self.superseded.notify_waiters();
        if new.0 != old.0 {
            self.replies.take();
        }
        Ok(())
    }
}

impl Listener {
    pub(crate) fn new(local: Rc<Endpoint>, leases: Rc<Leases>, router: Rc<Router>) -> Rc<Listener> {
        Rc::new(Listener { local, leases, router, callers: RefCell::default() })
    }

    pub(crate) fn caller(&self, rank: Rank, store_id: u64) -> Rc<Caller> {
        self.callers.borrow_mut().entry((rank, store_id)).or_default().clone()
    }

    pub(crate) async fn run(self: Rc<Self>) {
        let strangers = Arc::new(Semaphore::new(STRANGERS_MAX));
        while let Ok(stranger) = strangers.clone().acquire_owned().await {
            match self.local.config.transport.accept().await {
                Ok(Arrival::Control(handshake)) => {
                    _ = spawn_local(self.clone().serve(handshake, stranger))
                }
                Ok(Arrival::Lane(lane)) => _ = spawn_local(self.clone().admit(lane, stranger)),
                Err(error) => {
                    tracing::warn!("cannot accept a peer: {error}");
                    sleep(RETRY).await;
                }
            }
        }
    }

    async fn admit(self: Rc<Self>, lane: Lane, _stranger: impl Sized) {
        let ticket = timeout(self.local.config.deadline / 4, lane.receive(TICKET_BYTES, None));
        let Ok(Ok(ticket)) = ticket.await else { return };
        let rank = Rank(u16::from_le_bytes([ticket[0], ticket[1]]));
        let caller = self.local.roster.store_of(rank).map(|store_id| self.caller(rank, store_id));
        let lanes = caller.map(|caller| caller.lanes.borrow().clone());
        if let Some((key, lanes)) = lanes.and_then(|(key, lanes)| Some((key, lanes.upgrade()?))) {
            lanes.admit(&key, &ticket, lane);
        }
    }

    async fn serve(
        self: Rc<Self>,
        handshake: LocalBoxFuture<'_, io::Result<Connection>>,
        stranger: impl Sized,
    ) {
        let greet = async {
            let mut connection = handshake.await?;
            io::Result::Ok((greet_caller(&self.local, &mut connection).await?, connection))
        };
        let greeted = timeout(self.local.config.deadline / 4, greet).await;
        drop(stranger);
        match greeted.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok((greeting, connection)) => {
                let Err(failure) = self.answer_calls(greeting, connection).await;
                if failure.kind() == io::ErrorKind::InvalidData {
                    tracing::warn!("dropped the connection from node {}: {failure}", greeting.rank);
                }
            }
            Err(error) => tracing::debug!("turned a peer away: {error}"),
        }
    }

    async fn answer_calls(
        self: &Rc<Self>,
        greeting: Greeting,
        Connection { mut reader, writer }: Connection,
    ) -> io::Result<Infallible> {
        let (config, roster, from) = (&self.local.config, &self.local.roster, greeting.rank);
        let (is_member, carried) =
            (|| roster.admits(from, greeting.store_id), Cell::new(Epoch::FIRST));
        let (caller, channel) = (self.caller(from, greeting.store_id), Rc::new(Channel::default()));
        caller.switch_to(&greeting)?;
        let lanes = Lanes::new(config.transport.lane_limits());
        caller.lanes.replace((greeting.lane_key, Rc::downgrade(&lanes)));
        let receive = async {
            loop {
                channel
                    .outbox
                    .shrink_to((config.memory_bytes / MEMORY_PER_REPLY_BYTE) as usize)
                    .await;
                while Rc::strong_count(&caller.at_work) > CALLS_PER_PEER_MAX {
                    sleep(RETRY).await;
                }
                let request = Frame::read(&mut reader, None).await?;
                lanes.keep_up(self.local.tick()).await;
                // Most calls are answered at once, and the writer below has its turn next.
                channel.outbox.expect_poll();
                config.clock.observe(request.stamp);
                roster.take_in(&request)?;
                if is_member() {
                    self.leases.note_request(from);
                }
                let is_new = caller.replies.borrow().is_new(&request, &channel);
                let channel = Rc::downgrade(&channel);
                match request.parcel {
                    Some(parcel) => {
                        let (this, caller, serial) =
                            (self.clone(), caller.clone(), caller.newest.get());
                        lanes.receive(parcel, None, move |bulk| {
                            match is_new && caller.newest.get() == serial {
                                true => this.start_call(
                                    &greeting,
                                    &caller,
                                    channel,
                                    Frame { bulk, ..request },
                                ),
                                false => Ok(()),
                            }
                        })?;
                    }
                    None if is_new => self.start_call(&greeting, &caller, channel, request)?,
                    None => {}
                }
            }
        };
        let complete = |reply: &mut Frame| {
            (reply.lease_epoch, reply.clock_us) = (self.leases.epoch(from), self.local.clock_us());
            reply.stamp = config.clock.now();
            reply.grants_lease = is_member() && self.leases.is_held(config.rank);
            roster.complete(reply, &carried);
        };
        tokio::select! {
            biased;
            () = caller.superseded.notified() => Err(io::ErrorKind::ConnectionAborted.into()),
            failure = receive => failure,
            failure = channel.outbox.write_to(&lanes, writer, complete) => failure,
            failure = lanes.failure() => Err(failure),
        }
    }

    fn start_call(
        &self,
        &Greeting { rank: from, store_id, .. }: &Greeting,
        caller: &Caller,
        channel: Weak<Channel>,
        request: Frame,
    ) -> io::Result<()> {
        let local = self.local.clone();
        local.counters.calls_served.add(1);
        let replies = Rc::downgrade(&caller.replies.borrow());
        let at = local.started.checked_add(Duration::from_micros(request.clock_us));
        let (id, expiry) = (request.id, Expiry { at, caller: Some(replies.clone()) });
        let (roster, map) = (&local.roster, local.roster.map());
        // Whoever has made a request before either node's tenure has given it up.
        let is_current = request.epoch >= map.tenure(from).since.max(roster.tenure().since);
        let is_from_member = !roster.has_failover() || roster.admits(from, store_id) && is_current;
        let envelope = Envelope {
            from,
            expiry,
            arrival: Some(local.clone()),
            journal: local.config.journal.clone(),
        };
        let Some(reply) = self.router.answer(request, envelope, is_from_member) else {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a request is not valid"));
        };
        caller.replies.borrow().admit(id, channel);
        let at_work = caller.at_work.clone();
        task::start(async move {
            let reply = Frame { id, ..reply.await };
            drop(at_work);
            local.counters.bulk_bytes_served.add(reply.bulk.len() as u64);
            if let Some(replies) = replies.upgrade() {
                replies.answer(reply);
            }
        });
        Ok(())
    }
}
