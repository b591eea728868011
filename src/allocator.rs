//! The allocator. A call makes dozens of small values and some large futures, which glibc's is slow
//! at. Huge blocks stay with glibc: mimalloc keeps them when they are freed, and clears them when
//! they are used again, which would make all 16 MiB of fuser's request buffer resident.

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

const HUGE_BYTES: usize = 8 << 20;

#[global_allocator]
static ALLOCATOR: BySize = BySize;

struct BySize;

fn is_huge(layout: Layout) -> bool {
    layout.size() >= HUGE_BYTES
}

// SAFETY: a block comes back with its layout, and so goes to the allocator that it came from. Each
// call passes on its caller's promises.
unsafe impl GlobalAlloc for BySize {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { if is_huge(layout) { System.alloc(layout) } else { MiMalloc.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe {
            if is_huge(layout) {
                System.alloc_zeroed(layout)
            } else {
                MiMalloc.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe {
            if is_huge(layout) {
                System.dealloc(block, layout)
            } else {
                MiMalloc.dealloc(block, layout)
            }
        }
    }
}
