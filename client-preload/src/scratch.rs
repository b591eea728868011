//! Working memory that is not on the stack, which may be a signal handler's and small.
//!
//! Blocks are mapped on demand, kept for ever in a list, and claimed without a lock. A thread that
//! is cancelled while it holds one loses that block and harms nothing else.

use core::ffi::CStr;
use core::ops::{Deref, DerefMut};
use core::ptr::null_mut;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use mayfly_protocol::Errno;

use crate::kernel::{self, PAGE_BYTES, Result};

#[repr(C, align(64))]
struct Header {
    claimed: AtomicU32,
    capacity: usize,
    next: *mut Header,
}

static BLOCKS: AtomicPtr<Header> = AtomicPtr::new(null_mut());

/// A claimed block, aligned for any structure. It holds whatever its last user left.
pub(crate) struct Scratch(*mut Header);

impl Scratch {
    pub(crate) fn take(bytes: usize) -> Result<Scratch> {
        let mut block = BLOCKS.load(Acquire);
        // SAFETY: a listed block is never unmapped, and only its `claimed` word changes.
        while let Some(header) = unsafe { block.as_ref() } {
            if header.capacity >= bytes && header.claimed.swap(1, Acquire) == 0 {
                return Ok(Scratch(block));
            }
            block = header.next;
        }
        let size = (size_of::<Header>() + bytes).next_multiple_of(PAGE_BYTES);
        let block = kernel::map(None, size)?.cast::<Header>();
        let _ = BLOCKS.fetch_update(Release, Relaxed, |next| {
            let capacity = size - size_of::<Header>();
            // SAFETY: the mapping is new, and nobody else can reach it yet.
            unsafe { block.write(Header { claimed: AtomicU32::new(1), capacity, next }) };
            Some(block)
        });
        Ok(Scratch(block))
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

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes follow the header, and the claim makes them this value's own.
        unsafe { slice::from_raw_parts(self.0.add(1).cast(), self.header().capacity) }
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.add(1).cast(), self.header().capacity) }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.claim().store(0, Release);
    }
}

/// A path or a line that is being put together. A zero always follows it.
pub(crate) struct Text {
    block: Scratch,
    length: usize,
}

impl Text {
    /// Room for a path with a link's target spliced in.
    const BYTES_MAX: usize = 2 * PAGE_BYTES;

    pub(crate) fn of(parts: &[&[u8]]) -> Result<Text> {
        let mut text = Text { block: Scratch::take(Text::BYTES_MAX + 1)?, length: 0 };
        text.truncate(0);
        parts.iter().try_for_each(|part| text.push(part))?;
        Ok(text)
    }

    /// The bytes that `fill` writes and counts.
    pub(crate) fn filled(fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Text> {
        let mut text = Text::of(&[])?;
        text.length = fill(&mut text.block[..Text::BYTES_MAX])?;
        text.truncate(text.length);
        Ok(text)
    }

    /// `prefix` and a number, as in `/proc/self/fd/3`.
    pub(crate) fn numbered(prefix: &[u8], number: u64) -> Result<Text> {
        let mut text = Text::of(&[prefix])?;
        text.push_number(number, 10, 1)?;
        Ok(text)
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.length + bytes.len();
        if end > Text::BYTES_MAX {
            return Err(Errno::ENAMETOOLONG);
        }
        self.block[self.length..end].copy_from_slice(bytes);
        self.block[end] = 0;
        self.length = end;
        Ok(())
    }

    pub(crate) fn push_number(&mut self, number: u64, base: u64, digits_min: u32) -> Result<()> {
        let digits = number.checked_ilog(base).map_or(1, |log| log + 1).max(digits_min);
        (0..digits).rev().try_for_each(|place| {
            self.push(&[b"0123456789abcdef"[(number / base.pow(place) % base) as usize]])
        })
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
        self.block[self.length] = 0;
    }

    /// The text up to its first zero.
    pub(crate) fn c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.block).unwrap_or_default()
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[..self.length]
    }
}

pub(crate) fn parse_decimal(digits: &[u8]) -> Option<u64> {
    core::str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_in_full() {
        let mut text = Text::numbered(b"fd/", 0).unwrap();
        text.push_number(0xaf, 16, 16).unwrap();
        text.push_number(u64::MAX, 10, 1).unwrap();
        assert_eq!(text.c_str(), c"fd/000000000000000af18446744073709551615");
    }

    #[test]
    fn too_long_a_text_is_refused() {
        let half = [b'x'; Text::BYTES_MAX / 2];
        assert!(Text::of(&[&half, &half]).is_ok());
        assert_eq!(Text::of(&[&half, &half, b"x"]).err(), Some(Errno::ENAMETOOLONG));
    }
}
