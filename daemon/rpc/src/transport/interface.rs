//! What a daemon needs of a network.

use std::io;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite};

/// An ordered stream of bytes in each direction, with a daemon of this job at the other end.
pub struct Connection {
    pub reader: Box<dyn AsyncRead + Unpin>,
    /// What is written may wait for a flush.
    pub writer: Box<dyn AsyncWrite + Unpin>,
}

/// Gives the connection once the other end has proved itself. It has no deadline of its own.
pub type Handshake = LocalBoxFuture<'static, io::Result<Connection>>;

pub trait Transport {
    /// The number of addresses at which `rank` may be listening.
    fn candidates(&self, rank: Rank) -> usize;
    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>>;
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Handshake>>;
}
