//! Writes to a file in the mount, and commits what was written.
//!
//! Bytes never go into a backing file from here. They are posted to the daemon a chunk at a time,
//! so that it works on one while the next is copied.

use core::sync::atomic::Ordering::Relaxed;

use libc::{SEEK_CUR, SEEK_SET};
use mayfly_protocol::Errno;
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::message::Request;
use mayfly_protocol::session::ARENA_BYTES;

use super::descriptors::{Descriptor, fact};
use super::reading::{self, Position};
use super::unclosed;
use crate::client::{self, Client, Link, WriteBuffer};
use crate::sys::kernel::{self, Result};
use crate::sys::memory::Buffers;

/// A longer append is made in parts, between which another writer's bytes may fall.
const APPEND_BYTES_MAX: usize = ARENA_BYTES / 2;

const RWF_NOAPPEND: i32 = 0x20;

/// `flags` are those of `pwritev2`.
#[inline(never)]
pub(crate) fn write_to(
    file: Descriptor,
    buffers: Buffers,
    position: Position,
    flags: i32,
) -> Result<usize> {
    let syncing = libc::RWF_DSYNC | libc::RWF_SYNC;
    match position {
        Position::At(..0) => return Err(Errno::EINVAL),
        _ if !file.is(fact::WRITES) => return Err(Errno::EBADF),
        _ if flags & !(syncing | libc::RWF_HIPRI | libc::RWF_APPEND | RWF_NOAPPEND) != 0 => {
            return Err(Errno::EOPNOTSUPP);
        }
        _ if buffers.length == 0 => return Ok(0),
        _ => {}
    }
    let client = Client::begin()?;
    client.link.has_written.store(true, Relaxed);
    unclosed::mark(&client, file.fd, file.ino);
    let appends =
        flags & libc::RWF_APPEND != 0 || file.is(fact::APPENDS) && flags & RWF_NOAPPEND == 0;
    let writing = Writing { client: &client, file, buffers };
    let written = if appends { writing.append(position) } else { writing.post(position) }?;
    file.set(fact::DIRTY, true);
    if file.is(fact::SYNCS) || flags & syncing != 0 {
        client.ask(Request::Sync { ino: file.ino })?;
    } else if !appends && !client.shared_cache.may_write_behind(file.ino) {
        client.ask(Request::Settle { ino: file.ino })?;
    }
    Ok(written)
}

struct Writing<'a> {
    client: &'a Client,
    file: Descriptor,
    buffers: Buffers,
}

impl Writing<'_> {
    /// Runs `step` until all is written. An error after some bytes makes the write short.
    fn in_steps(&self, mut step: impl FnMut(usize) -> Result<usize>) -> Result<usize> {
        let mut done = 0;
        while done < self.buffers.length {
            match step(done) {
                Ok(more) => done += more,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(done)
    }

    fn post(&self, position: Position) -> Result<usize> {
        let total = self.buffers.length;
        let start = match position {
            Position::At(offset) => offset as u64,
            // The kernel moves the offset atomically, for every process that shares it.
            Position::Shared => {
                kernel::seek(self.file.fd, total as i64, SEEK_CUR).or(Err(Errno::EFBIG))?
                    - total as u64
            }
        };
        let result = self.in_steps(|done| {
            let offset = start + done as u64;
            if offset >= FILE_BYTES_MAX {
                return Err(Errno::EFBIG);
            }
            let length = (total - done).min((CHUNK_BYTES - offset % CHUNK_BYTES) as usize);
            WriteBuffer::claim(self.client, length)?.post(
                self.file.ino,
                offset,
                &self.buffers,
                done,
            )?;
            Ok(length)
        });
        if position == Position::Shared {
            reading::give_back(self.file, total - result.unwrap_or(0));
        }
        result
    }

    fn append(&self, position: Position) -> Result<usize> {
        self.in_steps(|done| {
            let length = (self.buffers.length - done).min(APPEND_BYTES_MAX);
            let mut buffer = WriteBuffer::claim(self.client, length)?;
            self.buffers.copy_out(done, buffer.bytes()?)?;
            let end = buffer.append(self.file.ino)?;
            if position == Position::Shared {
                kernel::seek(self.file.fd, end as i64, SEEK_SET)?;
            }
            Ok(length)
        })
    }
}

pub(crate) fn commit(file: Descriptor) -> Result<usize> {
    commit_by(Request::Commit { ino: file.ino }, file)
}

/// As [`commit`], for `fsync` and its kin: write-back may copy an open file once it is synced.
pub(crate) fn sync(file: Descriptor) -> Result<usize> {
    commit_by(Request::Sync { ino: file.ino }, file)
}

fn commit_by(request: Request, file: Descriptor) -> Result<usize> {
    // Cleared first, so that a write by another thread meanwhile is not forgotten.
    file.set(fact::DIRTY, false);
    let result = client::ask(request);
    if result.is_err() {
        file.set(fact::DIRTY, true);
    }
    result.map(|_| 0)
}

/// Commits whatever this process has written, if it has.
pub(crate) fn commit_all() -> Result<usize> {
    if Link::current().has_written.load(Relaxed) {
        client::ask(Request::CommitAll)?;
    }
    Ok(0)
}
