//! Working memory that is not on the stack, which may be a signal handler's and small.
//!
//! Blocks are mapped on demand, kept for ever in a list, and claimed without a lock. A thread that
//! is cancelled while it holds one loses that block and harms nothing else.

use core::ops::{Deref, DerefMut};
use core::ptr::null_mut;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use mayfly_patcher::arch::page_bytes;

use super::kernel::{self, Result};

#[repr(C, align(64))]
struct Header {
    claimed: AtomicU32,
    capacity: usize,
    next: *mut Header,
}

static BLOCKS: AtomicPtr<Header> = AtomicPtr::new(null_mut());

/// A claimed block, aligned for any structure. It holds whatever its last user left.
pub(crate) struct TempBuffer(*mut Header);

impl TempBuffer {
    pub(crate) fn take(bytes: usize) -> Result<TempBuffer> {
        let mut block = BLOCKS.load(Acquire);
        // SAFETY: a listed block is never unmapped, and only its `claimed` word changes.
        while let Some(header) = unsafe { block.as_ref() } {
            if header.capacity >= bytes && header.claimed.swap(1, Acquire) == 0 {
                return Ok(TempBuffer(block));
            }
            block = header.next;
        }
        let size = (size_of::<Header>() + bytes).next_multiple_of(page_bytes());
        let block = kernel::map(None, size)?.cast::<Header>();
        let _ = BLOCKS.fetch_update(Release, Relaxed, |next| {
            let capacity = size - size_of::<Header>();
            // SAFETY: the mapping is new, and nobody else can reach it yet.
            unsafe { block.write(Header { claimed: AtomicU32::new(1), capacity, next }) };
            Some(block)
        });
        Ok(TempBuffer(block))
    }

    fn header(&self) -> &Header {
        // SAFETY: a block is never unmapped.
        unsafe { &*self.0 }
    }

    /// The word that frees the block when it is cleared.
    pub(crate) fn claim(&self) -> &AtomicU32 {
        &self.header().claimed
    }
}

impl Deref for TempBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes follow the header, and the claim makes them this value's own.
        unsafe { slice::from_raw_parts(self.0.add(1).cast(), self.header().capacity) }
    }
}

impl DerefMut for TempBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.add(1).cast(), self.header().capacity) }
    }
}

impl Drop for TempBuffer {
    fn drop(&mut self) {
        self.claim().store(0, Release);
    }
}
