//! The pages that hold each object's stubs, within a jump's reach of it.
//!
//! An object gets pages of its own, so they are written before they are executable and never
//! after. They come from a reserve inside the shim when that is near enough, as it is for libc:
//! only there do stubs have unwind rules.

use core::ops::Range;

use crate::arch::{self, PAGE_BYTES_MAX, REACH_BYTES, RESERVE_BYTES};
use crate::kernel;

const RESERVE_PAGES: usize = u128::BITS as usize;
const _: () = assert!(RESERVE_BYTES == RESERVE_PAGES * PAGE_BYTES_MAX);

/// Areas beyond this many work, but are not given back when their object is unloaded.
const MAX_TRACKED_AREAS: usize = 64;
/// The distance between the addresses at which free space is looked for.
const SEARCH_STEP_BYTES: usize = 2 << 20;

pub(crate) struct StubAreas {
    /// One bit for each page of the reserve that is in use.
    reserved: u128,
    areas: [Area; MAX_TRACKED_AREAS],
}

struct Area {
    /// An address in the object that uses it.
    owner: usize,
    pages: Range<usize>,
}

impl StubAreas {
    pub(crate) const fn new() -> Self {
        Self { reserved: 0, areas: [const { Area { owner: 0, pages: 0..0 } }; MAX_TRACKED_AREAS] }
    }

    /// Writable pages that can reach, and be reached from, all of `near`.
    pub(crate) fn allocate(&mut self, near: Range<usize>, bytes: usize) -> Option<Range<usize>> {
        let bytes = bytes.next_multiple_of(PAGE_BYTES_MAX);
        let reaches =
            |start: usize| (start + bytes).max(near.end) - start.min(near.start) < REACH_BYTES;
        let start =
            self.take_reserved(bytes, reaches).or_else(|| map_near(&near, bytes, reaches))?;
        if let Some(free) = self.areas.iter_mut().find(|area| area.pages.is_empty()) {
            *free = Area { owner: near.start, pages: start..start + bytes };
        }
        Some(start..start + bytes)
    }

    /// Gives back the stubs of the objects that were in `unmapped`.
    ///
    /// # Safety
    /// Those objects must be gone, and with them every jump to their stubs.
    pub(crate) unsafe fn release(&mut self, unmapped: Range<usize>) {
        for area in &mut self.areas {
            if area.pages.is_empty() || !unmapped.contains(&area.owner) {
                continue;
            }
            let pages = core::mem::take(&mut area.pages);
            let offset = pages.start.wrapping_sub(arch::reserve_address());
            // SAFETY: nothing leads to these pages any more.
            unsafe {
                if offset >= RESERVE_BYTES {
                    kernel::unmap(pages);
                } else if kernel::map_zeros(pages.start, pages.len(), libc::MAP_FIXED).is_ok() {
                    self.reserved &= !page_bits(offset, pages.len());
                }
            }
        }
    }

    fn take_reserved(&mut self, bytes: usize, reaches: impl Fn(usize) -> bool) -> Option<usize> {
        let offset = (0..=RESERVE_BYTES.checked_sub(bytes)?)
            .step_by(PAGE_BYTES_MAX)
            .find(|&offset| self.reserved & page_bits(offset, bytes) == 0)
            .filter(|offset| reaches(arch::reserve_address() + offset))?;
        self.reserved |= page_bits(offset, bytes);
        Some(arch::reserve_address() + offset)
    }
}

fn page_bits(offset: usize, bytes: usize) -> u128 {
    u128::MAX >> (RESERVE_PAGES - bytes / PAGE_BYTES_MAX) << (offset / PAGE_BYTES_MAX)
}

/// Looks below the object before above it, where a program's heap grows.
fn map_near(near: &Range<usize>, bytes: usize, reaches: impl Fn(usize) -> bool) -> Option<usize> {
    let gaps = (0..REACH_BYTES).step_by(SEARCH_STEP_BYTES);
    let below = gaps.clone().map_while(|gap| near.start.checked_sub(gap + bytes));
    let above = gaps.rev().map(|gap| near.end + gap);
    below.chain(above).filter(|&hint| reaches(hint)).find_map(|hint| {
        // SAFETY: without MAP_FIXED the kernel replaces nothing, and it may choose another place.
        unsafe {
            let start = kernel::map_zeros(hint & !(PAGE_BYTES_MAX - 1), bytes, 0).ok()?;
            if !reaches(start) {
                kernel::unmap(start..start + bytes);
            }
            reaches(start).then_some(start)
        }
    })
}
