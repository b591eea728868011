//! Reads a file in the mount.
//!
//! Bytes that the shared cache shows to be in the backing file are read from it with no message.
//! The file's stamp is compared before and after, and the read made again if bytes were evicted.
//! Bytes from a disk are verified before the program gets them.

use libc::SEEK_CUR;
use mayfly_protocol::block_sums::ROW_BYTES;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use mayfly_protocol::message::{Reply, Request};
use mayfly_protocol::shared_cache::{STREAM_BUFFER_BYTES, STREAM_BUFFERS, SharedCache};
use mayfly_protocol::{Attr, Errno};

use super::descriptors::{Descriptor, fact};
use crate::client::{self, Client, Target, attach};
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory::Buffers;
use crate::sys::temp_buffer::TempBuffer;

/// How often a read may lose its bytes to eviction before it gives up.
const ATTEMPTS_MAX: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Position {
    /// The description's own offset, which moves.
    Shared,
    At(i64),
}

impl Position {
    pub(crate) fn unless_minus_one(offset: usize) -> Position {
        if offset as i64 == -1 { Position::Shared } else { Position::At(offset as i64) }
    }
}

pub(crate) fn attr_of(file: Descriptor) -> Result<Attr> {
    let viewed =
        || Some(attach::shared_cache().ok()?.view(file.ino, kernel::coarse_now_ms())?.attr);
    match file.fixed_attr().or_else(viewed) {
        Some(attr) => Ok(attr),
        None => Ok(client::attr_at(Target::inode(file.ino), false)?),
    }
}

pub(crate) fn must_verify() -> bool {
    attach::shared_cache().is_ok_and(|shared_cache| shared_cache.block_sums.is_required())
}

/// Whether the kernel must not be left to read or write it.
pub(crate) fn needs_shim(file: &Descriptor) -> bool {
    file.is(fact::BACKING_FILE) || file.is(fact::WHOLE_FILE) && must_verify()
}

/// Before the kernel reads a whole file unseen: has the daemon repair it if need be.
pub(crate) fn verify_if_whole(file: Descriptor) -> Result<()> {
    if file.is(fact::WHOLE_FILE) && must_verify() {
        let mut bytes = TempBuffer::take(CHUNK_BYTES as usize)?;
        read_from(file, Buffers::over(&raw mut bytes[..CHUNK_BYTES as usize]), Position::At(0))?;
    }
    Ok(())
}

pub(crate) fn count(file: Descriptor, bytes: usize) {
    client::totals().count_native_read(file.ino, bytes);
}

/// Moves the description's offset back over bytes that were not used after all.
pub(crate) fn give_back(file: Descriptor, length: usize) {
    if length > 0 {
        let _ = kernel::seek(file.fd, -(length as i64), SEEK_CUR);
    }
}

#[inline(never)]
pub(crate) fn read_from(file: Descriptor, buffers: Buffers, position: Position) -> Result<usize> {
    if let Position::At(offset) = position {
        return read_at(file, buffers, buffers.length, offset.try_into().or(Err(Errno::EINVAL))?);
    }
    let offset = kernel::seek(file.fd, 0, SEEK_CUR)?;
    let length = read_at(file, buffers, buffers.length, offset)?;
    if length == 0 {
        return Ok(0);
    }
    let taken = kernel::seek(file.fd, length as i64, SEEK_CUR)? - length as u64;
    if taken == offset {
        return Ok(length);
    }
    // Another user of the description moved first, and this call's share lies elsewhere.
    let result = read_at(file, buffers, length, taken);
    give_back(file, length - result.unwrap_or(0));
    result
}

