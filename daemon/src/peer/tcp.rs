//! The TCP transport.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use nix::sys::sendfile::sendfile;
use nix::sys::socket::sockopt::TcpCongestion;
use nix::sys::socket::{MsgFlags, getsockopt, sendmsg, setsockopt};
use tokio::io::Interest;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use super::bulk::Excerpt;
use super::transport::{Connection, Transport, Writer};

pub(crate) struct Tcp {
    listener: TcpListener,
    /// For each rank, the `host:port` addresses to try. The handshake tells which is right.
    peers: Vec<Vec<String>>,
}

impl Tcp {
    /// Must be called inside the runtime.
    pub(crate) fn new(listener: std::net::TcpListener, peers: Vec<Vec<String>>) -> io::Result<Tcp> {
        listener.set_nonblocking(true)?;
        avoid_pacing(&listener);
        Ok(Tcp { listener: TcpListener::from_std(listener)?, peers })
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

fn connection(stream: TcpStream) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    Ok(Connection { reader: Box::new(reader), writer: Box::new(writer) })
}

impl Writer for OwnedWriteHalf {
    fn write_ahead<'a>(
        &'a mut self,
        slices: &'a [IoSlice<'a>],
    ) -> LocalBoxFuture<'a, io::Result<usize>> {
        let socket: &TcpStream = (*self).as_ref();
        let flags = MsgFlags::from_bits_retain(libc::MSG_MORE | libc::MSG_NOSIGNAL);
        let send = move || Ok(sendmsg::<()>(socket.as_raw_fd(), slices, &[], flags, None)?);
        Box::pin(socket.async_io(Interest::WRITABLE, send))
    }

    fn splice<'a>(&'a mut self, excerpt: &'a Excerpt) -> LocalBoxFuture<'a, usize> {
        Box::pin(async move {
            let (socket, mut sent): (&TcpStream, _) = (self.as_ref(), 0);
            let mut offset = excerpt.range.start as i64;
            while sent < excerpt.len() {
                let send = || {
                    Ok(sendfile(socket, &*excerpt.file, Some(&mut offset), excerpt.len() - sent)?)
                };
                let Ok(more @ 1..) = socket.async_io(Interest::WRITABLE, send).await else { break };
                sent += more;
            }
            sent
        })
    }
}

impl Transport for Tcp {
    fn candidates(&self, rank: Rank) -> usize {
        self.peers.get(rank.index()).map_or(0, Vec::len)
    }

    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(async move { connection(dial(&self.peers[rank.index()][candidate]).await?) })
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(async { connection(self.listener.accept().await?.0) })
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
            let tcp = Tcp::new(listener, Vec::new()).unwrap();
            let dialled = control_of(&dial(&address).await.unwrap());
            let accepted = control_of(&tcp.listener.accept().await.unwrap().0);
            assert!(!dialled.starts_with("bbr") && !accepted.starts_with("bbr"));
            assert_eq!(accepted == before, !before.starts_with("bbr"));
        }
    }
}
