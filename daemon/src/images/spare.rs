//! Spare images: empty files whose pages are allocated in spare moments.
//!
//! On tmpfs, making a file and its pages takes most of a small write, and the caller waits for it.
//! Ids are given out in order, so the spares are the images of the next inodes to be born here. The
//! size of such a file is not known at its birth, so it has the pages on *loan*: what its first write
//! does not fill is taken back. Any other small file can have a spare too, at the cost of a rename.

use std::fs::File;
use std::rc::Rc;

use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::BLOCK_BYTES;
use nix::fcntl::{FallocateFlags, OFlag, RenameFlags, fallocate, openat, renameat2};
use nix::sys::stat::Mode;

use crate::error::Result;

/// Loans count too.
const SPARES_MAX: usize = 4;
/// Takes about as long as a call to another node.
const BYTES_PER_STEP: u64 = 64 << 10;
/// A loan that has outlasted this many births is to an inode that stays empty.
const BIRTHS_PER_LOAN: u64 = 16;

pub(super) struct Spares {
    /// The next id to be given out. A spare with a lower one is on loan.
    unborn: Ino,
    /// In the order of their ids.
    stock: Vec<Spare>,
    /// Of the last two small files. The next is expected to have at least the smaller.
    sizes: [u64; 2],
    /// Each one's share of the capacity that is free.
    bytes_max: u64,
}

struct Spare {
    ino: Ino,
    file: Rc<File>,
    allocated_bytes: u64,
}

impl Spare {
    fn trim(&mut self, bytes: u64) -> Result<()> {
        if self.allocated_bytes > bytes {
            super::punch(&self.file, &(bytes..self.allocated_bytes))?;
            self.allocated_bytes = bytes;
        }
        Ok(())
    }
}

impl Spares {
    pub(super) fn new(unborn: Ino) -> Spares {
        Spares { unborn, stock: Vec::new(), sizes: [0; 2], bytes_max: u64::MAX }
    }

    pub(super) fn note_birth(&mut self, ino: Ino) {
        self.unborn = Ino(ino.0 + 1);
    }

    /// Notes how much of a small file has come in its first write.
    pub(super) fn note_size(&mut self, bytes: u64) {
        self.sizes = [self.sizes[1], bytes];
    }

    pub(super) fn limit(&mut self, bytes: u64) {
        self.bytes_max = bytes / SPARES_MAX as u64 / BLOCK_BYTES * BLOCK_BYTES;
        self.stock.iter_mut().for_each(|spare| _ = spare.trim(self.bytes_max));
    }

    /// Takes one step. Returns false if none is left to take.
    pub(super) fn prepare(&mut self, folder: &File) -> bool {
        let expected_bytes = self.sizes[0].min(self.sizes[1]).min(self.bytes_max);
        let unready = self.stock.iter().position(|spare| spare.allocated_bytes < expected_bytes);
        let step = match unready {
            Some(place) => self.grow(place, expected_bytes),
            None if expected_bytes > 0 && self.stock.len() < SPARES_MAX => self.add(folder),
            None => return false,
        };
        if step.is_err() {
            self.sizes = [0; 2];
        }
        true
    }

    fn add(&mut self, folder: &File) -> nix::Result<()> {
        let mut place = self.stock.partition_point(|spare| spare.ino < self.unborn);
        let mut ino = self.unborn;
        while self.stock.get(place).is_some_and(|spare| spare.ino == ino) {
            (place, ino) = (place + 1, Ino(ino.0 + 1));
        }
        let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        let file = openat(folder, &Placeholder::BackingFile.name(ino)[..], flags, Mode::S_IRWXU)?;
        self.stock.insert(place, Spare { ino, file: Rc::new(file.into()), allocated_bytes: 0 });
        Ok(())
    }

    fn grow(&mut self, place: usize, expected_bytes: u64) -> nix::Result<()> {
        let Spare { file, allocated_bytes, .. } = &mut self.stock[place];
        let (start, bytes) =
            (*allocated_bytes, BYTES_PER_STEP.min(expected_bytes - *allocated_bytes));
        fallocate(&**file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start as i64, bytes as i64)?;
        *allocated_bytes += bytes;
        Ok(())
    }

    /// A new image for a caller that is about to write all of its first `bytes`, in whole blocks.
    pub(super) fn take(&mut self, folder: &File, ino: Ino, bytes: u64) -> Option<Rc<File>> {
        let free = (0..self.stock.len()).filter(|place| self.stock[*place].ino >= self.unborn);
        let place = free.max_by_key(|place| self.stock[*place].allocated_bytes)?;
        let spare = &mut self.stock[place];
        spare.trim(bytes).ok()?;
        let [old, new] = [spare.ino, ino].map(|ino| Placeholder::BackingFile.name(ino));
        renameat2(folder, &old[..], folder, &new[..], RenameFlags::RENAME_NOREPLACE).ok()?;
        Some(self.stock.remove(place).file)
    }

