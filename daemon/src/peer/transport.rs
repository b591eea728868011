//! What carries bytes between daemons: TCP in production, memory in the simulator.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use mayfly_protocol::Rank;
use tokio::io::{AsyncRead, AsyncWrite};

/// An ordered stream of bytes in each direction. Nobody is authenticated yet.
pub(crate) struct Connection {
    pub(crate) reader: Box<dyn AsyncRead + Unpin>,
    pub(crate) writer: Box<dyn Writer>,
}

/// A range of a file, which is read only as it is sent. The receiver must verify it: it may have
/// changed by then, and zeros take the place of what cannot be read.
#[derive(Clone, Debug)]
pub(crate) struct Excerpt {
    pub(crate) file: Rc<File>,
    pub(crate) range: Range<u64>,
}

impl Excerpt {
    pub(super) fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

impl PartialEq for Excerpt {
    fn eq(&self, other: &Excerpt) -> bool {
        Rc::ptr_eq(&self.file, &other.file) && self.range == other.range
    }
}

impl Eq for Excerpt {}

pub(crate) trait Writer: AsyncWrite + Unpin {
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
