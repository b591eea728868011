//! File data that travels beside a message, without a copy.

use std::io;

use bytes::{BufMut, Bytes};
use mayfly_base::shared_memory::StreamBuffer;
use mayfly_base::{Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt};

/// It arrives from another daemon as one part.
#[derive(Clone, Debug, Default)]
pub struct Bulk(pub(crate) Vec<Bytes>);

impl Bulk {
    pub fn of(part: Bytes) -> Bulk {
        let mut bulk = Bulk::default();
        bulk.push(part);
        bulk
    }

    pub fn push(&mut self, part: Bytes) {
        self.0.extend(Some(part).filter(|part| !part.is_empty()));
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parts(&self) -> &[Bytes] {
        &self.0
    }

    /// Takes `length` bytes off the front, which the sender must have added as one part.
    pub fn take(&mut self, length: usize) -> Result<Bytes> {
        match self.0.first_mut() {
            _ if length == 0 => Ok(Bytes::new()),
            Some(first) if first.len() > length => Ok(first.split_to(length)),
            Some(first) if first.len() == length => Ok(self.0.remove(0)),
            _ => Err(Error::io("a message names more bytes than came with it")),
        }
    }

    pub fn take_all(&mut self) -> Result<Bytes> {
        self.take(self.len())
    }
}

/// Reads `length` bytes, into `buffer` if there is one.
pub(crate) async fn read_bulk(
    reader: &mut (impl AsyncRead + Unpin),
    length: usize,
    buffer: Option<StreamBuffer>,
) -> io::Result<Bytes> {
    if let Some(mut buffer) = buffer {
        reader.read_exact(&mut buffer).await?;
        return Ok(Bytes::from_owner(buffer));
    }
    let mut bytes = Vec::with_capacity(length).limit(length);
    while bytes.has_remaining_mut() {
        if reader.read_buf(&mut bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(bytes.into_inner().into())
}
