//! Reads a file in the mount.
//!
//! Bytes that the shared cache shows to be in the backing file are read from it with no message.
//! The file's stamp is compared before and after, and the read made again if bytes were evicted.

use libc::SEEK_CUR;
use mayfly_protocol::message::{Reply, Request};
use mayfly_protocol::shared_cache::{STREAM_BUFFER_BYTES, STREAM_BUFFERS, SharedCache};
use mayfly_protocol::{Attr, Errno};

use super::descriptors::{Descriptor, fact};
use crate::client::{self, Client, Target, attach};
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory::Buffers;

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
    if file.is(fact::WHOLE_FILE) {
        return reading.copy_from_backing_file(0, length).inspect(|bytes| count(file, *bytes));
    }
    let (mut done, mut attempts) = (0, 0);
    while done < length {
        match reading.step(done) {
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
    fn step(&self, done: usize) -> Result<Option<usize>> {
        let (ino, offset, wanted) = (self.file.ino, self.offset + done as u64, self.length - done);
        let stamp = self.shared_cache.stamp(ino);
        let undisturbed = || self.shared_cache.stamp(ino) == stamp;
        if let Some(view) = self.shared_cache.view(ino, kernel::coarse_now_ms()) {
            let length = view.attr.size.saturating_sub(offset).min(wanted as u64) as usize;
            if length == 0
                || self.shared_cache.has_range(&view, offset, length as u64)
                    && self.copy_from_backing_file(done, length)? == length
                    && undisturbed()
            {
                count(self.file, length);
                return Ok(Some(length));
            }
        }
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let stamp = self.shared_cache.stamp(ino);
        let (length, copied) =
            match exchange.ask(Request::Read { ino, offset, length: wanted as u64 })? {
                Reply::Present { length } => {
                    let length = wanted.min(length as usize);
                    (length, self.copy_from_backing_file(done, length)?)
                }
                Reply::Streamed { start, length } => {
                    let length = wanted.min(length as usize);
                    self.buffers.copy_in(done, self.streamed(start as usize, length)?)?;
                    (length, length)
                }
                _ => return Err(Errno::EIO),
            };
        Ok((length == 0 || copied == length && self.shared_cache.stamp(ino) == stamp)
            .then_some(length))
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

    fn copy_from_backing_file(&self, done: usize, length: usize) -> Result<usize> {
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
