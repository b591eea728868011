//! The transport in production: TLS over TCP.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_protocol::Rank;
use nix::sys::socket::sockopt::TcpCongestion;
use nix::sys::socket::{getsockopt, setsockopt};
use rustc_hash::FxHashMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::sync::{Mutex, mpsc};

use super::door::{Door, Kind};
use super::interface::{Arrival, Connection, LaneLimits, Transport};
use super::lane::Lane;
use super::reactors::Reactors;
use super::tls::Tls;

/// Connections that the deciding thread has yet to take.
const ARRIVALS_MAX: usize = 2048;
/// For less, waking another thread at each end costs more than it saves.
const LANE_BYTES_MIN: usize = 128 << 10;
const LANES_PER_PEER_MAX: usize = 16;

pub struct TcpSettings {
    /// For each rank, the `host:port` addresses to try. The handshake tells which is right.
    pub peers: Vec<Vec<String>>,
    pub secret: [u8; 32],
    /// That drive lanes.
    pub threads: usize,
    /// Otherwise lanes carry file data in the clear.
    pub encrypts_lanes: bool,
    pub deadline: Duration,
}

pub struct Tcp {
    settings: TcpSettings,
    /// These take the place of those in `settings`.
    replaced: RefCell<FxHashMap<Rank, Vec<String>>>,
    tls: Tls,
    reactors: Reactors,
    arrivals: Mutex<mpsc::Receiver<(Kind, std::net::TcpStream)>>,
}

impl Tcp {
    pub fn new(listener: std::net::TcpListener, settings: TcpSettings) -> io::Result<Tcp> {
        listener.set_nonblocking(true)?;
        avoid_pacing(&listener);
        let tls = Tls::new(&settings.secret).map_err(io::Error::other)?;
        let (reactors, (sender, arrivals)) =
            (Reactors::new(settings.threads), mpsc::channel(ARRIVALS_MAX));
        let door = Door { tls: tls.clone(), patience: settings.deadline / 4, arrivals: sender };
        reactors.spawn(door.run(listener))?;
        Ok(Tcp {
            settings,
            replaced: RefCell::default(),
            tls,
            reactors,
            arrivals: Mutex::new(arrivals),
        })
    }

    fn addresses(&self, rank: Rank) -> Vec<String> {
        let first = self.settings.peers.get(rank.index());
        // In a rescue, a replacement's data may be anywhere.
        let latest = self.replaced.borrow().get(&rank).filter(|it| Some(*it) != first).cloned();
        latest.into_iter().chain(first.cloned()).flatten().collect()
    }

    fn address(&self, rank: Rank, candidate: usize) -> String {
        self.addresses(rank).into_iter().cycle().nth(candidate).unwrap_or_default()
    }

    fn drive<S: AsyncRead + AsyncWrite + Send + 'static>(
        &self,
        connect: impl Future<Output = io::Result<S>> + Send + 'static,
    ) -> Lane {
        let (lane, work) = Lane::new(async { connect.await.map(split) });
        if let Err(error) = self.reactors.spawn(work) {
            tracing::warn!("cannot start a thread for file data: {error}");
        }
        lane
    }
}

/// Replaces BBR, and keeps any other congestion control that the machine has as its default.
///
/// BBR is made for long paths. It takes a daemon that is busy storing for a slow link, and paces
/// the next chunk to match, which costs large transfers a quarter to a third of their speed.
fn avoid_pacing(socket: &impl AsFd) {
    let default = getsockopt(socket, TcpCongestion).unwrap_or_default();
    if default.as_encoded_bytes().starts_with(b"bbr") {
        // Unless an admin allows more, a user may only choose the second.
        _ = setsockopt(socket, TcpCongestion, &"cubic".into())
            .or_else(|_| setsockopt(socket, TcpCongestion, &"reno".into()));
    }
}

