//! Remembers which parts of the address space map backing files.
//!
//! `msync` and `munmap` need that to commit, and `mremap` and `mprotect` to ask for more of the
//! file. The table passes to a forked child along with the mappings themselves.

use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use mayfly_protocol::{Errno, Ino};

use crate::sys::kernel::Result;

/// As many mappings as Linux gives a process by default.
const ROWS: usize = 1 << 16;
/// The `end` of a row that is being filled.
const CLAIMED: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// The file cannot change through this mapping.
    Reads,
    /// It could after an `mprotect`.
    MayWrite,
    Writes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub(crate) addresses: Range<usize>,
    pub(crate) ino: Ino,
    /// The place in the file of the first address.
    pub(crate) offset: u64,
    pub(crate) access: Access,
}

impl Mapping {
    /// The part that lies within `addresses`.
    fn within(&self, addresses: Range<usize>) -> Option<Mapping> {
        let start = self.addresses.start.max(addresses.start);
        let addresses = start..self.addresses.end.min(addresses.end);
        let offset = self.offset + (start - self.addresses.start) as u64;
        (!addresses.is_empty()).then_some(Mapping { addresses, offset, ..*self })
    }
}

struct Row {
    /// Zero in a free row.
    end: AtomicUsize,
    start: AtomicUsize,
    ino: AtomicU64,
    /// The offset, which is a multiple of the page size, plus the access.
    place: AtomicU64,
}

// SAFETY: a row is made of atomic numbers.
static TABLE: [Row; ROWS] = unsafe { core::mem::zeroed() };
static ROWS_USED: AtomicUsize = AtomicUsize::new(0);

impl Row {
    fn read_if_in(&self, addresses: &Range<usize>) -> Option<Mapping> {
        let (end, start) = (self.end.load(SeqCst), self.start.load(SeqCst));
        if end <= addresses.start.max(CLAIMED) || start >= addresses.end {
            return None;
        }
        let (ino, place) = (Ino(self.ino.load(SeqCst)), self.place.load(SeqCst));
        let access = [Access::Reads, Access::MayWrite, Access::Writes][place as usize % 4 % 3];
        let mapping = Mapping { addresses: start..end, ino, offset: place & !3, access };
        (self.end.load(SeqCst) == end).then_some(mapping)
    }
}

fn used_rows() -> &'static [Row] {
    &TABLE[..ROWS_USED.load(SeqCst)]
}

pub(crate) fn insert(mapping: &Mapping) -> Result<()> {
    let claim = |row: &Row| {
        row.end.load(SeqCst) == 0 && row.end.compare_exchange(0, CLAIMED, SeqCst, SeqCst).is_ok()
    };
    let index = TABLE.iter().position(claim).ok_or(Errno::ENOMEM)?;
    ROWS_USED.fetch_max(index + 1, SeqCst);
    let row = &TABLE[index];
    row.start.store(mapping.addresses.start, SeqCst);
    row.ino.store(mapping.ino.0, SeqCst);
    row.place.store(mapping.offset | mapping.access as u64, SeqCst);
    row.end.store(mapping.addresses.end, SeqCst);
    Ok(())
}

/// The parts of mappings that lie within `addresses`.
pub(crate) fn within(addresses: Range<usize>) -> impl Iterator<Item = Mapping> {
    used_rows().iter().filter_map(move |row| row.read_if_in(&addresses)?.within(addresses.clone()))
}

pub(crate) fn remove(addresses: Range<usize>) {
    for row in used_rows() {
        let Some(old) = row.read_if_in(&addresses).filter(|_| !addresses.is_empty()) else {
            continue;
        };
        if row.end.compare_exchange(old.addresses.end, 0, SeqCst, SeqCst).is_ok() {
            let remains = [old.within(0..addresses.start), old.within(addresses.end..usize::MAX)];
            // The kernel runs out of mappings before the table does.
            let _ = remains.iter().flatten().try_for_each(insert);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    extern crate std;

    #[test]
    fn a_hole_leaves_both_ends_at_their_offsets() {
        let part =
            |addresses, offset| Mapping { addresses, ino: Ino(7), offset, access: Access::Writes };
        insert(&part(0x10000..0x14000, 0x2000)).unwrap();
        remove(0x11000..0x13000);
        let left: Vec<_> = within(0..usize::MAX).collect();
        assert_eq!(left, [part(0x10000..0x11000, 0x2000), part(0x13000..0x14000, 0x5000)]);
    }
}
