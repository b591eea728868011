//! The TCP transport.

use std::io;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::net::{TcpListener, TcpStream};

use super::transport::{Connection, Transport};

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
