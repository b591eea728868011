//! Spare images: empty files whose pages are allocated in spare moments.
//!
//! On tmpfs, allocating pages takes most of a write, and the caller waits for it. So the next small
//! file that arrives from another node gets a spare. A program's new file needs its image before its
//! size is known, so it gets one on *loan*: what its first write does not fill is taken back.

use std::fs::File;
use std::rc::Rc;

use mayfly_protocol::Ino;
use mayfly_protocol::layout::StandIn;
use nix::fcntl::{FallocateFlags, OFlag, RenameFlags, fallocate, openat, renameat2};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::error::Result;

const NAMES: [&str; 3] = ["spare-0", "spare-1", "spare-2"];
/// Takes about as long as a short call.
const BYTES_PER_STEP: u64 = 16 << 10;
/// A loan that has outlasted this many new files is to one that stays empty.
const REFUSALS_MAX: u32 = 16;

pub(super) struct Spares {
    scratch: File,
    stock: [Option<Spare>; NAMES.len()],
    loan: Option<Loan>,
    /// Of the last two small files. The next is expected to have at least the smaller.
    sizes: [u64; 2],
}

struct Spare {
    file: Rc<File>,
    allocated_bytes: u64,
}

struct Loan {
    ino: Ino,
    spare: Spare,
    refusals: u32,
}

impl Spare {
    fn trim(&self, bytes: u64) -> Result<()> {
        if self.allocated_bytes > bytes {
            super::punch(&self.file, &(bytes..self.allocated_bytes))?;
        }
        Ok(())
    }
}

impl Spares {
    pub(super) fn new(scratch: File) -> Spares {
        Spares { scratch, stock: Default::default(), loan: None, sizes: [0; 2] }
    }

    fn expected_bytes(&self) -> u64 {
        self.sizes[0].min(self.sizes[1])
    }

    fn allocated_bytes(&self, place: usize) -> u64 {
        self.stock[place].as_ref().map_or(0, |spare| spare.allocated_bytes)
    }

    /// Notes how much of a small file has come in its first write.
    pub(super) fn note_size(&mut self, bytes: u64) {
        self.sizes = [self.sizes[1], bytes];
    }

    /// Takes one step. Returns false if none is left to take.
    pub(super) fn prepare(&mut self) -> bool {
        let lacking = |place| self.expected_bytes().saturating_sub(self.allocated_bytes(place));
        let unready = (0..NAMES.len()).filter(|place| lacking(*place) > 0);
        let Some(place) = unready.min_by_key(|place| lacking(*place)) else { return false };
        if self.grow(place, lacking(place).min(BYTES_PER_STEP)).is_err() {
            (self.sizes, self.stock[place]) = ([0; 2], None);
        }
        true
    }

    fn grow(&mut self, place: usize, bytes: u64) -> nix::Result<()> {
        let Some(Spare { file, allocated_bytes }) = &mut self.stock[place] else {
            // One that was left behind goes, with its pages.
            _ = unlinkat(&self.scratch, NAMES[place], UnlinkatFlags::NoRemoveDir);
            let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_RDWR | OFlag::O_CLOEXEC;
            let file = Rc::new(openat(&self.scratch, NAMES[place], flags, Mode::S_IRWXU)?.into());
            self.stock[place] = Some(Spare { file, allocated_bytes: 0 });
            return Ok(());
        };
        let start = *allocated_bytes as i64;
        fallocate(&**file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, bytes as i64)?;
        *allocated_bytes += bytes;
        Ok(())
    }

    /// Turns the readiest into a new image, with no pages past `bytes`, which must be whole blocks.
    fn install(&mut self, folder: &File, ino: Ino, bytes: u64) -> Option<Spare> {
        let place = (0..NAMES.len()).max_by_key(|place| self.allocated_bytes(*place))?;
        let spare = self.stock[place].take()?;
        spare.trim(bytes).ok()?;
        let name = &StandIn::Image.name(ino)[..];
        renameat2(&self.scratch, NAMES[place], folder, name, RenameFlags::RENAME_NOREPLACE).ok()?;
        Some(Spare { allocated_bytes: spare.allocated_bytes.min(bytes), ..spare })
    }

    /// A new image for a caller that is about to write all of its first `bytes`.
    pub(super) fn take(&mut self, folder: &File, ino: Ino, bytes: u64) -> Option<Rc<File>> {
        Some(self.install(folder, ino, bytes)?.file)
    }

    /// Makes the image of a file that has just been created, if that is likely to be small.
    pub(super) fn lend(&mut self, folder: &File, ino: Ino) -> Option<Rc<File>> {
        if let Some(loan) = &mut self.loan {
            loan.refusals += 1;
            if let Loan { ino, refusals: REFUSALS_MAX.., .. } = *loan {
                self.end_loan(ino, 0);
            }
            return None;
        }
        let bytes = Some(self.expected_bytes()).filter(|bytes| *bytes > 0)?;
        let spare = self.install(folder, ino, bytes)?;
        Some(self.loan.insert(Loan { ino, spare, refusals: 0 }).spare.file.clone())
    }

    /// Takes back the pages past `bytes`, if the loan is to this file. That must come before any
    /// byte gets into its image.
    pub(super) fn end_loan(&mut self, ino: Ino, bytes: u64) {
        if let Some(loan) = self.loan.take_if(|loan| loan.ino == ino) {
            // Pages that stay are zeros past the image's end, and go with it.
            _ = loan.spare.trim(bytes);
            if bytes == 0 {
                self.note_size(0);
            }
        }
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

    /// What an empty image takes, or `None` if there is none. It does not end a loan.
    fn kib_of(images: &Images, ino: u64) -> Option<u64> {
        let path = images.path().join(OsStr::from_bytes(&StandIn::Image.name(Ino(ino))));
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
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        let images = Images::open_folders(scratch.path(), 0).unwrap();
        let files = [(1, 100), (2, 120), (3, 200), (4, 8), (5, 1024), (1, 100), (6, 40)];
        assert_eq!(files.map(|(ino, kib)| fill(&images, ino, kib)), [0, 0, 100, 8, 0, 0, 40]);
    }

    #[test]
    fn a_loan_leaves_only_the_pages_that_its_first_write_fills() {
        type Use = fn(&Images);
        let uses: [(Use, u64); 6] = [
            (|images| _ = fill(images, 3, 8), 8),
            (|images| _ = fill(images, 3, 200), 100),
            (|images| _ = fill(images, 3, 1024), 0),
            (|images| _ = images.find(Side::Own, Ino(3)), 0),
            (|images| images.end_loan(Ino(3)), 0),
            (|images| (0..=REFUSALS_MAX).for_each(|n| images.lend_spare(Ino(u64::from(4 + n)))), 0),
        ];
        for (first_use, kib_left) in uses {
            let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
            let images = Images::open_folders(scratch.path(), 8).unwrap();
            images.lend_spare(Ino(1));
            assert_eq!(kib_of(&images, 1), None);
            _ = [1, 2].map(|ino| fill(&images, ino, 100));
            while images.prepare_spare() {}
            images.lend_spare(Ino(3));
            assert_eq!(kib_of(&images, 3), Some(100));
            first_use(&images);
            assert_eq!(kib_of(&images, 3), Some(kib_left));
            assert_eq!(images.list().unwrap().count(), 3);
        }
    }
}
