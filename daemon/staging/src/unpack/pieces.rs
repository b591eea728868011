//! A file at a source, as a blocking reader that fetches ahead.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};

use bytes::Bytes;
use futures::future::RemoteHandle;

use crate::external::{Dir, Stat, begin, block_on, flatten};

const PIECE_BYTES: u64 = 4 << 20;
const PIECES_AHEAD: u64 = 6;

pub(super) struct Pieces {
    dir: Dir,
    name: Vec<u8>,
    stat: Stat,
    position: u64,
    /// The piece that was read last, by its number, and those that follow it.
    current: Option<(u64, Bytes)>,
    ahead: VecDeque<RemoteHandle<io::Result<Bytes>>>,
}

impl Pieces {
    pub(super) fn new(dir: Dir, name: Vec<u8>, stat: Stat) -> Pieces {
        Pieces { dir, name, stat, position: 0, current: None, ahead: VecDeque::new() }
    }

    fn fetch(&self, number: u64) -> RemoteHandle<io::Result<Bytes>> {
        let (dir, name, stat) = (self.dir.clone(), self.name.clone(), self.stat.clone());
        let range = number * PIECE_BYTES..stat.size.min((number + 1) * PIECE_BYTES);
        begin(async move { Ok(flatten(dir.read(&name, &stat, range.clone()).await?, &range)) })
    }

    fn piece(&mut self, number: u64) -> io::Result<Bytes> {
        let follows = match self.current.take() {
            Some((current, bytes)) if current == number => {
                return Ok(self.current.insert((number, bytes)).1.clone());
            }
            current => current.is_some_and(|(current, _)| current + 1 == number),
        };
        if !follows {
            self.ahead.clear();
        }
        let end = self
            .stat
            .size
            .div_ceil(PIECE_BYTES)
            .min(number + if follows { PIECES_AHEAD } else { 1 });
        for next in number + self.ahead.len() as u64..end {
            self.ahead.push_back(self.fetch(next));
        }
        let arrival = self.ahead.pop_front().ok_or(io::ErrorKind::UnexpectedEof)?;
        let bytes = block_on(arrival).map_err(|error| io::Error::other(Unreadable(error)))?;
        Ok(self.current.insert((number, bytes)).1.clone())
    }
}

/// A failure of the source, as opposed to damage in the archive.
#[derive(Debug)]
pub(super) struct Unreadable(io::Error);

impl std::fmt::Display for Unreadable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Unreadable {}

impl Read for Pieces {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.stat.size {
            return Ok(0);
        }
        let piece = self.piece(self.position / PIECE_BYTES)?;
        let count = (&piece[(self.position % PIECE_BYTES) as usize..]).read(into)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Pieces {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.stat.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
