//! A network in memory with no faults, on which a crate's tests can run a few daemons' parts.

use std::io;
use std::rc::Rc;

use futures::future::{LocalBoxFuture, ready};
use mayfly_protocol::Rank;
use tokio::io::DuplexStream;
use tokio::sync::{Mutex, mpsc};

use super::interface::{Arrival, Connection, LaneLimits, Transport};
use super::lane::Lane;

const WINDOW_BYTES: usize = 256 << 10;

pub struct Loopback {
    peers: Vec<mpsc::UnboundedSender<Arrival>>,
    arrivals: Mutex<mpsc::UnboundedReceiver<Arrival>>,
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

fn lane(stream: DuplexStream) -> Lane {
    let (lane, work) = Lane::new(ready(Ok(tokio::io::split(stream))));
    tokio::task::spawn_local(work);
    lane
}

impl Transport for Loopback {
    fn candidates(&self, _rank: Rank) -> usize {
        1
    }

    fn connect(&self, rank: Rank, _candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        let (near, far) = tokio::io::duplex(WINDOW_BYTES);
        let arrival = Arrival::Control(Box::pin(ready(Ok(Connection::over(far)))));
        let sent = self.peers[rank.index()].send(arrival);
        let sent = sent.map_err(|_| io::ErrorKind::ConnectionRefused.into());
        Box::pin(ready(sent.map(|()| Connection::over(near))))
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async {
            Ok(self.arrivals.lock().await.recv().await.ok_or(io::ErrorKind::BrokenPipe)?)
        })
    }

    fn lane_limits(&self) -> LaneLimits {
        LaneLimits { count: 2, bytes_min: 1000 }
    }

    fn open_lane(&self, rank: Rank, _candidate: usize) -> Lane {
        let (near, far) = tokio::io::duplex(WINDOW_BYTES);
        _ = self.peers[rank.index()].send(Arrival::Lane(lane(far)));
        lane(near)
    }
}
