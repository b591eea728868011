//! A network in memory with no faults, on which a crate's tests can run a few daemons' parts.

use std::io;
use std::rc::Rc;

use futures::future::{LocalBoxFuture, ready};
use mayfly_protocol::Rank;
use tokio::io::DuplexStream;
use tokio::sync::{Mutex, mpsc};

use super::interface::{Connection, Handshake, Transport};

const WINDOW_BYTES: usize = 256 << 10;

pub struct Loopback {
    peers: Vec<mpsc::UnboundedSender<DuplexStream>>,
    arrivals: Mutex<mpsc::UnboundedReceiver<DuplexStream>>,
}

impl Loopback {
    /// One transport for each rank.
    pub fn network(nodes: u16) -> Vec<Rc<dyn Transport>> {
        let (peers, arrivals): (Vec<_>, Vec<_>) =
            (0..nodes).map(|_| mpsc::unbounded_channel()).unzip();
        let join = |arrivals| {
            Rc::new(Loopback { peers: peers.clone(), arrivals: Mutex::new(arrivals) }) as _
        };
        arrivals.into_iter().map(join).collect()
    }
}

fn connection(stream: DuplexStream) -> Connection {
    let (reader, writer) = tokio::io::split(stream);
    Connection { reader: Box::new(reader), writer: Box::new(writer) }
}

impl Transport for Loopback {
    fn candidates(&self, _rank: Rank) -> usize {
        1
    }

    fn connect(&self, rank: Rank, _candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        let (near, far) = tokio::io::duplex(WINDOW_BYTES);
        let sent =
            self.peers[rank.index()].send(far).map_err(|_| io::ErrorKind::ConnectionRefused.into());
        Box::pin(ready(sent.map(|()| connection(near))))
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Handshake>> {
        Box::pin(async {
            let stream =
                self.arrivals.lock().await.recv().await.ok_or(io::ErrorKind::BrokenPipe)?;
            Ok(Box::pin(ready(Ok(connection(stream)))) as Handshake)
        })
    }
}
