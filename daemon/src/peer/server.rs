//! The server: accepts peers and answers their calls. Whatever goes wrong ends one connection.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::calls::Dispatch;
use super::expiry::Expiry;
use super::frame::Frame;
use super::greeting::Greeting;
use super::replies::{Channel, ReplyCache};
use super::transport::Connection;
use crate::node::Node;
use crate::task;

/// Connections that have not proved themselves yet.
const STRANGERS_MAX: usize = 512;
/// A peer's further requests wait in the network while this many are being served.
const CALLS_PER_PEER_MAX: usize = 1 << 16;
/// They also wait while the replies that it has yet to read take this part of `--memory`.
const MEMORY_PER_REPLY_BYTE: u64 = 64;
/// After such a request its reply leaves, and all else has a turn, before the next is read. The next
/// is mostly there already, and until they are answered neither this peer's writers nor ours go on.
const LONG_REQUEST_BYTES: usize = 512 << 10;
const RETRY: Duration = Duration::from_millis(100);

/// What a server keeps of a peer that calls it.
#[derive(Default)]
pub(super) struct Caller {
    /// The incarnation and serial number of its newest connection.
    newest: Cell<(u32, u64)>,
    /// Ends the connection before that one.
    superseded: Notify,
    pub(super) replies: RefCell<Rc<ReplyCache>>,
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

pub(crate) async fn serve(node: Node, dispatch: Dispatch) {
    let strangers = Arc::new(Semaphore::new(STRANGERS_MAX));
    while let Ok(stranger) = strangers.clone().acquire_owned().await {
        let handshake = match node.peers.transport.accept().await {
            Ok(handshake) => handshake,
            Err(error) => {
                tracing::warn!("cannot accept a peer: {error}");
                sleep(RETRY).await;
                continue;
            }
        };
        let node = node.clone();
        spawn_local(async move {
            let greet = async {
                let mut connection = handshake.await?;
                io::Result::Ok((node.greet_caller(&mut connection).await?, connection))
            };
            let greeted = timeout(node.settings.deadline / 4, greet).await;
            drop(stranger);
            match greeted.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok((greeting, connection)) => {
                    let from = greeting.rank;
                    let Err(failure) = answer_calls(&node, greeting, connection, dispatch).await;
                    if failure.kind() == io::ErrorKind::InvalidData {
                        tracing::warn!("dropped the connection from node {from}: {failure}");
                    }
                }
                Err(error) => tracing::debug!("turned a peer away: {error}"),
            }
        });
    }
}

async fn answer_calls(
    node: &Node,
    greeting: Greeting,
    Connection { mut reader, writer }: Connection,
    dispatch: Dispatch,
) -> io::Result<Infallible> {
    let (from, peer) = (greeting.rank, node.peers.get(greeting.rank));
    let (caller, channel) = (&peer.caller, Rc::new(Channel::default()));
    caller.switch_to(&greeting)?;
    let receive = async {
        loop {
            channel
                .outbox
                .drain_to((node.settings.memory_bytes / MEMORY_PER_REPLY_BYTE) as usize)
                .await;
            while Rc::strong_count(&caller.at_work) > CALLS_PER_PEER_MAX {
                sleep(RETRY).await;
            }
            let request = Frame::read(&mut reader, None).await?;
            // Most calls are answered at once, and the writer below has its turn next.
            channel.outbox.expect_poll();
            peer.granted.last_request.set(Some(Instant::now()));
            node.clock.observe(request.stamp);
            if !caller.replies.borrow().admit(&request, &channel) {
                continue;
            }
            node.counters.calls_served.add(1);
            let invalid = || io::Error::new(io::ErrorKind::InvalidData, "a request is not valid");
            let is_long = request.bulk.len() >= LONG_REQUEST_BYTES;
            let replies = Rc::downgrade(&caller.replies.borrow());
            let at = node.started.checked_add(Duration::from_micros(request.clock_us));
            let (id, expiry) = (request.id, Expiry { at, caller: Some(replies.clone()) });
            let reply = dispatch(node, from, request, expiry).ok_or_else(|| {
                caller.replies.borrow().forget(id);
                invalid()
            })?;
            let (node, at_work) = (node.clone(), caller.at_work.clone());
            task::start(async move {
                let reply = reply.await;
                drop(at_work);
                node.counters.bulk_bytes_served.add(reply.bulk.len() as u64);
                if let Some(replies) = replies.upgrade() {
                    replies.answer(reply);
                }
            });
            if is_long {
                yield_now().await;
            }
        }
    };
    let complete = |reply: &mut Frame| {
        (reply.era, reply.clock_us) = (node.era(&peer.granted), node.clock_us());
        reply.stamp = node.clock.now();
    };
    tokio::select! {
        biased;
        () = caller.superseded.notified() => Err(io::ErrorKind::ConnectionAborted.into()),
        failure = receive => failure,
        failure = channel.outbox.write_to(writer, complete) => failure,
    }
}