/// Reads `length` bytes, or fewer at the end of the file.
fn read_at(file: Descriptor, buffers: Buffers, length: usize, offset: u64) -> Result<usize> {
    if !file.is(fact::READS) {
        return Err(Errno::EBADF);
    }
    let reading = Reading { shared_cache: attach::shared_cache()?, file, buffers, length, offset };
    if file.is(fact::WHOLE_FILE) && !must_verify() {
        return reading.copy_unverified(0, length).inspect(|bytes| count(file, *bytes));
    }
    let (mut done, mut attempts) = (0, 0);
    while done < length {
        match reading.step(done, attempts > 0) {
            Ok(Some(0)) => break,
            Ok(Some(more)) => (done, attempts) = (done + more, 0),
            Ok(None) if attempts < ATTEMPTS_MAX => attempts += 1,
            // A short read would pass for the end of the file.
            Ok(None) => return Err(Errno::EIO),
            Err(Errno::EFAULT) if done > 0 => break,
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

struct Reading {
    shared_cache: &'static SharedCache,
    file: Descriptor,
    buffers: Buffers,
    length: usize,
    offset: u64,
}

impl Reading {
    /// Reads some of what follows the first `done` bytes. `None` means that it must be done again.
    fn step(&self, done: usize, is_again: bool) -> Result<Option<usize>> {
        let (ino, offset, wanted) = (self.file.ino, self.offset + done as u64, self.length - done);
        let stamp = self.shared_cache.stamp(ino);
        let undisturbed = || self.shared_cache.stamp(ino) == stamp;
        let held = match self.file.is(fact::WHOLE_FILE) {
            true => Some((attr_of(self.file)?.size, None)),
            false => self
                .shared_cache
                .view(ino, kernel::coarse_now_ms())
                .map(|view| (view.attr.size, Some(view))),
        };
        if let Some((size, view)) = held {
            let length = size.saturating_sub(offset).min(wanted as u64) as usize;
            if length == 0 {
                return Ok(Some(0));
            } else if view
                .is_none_or(|view| self.shared_cache.has_range(&view, offset, length as u64))
                && let copied @ 1.. = self.copy_from_backing_file(done, length)?
                && undisturbed()
            {
                count(self.file, copied);
                return Ok(Some(copied));
            }
        }
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let stamp = self.shared_cache.stamp(ino);
        let distrusts = is_again && self.shared_cache.block_sums.is_required();
        match exchange.ask(Request::Read { ino, offset, length: wanted as u64, distrusts })? {
            Reply::Present { length: 0 } => Ok(Some(0)),
            Reply::Present { length } => {
                let copied = self.copy_from_backing_file(done, wanted.min(length as usize))?;
                Ok((copied > 0 && self.shared_cache.stamp(ino) == stamp).then_some(copied))
            }
            Reply::Streamed { start, length } => {
                let length = wanted.min(length as usize);
                self.buffers.copy_in(done, self.streamed(start as usize, length)?)?;
                Ok((length == 0 || self.shared_cache.stamp(ino) == stamp).then_some(length))
            }
            _ => Err(Errno::EIO),
        }
    }

    fn streamed(&self, start: usize, length: usize) -> Result<&[u8]> {
        if start + length > STREAM_BUFFERS * STREAM_BUFFER_BYTES {
            return Err(Errno::EIO);
        }
        // SAFETY: the range is in bounds, and is kept for this call until its slot is freed.
        Ok(unsafe {
            core::slice::from_raw_parts(self.shared_cache.stream_buffers().add(start), length)
        })
    }

    /// Returns how many of these bytes the program has got, which is none if they cannot be trusted.
    fn copy_from_backing_file(&self, done: usize, length: usize) -> Result<usize> {
        if !self.shared_cache.block_sums.is_required() {
            return Ok(if self.copy_unverified(done, length)? == length { length } else { 0 });
        }
        let (mut blocks, mut copied) = (TempBuffer::take(ROW_BYTES as usize)?, 0);
        while copied < length {
            let offset = self.offset + (done + copied) as u64;
            let Some(bytes) = self.read_verified(&mut blocks, offset, length - copied) else {
                break;
            };
            self.buffers.copy_in(done + copied, bytes)?;
            copied += bytes.len();
        }
        Ok(copied)
    }

    /// Up to `length` bytes, as far as one row of checksums goes. Blocks are read whole.
    fn read_verified<'a>(
        &self,
        blocks: &'a mut [u8],
        offset: u64,
        length: usize,
    ) -> Option<&'a [u8]> {
        let row = self.shared_cache.block_sums.row(self.file.ino, offset)?;
        let (start, end) = (
            offset / BLOCK_BYTES * BLOCK_BYTES,
            (offset + length as u64).min((offset + 1).next_multiple_of(ROW_BYTES)),
        );
        let blocks = &mut blocks[..(end.next_multiple_of(BLOCK_BYTES) - start) as usize];
        let read = kernel::read_at(self.file.fd, blocks, start).ok()?;
        let wanted = blocks[..read].get((offset - start) as usize..(end - start) as usize)?;
        row.vouches_for(start, &blocks[..read]).then_some(wanted)
    }

    fn copy_unverified(&self, done: usize, length: usize) -> Result<usize> {
        let mut copied = 0;
        self.buffers.each_part(done, length, |place, address, length| {
            let offset = self.offset + (done + place) as u64;
            // SAFETY: the buffer was given to be filled, and the kernel checks it.
            copied += unsafe { sys!(SYS_pread64, self.file.fd, address, length, offset) }?;
            Ok(())
        })?;
        Ok(copied)
    }
}
