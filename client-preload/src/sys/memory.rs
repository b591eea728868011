//! The program's memory, as the arguments of its calls point into it.
//!
//! A bad pointer must give `EFAULT`, not a crash in the shim. The kernel is asked whether a page
//! can be read, and recent answers are kept until the program unmaps or protects something. Only
//! the two ends of a buffer are checked.

use core::ffi::CStr;
use core::slice;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_patcher::arch::PAGE_BYTES_MIN;
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{NAME_BYTES_MAX, PATH_BYTES_MAX};

use super::kernel::{Result, sys};

const PAGES_KEPT: usize = 512;
/// A one in each byte.
const ONES: usize = usize::MAX / 0xff;
/// The most that one `read` or `write` moves in Linux.
pub(crate) const TRANSFER_BYTES_MAX: usize = 0x7fff_f000;

/// Readable pages. The low bits of each hold the generation in which it was checked, and a one.
static READABLE: [AtomicUsize; PAGES_KEPT] = [const { AtomicUsize::new(0) }; PAGES_KEPT];
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// Call when memory may stop being readable.
pub(crate) fn forget_pages() {
    GENERATION.fetch_add(2, Relaxed);
}

/// A page's row of [`READABLE`], and what that holds if the page is known to be readable.
#[inline(always)]
fn row_of(page: usize) -> (&'static AtomicUsize, usize) {
    (
        &READABLE[page / PAGE_BYTES_MIN % PAGES_KEPT],
        page | (GENERATION.load(Relaxed) % PAGE_BYTES_MIN) | 1,
    )
}

#[inline(always)]
fn check_page(address: usize) -> Result<()> {
    let page = address & !(PAGE_BYTES_MIN - 1);
    let (row, readable) = row_of(page);
    if row.load(Relaxed) != readable {
        probe(page)?;
        row.store(readable, Relaxed);
    }
    Ok(())
}

#[cold]
#[inline(never)]
fn probe(page: usize) -> Result<()> {
    // SAFETY: the kernel reads a set from the page, and then refuses the meaningless `how`.
    let result = unsafe { sys!(SYS_rt_sigprocmask, -1i32, page, 0, size_of::<u64>()) };
    if page == 0 || result == Err(Errno::EFAULT) { Err(Errno::EFAULT) } else { Ok(()) }
}

/// The start of `bytes` bytes of the program's memory; dangling if there are none.
fn check<T>(address: usize, bytes: usize) -> Result<*mut T> {
    let Some(reach) = bytes.checked_sub(1) else { return Ok(core::ptr::dangling_mut()) };
    check_page(address)?;
    check_page(address.checked_add(reach).ok_or(Errno::EFAULT)?)?;
    Ok(address as *mut T)
}

/// Reads a C structure or a number.
pub(crate) fn load<T: Copy>(address: usize) -> Result<T> {
    // SAFETY: the memory is mapped, and callers only ask for types that any bytes are valid for.
    check::<T>(address, size_of::<T>()).map(|place| unsafe { place.read_unaligned() })
}

/// Reads a few bytes if that needs no system call. They may lie past the end of a string.
#[inline(always)]
pub(crate) fn peek<const BYTES: usize>(address: usize) -> Option<[u8; BYTES]> {
    let (row, readable) = row_of(address & !(PAGE_BYTES_MIN - 1));
    let known = row.load(Relaxed) == readable && address % PAGE_BYTES_MIN + BYTES <= PAGE_BYTES_MIN;
    // SAFETY: the bytes are in one page, which can be read.
    known.then(|| unsafe { (address as *const [u8; BYTES]).read() })
}

pub(crate) fn store<T>(address: usize, value: T) -> Result<()> {
    // SAFETY: the program gave this memory to the call to fill.
    check::<T>(address, size_of::<T>()).map(|place| unsafe { place.write_unaligned(value) })
}

pub(crate) fn bytes<'call>(address: usize, length: usize) -> Result<&'call [u8]> {
    // SAFETY: the program lends this memory for the length of the call.
    check(address, length).map(|start| unsafe { slice::from_raw_parts(start, length) })
}

