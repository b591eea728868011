//! The small blocks that a thread has freed last, for its next requests.
//!
//! mimalloc hands out all other free blocks of a page before one that has just been freed. So a
//! call's short-lived values would each start with a cache miss, and push others out.

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr::NonNull;

/// The step from one size to the next, and the alignment of all.
const STEP_BYTES: usize = 16;
const BLOCK_BYTES_MAX: usize = 2048;
const BLOCKS_PER_SIZE_MAX: usize = 32;

/// A list of free blocks for each size. Each block starts with a link to the next.
pub(super) struct Recent([List; BLOCK_BYTES_MAX / STEP_BYTES + 1]);

struct List {
    first: Cell<Link>,
    length: Cell<usize>,
}

type Link = Option<NonNull<u8>>;

/// The layout to ask an allocator for, so that the block can serve any of its size later.
pub(super) fn widen(layout: Layout) -> Layout {
    layout.align_to(STEP_BYTES).map_or(layout, |layout| layout.pad_to_align())
}

impl Recent {
    pub(super) const fn new() -> Recent {
        Recent([const { List { first: Cell::new(None), length: Cell::new(0) } }; _])
    }

    fn list(&self, widened: Layout) -> Option<&List> {
        self.0.get(widened.size() / STEP_BYTES).filter(|_| widened.align() == STEP_BYTES)
    }

    pub(super) fn take(&self, widened: Layout) -> Option<NonNull<u8>> {
        let list = self.list(widened)?;
        let block = list.first.get()?;
        // SAFETY: `keep` has written the link, and the block has been this list's since.
        list.first.set(unsafe { block.cast::<Link>().read() });
        list.length.update(|length| length - 1);
        Some(block)
    }

    /// Returns whether it has kept the block.
    ///
    /// # Safety
    /// The block must have been allocated with this layout, and be used no more.
    pub(super) unsafe fn keep(&self, block: *mut u8, widened: Layout) -> bool {
        let list = self.list(widened).filter(|list| list.length.get() < BLOCKS_PER_SIZE_MAX);
        let Some(list) = list else { return false };
        // SAFETY: no layout is empty, so a widened one has the room and the alignment for a link.
        unsafe { block.cast::<Link>().write(list.first.replace(NonNull::new(block))) };
        list.length.update(|length| length + 1);
        true
    }
}
