//! Puts the arena of a process that writes much in huge pages.
//!
//! The kernel handles what is sent from there page by page, which in small ones costs a fifth of
//! the transfer.

use std::cell::Cell;
use std::fs::File;
use std::mem::offset_of;

use mayfly_protocol::session::{ARENA_BYTES, Session};

use crate::raw::{HUGE_PAGE_BYTES, HugePage};

/// A process that has waited for room this often has filled its arena, and will repay the copy.
const WAITS_BEFORE_TRIES: u32 = 32;
/// A try fails while a socket holds any of the page, and always on some kernels.
const TRIES_MAX: u32 = 32;

#[derive(Default)]
pub(super) struct ArenaPages {
    waits: Cell<u32>,
    huge: [Cell<bool>; ARENA_BYTES / HUGE_PAGE_BYTES],
}

impl ArenaPages {
    /// Notes that the process has waited for the write at `place`, which has now left the arena.
    pub(super) fn note_wait(&self, session: &File, place: usize) {
        const { assert!(offset_of!(Session, arena) == 0) };
        let page = place / HUGE_PAGE_BYTES;
        let Some(huge) = self.huge.get(page).filter(|huge| !huge.get()) else { return };
        let waits = self.waits.replace(self.waits.get().saturating_add(1));
        if waits.checked_sub(WAITS_BEFORE_TRIES).is_some_and(|tries| tries < TRIES_MAX) {
            huge.set(HugePage::make(session, (page * HUGE_PAGE_BYTES) as u64).is_ok());
        }
    }
}
