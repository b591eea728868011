//! What carries bytes between daemons: TCP in production, memory in the simulator.

use std::io::{self, IoSlice};

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::bulk::Excerpt;

/// An ordered stream of bytes in each direction. Nobody is authenticated yet.
pub(crate) struct Connection {
    pub(crate) reader: Box<dyn AsyncRead + Unpin>,
    pub(crate) writer: Box<dyn Writer>,
}

pub(crate) trait Writer: AsyncWrite + Unpin {
    /// Writes some of the bytes that precede an excerpt. They may wait to share its first packet.
    fn write_ahead<'a>(
        &'a mut self,
        slices: &'a [IoSlice<'a>],
    ) -> LocalBoxFuture<'a, io::Result<usize>> {
        Box::pin(async move { (&mut &mut *self).write_vectored(slices).await })
    }

    /// Sends what it can of an excerpt without a copy, and returns how many bytes that was.
    fn splice<'a>(&'a mut self, _excerpt: &'a Excerpt) -> LocalBoxFuture<'a, usize> {
        Box::pin(async { 0 })
    }
}

pub(crate) trait Transport {
    /// The number of addresses at which `rank` may be listening.
    fn candidates(&self, rank: Rank) -> usize;
    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>>;
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Connection>>;
}
