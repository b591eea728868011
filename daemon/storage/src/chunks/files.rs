//! The directories of backing files, and the placeholders that clients make beside them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};
use rustc_hash::FxHashMap;

use super::twin::{Twin, Twins};
use crate::blocks::place;
use crate::device::{BackingFile, Device};
use crate::metadata::Side;

pub struct BackingFiles {
    device: Rc<dyn Device>,
    path: PathBuf,
    /// By [`Side`].
    dirs: [File; 2],
    open: RefCell<OpenFiles>,
    open_max: usize,
    pub(super) twins: Twins,
}

#[derive(Default)]
struct OpenFiles {
    files: FxHashMap<(Side, Ino), Rc<BackingFile>>,
    order: VecDeque<(Side, Ino)>,
}

impl BackingFiles {
    pub(super) fn new(device: Rc<dyn Device>, open_max: usize) -> Result<BackingFiles> {
        let open_dir = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::open(path)
        };
        let path = device.dir().join("backing");
        let dirs = [open_dir(&path)?, open_dir(&device.dir().join("replica"))?];
        let twins = Twins::load(device.clone())?;
        Ok(BackingFiles { device, path, dirs, open: RefCell::default(), open_max, twins })
    }

    /// The directory in which clients find them.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The backing file that programs use, which is created if need be.
    pub fn open(&self, ino: Ino) -> Result<Rc<BackingFile>> {
        self.open_on(Side::Own, ino)
    }

    pub(super) fn open_on(&self, side: Side, ino: Ino) -> Result<Rc<BackingFile>> {
        Ok(self.open_with(side, ino, OFlag::O_CREAT)?)
    }

    pub(super) fn find(&self, side: Side, ino: Ino) -> Result<Option<Rc<BackingFile>>> {
        match self.open_with(side, ino, OFlag::empty()) {
            Err(nix::Error::ENOENT) => Ok(None),
            file => Ok(Some(file?)),
        }
    }

    fn open_with(&self, side: Side, ino: Ino, flags: OFlag) -> nix::Result<Rc<BackingFile>> {
        let mut open = self.open.borrow_mut();
        if let Some(file) = open.files.get(&(side, ino)) {
            return Ok(file.clone());
        }
        let (name, flags) =
            (Placeholder::BackingFile.name(ino), flags | OFlag::O_RDWR | OFlag::O_CLOEXEC);
        let file = openat(&self.dirs[side as usize], &name[..], flags, Mode::S_IRWXU)?;
        let file = Rc::new(BackingFile::new(file.into(), self.device.clone()));
        open.files.insert((side, ino), file.clone());
        open.order.push_back((side, ino));
        if open.order.len() > self.open_max
            && let Some(oldest) = open.order.pop_front()
        {
            open.files.remove(&oldest);
        }
        Ok(file)
    }

    /// Lets a backing file reach `size`, and returns the length that it had.
    pub fn extend(&self, ino: Ino, size: u64) -> Result<u64> {
        self.open(ino)?.extend(size)
    }

    pub(super) fn remove(&self, side: Side, ino: Ino) {
        _ = unlinkat(
            &self.dirs[side as usize],
            &Placeholder::BackingFile.name(ino)[..],
            UnlinkatFlags::NoRemoveDir,
        );
        self.open.borrow_mut().files.remove(&(side, ino));
    }

    fn own_dir(&self) -> &File {
        &self.dirs[Side::Own as usize]
    }

    /// Gives a backing file that will never change its second name, as a [`Placeholder::WholeFile`].
    pub(super) fn link_whole(&self, ino: Ino) -> Result<()> {
        let (file, whole) = (Placeholder::BackingFile.name(ino), Placeholder::WholeFile.name(ino));
        Ok(linkat(self.own_dir(), &file[..], self.own_dir(), &whole[..], AtFlags::empty())?)
    }

    /// Removes a placeholder other than the backing file, if it exists.
    pub fn remove_placeholder(&self, placeholder: Placeholder, ino: Ino) {
        let flags = match placeholder {
            Placeholder::Directory => UnlinkatFlags::RemoveDir,
            _ => UnlinkatFlags::NoRemoveDir,
        };
        _ = unlinkat(self.own_dir(), &placeholder.name(ino)[..], flags);
    }

    /// Whether a client has locked `byte` of a placeholder. In doubt, one has.
    pub fn is_locked(&self, placeholder: Placeholder, ino: Ino, byte: i64) -> bool {
        if placeholder == Placeholder::BackingFile
            && let Some(open) = self.open.borrow().files.get(&(Side::Own, ino))
        {
            return mayfly_base::io::is_locked(&open.file, byte);
        }
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        match openat(self.own_dir(), &placeholder.name(ino)[..], flags, Mode::empty()) {
            Ok(file) => mayfly_base::io::is_locked(&file.into(), byte),
            Err(error) => error != nix::Error::ENOENT,
        }
    }

    /// Every placeholder in the directory.
    pub fn list(&self) -> io::Result<impl Iterator<Item = (Placeholder, Ino)>> {
        Ok(fs::read_dir(&self.path)?
            .filter_map(|entry| Placeholder::parse(entry.ok()?.file_name().as_bytes())))
    }

    pub fn twin(&self, ino: Ino) -> Option<Rc<Twin>> {
        self.twins.get(ino)
    }

    /// The file's bytes, padded with zeros, and without what a twin shows to be unsent.
    pub(super) fn read(&self, side: Side, ino: Ino, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = self.open_on(side, ino)?.read_padded(&range)?;
        if let Some(twin) = self.twin(ino).filter(|_| side == Side::Own) {
            for part in twin.ranges().within(range.clone()) {
                bytes[place(&part, range.start)].copy_from_slice(&twin.bytes.read_padded(&part)?);
            }
        }
        Ok(bytes)
    }

    /// Puts bytes of the file into its backing file, around the changes that a twin shows.
    pub(super) fn write(&self, ino: Ino, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.open(ino)?;
        let Some(twin) = self.twin(ino) else { return file.write(offset, bytes) };
        let range = offset..offset + bytes.len() as u64;
        for part in twin.ranges().outside(range.clone()) {
            file.write(part.start, &bytes[place(&part, offset)])?;
        }
        let covered = twin.ranges().within(range);
        covered.iter().try_for_each(|part| twin.merge(&file, part, &bytes[place(part, offset)]))
    }

    /// As [`BackingFiles::write`], for a hole within one chunk. The backing file does not grow.
    pub(super) fn punch(&self, ino: Ino, range: Range<u64>) -> Result<()> {
        let file = self.open(ino)?;
        let Some(twin) = self.twin(ino) else { return file.punch(range) };
        twin.ranges().outside(range.clone()).into_iter().try_for_each(|part| file.punch(part))?;
        twin.merge_hole(&file, range)
    }
}
