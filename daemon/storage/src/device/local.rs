//! The device in production: a directory on one of the node's disks, or on tmpfs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::statvfs;

use super::huge_pages::{self, HugePages};
use super::interface::{Device, DiskUsage};

pub struct LocalDevice {
    dir: PathBuf,
    /// Only on tmpfs.
    huge_pages: Option<HugePages>,
}

impl LocalDevice {
    pub fn open(dir: &Path) -> io::Result<LocalDevice> {
        // Clients compare it with what the kernel says of their descriptors.
        let dir = dir.canonicalize()?;
        let huge_pages = (statfs(&dir)?.filesystem_type() == TMPFS_MAGIC).then(HugePages::default);
        Ok(LocalDevice { dir, huge_pages })
    }
}

impl Device for LocalDevice {
    fn dir(&self) -> &Path {
        &self.dir
    }

    fn read(&self, file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        mayfly_base::io::read_up_to(file, offset, length)
    }

    fn write(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    fn punch(&self, file: &File, range: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(file, flags, range.start as i64, (range.end - range.start) as i64)?)
    }

    fn expect_pair(&self, file: &File, offset: u64) {
        if let Some(pages) = &self.huge_pages {
            pages.try_if_due(|| huge_pages::allocate(file, offset));
        }
    }

    fn usage(&self) -> io::Result<Option<DiskUsage>> {
        let disk = statvfs(&self.dir)?;
        let [total_bytes, free_bytes] =
            [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
        Ok((total_bytes > 0).then_some(DiskUsage { total_bytes, free_bytes }))
    }
}
