//! What a daemon needs of a network.

use std::io;

use futures::future::{LocalBoxFuture, ready};
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite};

use super::lane::Lane;

/// An ordered stream of bytes in each direction, with a daemon of this job at the other end.
pub struct Connection {
    pub reader: Box<dyn AsyncRead + Unpin>,
    /// What is written may wait for a flush.
    pub writer: Box<dyn AsyncWrite + Unpin>,
}

impl Connection {
    pub(super) fn over(stream: impl AsyncRead + AsyncWrite + 'static) -> Connection {
        let (reader, writer) = tokio::io::split(stream);
        Connection { reader: Box::new(reader), writer: Box::new(writer) }
    }
}

/// What a peer has opened.
pub enum Arrival {
    /// Gives the connection once the other end has proved itself. It has no deadline of its own.
    Control(LocalBoxFuture<'static, io::Result<Connection>>),
    /// Its other end may be anybody, until that has shown a ticket.
    Lane(Lane),
}

#[derive(Clone, Copy, Default)]
pub struct LaneLimits {
    /// For each control connection.
    pub count: u8,
    /// Less file data stays with its message.
    pub bytes_min: usize,
}

pub trait Transport {
    /// The number of addresses at which `rank` may be listening.
    fn candidates(&self, rank: Rank) -> usize;
    fn connect(&self, rank: Rank, candidate: usize) -> LocalBoxFuture<'_, io::Result<Connection>>;
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Arrival>>;

    fn lane_limits(&self) -> LaneLimits;
    /// If it cannot connect, the lane's transfers fail.
    fn open_lane(&self, rank: Rank, candidate: usize) -> Lane;

    /// Another node has taken the rank.
    fn readdress(&self, _rank: Rank, _addresses: &[String]) {}

    /// Whether a silent daemon lives, and is waiting for its disk.
    fn is_held_up(&self, _rank: Rank) -> LocalBoxFuture<'_, bool> {
        Box::pin(ready(false))
    }
}
