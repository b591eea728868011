//! Hands out the session's arena, where written bytes wait for the daemon.
//!
//! Space is given in a ring, one record of `Session::writes` to each write, and taken back in the
//! same order. An idle ring starts again from its low end, so a small writer touches few pages.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use mayfly_protocol::session::{ARENA_BYTES, POSTED_WRITES, Session, write_state};

use crate::sys::kernel::{self, Result};

/// Writes start on a cache line, so that the daemon's reading does not slow the next copy.
const ALIGNMENT_BYTES: usize = 64;

pub(super) struct Arena {
    /// Guards the rest for a few instructions. Its holder's signals are held back.
    busy: AtomicBool,
    /// The oldest record in use, and how many are.
    oldest: AtomicUsize,
    count: AtomicUsize,
    /// Where the newest write ends.
    end: AtomicUsize,
}

/// Where `length` bytes fit, given the start of the oldest write and the end of the newest.
fn find_space(oldest: usize, end: usize, length: usize) -> Option<usize> {
    if oldest < end {
        (end + length <= ARENA_BYTES).then_some(end).or((length <= oldest).then_some(0))
    } else {
        (end + length <= oldest).then_some(end)
    }
}

impl Arena {
    /// The index of a claimed record, or of the oldest one if there is no space.
    pub(super) fn try_claim(&self, session: &Session, length: usize) -> Result<usize, usize> {
        while self.busy.swap(true, Acquire) {
            kernel::yield_processor();
        }
        let claimed = self.claim_while_busy(session, length);
        self.busy.store(false, Release);
        claimed
    }

    fn claim_while_busy(&self, session: &Session, length: usize) -> Result<usize, usize> {
        let (mut oldest, mut count) = (self.oldest.load(Relaxed), self.count.load(Relaxed));
        while count > 0 && session.writes[oldest].state.load(Acquire) == write_state::FREE {
            (oldest, count) = ((oldest + 1) % POSTED_WRITES, count - 1);
        }
        let space = length.next_multiple_of(ALIGNMENT_BYTES);
        let first = &session.writes[oldest];
        let start = match count {
            0 => Some(0),
            POSTED_WRITES => None,
            _ => {
                find_space(first.arena_start.load(Relaxed) as usize, self.end.load(Relaxed), space)
            }
        };
        let oldest = if count == 0 { 0 } else { oldest };
        self.oldest.store(oldest, Relaxed);
        self.count.store(count + usize::from(start.is_some()), Relaxed);
        let start = start.ok_or(oldest)?;
        self.end.store(start + space, Relaxed);

        let index = (oldest + count) % POSTED_WRITES;
        session.writes[index].arena_start.store(start as u32, Relaxed);
        session.writes[index].length.store(length as u64, Relaxed);
        session.writes[index].state.store(write_state::CLAIMED, Relaxed);
        Ok(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_follows_the_newest_write_and_then_wraps() {
        assert_eq!(find_space(128, 256, 64), Some(256));
        assert_eq!(find_space(128, ARENA_BYTES - 64, 64), Some(ARENA_BYTES - 64));
        assert_eq!(find_space(128, ARENA_BYTES - 64, 128), Some(0));
        assert_eq!(find_space(128, ARENA_BYTES - 64, 192), None);
    }

    #[test]
    fn a_wrapped_ring_stops_at_its_oldest_write() {
        assert_eq!(find_space(256, 128, 128), Some(128));
        assert_eq!(find_space(256, 128, 192), None);
        assert_eq!(find_space(256, 256, 64), None);
    }
}
