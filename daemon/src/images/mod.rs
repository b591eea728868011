//! The image folder: one sparse file for each file that is stored or used on this node, with
//! bytes at their natural offsets. Second copies lie in a folder of their own.

mod huge;
mod patch;
mod spare;
mod twin;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::limits::{BLOCK_BYTES, CHUNK_BYTES, SMALL_FILE_BYTES_MAX};
use nix::fcntl::{AtFlags, FallocateFlags, OFlag, fallocate, openat};
use nix::sys::stat::Mode;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{UnlinkatFlags, Whence, linkat, lseek, unlinkat};
use rustc_hash::FxHashMap;

use self::huge::HugePages;
pub(crate) use self::huge::OpenPair;
pub(crate) use self::patch::Patch;
use self::spare::Spares;
pub(crate) use self::twin::Twin;
use self::twin::Twins;
use crate::error::Result;
use crate::raw;
use crate::store::Side;

pub(crate) struct Images {
    path: PathBuf,
    own: File,
    mirror: File,
    open: RefCell<OpenImages>,
    open_max: usize,
    twins: Twins,
    /// These two are for tmpfs. On a disk, setting blocks aside gives a write no pages.
    spares: Option<RefCell<Spares>>,
    huge_pages: Option<HugePages>,
}

#[derive(Default)]
struct OpenImages {
    files: FxHashMap<(Side, Ino), Rc<File>>,
    order: VecDeque<(Side, Ino)>,
}

