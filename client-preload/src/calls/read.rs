//! `read` and `lseek`.
//!
//! Bytes that the board shows to be in the image are read from it with no message. Every read is
//! bracketed by the file's stamp, and made again if bytes were evicted meanwhile.

use libc::{SEEK_CUR, SEEK_DATA, SEEK_END, SEEK_HOLE, SEEK_SET};
use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::message::{Reply, Request};
use mayfly_protocol::shared_cache::{STREAM_BUFFER_BYTES, STREAM_BUFFERS, SharedCache};

use super::{directories, status};
use crate::attach;
use crate::client::{self, Client};
use crate::descriptors::{self, Descriptor, fact};
use crate::kernel::{self, Result, sys};
use crate::memory::Buffers;
use crate::process::PROCESS;
use crate::route::Outcome;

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

#[inline]
pub(crate) fn read(
    call: &Call,
    buffers: impl FnOnce() -> Result<Buffers>,
    position: Position,
) -> Outcome {
    match descriptors::get(call.args[0] as i32) {
        Some(file) if file.is(fact::WHOLE) => {
            Outcome::Served(kernel::run(call).inspect(|bytes| count(file, *bytes)))
        }
        Some(file) if file.is(fact::IMAGE) => Outcome::Served(buffers().and_then(|buffers| {
            match read_complete(call, file, position) {
                Some(result) => result,
                None => read_from(file, buffers, position),
            }
        })),
        _ => Outcome::Pass,
    }
}

fn count(file: Descriptor, bytes: usize) {
    PROCESS.totals.count_native_read(file.ino, bytes);
}

/// Makes the program's own call, if the image has the whole file.
fn read_complete(call: &Call, file: Descriptor, position: Position) -> Option<Result<usize>> {
    let shared_cache = attach::shared_cache().ok().filter(|_| file.is(fact::READS))?;
    let stamp = shared_cache.stamp(file.ino);
    shared_cache.view(file.ino, kernel::coarse_now_ms()).filter(|view| view.complete)?;
    let result = kernel::run(call);
    if shared_cache.stamp(file.ino) == stamp {
        return Some(result.inspect(|bytes| count(file, *bytes)));
    }
    if let (Ok(length), Position::Shared) = (result, position) {
        give_back(file, length);
    }
    None
}

/// Moves the description's offset back over bytes that were not used after all.
pub(super) fn give_back(file: Descriptor, length: usize) {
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
    if file.is(fact::WHOLE) {
        return reading.copy_from_image(0, length).inspect(|bytes| count(file, *bytes));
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
                    && self.copy_from_image(done, length)? == length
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
                    (length, self.copy_from_image(done, length)?)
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

    fn copy_from_image(&self, done: usize, length: usize) -> Result<usize> {
        let mut copied = 0;
        self.buffers.each_piece(done, length, |place, address, length| {
            let offset = self.offset + (done + place) as u64;
            // SAFETY: the buffer was given to be filled, and the kernel checks it.
            copied += unsafe { sys!(SYS_pread64, self.file.fd, address, length, offset) }?;
            Ok(())
        })?;
        Ok(copied)
    }
}

/// `lseek`. The kernel keeps the offset, but knows neither the file's size nor its holes.
pub(crate) fn seek(call: &Call) -> Outcome {
    let (offset, whence) = (call.args[1] as i64, call.args[2] as i32);
    match descriptors::get(call.args[0] as i32) {
        Some(folder) if folder.is(fact::DIRECTORY) => {
            Outcome::Served(directories::seek(folder, offset, whence))
        }
        Some(file)
            if file.is(fact::IMAGE) && matches!(whence, SEEK_END | SEEK_DATA | SEEK_HOLE) =>
        {
            Outcome::Served(seek_in_image(file, offset, whence))
        }
        _ => Outcome::Pass,
    }
}

fn seek_in_image(file: Descriptor, offset: i64, whence: i32) -> Result<usize> {
    let place = if whence == SEEK_END {
        (status::attr_of(file)?.size as i64).checked_add(offset).ok_or(Errno::EINVAL)?
    } else {
        let offset = offset.try_into().or(Err(Errno::ENXIO))?;
        let request = Request::Seek { ino: file.ino, offset, hole: whence == SEEK_HOLE };
        client::offset_in(client::ask(request)?)? as i64
    };
    kernel::seek(file.fd, place, SEEK_SET).map(|place| place as usize)
}