    /// Takes back the pages past `bytes`, and returns the image, if this file has a loan. That must
    /// come before any byte gets into its image.
    pub(super) fn end_loan(&mut self, ino: Ino, bytes: u64) -> Option<Rc<File>> {
        let place = self.stock.iter().position(|spare| spare.ino == ino)?;
        let mut spare = self.stock.remove(place);
        // Pages that stay are zeros past the image's end, and go with it.
        _ = spare.trim(bytes);
        if bytes == 0 {
            self.note_size(0);
        }
        Some(spare.file)
    }

    pub(super) fn overdue_loan(&self) -> Option<Ino> {
        let oldest = self.stock.first()?.ino;
        (oldest.0 + BIRTHS_PER_LOAN < self.unborn.0).then_some(oldest)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::images::Images;
    use crate::store::Side;

    const FIRST: u64 = 1000;

    fn images_on_tmpfs(open_max: usize) -> (Images, tempfile::TempDir) {
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        (Images::open_folders(scratch.path(), open_max, Ino(FIRST)).unwrap(), scratch)
    }

    /// What an empty image takes, or `None` if there is none. It does not end a loan.
    fn kib_of(images: &Images, ino: u64) -> Option<u64> {
        let path = images.path().join(OsStr::from_bytes(&Placeholder::BackingFile.name(Ino(ino))));
        let image = path.metadata().ok()?;
        assert_eq!(image.len(), 0);
        Some(image.blocks() / 2)
    }

    fn fill(images: &Images, ino: u64, kib: u64) -> u64 {
        while images.prepare_spare() {}
        images.open_to_fill(Ino(ino), kib << 10).unwrap();
        kib_of(images, ino).unwrap()
    }

    #[test]
    fn a_new_image_is_empty_and_has_no_more_pages_than_it_will_fill() {
        let (images, _scratch) = images_on_tmpfs(0);
        let files = [(1, 100), (2, 120), (3, 200), (4, 8), (5, 1024), (1, 100), (6, 40)];
        assert_eq!(files.map(|(ino, kib)| fill(&images, ino, kib)), [0, 0, 100, 8, 0, 0, 40]);
    }

    #[test]
    fn a_loan_leaves_only_the_pages_that_its_first_write_fills() {
        let outlast = |images: &Images| {
            for later in 1..=BIRTHS_PER_LOAN {
                assert_eq!(images.end_overdue_loan(), None);
                images.note_birth(Ino(FIRST + later));
            }
            assert_eq!(images.end_overdue_loan(), Some(Ino(FIRST)));
        };
        type Use = fn(&Images);
        let uses: [(Use, u64); 6] = [
            (|images| _ = fill(images, FIRST, 8), 8),
            (|images| _ = fill(images, FIRST, 200), 100),
            (|images| _ = fill(images, FIRST, 1024), 0),
            (|images| _ = images.find(Side::Own, Ino(FIRST)), 0),
            (|images| images.end_loan(Ino(FIRST)), 0),
            (outlast, 0),
        ];
        for (first_use, kib_left) in uses {
            let (images, _scratch) = images_on_tmpfs(8);
            assert!(!images.prepare_spare());
            _ = [1, 2].map(|ino| fill(&images, ino, 100));
            while images.prepare_spare() {}
            images.note_birth(Ino(FIRST));
            assert_eq!(kib_of(&images, FIRST), Some(100));
            first_use(&images);
            assert_eq!(kib_of(&images, FIRST), Some(kib_left));
            assert_eq!(images.list().unwrap().count(), 2 + SPARES_MAX);
        }
    }

    #[test]
    fn spares_shrink_and_grow_with_the_room_that_is_free() {
        let (images, _scratch) = images_on_tmpfs(8);
        _ = [1, 2].map(|ino| fill(&images, ino, 100));
        for (free_kib, kib_each) in [(1000, 100), (90, 20), (0, 0), (200, 48)] {
            images.limit_spares(free_kib << 10);
            while images.prepare_spare() {}
            let spares = [0, 1, 2, 3].map(|later| kib_of(&images, FIRST + later));
            assert_eq!(spares, [Some(kib_each); SPARES_MAX]);
        }
    }

    #[test]
    fn other_files_take_no_loan_and_the_next_ids_get_their_spares_back() {
        let (images, _scratch) = images_on_tmpfs(8);
        _ = [1, 2].map(|ino| fill(&images, ino, 100));
        while images.prepare_spare() {}
        (FIRST..FIRST + 2).for_each(|ino| images.note_birth(Ino(ino)));
        let taken = [3, 4, 5].map(|ino| {
            images.open_to_fill(Ino(ino), 100 << 10).unwrap();
            kib_of(&images, ino).unwrap()
        });
        assert_eq!(taken, [100, 100, 0]);
        let spares = || [0, 1, 2, 3, 4].map(|later| kib_of(&images, FIRST + later));
        assert_eq!(spares(), [Some(100), Some(100), None, None, None]);
        while images.prepare_spare() {}
        assert_eq!(spares(), [Some(100), Some(100), Some(100), Some(100), None]);
    }
}
