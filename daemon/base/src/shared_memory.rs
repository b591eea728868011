//! Memory that the daemon shares with its clients.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use mayfly_protocol::session::Session;
use mayfly_protocol::shared_cache::{STREAM_BUFFER_BYTES, STREAM_BUFFERS, SharedCache};
use memmap2::{MmapOptions, MmapRaw};

/// A layout that another process may change at will.
///
/// # Safety
/// Every bit pattern must be a valid value, and every field an atomic or in an `UnsafeCell`.
pub unsafe trait Shareable: Sync + 'static {}
// SAFETY: the shared cache consists of atomics and shared bytes.
unsafe impl Shareable for SharedCache {}
// SAFETY: so does a session.
unsafe impl Shareable for Session {}

/// A file, mapped as a `T` for as long as any clone lives.
pub struct Shared<T: Shareable>(Arc<MmapRaw>, PhantomData<&'static T>);

impl<T: Shareable> Shared<T> {
    pub fn map(file: &File) -> io::Result<Shared<T>> {
        file.set_len(size_of::<T>() as u64)?;
        Ok(Shared(Arc::new(MmapOptions::new().len(size_of::<T>()).map_raw(file)?), PhantomData))
    }
}

impl<T: Shareable> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone(), PhantomData)
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as large as `T`, and `Shareable` covers its content.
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
    pub fn arena_bytes(&self, start: usize, length: usize) -> Option<Bytes> {
        let address = self.arena.0.range(start, length)? as usize;
        Some(Bytes::from_owner(Lent { _owner: self.clone(), address, length }))
    }
}

/// Hands out the shared cache's stream buffers, most recently used first, while they are still in cache.
#[derive(Clone)]
pub struct StreamPool {
    cache: Shared<SharedCache>,
    free: Arc<Mutex<Vec<usize>>>,
}

/// The front part of a stream buffer, which goes back to its pool when dropped.
pub struct StreamBuffer {
    pool: StreamPool,
    index: usize,
    length: usize,
}

impl StreamPool {
    pub fn new(cache: Shared<SharedCache>) -> StreamPool {
        StreamPool { cache, free: Arc::new(Mutex::new((0..STREAM_BUFFERS).rev().collect())) }
    }

    pub fn take(&self, length: usize) -> Option<StreamBuffer> {
        let index = (length <= STREAM_BUFFER_BYTES).then(|| self.free.lock().ok()?.pop())??;
        Some(StreamBuffer { pool: self.clone(), index, length })
    }

    /// Where `bytes` lie in the stream buffers, if they do.
    pub fn position(&self, bytes: &[u8]) -> Option<usize> {
        let position = bytes.as_ptr().addr().checked_sub(self.cache.stream_buffers().addr())?;
        (position < STREAM_BUFFERS * STREAM_BUFFER_BYTES).then_some(position)
    }
}

impl StreamBuffer {
    fn address(&self) -> *mut u8 {
        self.pool.cache.stream_buffers().wrapping_add(self.index * STREAM_BUFFER_BYTES)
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
