//! The TCP transport.

use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{MsgFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};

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
        Ok(Tcp { listener: TcpListener::from_std(listener)?, peers })
    }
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
        Box::pin(async move {
            connection(TcpStream::connect(&self.peers[rank.index()][candidate]).await?)
        })
    }

    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Connection>> {
        Box::pin(async { connection(self.listener.accept().await?.0) })
    }
}
