//! An open file on a device, and the calls on it, which all block.

use std::fs::File;
use std::io::Result;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use memmap2::MmapOptions;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

use crate::blocks;

/// A change to a file.
#[derive(Clone, Debug)]
pub enum Operation {
    Write(u64, Bytes),
    /// Turns a range into a hole. The file does not grow.
    Punch(Range<u64>),
    /// Never makes the file longer.
    Truncate(u64),
    /// A hint that all of the pair of chunks at this offset is about to be written. The file may
    /// grow to its end.
    ExpectPair(u64),
    /// The file has been removed. Whoever closes it last frees its blocks, which can take long.
    Close,
}

impl Operation {
    pub(crate) fn bytes(&self) -> u64 {
        if let Operation::Write(_, bytes) = self { bytes.len() as u64 } else { 0 }
    }
}

/// A sparse file with bytes at their natural offsets. Other crates can only read it.
#[derive(Clone)]
pub struct BackingFile(Arc<(File, Mutex<()>)>);

impl BackingFile {
    pub(crate) fn new(file: File) -> BackingFile {
        BackingFile(Arc::new((file, Mutex::default())))
    }

    pub(crate) fn as_file(&self) -> &File {
        &self.0.0
    }

    /// Whether it has a clone.
    pub(crate) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Held by whoever may change the length while another thread does.
    pub(super) fn begin_change(&self) -> MutexGuard<'_, ()> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn length(&self) -> Result<u64> {
        Ok(self.as_file().metadata()?.len())
    }

    pub(crate) fn allocated_bytes(&self) -> Result<u64> {
        Ok(self.as_file().metadata()?.blocks() * 512)
    }

    /// The result is short only at the end of the file.
    pub fn read(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        mayfly_base::io::read_up_to(self.as_file(), range.start, (range.end - range.start) as usize)
    }

    /// As [`BackingFile::read`], with zeros for what lies past the end.
    pub fn read_padded(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.read(range)?;
        bytes.resize((range.end - range.start) as usize, 0);
        Ok(bytes)
    }

    /// As [`BackingFile::read_padded`], unless that would wait for the disk.
    pub(super) fn read_from_page_cache(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let (descriptor, offset) = (self.as_file().as_raw_fd(), range.start as i64);
        // SAFETY: the buffer is the vector's.
        let count = unsafe { libc::preadv2(descriptor, &buffer, 1, offset, libc::RWF_NOWAIT) };
        let end = range.start + u64::try_from(count).ok()?;
        (end == range.end || self.length().ok()? <= end).then_some(bytes)
    }

    /// The first part of `range` that starts with a block of data, up to the end of its chunk.
    pub fn next_data(&self, range: Range<u64>) -> Option<Range<u64>> {
        let data = lseek(self.as_file(), range.start as i64, Whence::SeekData).ok()? as u64;
        blocks::split(data / BLOCK_BYTES * BLOCK_BYTES..range.end, CHUNK_BYTES).next()
    }

    pub(crate) fn apply(&self, operation: &Operation) -> Result<()> {
        match operation {
            Operation::Write(offset, bytes) => self.write(*offset, bytes),
            Operation::Punch(range) => self.punch(range.clone()),
            Operation::Truncate(length) => self.truncate(*length),
            Operation::ExpectPair(_) | Operation::Close => Ok(()),
        }
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.as_file().write_all_at(bytes, offset)
    }

    pub(crate) fn punch(&self, range: Range<u64>) -> Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(self.as_file(), flags, range.start as i64, (range.end - range.start) as i64)?)
    }

    /// Lets the file reach `length`, and returns the length that it had.
    pub(crate) fn extend(&self, length: u64) -> Result<u64> {
        let old = self.length()?;
        if old < length {
            // Otherwise this could cut off what a device's thread has just written.
            let _changing = self.begin_change();
            if self.length()? < length {
                self.as_file().set_len(length)?;
            }
        }
        Ok(old)
    }

    /// Never makes the file longer.
    pub(crate) fn truncate(&self, length: u64) -> Result<()> {
        if self.length()? > length {
            self.as_file().set_len(length)?;
        }
        Ok(())
    }

    /// Backs a range with disk blocks, where the file system can. The length stays.
    pub(crate) fn allocate(&self, range: Range<u64>) -> Result<()> {
        let (flags, length) = (FallocateFlags::FALLOC_FL_KEEP_SIZE, range.end - range.start);
        match fallocate(self.as_file(), flags, range.start as i64, length as i64) {
            Ok(()) | Err(nix::Error::EOPNOTSUPP) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Stores those bytes of `after` that differ from `before`, and touches no other, which programs
    /// may be changing through a mapping at this moment. The file comes to reach their end.
    pub(crate) fn write_changes(&self, offset: u64, before: &[u8], after: &[u8]) -> Result<()> {
        self.extend(offset + after.len() as u64)?;
        for run in blocks::changed_runs(before, after) {
            let start = offset + run.start as u64;
            // A store to a hole could report a full disk only by `SIGBUS`.
            self.allocate(start..start + run.len() as u64)?;
            let mapping =
                MmapOptions::new().offset(start).len(run.len()).map_raw(self.as_file())?;
            for place in run.clone().filter(|place| before[*place] != after[*place]) {
                // SAFETY: the place lies in the mapping, to which there is no reference.
                unsafe { mapping.as_mut_ptr().add(place - run.start).write_volatile(after[place]) };
            }
        }
        Ok(())
    }
}
