//! What the chunk store needs of a device.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

#[derive(Clone, Copy, Debug)]
pub struct DiskUsage {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// A directory of real files, since programs get descriptors on them. Tests wrap a real device to
/// make it fail, tear a write or fill up.
pub trait Device {
    fn dir(&self) -> &Path;

    /// The result is short only at the end of the file.
    fn read(&self, file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>>;

    /// After a failure, any part of the bytes may have been written.
    fn write(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Turns a range into a hole. The file does not grow.
    fn punch(&self, file: &File, range: Range<u64>) -> io::Result<()>;

    /// A hint that all of the pair of chunks at `offset` is about to be written. The file may grow
    /// to its end.
    fn expect_pair(&self, file: &File, offset: u64);

    /// `None` for a tmpfs with no size limit.
    fn usage(&self) -> io::Result<Option<DiskUsage>>;
}
