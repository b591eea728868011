//! The bytes of one write or append, on their way to the daemon through the arena.

use core::mem::ManuallyDrop;
use core::slice;
use core::sync::atomic::Ordering::{Relaxed, Release};

use mayfly_protocol::message::{Request, Span};
use mayfly_protocol::session::{PostedWrite, write_state};
use mayfly_protocol::{Errno, Ino, checksum};

use super::requests;
use super::session::Client;
use crate::sys::kernel::Result;
use crate::sys::memory::Buffers;

/// Claimed space in the arena. It is given back when dropped, unless it was posted.
pub(crate) struct WriteBuffer<'a> {
    client: &'a Client,
    index: usize,
}

impl<'a> WriteBuffer<'a> {
    /// Waits for space for `length` bytes: at least one, and no more than the arena holds.
    pub(crate) fn claim(client: &'a Client, length: usize) -> Result<WriteBuffer<'a>> {
        let (arena, mut timeout) = (&client.link.arena, None);
        loop {
            let oldest = match arena.try_claim(client.session, length) {
                Ok(index) => return Ok(WriteBuffer { client, index }),
                Err(oldest) => oldest,
            };
            match client.session.writes[oldest].state.load(Relaxed) {
                write_state::FREE => {}
                write_state::POSTED => {
                    _ = client.ask(Request::FreeArenaSpace { write: oldest as u16 })?
                }
                // Another thread is filling the oldest write, or appending it.
                _ => client.pause(&mut timeout)?,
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
        requests::offset_in(reply?)
    }

    /// Fills the write from `skip` on, with the checksums that a write at `offset` has.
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
        let buffer = ManuallyDrop::new(self);
        buffer.record().offset.store(offset, Relaxed);
        if buffer.client.session.post(buffer.client.shared_cache, buffer.index, ino) {
            buffer.client.wake_daemon();
        }
        Ok(())
    }
}

impl Drop for WriteBuffer<'_> {
    fn drop(&mut self) {
        self.record().state.store(write_state::FREE, Release);
    }
}
