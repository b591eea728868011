//! An open file on a device.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES};
use memmap2::MmapOptions;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};

use super::interface::Device;
use crate::blocks;

/// A sparse file with bytes at their natural offsets. Other crates can only read it.
pub struct BackingFile {
    pub(crate) file: File,
    device: Rc<dyn Device>,
}

impl BackingFile {
    pub(crate) fn new(file: File, device: Rc<dyn Device>) -> BackingFile {
        BackingFile { file, device }
    }

    pub fn length(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub(crate) fn allocated_bytes(&self) -> Result<u64> {
        Ok(self.file.metadata()?.blocks() * 512)
    }

    /// The result is short only at the end of the file.
    pub fn read(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        Ok(self.device.read(&self.file, range.start, (range.end - range.start) as usize)?)
    }

    /// As [`BackingFile::read`], with zeros for what lies past the end.
    pub fn read_padded(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.read(range)?;
        bytes.resize((range.end - range.start) as usize, 0);
        Ok(bytes)
    }

    /// The first part of `range` that starts with a block of data, up to the end of its chunk.
    pub fn next_data(&self, range: Range<u64>) -> Option<Range<u64>> {
        let data = lseek(&self.file, range.start as i64, Whence::SeekData).ok()? as u64;
        blocks::split(data / BLOCK_BYTES * BLOCK_BYTES..range.end, CHUNK_BYTES).next()
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.device.write(&self.file, offset, bytes)?)
    }

    pub(crate) fn punch(&self, range: Range<u64>) -> Result<()> {
        Ok(self.device.punch(&self.file, range)?)
    }

    pub(crate) fn expect_pair(&self, offset: u64) {
        self.device.expect_pair(&self.file, offset);
    }

    /// Lets the file reach `length`, and returns the length that it had.
    pub(crate) fn extend(&self, length: u64) -> Result<u64> {
        let old = self.length()?;
        if old < length {
            self.file.set_len(length)?;
        }
        Ok(old)
    }

    /// Never makes the file longer.
    pub(crate) fn truncate(&self, length: u64) -> Result<()> {
        if self.length()? > length {
            self.file.set_len(length)?;
        }
        Ok(())
    }

    /// Backs a range with disk blocks, where the file system can. The length stays.
    pub(crate) fn allocate(&self, range: Range<u64>) -> Result<()> {
        let (flags, length) = (FallocateFlags::FALLOC_FL_KEEP_SIZE, range.end - range.start);
        match fallocate(&self.file, flags, range.start as i64, length as i64) {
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
            let mapping = MmapOptions::new().offset(start).len(run.len()).map_raw(&self.file)?;
            for place in run.clone().filter(|place| before[*place] != after[*place]) {
                // SAFETY: the place lies in the mapping, to which there is no reference.
                unsafe { mapping.as_mut_ptr().add(place - run.start).write_volatile(after[place]) };
            }
        }
        Ok(())
    }
}
