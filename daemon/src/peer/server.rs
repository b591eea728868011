//! The server: accepts peers and answers their calls. Whatever goes wrong ends one connection.

use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use mayfly_protocol::Rank;
use tokio::io::BufReader;
use tokio::sync::Semaphore;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::calls::Dispatch;
use super::frame::Frame;
use super::handshake::Role;
use super::link::READ_BUFFER_BYTES;
use super::outbox::Outbox;
use super::transport::Connection;
use crate::node::Node;
use crate::task;

/// Connections that have not proved themselves yet.
const STRANGERS_MAX: usize = 512;
/// A peer's further requests wait in the network while this many are being served.
const CALLS_PER_PEER_MAX: usize = 1 << 16;
/// They also wait while it has this much left to read.
const REPLY_BYTES_MAX: usize = 8 << 20;
/// After such a request its reply leaves, and all else has a turn, before the next is read. The next
/// is mostly there already, and until they are answered neither this peer's writers nor ours go on.
const LONG_REQUEST_BYTES: usize = 512 << 10;
const RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn serve(node: Node, dispatch: Dispatch) {
    let strangers = Arc::new(Semaphore::new(STRANGERS_MAX));
    while let Ok(stranger) = strangers.clone().acquire_owned().await {
        let mut connection = match node.peers.transport.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                tracing::warn!("cannot accept a peer: {error}");
                sleep(RETRY).await;
                continue;
            }
        };
        let node = node.clone();
        spawn_local(async move {
            let greeted =
                timeout(node.settings.deadline / 4, node.greet(&mut connection, Role::Server))
                    .await;
            drop(stranger);
            match greeted.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(from) => {
                    let Err(failure) = answer_calls(&node, from, connection, dispatch).await;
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
    from: Rank,
    connection: Connection,
    dispatch: Dispatch,
) -> io::Result<Infallible> {
    let Connection { reader, mut writer } = connection;
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, reader);
    let peer = node.peers.get(from);
    // A request that lingers in an old connection must not overtake its own repetition.
    peer.superseded.notify_waiters();
    // Each call that is being served has a reference.
    let outbox = Rc::new(Outbox::default());
    let receive = async {
        loop {
            outbox.drain_to(REPLY_BYTES_MAX).await;
            while Rc::strong_count(&outbox) > CALLS_PER_PEER_MAX {
                sleep(RETRY).await;
            }
            let request = Frame::read(&mut reader, None).await?;
            // Most calls are answered at once, and the writer below has its turn next.
            outbox.expect_poll();
            peer.granted.last_request.set(Some(Instant::now()));
            node.counters.calls_served.add(1);
            let invalid = || io::Error::new(io::ErrorKind::InvalidData, "a request is not valid");
            let is_long = request.bulk.len() >= LONG_REQUEST_BYTES;
            let reply = dispatch(node, from, request).ok_or_else(invalid)?;
            let (node, peer, outbox) = (node.clone(), peer.clone(), outbox.clone());
            task::start(async move {
                let reply = reply.await;
                node.counters.bulk_bytes_served.add(reply.bulk.len() as u64);
                outbox.push(&Frame { era: node.era(&peer.granted), ..reply });
            });
            if is_long {
                yield_now().await;
            }
        }
    };
    tokio::select! {
        biased;
        () = peer.superseded.notified() => Err(io::ErrorKind::ConnectionAborted.into()),
        failure = receive => failure,
        failure = outbox.write_to(&mut *writer) => failure,
    }
}
