//! `sendfile`, `splice` and `copy_file_range`, as a read and a write.
//!
//! The kernel's own would lend a backing file's pages to a pipe or socket, where they could be
//! evicted before they are read. A call moves one buffer or more, and may move less than was asked.

use core::time::Duration;

use mayfly_protocol::Errno;
use mayfly_protocol::limits::CHUNK_BYTES;

use crate::files::descriptors::{self, Descriptor, fact};
use crate::files::reading::{self, Position};
use crate::files::writing;
use crate::paths::route::Outcome;
use crate::sys::kernel::{self, Result, sys};
use crate::sys::memory::{self, Buffers, TRANSFER_BYTES_MAX};
use crate::sys::signals;
use crate::sys::temp_buffer::TempBuffer;

const BUFFER_BYTES: usize = CHUNK_BYTES as usize;

/// Which call it is, with its flags.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    SendFile,
    Splice(u32),
    Range(u32),
}

struct End {
    fd: i32,
    ours: Option<Descriptor>,
    /// Where the program keeps the offset, or null for the description's own.
    offset_address: usize,
}

impl End {
    fn new((fd, offset_address): (usize, usize)) -> End {
        let ours = descriptors::get(fd as i32)
            .filter(|file| file.is(fact::BACKING_FILE | fact::WHOLE_FILE));
        End { fd: fd as i32, ours, offset_address }
    }

    fn needs_shim(&self) -> bool {
        self.ours.as_ref().is_some_and(reading::needs_shim)
    }

    fn file_type(&self) -> Result<u32> {
        Ok(kernel::stat_at(self.fd, c"")?.st_mode & libc::S_IFMT)
    }

    fn position(&self) -> Result<Position> {
        match self.offset_address {
            0 => Ok(Position::Shared),
            address => memory::load(address).map(Position::At),
        }
    }

    fn advance(&self, bytes: usize) -> Result<()> {
        match self.position()? {
            Position::At(offset) => memory::store(self.offset_address, offset + bytes as i64),
            Position::Shared => Ok(()),
        }
    }

    fn read(&self, into: &mut [u8]) -> Result<usize> {
        match (self.ours, self.position()?) {
            (Some(file), position) => {
                reading::read_from(file, Buffers::over(&raw mut *into), position)
            }
            (None, Position::Shared) => kernel::read(self.fd, into),
            (None, Position::At(offset)) => kernel::read_at(self.fd, into, offset as u64),
        }
    }

    fn write(&self, bytes: &[u8]) -> Result<usize> {
        match (self.ours, self.position()?) {
            (Some(file), position) => writing::write_to(file, Buffers::over(bytes), position, 0),
            (None, Position::Shared) => kernel::write(self.fd, bytes),
            (None, Position::At(offset)) => kernel::write_at(self.fd, bytes, offset as u64),
        }
    }

    /// Waits until a pipe is ready, and returns how much it then takes or gives without waiting.
    fn await_pipe(&self, event: i16, may_wait: bool) -> Result<usize> {
        let may_wait = may_wait && kernel::status_flags(self.fd)? & libc::O_NONBLOCK == 0;
        let limit = (!may_wait).then_some(Duration::ZERO);
        if !signals::cancellable(|| kernel::poll(self.fd, event, limit))? {
            return Err(Errno::EAGAIN);
        }
        let mut queued = 0i32;
        // SAFETY: the kernel fills the count.
        let capacity = unsafe {
            sys!(SYS_ioctl, self.fd, libc::FIONREAD, &raw mut queued)?;
            sys!(SYS_fcntl, self.fd, libc::F_GETPIPE_SZ)?
        };
        Ok(if event == libc::POLLOUT && queued > 0 { libc::PIPE_BUF } else { capacity })
    }
}

