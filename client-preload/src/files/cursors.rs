//! Keeps the place in a listing as the kernel's offset in the directory's placeholder.
//!
//! Some file systems refuse offsets as large as a cursor: tmpfs in Linux 6.6 to 6.8, f2fs, and ext4
//! without `dir_index`. There the offset names a row of a table, and does not survive exec.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use mayfly_protocol::Errno;

use crate::sys::kernel::{self, Result};

const ROWS: usize = 1 << 16;

static IN_USE: AtomicBool = AtomicBool::new(false);
/// The cursor that was last set through each descriptor.
static TABLE: [AtomicU64; ROWS] = [const { AtomicU64::new(0) }; ROWS];

pub(crate) fn get(fd: i32) -> Result<u64> {
    let offset = kernel::seek(fd, 0, libc::SEEK_CUR)?;
    let row = (offset as usize).checked_sub(1).and_then(|index| TABLE.get(index));
    Ok(row.filter(|_| IN_USE.load(Relaxed)).map_or(offset, |row| row.load(Relaxed)))
}

pub(crate) fn set(fd: i32, cursor: u64) -> Result<()> {
    if !IN_USE.load(Relaxed) || cursor == 0 {
        match kernel::seek(fd, cursor as i64, libc::SEEK_SET) {
            Err(Errno::EINVAL) => IN_USE.store(true, Relaxed),
            result => return result.map(drop),
        }
    }
    TABLE.get(fd as usize).ok_or(Errno::EOVERFLOW)?.store(cursor, Relaxed);
    kernel::seek(fd, i64::from(fd) + 1, libc::SEEK_SET).map(drop)
}
