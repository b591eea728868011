//! Hands out the session's arena, where written bytes wait for the daemon.
//!
//! Room is given in a ring, one record of `Session::writes` to each piece, and taken back in the
//! same order. An idle ring starts again from its low end, so a small writer touches few pages.

use core::mem::ManuallyDrop;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use mayfly_protocol::checksum;
use mayfly_protocol::message::{Request, Span};
use mayfly_protocol::session::{ARENA_BYTES, POSTED_WRITES, PostedWrite, Session, write_state};
use mayfly_protocol::{Errno, Ino};

use crate::client::{self, Client};
use crate::kernel::{self, Result};
use crate::memory::Buffers;

/// Pieces start on a cache line, so that the daemon's reading does not slow the next copy.
const ALIGNMENT_BYTES: usize = 64;

pub(crate) struct Arena {
    /// Guards the rest for a few instructions. Its holder's signals are held back.
    busy: AtomicBool,
    /// The oldest record in use, and how many are.
    oldest: AtomicUsize,
    count: AtomicUsize,
    /// Where the newest piece ends.
    end: AtomicUsize,
}

/// Where `length` bytes fit, given the start of the oldest piece and the end of the newest.
fn find_room(oldest: usize, end: usize, length: usize) -> Option<usize> {
    if oldest < end {
        (end + length <= ARENA_BYTES).then_some(end).or((length <= oldest).then_some(0))
    } else {
        (end + length <= oldest).then_some(end)
    }
}

impl Arena {
    /// The index of a claimed record, or of the oldest one if there is no room.
    fn try_claim(&self, session: &Session, length: usize) -> Result<usize, usize> {
        let (mut oldest, mut count) = (self.oldest.load(Relaxed), self.count.load(Relaxed));
        while count > 0 && session.writes[oldest].state.load(Acquire) == write_state::FREE {
            (oldest, count) = ((oldest + 1) % POSTED_WRITES, count - 1);
        }
        let room = length.next_multiple_of(ALIGNMENT_BYTES);
        let first = &session.writes[oldest];
        let start = match count {
            0 => Some(0),
            POSTED_WRITES => None,
            _ => find_room(first.arena_start.load(Relaxed) as usize, self.end.load(Relaxed), room),
        };
        let oldest = if count == 0 { 0 } else { oldest };
        self.oldest.store(oldest, Relaxed);
        self.count.store(count + usize::from(start.is_some()), Relaxed);
        let start = start.ok_or(oldest)?;
        self.end.store(start + room, Relaxed);

        let index = (oldest + count) % POSTED_WRITES;
        session.writes[index].arena_start.store(start as u32, Relaxed);
        session.writes[index].length.store(length as u64, Relaxed);
        session.writes[index].state.store(write_state::CLAIMED, Relaxed);
        Ok(index)
    }
}

/// Claimed room in the arena. It is given back when dropped, unless it was posted.
pub(crate) struct Piece<'a> {
    client: &'a Client,
    index: usize,
}

impl<'a> Piece<'a> {
    /// Waits for room for `length` bytes: at least one, and no more than the arena holds.
    pub(crate) fn claim(client: &'a Client, length: usize) -> Result<Piece<'a>> {
        let (arena, mut patience) = (&client.link.arena, None);
        loop {
            while arena.busy.swap(true, Acquire) {
                kernel::yield_processor();
            }
            let claimed = arena.try_claim(client.session, length);
            arena.busy.store(false, Release);
            let oldest = match claimed {
                Ok(index) => return Ok(Piece { client, index }),
                Err(oldest) => oldest,
            };
            match client.session.writes[oldest].state.load(Relaxed) {
                write_state::FREE => {}
                write_state::POSTED => {
                    _ = client.ask(Request::FreeArenaSpace { write: oldest as u16 })?
                }
                // Another thread is filling the oldest piece, or appending it.
                _ => client.pause(&mut patience)?,
            }
        }
    }

    fn record(&self) -> &'a PostedWrite {
        &self.client.session.writes[self.index]
    }

    fn span(&self) -> Span {
        let record = self.record();
        Span { start: record.arena_start.load(Relaxed), length: record.length.load(Relaxed) as u32 }
    }

    pub(crate) fn bytes(&mut self) -> Result<&mut [u8]> {
        let (start, length) = (self.span().start as usize, self.span().length as usize);
        let start = self.client.session.arena.0.range(start, length).ok_or(Errno::EIO)?;
        // SAFETY: the range is in bounds, and nobody else uses it while it is claimed.
        Ok(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    /// Appends the bytes to `ino`, and returns where they end.
    pub(crate) fn append(self, ino: Ino) -> Result<u64> {
        let mut exchange = self.client.exchange()?;
        let reply = exchange.ask(Request::Append { ino, bytes: self.span() });
        if exchange.is_unanswered() {
            // A daemon that comes back will still read the bytes, so they stay until it has.
            exchange.free_later(ManuallyDrop::new(self).index);
        }
        client::offset_in(reply?)
    }

    /// Fills the piece from `skip` on, with the checksums that a write at `offset` has.
    fn fill(&mut self, offset: u64, buffers: &Buffers, skip: usize) -> Result<()> {
        let (session, start) = (self.client.session, self.span().start as usize);
        let bytes = self.bytes()?;
        buffers.copy_out(skip, bytes)?;
        if let Some((first_block, sums)) = session.sums(start, bytes.len(), offset) {
            for (block, sum) in bytes[first_block..].as_chunks().0.iter().zip(sums) {
                sum.store(checksum::of_block(block), Relaxed);
            }
        }
        Ok(())
    }

    /// Gives the daemon a write to `ino` at `offset`, of the bytes of `buffers` from `skip` on.
    pub(crate) fn post(
        mut self,
        ino: Ino,
        offset: u64,
        buffers: &Buffers,
        skip: usize,
    ) -> Result<()> {
        self.fill(offset, buffers, skip)?;
        let piece = ManuallyDrop::new(self);
        piece.record().offset.store(offset, Relaxed);
        if piece.client.session.post(piece.client.shared_cache, piece.index, ino) {
            piece.client.wake_daemon();
        }
        Ok(())
    }
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        self.record().state.store(write_state::FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_follows_the_newest_piece_and_then_wraps() {
        assert_eq!(find_room(128, 256, 64), Some(256));
        assert_eq!(find_room(128, ARENA_BYTES - 64, 64), Some(ARENA_BYTES - 64));
        assert_eq!(find_room(128, ARENA_BYTES - 64, 128), Some(0));
        assert_eq!(find_room(128, ARENA_BYTES - 64, 192), None);
    }

    #[test]
    fn a_wrapped_ring_stops_at_its_oldest_piece() {
        assert_eq!(find_room(256, 128, 128), Some(128));
        assert_eq!(find_room(256, 128, 192), None);
        assert_eq!(find_room(256, 256, 64), None);
    }
}