pub(crate) fn copy(kind: Kind, from: (usize, usize), to: (usize, usize), length: usize) -> Outcome {
    let (from, to) = (End::new(from), End::new(to));
    if !from.needs_shim() && !to.needs_shim() {
        return Outcome::Pass;
    }
    let length = length.min(TRANSFER_BYTES_MAX);
    Outcome::Served(
        check(kind, &from, &to, length).and_then(|length| move_bytes(&from, &to, length)),
    )
}

/// Refuses what the kernel would, and returns how many bytes to move.
fn check(kind: Kind, from: &End, to: &End, length: usize) -> Result<usize> {
    use libc::{S_IFDIR, S_IFIFO, S_IFREG};
    let types = (from.file_type()?, to.file_type()?);
    if to.ours.is_some_and(|file| !file.is(fact::WRITES)) {
        return Err(Errno::EBADF);
    }
    let appends = kernel::status_flags(to.fd)? & libc::O_APPEND != 0 && types.1 != S_IFIFO;
    let may_wait = !matches!(kind, Kind::Splice(flags) if flags & libc::SPLICE_F_NONBLOCK != 0);
    match (kind, types) {
        (Kind::Range(_), (S_IFDIR, _) | (_, S_IFDIR)) => Err(Errno::EISDIR),
        (Kind::Range(0), _) if appends => Err(Errno::EBADF),
        (Kind::Range(0), (S_IFREG, S_IFREG)) if !overlaps(from, to, length)? => Ok(length),
        (Kind::Range(_), _) => Err(Errno::EINVAL),
        _ if appends => Err(Errno::EINVAL),
        (_, (_, S_IFIFO)) if to.offset_address != 0 => Err(Errno::ESPIPE),
        (_, (S_IFIFO, _)) if from.offset_address != 0 => Err(Errno::ESPIPE),
        _ if length == 0 => Ok(0),
        (_, (_, S_IFIFO)) => Ok(length.min(to.await_pipe(libc::POLLOUT, may_wait)?)),
        // One read, which cannot wait, empties the pipe.
        (Kind::Splice(_), (S_IFIFO, _)) => {
            Ok(length.min(from.await_pipe(libc::POLLIN, may_wait)?).min(BUFFER_BYTES))
        }
        (Kind::SendFile, (S_IFREG | libc::S_IFBLK | libc::S_IFCHR, _)) => Ok(length),
        _ => Err(Errno::EINVAL),
    }
}

fn overlaps(from: &End, to: &End, length: usize) -> Result<bool> {
    let Some(file) = from.ours.filter(|file| to.ours.is_some_and(|to| to.ino == file.ino)) else {
        return Ok(false);
    };
    let offset = |end: &End| match end.position()? {
        Position::At(offset) => Ok(offset as u64),
        Position::Shared => kernel::seek(end.fd, 0, libc::SEEK_CUR),
    };
    let available = reading::attr_of(file)?.size.saturating_sub(offset(from)?);
    Ok(offset(from)?.abs_diff(offset(to)?) < available.min(length as u64))
}

fn move_bytes(from: &End, to: &End, length: usize) -> Result<usize> {
    let mut buffer = TempBuffer::take(BUFFER_BYTES)?;
    let mut done = 0;
    while done < length {
        let wanted = (length - done).min(BUFFER_BYTES);
        match move_once(from, to, &mut buffer[..wanted]) {
            Ok(moved) if moved < wanted => return Ok(done + moved),
            Ok(moved) => done += moved,
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(done)
}

fn move_once(from: &End, to: &End, buffer: &mut [u8]) -> Result<usize> {
    let read = from.read(buffer)?;
    let result = if read == 0 { Ok(0) } else { to.write(&buffer[..read]) };
    let written = result.unwrap_or(0);
    if written < read && from.offset_address == 0 {
        // Bytes from a pipe cannot be put back; the error that lost them is then reported.
        kernel::seek(from.fd, written as i64 - read as i64, libc::SEEK_CUR)
            .map_err(|_| result.err().unwrap_or(Errno::EIO))?;
    }
    from.advance(written)?;
    to.advance(written)?;
    result
}
