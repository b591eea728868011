//! The allocator: mimalloc where glibc's is slow, and glibc's where mimalloc would hold memory.
//!
//! - Small blocks are mimalloc's only on the thread that serves calls, each of which makes dozens.
//!   Staging has up to a hundred other threads, and mimalloc would hold a MiB for each.
//! - Large ones, such as chunks, are mimalloc's, since glibc would fault their pages in each time.
//! - Huge ones are glibc's. mimalloc keeps them when they are freed, and clears them when they are
//!   used again, which would make all 16 MiB of fuser's request buffer resident.

mod huge_pages;
mod recent;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use libmimalloc_sys::mi_any_heap_contains;
use mimalloc::MiMalloc;

pub(crate) use self::huge_pages::restore_huge_pages;
use self::recent::{Recent, widen};

const LARGE_BYTES: usize = 512 << 10;
const HUGE_BYTES: usize = 8 << 20;

#[global_allocator]
static ALLOCATOR: Split = Split;

thread_local! {
    static FAVOURED: Cell<bool> = const { Cell::new(false) };
    /// Stays empty on other threads, since nothing frees it when they end.
    static RECENT: Recent = const { Recent::new() };
}

struct Split;

pub(crate) fn favour_this_thread() {
    FAVOURED.set(true);
}

fn suits_mimalloc(layout: Layout) -> bool {
    layout.size() < HUGE_BYTES && (FAVOURED.get() || layout.size() >= LARGE_BYTES)
}

fn is_from_mimalloc(block: *const u8) -> bool {
    // SAFETY: it looks up any address, and does not read there.
    unsafe { mi_any_heap_contains(block.cast()) }
}

// SAFETY: a block goes back to the allocator that it came from, whichever thread frees it. Each
// call passes on its caller's promises, with a layout that is widened alike on every thread.
unsafe impl GlobalAlloc for Split {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let layout = widen(layout);
        if let Some(block) = RECENT.with(|recent| recent.take(layout)) {
            return block.as_ptr();
        }
        // SAFETY: see above.
        unsafe {
            if suits_mimalloc(layout) { MiMalloc.alloc(layout) } else { System.alloc(layout) }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let layout = widen(layout);
        // SAFETY: see above.
        unsafe {
            if suits_mimalloc(layout) {
                MiMalloc.alloc_zeroed(layout)
            } else {
                System.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let layout = widen(layout);
        // SAFETY: see above.
        unsafe {
            if FAVOURED.get() && RECENT.with(|recent| recent.keep(block, layout)) {
                return;
            }
            if is_from_mimalloc(block) {
                MiMalloc.dealloc(block, layout)
            } else {
                System.dealloc(block, layout)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_and_thread_choose_the_allocator_and_any_thread_frees() {
        let make = || [1, LARGE_BYTES, HUGE_BYTES].map(|bytes| vec![7u8; bytes]);
        let origins =
            |blocks: &[Vec<u8>; 3]| blocks.each_ref().map(|block| is_from_mimalloc(block.as_ptr()));
        let favoured = std::thread::spawn(move || {
            favour_this_thread();
            make()
        });
        let mut blocks = favoured.join().unwrap();
        assert_eq!(origins(&blocks), [true, true, false]);
        blocks.iter_mut().for_each(|block| block.reserve(1));
        assert_eq!(origins(&blocks), [false, true, false]);
        assert!(blocks == make());
    }

    #[test]
    fn the_latest_freed_block_of_a_size_is_the_next_to_serve() {
        favour_this_thread();
        let [older, newer] = [1001, 1002].map(|bytes| vec![7u8; bytes]);
        let places = [newer.as_ptr(), older.as_ptr()];
        drop((older, newer));
        let (larger, zeros) = (vec![1u8; 1009], vec![0u8; 1001]);
        let again = [1008, 993].map(|bytes| vec![2u8; bytes]);
        assert_eq!(again.each_ref().map(|block| block.as_ptr()), places);
        assert!(larger == [1; 1009] && zeros == [0; 1001]);
    }

    #[test]
    fn blocks_of_any_shape_from_any_thread_stay_apart() {
        #[derive(Clone, PartialEq, Debug)]
        #[repr(align(64))]
        struct Line(u8);

        let make = |index: usize| {
            let fill = index as u8;
            (vec![fill; 1 + index * 7 % 2100], vec![Line(fill); 1 + index % 5])
        };
        let mut blocks: Vec<_> =
            std::thread::spawn(move || (0..20_000).map(make).collect()).join().unwrap();
        favour_this_thread();
        blocks.truncate(5000);
        blocks.extend((5000..20_000).map(make));
        for (index, block) in blocks.iter().enumerate() {
            assert!(block.1.as_ptr().is_aligned() && *block == make(index));
        }
    }
}