pub(crate) fn bytes_mut<'call>(address: usize, length: usize) -> Result<&'call mut [u8]> {
    // SAFETY: the program gave this memory to the call to fill.
    check(address, length).map(|start| unsafe { slice::from_raw_parts_mut(start, length) })
}

/// A word whose lowest set bit is in the lowest zero byte of `word`, if that has one.
#[inline(always)]
fn zero_bytes(word: usize) -> usize {
    word.wrapping_sub(ONES) & !word & ONES << 7
}

/// The string at `address`, if it has no slash and can be read as [`peek`] reads.
#[inline(always)]
pub(crate) fn peek_name<'call>(address: usize) -> Option<&'call [u8]> {
    let mut length = 0;
    while length <= NAME_BYTES_MAX {
        let word = usize::from_le_bytes(peek(address + length)?);
        let ends = zero_bytes(word) | zero_bytes(word ^ (ONES * usize::from(b'/')));
        if ends != 0 {
            let place = ends.trailing_zeros() as usize / 8;
            // SAFETY: these bytes have just been read, and the program lends them for the call.
            let name = unsafe { slice::from_raw_parts(address as *const u8, length + place) };
            return ((word >> (8 * place)) as u8 == 0).then_some(name);
        }
        length += size_of::<usize>();
    }
    None
}

/// A string of at most `length_max` bytes and its terminating zero.
#[inline(always)]
pub(crate) fn string<'call>(address: usize, length_max: usize) -> Result<&'call CStr> {
    check_page(address)?;
    // Aligned words never cross a page. The bytes before the string count as not zero.
    let mut place = address & !(size_of::<usize>() - 1);
    let mut before = (1 << (8 * (address - place))) - 1;
    while place.saturating_sub(address) <= length_max {
        // SAFETY: the page can be read.
        let word = usize::from_le(unsafe { (place as *const usize).read_volatile() }) | before;
        let zeros = zero_bytes(word);
        if zeros != 0 {
            let length = place + zeros.trailing_zeros() as usize / 8 - address;
            // SAFETY: these pages can be read, and the last byte is the first zero.
            let string = unsafe {
                CStr::from_bytes_with_nul_unchecked(slice::from_raw_parts(address as _, length + 1))
            };
            return if length <= length_max { Ok(string) } else { Err(Errno::ENAMETOOLONG) };
        }
        (place, before) = (place + size_of::<usize>(), 0);
        if place.is_multiple_of(PAGE_BYTES_MIN) && place - address <= length_max {
            check_page(place)?;
        }
    }
    Err(Errno::ENAMETOOLONG)
}

#[inline(always)]
pub(crate) fn path<'call>(address: usize) -> Result<&'call CStr> {
    string(address, PATH_BYTES_MAX)
}

/// The buffers of a read or a write, as one run of bytes.
#[derive(Clone, Copy)]
pub(crate) struct Buffers {
    /// The only buffer, or an array of `iovec`.
    address: usize,
    vectors: Option<usize>,
    pub(crate) length: usize,
}

impl Buffers {
    pub(crate) fn one(address: usize, length: usize) -> Buffers {
        Buffers { address, vectors: None, length: length.min(TRANSFER_BYTES_MAX) }
    }

    /// The shim's own bytes, which must outlive the result.
    pub(crate) fn over(bytes: *const [u8]) -> Buffers {
        Buffers::one(bytes.cast::<u8>() as usize, bytes.len())
    }

    pub(crate) fn many(address: usize, count: usize) -> Result<Buffers> {
        if count > libc::UIO_MAXIOV as usize {
            return Err(Errno::EINVAL);
        }
        let mut buffers = Buffers { address, vectors: Some(count), length: 0 };
        for index in 0..count {
            let (_, length) = buffers.vector(index)?;
            isize::try_from(length).map_err(|_| Errno::EINVAL)?;
            buffers.length = (buffers.length + length).min(TRANSFER_BYTES_MAX);
        }
        Ok(buffers)
    }

    fn vector(&self, index: usize) -> Result<(usize, usize)> {
        if self.vectors.is_none() {
            return Ok((self.address, self.length));
        }
        let vector: libc::iovec = load(self.address + index * size_of::<libc::iovec>())?;
        Ok((vector.iov_base as usize, vector.iov_len))
    }

