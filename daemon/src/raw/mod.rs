//! Shared memory and raw calls: all of the daemon's `unsafe`.

mod code;
mod huge;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use mayfly_protocol::session::Session;
use mayfly_protocol::shared_cache::{STREAM_BUFFER_BYTES, STREAM_BUFFERS, SharedCache};
use memmap2::{MmapOptions, MmapRaw};
use nix::NixPath;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

pub(crate) use self::code::move_code_to_huge_pages;
pub(crate) use self::huge::{HUGE_PAGE_BYTES, HugePage};

/// A layout that another process may change at will.
///
/// # Safety
/// Every bit pattern must be a valid value, and every field an atomic or in an `UnsafeCell`.
pub(crate) unsafe trait Layout: Sync + 'static {}
// SAFETY: the board consists of atomics and shared bytes.
unsafe impl Layout for SharedCache {}
// SAFETY: so does a session.
unsafe impl Layout for Session {}

/// A file, mapped as a `T` for as long as any clone lives.
pub(crate) struct Shared<T: Layout>(Arc<MmapRaw>, PhantomData<&'static T>);

impl<T: Layout> Shared<T> {
    pub(crate) fn map(file: &File) -> io::Result<Shared<T>> {
        file.set_len(size_of::<T>() as u64)?;
        Ok(Shared(Arc::new(MmapOptions::new().len(size_of::<T>()).map_raw(file)?), PhantomData))
    }
}

impl<T: Layout> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone(), PhantomData)
    }
}

impl<T: Layout> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as large as `T`, and `Layout` covers its content.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

struct Lent<O> {
    _owner: O,
    address: usize,
    length: usize,
}

impl<O> AsRef<[u8]> for Lent<O> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps the mapping. A client that breaks the protocol and changes the
        // bytes garbles only its own data: they are copied and hashed, never interpreted.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

impl Shared<Session> {
    /// Bytes of the arena, without a copy, or `None` if they do not lie within it.
    pub(crate) fn arena_bytes(&self, start: usize, length: usize) -> Option<Bytes> {
        let address = self.arena.0.range(start, length)? as usize;
        Some(Bytes::from_owner(Lent { _owner: self.clone(), address, length }))
    }
}

/// Hands out the board's stream buffers, most recently used first, while they are still in cache.
#[derive(Clone)]
pub(crate) struct StreamPool {
    shared_cache: Shared<SharedCache>,
    free: Arc<Mutex<Vec<usize>>>,
}

/// The front part of a stream buffer, which goes back to its pool when dropped.
pub(crate) struct StreamBuffer {
    pool: StreamPool,
    index: usize,
    length: usize,
}

impl StreamPool {
    pub(crate) fn new(shared_cache: Shared<SharedCache>) -> StreamPool {
        StreamPool { shared_cache, free: Arc::new(Mutex::new((0..STREAM_BUFFERS).rev().collect())) }
    }

    pub(crate) fn take(&self, length: usize) -> Option<StreamBuffer> {
        let index = (length <= STREAM_BUFFER_BYTES).then(|| self.free.lock().ok()?.pop())??;
        Some(StreamBuffer { pool: self.clone(), index, length })
    }

    /// Where `bytes` lie in the stream buffers, if they do.
    pub(crate) fn position(&self, bytes: &[u8]) -> Option<usize> {
        let position =
            bytes.as_ptr().addr().checked_sub(self.shared_cache.stream_buffers().addr())?;
        (position < STREAM_BUFFERS * STREAM_BUFFER_BYTES).then_some(position)
    }
}

impl StreamBuffer {
    fn address(&self) -> *mut u8 {
        self.pool.shared_cache.stream_buffers().wrapping_add(self.index * STREAM_BUFFER_BYTES)
    }
}

impl Deref for StreamBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pool keeps the mapping and gave this buffer to nobody else; clients only read.
        unsafe { std::slice::from_raw_parts(self.address(), self.length) }
    }
}

impl DerefMut for StreamBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.length) }
    }
}

impl AsRef<[u8]> for StreamBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for StreamBuffer {
    fn drop(&mut self) {
        if let Ok(mut free) = self.pool.free.lock() {
            free.push(self.index);
        }
    }
}

/// Reads `length` bytes from `offset`, with zeros for what lies past the end of the file.
pub(crate) fn read_padded(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = read_up_to(file, offset, length)?;
    bytes.resize(length, 0);
    Ok(bytes)
}

/// Reads `length` bytes from `offset`, or fewer at the end of the file, without zeroing them first.
pub(crate) fn read_up_to(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::<u8>::with_capacity(length);
    while bytes.len() < length {
        let done = bytes.len();
        let rest = bytes.spare_capacity_mut().as_mut_ptr().cast();
        // SAFETY: the vector has room for `length - done` more bytes.
        match unsafe {
            libc::pread(file.as_raw_fd(), rest, length - done, (offset + done as u64) as i64)
        } {
            0 => break,
            // SAFETY: the kernel has filled that many.
            count @ 1.. => unsafe { bytes.set_len(done + count as usize) },
            _ if nix::Error::last() == nix::Error::EINTR => {}
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(bytes)
}

/// Stores the bytes of `new` that differ from `old` at `offset`, and touches no other byte.
///
/// The process gets `SIGBUS` if the file does not reach that far, or has no room for them.
pub(crate) fn store_differences(
    file: &File,
    offset: u64,
    old: &[u8],
    new: &[u8],
) -> io::Result<()> {
    let mapping = MmapOptions::new().offset(offset).len(new.len()).map_raw(file)?;
    for (place, (_, byte)) in old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new) {
        // SAFETY: the place lies in the mapping, to which there is no reference.
        unsafe { mapping.as_mut_ptr().add(place).write_volatile(*byte) };
    }
    Ok(())
}

/// Asks for the length of an extended attribute, and ignores the answer.
pub(crate) fn ask_for_xattr(path: &Path, name: &CStr) {
    // SAFETY: the kernel reads both strings, and stores nothing in a buffer of no length.
    _ = path.with_nix_path(|path| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), null_mut(), 0)
    });
}

/// Takes a descriptor that is waiting in a socket, with a message of one byte.
pub(crate) fn receive_descriptor(socket: BorrowedFd) -> Option<OwnedFd> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [io::IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags).ok()?;
    let ControlMessageOwned::ScmRights(sent) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made the descriptor for this call.
    sent.first().map(|descriptor| unsafe { OwnedFd::from_raw_fd(*descriptor) })
}

/// Sleeps until `word` is woken, unless it differs from `expected`.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32) {
    // SAFETY: the word outlives the call, and a null timeout means none.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, 0usize) };
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Whether any other description has locked `byte` of the file. In doubt, it has.
pub(crate) fn is_locked(file: &File, byte: i64) -> bool {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    nix::fcntl::fcntl(file, nix::fcntl::F_OFD_GETLK(&mut lock)).is_err()
        || lock.l_type != libc::F_UNLCK as i16
}
