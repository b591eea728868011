//! What carries bytes between daemons: TLS over TCP in production, memory in the simulator.

use std::io;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite};

/// An ordered stream of bytes in each direction, with a daemon of this job at the other end.
pub(crate) struct Connection {
    pub(crate) reader: Box<dyn AsyncRead + Unpin>,
    /// What is written may wait for a flush.
    pub(crate) writer: Box<dyn AsyncWrite + Unpin>,
}

/// Gives the connection once the other end has proved itself. It has no deadline of its own.
pub(crate) type Handshake = LocalBoxFuture<'static, io::Result<Connection>>;

pub(crate) trait Transport {
    /// The number of addresses at which `rank` may be listening.
    fn candidates(&self, rank: Rank) -> usize;
    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>>;
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Handshake>>;
}