impl Images {
    /// `unborn` is the next id that this daemon will give out.
    pub(crate) fn open_folders(scratch: &Path, open_max: usize, unborn: Ino) -> io::Result<Images> {
        let open = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::open(path)
        };
        // Clients compare it with what the kernel says of their descriptors.
        let path = scratch.canonicalize()?.join("images");
        let folder = File::open(scratch)?;
        let in_memory = fstatfs(&folder).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC);
        Ok(Images {
            own: open(&path)?,
            mirror: open(&scratch.join("mirror"))?,
            path,
            open: RefCell::default(),
            open_max,
            twins: Twins::load(scratch.join("twins"))?,
            spares: in_memory.then(|| RefCell::new(Spares::new(unborn))),
            huge_pages: in_memory.then(HugePages::default),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The image, which is created if need be.
    pub(crate) fn open(&self, side: Side, ino: Ino) -> Result<Rc<File>> {
        Ok(self.open_with(side, ino, OFlag::O_CREAT)?)
    }

    /// As [`Images::open`], for a caller that is about to write all of the first `bytes`.
    pub(crate) fn open_to_fill(&self, ino: Ino, bytes: u64) -> Result<Rc<File>> {
        let Some(spares) = self.spares.as_ref().filter(|_| bytes <= SMALL_FILE_BYTES_MAX) else {
            return self.open(Side::Own, ino);
        };
        spares.borrow_mut().note_size(bytes);
        if let Some(image) = spares.borrow_mut().end_loan(ino, bytes) {
            return Ok(self.keep_open(Side::Own, ino, image));
        }
        if let Some(image) = self.find(Side::Own, ino)? {
            return Ok(image);
        }
        let taken = spares.borrow_mut().take(&self.own, ino, bytes);
        match taken {
            Some(image) => Ok(self.keep_open(Side::Own, ino, image)),
            None => self.open(Side::Own, ino),
        }
    }

    /// Call for each id that this daemon gives out.
    pub(crate) fn note_birth(&self, ino: Ino) {
        self.spares.as_ref().inspect(|spares| spares.borrow_mut().note_birth(ino));
    }

    /// Keeps the spares within `bytes`, from now on.
    pub(crate) fn limit_spares(&self, bytes: u64) {
        self.spares.as_ref().inspect(|spares| spares.borrow_mut().limit(bytes));
    }

    /// Call before a program may write to the image itself. Opening it here ends a loan too.
    pub(crate) fn end_loan(&self, ino: Ino) {
        self.spares.as_ref().and_then(|spares| spares.borrow_mut().end_loan(ino, 0));
    }

    /// Ends the loan of an inode that has stayed empty, and returns that. Its image is left.
    pub(crate) fn end_overdue_loan(&self) -> Option<Ino> {
        let overdue = self.spares.as_ref()?.borrow().overdue_loan();
        overdue.inspect(|ino| self.end_loan(*ino))
    }

    /// Does some microseconds of work for the next new image. Returns false if there is none.
    pub(crate) fn prepare_spare(&self) -> bool {
        self.spares.as_ref().is_some_and(|spares| spares.borrow_mut().prepare(&self.own))
    }

    /// For a caller that is about to write all of the pair of chunks at `start`.
    pub(crate) fn prepare_pair(&self, ino: Ino, start: u64) -> Result<Option<OpenPair>> {
        let Some(huge_pages) = &self.huge_pages else { return Ok(None) };
        let image = self.open(Side::Own, ino)?;
        Ok(huge_pages.try_if_due(|| OpenPair::allocate(image, start)))
    }

    /// The image, if there is one.
    pub(crate) fn find(&self, side: Side, ino: Ino) -> Result<Option<Rc<File>>> {
        match self.open_with(side, ino, OFlag::empty()) {
            Err(nix::Error::ENOENT) => Ok(None),
            image => Ok(Some(image?)),
        }
    }

    fn open_with(&self, side: Side, ino: Ino, flags: OFlag) -> nix::Result<Rc<File>> {
        self.end_loan(ino);
        if let Some(image) = self.open.borrow().files.get(&(side, ino)) {
            return Ok(image.clone());
        }
        let flags = flags | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        let image = openat(
            self.folder(side),
            &Placeholder::BackingFile.name(ino)[..],
            flags,
            Mode::S_IRWXU,
        )?;
        Ok(self.keep_open(side, ino, Rc::new(image.into())))
    }

    fn keep_open(&self, side: Side, ino: Ino, image: Rc<File>) -> Rc<File> {
        let mut open = self.open.borrow_mut();
        open.files.insert((side, ino), image.clone());
        open.order.push_back((side, ino));
        if let Some(oldest) =
            (open.order.len() > self.open_max).then(|| open.order.pop_front()).flatten()
        {
            open.files.remove(&oldest);
        }
        image
    }

    /// Whether a client has locked `byte` of a stand-in. In doubt, one has.
    pub(crate) fn is_locked(&self, stand_in: Placeholder, ino: Ino, byte: i64) -> bool {
        if stand_in == Placeholder::BackingFile
            && let Some(image) = self.open.borrow().files.get(&(Side::Own, ino))
        {
            return raw::is_locked(image, byte);
        }
        match openat(
            &self.own,
            &stand_in.name(ino)[..],
            OFlag::O_RDONLY | OFlag::O_CLOEXEC,
            Mode::empty(),
        ) {
            Ok(file) => raw::is_locked(&file.into(), byte),
            Err(error) => error != nix::Error::ENOENT,
        }
    }

    /// Removes an image. Its blocks are freed when the descriptor that this may return is dropped.
    pub(crate) fn remove(&self, side: Side, ino: Ino) -> Option<Rc<File>> {
        self.end_loan(ino);
        _ = unlinkat(
            self.folder(side),
            &Placeholder::BackingFile.name(ino)[..],
            UnlinkatFlags::NoRemoveDir,
        );
        self.open.borrow_mut().files.remove(&(side, ino))
    }

    /// Gives an image that will never change its second name, as a [`Placeholder::WholeFile`].
    pub(crate) fn link_whole(&self, ino: Ino) -> Result<()> {
        let (image, whole) = (Placeholder::BackingFile.name(ino), Placeholder::WholeFile.name(ino));
        Ok(linkat(&self.own, &image[..], &self.own, &whole[..], AtFlags::empty())?)
    }

    /// Removes a stand-in that is no image, if it exists.
    pub(crate) fn remove_stand_in(&self, stand_in: Placeholder, ino: Ino) {
        let flags = if stand_in == Placeholder::Directory {
            UnlinkatFlags::RemoveDir
        } else {
            UnlinkatFlags::NoRemoveDir
        };
        _ = unlinkat(&self.own, &stand_in.name(ino)[..], flags);
    }

    /// Every stand-in in the folder.
    pub(crate) fn list(&self) -> io::Result<impl Iterator<Item = (Placeholder, Ino)>> {
        Ok(fs::read_dir(&self.path)?
            .filter_map(|entry| Placeholder::parse(entry.ok()?.file_name().as_bytes())))
    }

    fn folder(&self, side: Side) -> &File {
        if side == Side::Own { &self.own } else { &self.mirror }
    }
}

/// The first part of `range` that starts with a block of data, up to the end of its chunk.
pub(crate) fn next_data(image: &File, range: Range<u64>) -> Option<Range<u64>> {
    let data = lseek(image, range.start as i64, Whence::SeekData).ok()? as u64;
    crate::blocks::split(data / BLOCK_BYTES * BLOCK_BYTES..range.end, CHUNK_BYTES).next()
}

/// Turns a range of an image into a hole.
pub(crate) fn punch(image: &File, range: &Range<u64>) -> Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(image, flags, range.start as i64, (range.end - range.start) as i64)?)
}