async fn dial(address: &str, kind: Kind) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("its name has no address");
    for address in lookup_host(address).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            avoid_pacing(&socket);
            let mut stream = socket.connect(address).await?;
            stream.set_nodelay(true)?;
            if kind != Kind::Control {
                stream.write_u8(kind as u8).await?;
            }
            Ok(stream)
        };
        match attempt.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl Transport for Tcp {
    fn candidates(&self, rank: Rank) -> usize {
        self.addresses(rank).len()
    }

    fn readdress(&self, rank: Rank, addresses: &[String]) {
        self.replaced.borrow_mut().insert(rank, addresses.to_vec());
    }

    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(async move {
            let stream = dial(&self.address(rank, candidate), Kind::Control).await?;
            self.tls.connect(stream).await.map(Connection::over)
        })
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Arrival>> {
        Box::pin(async {
            let arrival = self.arrivals.lock().await.recv().await;
            let ((kind, stream), tls) =
                (arrival.ok_or(io::ErrorKind::BrokenPipe)?, self.tls.clone());
            let secure = async move |stream| tls.accept(TcpStream::from_std(stream)?).await;
            Ok(match kind {
                Kind::Lane => Arrival::Lane(self.drive(async move { secure(stream).await })),
                Kind::PlainLane if !self.settings.encrypts_lanes => {
                    Arrival::Lane(self.drive(async { TcpStream::from_std(stream) }))
                }
                // A plain lane that is not allowed fails at its handshake.
                _ => {
                    Arrival::Control(Box::pin(
                        async move { secure(stream).await.map(Connection::over) },
                    ))
                }
            })
        })
    }

    /// Enough for each thread to have two, if all peers are busy.
    fn lane_limits(&self) -> LaneLimits {
        let others = self.settings.peers.len().saturating_sub(1).max(1);
        let count = (2 * self.settings.threads / others).min(self.settings.threads);
        LaneLimits { count: count.clamp(2, LANES_PER_PEER_MAX) as u8, bytes_min: LANE_BYTES_MIN }
    }

    fn open_lane(&self, rank: Rank, candidate: usize) -> Lane {
        let (address, tls) = (self.address(rank, candidate), self.tls.clone());
        match self.settings.encrypts_lanes {
            true => self.drive(async move { tls.connect(dial(&address, Kind::Lane).await?).await }),
            false => self.drive(async move { dial(&address, Kind::PlainLane).await }),
        }
    }

    fn is_held_up(&self, rank: Rank) -> LocalBoxFuture<'_, bool> {
        let ask = async |address: String| {
            self.tls.connect(dial(&address, Kind::Probe).await?).await?.read_u8().await
        };
        let answers = FuturesUnordered::from_iter(self.addresses(rank).into_iter().map(ask));
        Box::pin(answers.any(async |answer| matches!(answer, Ok(1))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn control_of(socket: &impl AsFd) -> String {
        let name = getsockopt(socket, TcpCongestion).unwrap();
        name.to_string_lossy().trim_end_matches('\0').to_owned()
    }

    #[tokio::test]
    async fn both_ends_avoid_bbr_and_nothing_else() {
        for default in ["bbr", "reno"] {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap().to_string();
            // Where that is not to be had, the machine's default stands in for it.
            _ = setsockopt(&listener, TcpCongestion, &default.into());
            let before = control_of(&listener);
            let (peers, deadline) = (Vec::new(), Duration::from_secs(20));
            let settings =
                TcpSettings { peers, secret: [1; 32], threads: 1, encrypts_lanes: true, deadline };
            let tcp = Tcp::new(listener, settings).unwrap();
            let dialled = control_of(&dial(&address, Kind::Lane).await.unwrap());
            let accepted = control_of(&tcp.arrivals.lock().await.recv().await.unwrap().1);
            assert!(!dialled.starts_with("bbr") && !accepted.starts_with("bbr"));
            assert_eq!(accepted == before, !before.starts_with("bbr"));
        }
    }
}
