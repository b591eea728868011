//! The system calls that the patcher makes for itself. They bypass libc, the hook and `errno`.

use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::ops::Range;

use crate::arch::{page_bytes, syscall};

pub(crate) type Errno = i32;

/// # Safety
/// Whatever the call itself requires.
pub(crate) unsafe fn call<const N: usize>(number: i64, given: [usize; N]) -> Result<usize, Errno> {
    let mut args = [0; 6];
    args[..N].copy_from_slice(&given);
    // SAFETY: the caller's.
    match unsafe { syscall(number, args) } {
        error @ -4095..0 => Err(-error as Errno),
        value => Ok(value as usize),
    }
}

pub(crate) const HERE: usize = libc::AT_FDCWD as usize;

/// A descriptor that somebody else closes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Descriptor(pub(crate) i32);

impl Descriptor {
    /// Reads once. A regular file is only short at its end.
    pub(crate) fn read_at(self, buffer: &mut [u8], offset: usize) -> Result<usize, Errno> {
        let args = [self.0 as usize, buffer.as_mut_ptr() as usize, buffer.len(), offset];
        // SAFETY: the kernel writes inside the buffer.
        unsafe { call(libc::SYS_pread64, args) }
    }

    pub(crate) fn write(self, bytes: &[u8]) -> Result<usize, Errno> {
        // SAFETY: the kernel only reads the bytes.
        unsafe { call(libc::SYS_write, [self.0 as usize, bytes.as_ptr() as usize, bytes.len()]) }
    }

    pub(crate) fn status(self) -> Result<libc::stat, Errno> {
        status_at(self.0 as usize, c"", libc::AT_EMPTY_PATH)
    }
}

/// The whole of a file, mapped for reading.
pub(crate) struct Contents(Range<usize>);

impl Contents {
    /// Whatever is no regular file counts as empty.
    pub(crate) fn of(file: Descriptor) -> Result<Self, Errno> {
        let status = file.status()?;
        let length = status.st_size as usize;
        if status.st_mode & libc::S_IFMT != libc::S_IFREG || length == 0 {
            return Ok(Self(0..0));
        }
        let (protection, flags) = (libc::PROT_READ as usize, libc::MAP_PRIVATE as usize);
        // SAFETY: a new mapping touches no existing memory.
        let start =
            unsafe { call(libc::SYS_mmap, [0, length, protection, flags, file.0 as usize]) }?;
        Ok(Self(start..start + length))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        if self.0.is_empty() {
            return &[];
        }
        // SAFETY: the mapping lasts as long as `self`.
        unsafe { core::slice::from_raw_parts(self.0.start as *const u8, self.0.len()) }
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { unmap(self.0.clone()) };
    }
}

pub(crate) struct File(pub(crate) Descriptor);

impl File {
    pub(crate) fn open(path: &CStr, flags: i32) -> Result<Self, Errno> {
        let flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;
        // SAFETY: the kernel only reads the path.
        let number = unsafe {
            call(libc::SYS_openat, [HERE, path.as_ptr() as usize, flags as usize, 0o600])
        };
        Ok(Self(Descriptor(number? as i32)))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(libc::SYS_close, [self.0.0 as usize]) };
    }
}

pub(crate) fn status(path: &CStr) -> Result<libc::stat, Errno> {
    status_at(HERE, path, 0)
}

fn status_at(dir: usize, path: &CStr, flags: i32) -> Result<libc::stat, Errno> {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    let args = [dir, path.as_ptr() as usize, status.as_mut_ptr() as usize, flags as usize];
    // SAFETY: the kernel fills `status`, for which zeros are valid too.
    unsafe { call(libc::SYS_newfstatat, args).map(|_| status.assume_init()) }
}

pub(crate) fn read_link<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
    let args = [HERE, path.as_ptr() as usize, buffer.as_mut_ptr() as usize, buffer.len()];
    // SAFETY: the kernel writes inside the buffer.
    let length = unsafe { call(libc::SYS_readlinkat, args) }?;
    Ok(&buffer[..length])
}

/// Maps zeroed, writable pages: at `address` if it is free, or with `MAP_FIXED` in any case.
///
/// # Safety
/// With `MAP_FIXED`, nothing may be using what was there.
pub(crate) unsafe fn map_zeros(address: usize, bytes: usize, flags: i32) -> Result<usize, Errno> {
    let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags) as usize;
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_mmap, [address, bytes, protection, flags, usize::MAX]) }
}

/// # Safety
/// Nothing may be using the pages.
pub(crate) unsafe fn unmap(range: Range<usize>) {
    // SAFETY: the caller's.
    let _ = unsafe { call(libc::SYS_munmap, [range.start, range.len()]) };
}

/// Sets the protection of every page that `range` touches.
///
/// # Safety
/// Nothing may need an access that is taken away.
pub(crate) unsafe fn protect(range: Range<usize>, protection: i32) -> Result<(), Errno> {
    let start = range.start & !(page_bytes() - 1);
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_mprotect, [start, range.end - start, protection as usize]) }.map(drop)
}

/// A path built without allocating. A longer one than this is an error.
pub(crate) struct PathBuffer {
    bytes: [u8; Self::CAPACITY],
    length: usize,
}

impl PathBuffer {
    const CAPACITY: usize = 512;

    pub(crate) const fn new() -> Self {
        Self { bytes: [0; Self::CAPACITY], length: 0 }
    }

    pub(crate) fn join(mut self, part: &[u8]) -> Option<Self> {
        let end = self.length + part.len();
        self.bytes[..Self::CAPACITY - 1].get_mut(self.length..end)?.copy_from_slice(part);
        self.length = end;
        Some(self)
    }

    pub(crate) fn join_number(self, mut number: u64) -> Option<Self> {
        let mut digits = [0; 20];
        let count = number.checked_ilog10().unwrap_or(0) as usize + 1;
        for digit in digits[..count].iter_mut().rev() {
            *digit = b'0' + (number % 10) as u8;
            number /= 10;
        }
        self.join(&digits[..count])
    }

    pub(crate) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}
