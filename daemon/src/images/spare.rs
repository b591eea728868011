//! The spare image: an empty file whose pages are allocated in spare moments.
//!
//! On tmpfs, allocating pages takes most of a write, and the caller waits for it. So the next small
//! file that arrives from another node gets this one. No program has ever had it open.

use std::fs::File;

use nix::fcntl::{FallocateFlags, OFlag, RenameFlags, fallocate, openat, renameat2};
use nix::sys::stat::Mode;

const NAME: &str = "spare";
/// Takes about as long as a short call.
const BYTES_PER_STEP: u64 = 16 << 10;

pub(super) struct Spare {
    scratch: File,
    /// With the bytes that are allocated in it.
    file: Option<(File, u64)>,
    /// Of the last two small files. The next is expected to have at least the smaller.
    sizes: [u64; 2],
}

impl Spare {
    pub(super) fn new(scratch: File) -> Spare {
        Spare { scratch, file: None, sizes: [0; 2] }
    }

    /// Takes one step. Returns false if none is left to take.
    pub(super) fn prepare(&mut self) -> bool {
        let allocated_bytes = self.file.as_ref().map_or(0, |(_, bytes)| *bytes);
        let lacking = self.sizes[0].min(self.sizes[1]).saturating_sub(allocated_bytes);
        if lacking > 0 && self.grow(lacking.min(BYTES_PER_STEP)).is_err() {
            (self.sizes, self.file) = ([0; 2], None);
        }
        lacking > 0
    }

    fn grow(&mut self, bytes: u64) -> nix::Result<()> {
        let Some((file, allocated_bytes)) = &mut self.file else {
            // One that was left behind goes, with its pages.
            _ = nix::unistd::unlinkat(&self.scratch, NAME, nix::unistd::UnlinkatFlags::NoRemoveDir);
            let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_RDWR | OFlag::O_CLOEXEC;
            self.file = Some((openat(&self.scratch, NAME, flags, Mode::S_IRWXU)?.into(), 0));
            return Ok(());
        };
        let start = *allocated_bytes as i64;
        fallocate(&*file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, bytes as i64)?;
        *allocated_bytes += bytes;
        Ok(())
    }

    /// Turns it into a new image, with no pages past `bytes`, which must be whole blocks.
    pub(super) fn take(&mut self, folder: &File, name: &[u8], bytes: u64) -> Option<File> {
        self.sizes = [self.sizes[1], bytes];
        let (file, allocated_bytes) = self.file.take()?;
        if allocated_bytes > bytes {
            super::punch(&file, &(bytes..allocated_bytes)).ok()?;
        }
        renameat2(&self.scratch, NAME, folder, name, RenameFlags::RENAME_NOREPLACE).ok()?;
        Some(file)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use mayfly_protocol::Ino;

    use crate::images::Images;
    use crate::store::Side;

    #[test]
    fn a_new_image_is_empty_and_has_no_more_pages_than_it_will_fill() {
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        let images = Images::open_folders(scratch.path(), 0).unwrap();
        let kib_ready = |ino, kib: u64| {
            while images.prepare_spare() {}
            images.open_to_fill(Ino(ino), kib << 10).unwrap();
            let image = images.find(Side::Own, Ino(ino)).unwrap().unwrap().metadata().unwrap();
            assert_eq!(image.len(), 0);
            image.blocks() / 2
        };
        let ready = [(1, 100), (2, 120), (3, 200), (4, 8), (5, 1024), (1, 100), (6, 40)];
        assert_eq!(ready.map(|(ino, kib)| kib_ready(ino, kib)), [0, 0, 100, 8, 0, 0, 8]);
    }
}
