//! The transport in production: TLS over TCP.

use std::io;
use std::os::fd::AsFd;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use nix::sys::socket::sockopt::TcpCongestion;
use nix::sys::socket::{getsockopt, setsockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use super::interface::{Connection, Handshake, Transport};
use super::tls::Tls;

pub struct Tcp {
    listener: TcpListener,
    /// For each rank, the `host:port` addresses to try. The handshake tells which is right.
    peers: Vec<Vec<String>>,
    tls: Tls,
}

impl Tcp {
    /// Must be called inside the runtime.
    pub fn new(
        listener: std::net::TcpListener,
        peers: Vec<Vec<String>>,
        secret: &[u8; 32],
    ) -> io::Result<Tcp> {
        listener.set_nonblocking(true)?;
        avoid_pacing(&listener);
        let tls = Tls::new(secret).map_err(io::Error::other)?;
        Ok(Tcp { listener: TcpListener::from_std(listener)?, peers, tls })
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

async fn dial(address: &str) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("its name has no address");
    for address in lookup_host(address).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            avoid_pacing(&socket);
            socket.connect(address).await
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
        self.peers.get(rank.index()).map_or(0, Vec::len)
    }

    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(async move {
            let stream = dial(&self.peers[rank.index()][candidate]).await?;
            stream.set_nodelay(true)?;
            self.tls.connect(stream).await
        })
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Handshake>> {
        Box::pin(async {
            let (stream, tls) = (self.listener.accept().await?.0, self.tls.clone());
            stream.set_nodelay(true)?;
            Ok(Box::pin(async move { tls.accept(stream).await }) as Handshake)
        })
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
            let tcp = Tcp::new(listener, Vec::new(), &[1; 32]).unwrap();
            let dialled = control_of(&dial(&address).await.unwrap());
            let accepted = control_of(&tcp.listener.accept().await.unwrap().0);
            assert!(!dialled.starts_with("bbr") && !accepted.starts_with("bbr"));
            assert_eq!(accepted == before, !before.starts_with("bbr"));
        }
    }
}
