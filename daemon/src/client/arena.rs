//! Puts the arena of a process that writes much in huge pages.
//!
//! The kernel handles what is sent from there page by page, which in small ones costs a fifth of
//! the transfer.

use std::cell::Cell;
use std::fs::File;
use std::mem::offset_of;

use mayfly_protocol::limits::PAIR_BYTES;
use mayfly_protocol::session::{ARENA_BYTES, Session};

use crate::raw::{HUGE_PAGE_BYTES, HugePage};

/// A process that has written this much is likely to repay the copy and the memory.
const BYTES_BEFORE_TRIES: u64 = 64 << 20;
/// A try fails while a socket holds any of the page, and always on some kernels.
const TRIES_MAX: u64 = 32;
/// The writes of one batch are freed at once, and tries for them would all fail alike.
const BYTES_BETWEEN_TRIES: u64 = PAIR_BYTES;

#[derive(Default)]
pub(super) struct ArenaPages {
    shipped_bytes: Cell<u64>,
    tries: Cell<u64>,
    huge: [Cell<bool>; ARENA_BYTES / HUGE_PAGE_BYTES],
}

impl ArenaPages {
    /// Notes that the owners have a write which starts at `place` in the arena.
    pub(super) fn note_shipped(&self, session: &File, place: u32, bytes: u64) {
        const { assert!(offset_of!(Session, arena) == 0) };
        self.shipped_bytes.update(|shipped| shipped + bytes);
        let page = place as usize / HUGE_PAGE_BYTES;
        if self.shipped_bytes.get() >= BYTES_BEFORE_TRIES + self.tries.get() * BYTES_BETWEEN_TRIES
            && self.tries.get() < TRIES_MAX
            && let Some(huge) = self.huge.get(page).filter(|huge| !huge.get())
        {
            self.tries.update(|tries| tries + 1);
            huge.set(HugePage::make(session, (page * HUGE_PAGE_BYTES) as u64).is_ok());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::raw::Shared;

    #[test]
    fn only_the_page_that_a_long_writer_uses_grows_and_it_keeps_its_bytes() {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        let (session, pages) = (Shared::<Session>::map(&file).unwrap(), ArenaPages::default());
        let taken = || file.metadata().unwrap().blocks() as usize * 512;
        let place = HUGE_PAGE_BYTES + 64;
        session.arena.0.write(place, b"kept").unwrap();
        let before = taken();
        pages.note_shipped(&file, place as u32, BYTES_BEFORE_TRIES - 1);
        pages.note_shipped(&file, u32::MAX, 0);
        assert_eq!((pages.tries.get(), taken()), (0, before));

        (0..2 * TRIES_MAX).for_each(|_| pages.note_shipped(&file, place as u32, PAIR_BYTES));
        pages.note_shipped(&file, u32::MAX, 1);
        match pages.huge.each_ref().map(Cell::get) {
            [false, true, false, false] => assert_eq!(taken(), HUGE_PAGE_BYTES),
            none => assert_eq!((none, pages.tries.get(), taken()), ([false; 4], TRIES_MAX, before)),
        }
        assert_eq!(session.arena_bytes(place, 4).unwrap(), b"kept"[..]);
    }

    #[test]
    fn one_batch_of_small_writes_does_not_use_up_the_tries() {
        // Every try fails, since the file is empty.
        let (file, pages) = (tempfile::tempfile_in("/dev/shm").unwrap(), ArenaPages::default());
        pages.note_shipped(&file, 0, BYTES_BEFORE_TRIES);
        (0..PAIR_BYTES / 4096).for_each(|_| pages.note_shipped(&file, 0, 4096));
        assert_eq!(pages.tries.get(), 2);
    }
}