    /// Visits the parts of `length` bytes from `skip` on: each one's place in them, its address
    /// and its length.
    pub(crate) fn each_part(
        &self,
        mut skip: usize,
        length: usize,
        mut visit: impl FnMut(usize, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let (mut index, mut done) = (0, 0);
        while done < length && index < self.vectors.unwrap_or(1) {
            let (address, available) = self.vector(index)?;
            let part = available.saturating_sub(skip).min(length - done);
            if part > 0 {
                visit(done, address.wrapping_add(skip), part)?;
            }
            skip = skip.saturating_sub(available);
            done += part;
            index += 1;
        }
        // Only another thread that rewrites the vectors can make them fall short.
        if done == length { Ok(()) } else { Err(Errno::EFAULT) }
    }

    pub(crate) fn copy_out(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        self.each_part(skip, into.len(), |place, address, length| {
            into[place..place + length].copy_from_slice(bytes(address, length)?);
            Ok(())
        })
    }

    pub(crate) fn copy_in(&self, skip: usize, from: &[u8]) -> Result<()> {
        self.each_part(skip, from.len(), |place, address, length| {
            bytes_mut(address, length)?.copy_from_slice(&from[place..place + length]);
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use mayfly_patcher::arch::PageAligned;

    use super::*;

    #[test]
    fn a_string_ends_at_its_first_zero_wherever_it_starts() {
        for (start, length) in (0..16).flat_map(|start| (0..24).map(move |length| (start, length)))
        {
            let mut bytes = [0u8; 48];
            bytes[start..start + length].fill(if length % 2 == 0 { 0x01 } else { 0x80 });
            let found = string(bytes.as_ptr() as usize + start, 20).map(CStr::count_bytes);
            assert_eq!(found, if length <= 20 { Ok(length) } else { Err(Errno::ENAMETOOLONG) });
        }
    }

    #[test]
    fn a_name_ends_at_a_zero_that_no_slash_comes_before() {
        #[repr(align(64))]
        struct Line([u8; 64]);

        for (length, slash) in (0..20).flat_map(|length| (0..24).map(move |slash| (length, slash)))
        {
            let mut line = Line([b'.'; 64]);
            (line.0[slash], line.0[length]) = (b'/', 0);
            let address = line.0.as_ptr() as usize;
            assert_eq!(load::<u8>(address), Ok(line.0[0]));
            assert_eq!(peek_name(address), (slash >= length).then(|| &line.0[..length]));
        }
    }

    #[test]
    fn bad_pointers_are_faults() {
        assert_eq!(path(0), Err(Errno::EFAULT));
        assert_eq!(load::<u64>(PAGE_BYTES_MIN), Err(Errno::EFAULT));
        assert_eq!(bytes(usize::MAX, 2), Err(Errno::EFAULT));
    }

    #[test]
    fn a_peek_stays_within_a_page_that_has_been_checked() {
        #[repr(C)]
        struct Page([u8; PAGE_BYTES_MIN], PageAligned);

        let page = Page([7; PAGE_BYTES_MIN], PageAligned);
        let end = page.0.as_ptr_range().end as usize;
        assert_eq!(load::<u8>(end - 1), Ok(7));
        assert_eq!([8, 7].map(|left| peek::<8>(end - left)), [Some([7; 8]), None]);
        assert_eq!([0, PAGE_BYTES_MIN, usize::MAX].map(peek::<8>), [None; 3]);
    }

    #[test]
    fn a_string_may_be_as_long_as_its_limit() {
        assert_eq!(string(c"abc".as_ptr() as usize, 3), Ok(c"abc"));
        assert_eq!(string(c"abc".as_ptr() as usize, 2), Err(Errno::ENAMETOOLONG));
    }

    #[test]
    fn vectors_read_as_one_run_of_bytes() {
        let vectors = [&b"ab"[..], b"", b"cde", b"f"]
            .map(|part| libc::iovec { iov_base: part.as_ptr() as *mut _, iov_len: part.len() });
        let buffers = Buffers::many(vectors.as_ptr() as usize, vectors.len()).unwrap();
        let mut middle = [0; 3];
        buffers.copy_out(1, &mut middle).unwrap();
        assert_eq!((buffers.length, &middle), (6, b"bcd"));
    }
}
