//! What carries bytes between daemons: TCP in production, memory in the simulator.

use std::io;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite};

/// An ordered stream of bytes in each direction. Nobody is authenticated yet.
pub(crate) struct Connection {
    pub(crate) reader: Box<dyn AsyncRead + Unpin>,
    pub(crate) writer: Box<dyn AsyncWrite + Unpin>,
}

pub(crate) trait Transport {
    /// The number of addresses at which `rank` may be listening.
    fn candidates(&self, rank: Rank) -> usize;
    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>>;
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Connection>>;
}
