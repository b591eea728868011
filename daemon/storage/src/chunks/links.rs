//! Which drive a file lies on, and the symbolic links by which clients find all files in the home.
//!
//! A home that has moved starts with links for the files in use, and gets the others as they are
//! looked for. All calls here may wait for a disk.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mayfly_base::Result;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstatat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};

use super::drives::{DEVICES_DIR, Drives, FILE_DIRS, Place};
use crate::device::BackingFile;

pub(super) struct Links {
    /// Each drive's path, and its directories by [`Place::dir`] unless it was gone at the start.
    drives: Vec<(PathBuf, Option<Arc<[File; 2]>>)>,
    home: usize,
}

fn target(index: usize, place: Place, name: &[u8]) -> Vec<u8> {
    [format!("../{DEVICES_DIR}/{index}/{}/", FILE_DIRS[place.dir()]).as_bytes(), name].concat()
}

impl Links {
    pub(super) fn of(drives: &Drives) -> Links {
        let all = drives.all.iter().map(|drive| (drive.path().into(), drive.dirs.clone()));
        Links { drives: all.collect(), home: drives.home }
    }

    pub(super) fn dir(&self, drive: usize, place: Place) -> nix::Result<&File> {
        self.drives[drive].1.as_ref().map(|dirs| &dirs[place.dir()]).ok_or(nix::Error::EIO)
    }

    pub(super) fn open(
        &self,
        drive: usize,
        place: Place,
        name: &[u8],
        creates: bool,
    ) -> nix::Result<BackingFile> {
        let dir = self.dir(drive, place)?;
        let open = |flags| openat(dir, name, flags | OFlag::O_CLOEXEC, Mode::S_IRWXU);
        let creation = if creates { OFlag::O_CREAT } else { OFlag::empty() };
        Ok(BackingFile::new(match open(creation | OFlag::O_RDWR) {
            // Linux makes a file system read-only when its disk fails, and much can still be read.
            Err(nix::Error::EROFS) => open(OFlag::O_RDONLY).or(Err(nix::Error::EROFS))?.into(),
            file => file?.into(),
        }))
    }

    pub(super) fn add_name(
        &self,
        drive: usize,
        place: Place,
        old: &[u8],
        new: &[u8],
    ) -> nix::Result<()> {
        let dir = self.dir(drive, place)?;
        linkat(dir, old, dir, new, AtFlags::empty())
    }

    /// The drive on which a name lies. `None` if it has none yet.
    pub(super) fn locate(&self, place: Place, name: &[u8]) -> Option<usize> {
        let (home, count) = (self.home, self.drives.len());
        if count == 1 {
            return Some(home);
        }
        match self.dir(home, place).and_then(|dir| readlinkat(dir, name)) {
            Ok(link) => link.to_str()?.split('/').nth(2)?.parse().ok().filter(|it| *it < count),
            Err(nix::Error::ENOENT) if home == 0 => None,
            Err(nix::Error::ENOENT) => {
                self.search(place, name).inspect(|index| _ = self.link(*index, place, name))
            }
            Err(_) => Some(home),
        }
    }

    /// A drive other than the home that has the file itself.
    fn search(&self, place: Place, name: &[u8]) -> Option<usize> {
        let has_file = |index: &usize| {
            let dir = self.dir(*index, place);
            let found = dir.and_then(|dir| fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW));
            found.is_ok_and(|found| found.st_mode & libc::S_IFMT == libc::S_IFREG)
        };
        (0..self.drives.len()).filter(|index| *index != self.home).find(has_file)
    }

    /// Makes the link to a file that lies on another drive than the home.
    pub(super) fn link(&self, drive: usize, place: Place, name: &[u8]) -> nix::Result<()> {
        symlinkat(&target(drive, place, name)[..], self.dir(self.home, place)?, name)
    }

    /// Makes the link to a backing file in the directory that is about to become the home.
    pub(super) fn link_from(&self, next_home: &Path, name: &[u8]) -> Result<()> {
        let (place, dir) = (Place::Backing, next_home.join(FILE_DIRS[0]));
        let Some(index) = self.search(place, name).or_else(|| self.locate(place, name)) else {
            return Ok(());
        };
        let target = target(index, place, name);
        match std::os::unix::fs::symlink(
            OsStr::from_bytes(&target),
            dir.join(OsStr::from_bytes(name)),
        ) {
            // It lies there.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => Ok(linked?),
        }
    }

    pub(super) fn unlink(&self, drive: usize, place: Place, name: &[u8]) {
        _ = self.dir(drive, place).and_then(|dir| unlinkat(dir, name, UnlinkatFlags::NoRemoveDir));
    }

    pub(super) fn remove_directory(&self, name: &[u8]) {
        let dir = self.dir(self.home, Place::Backing);
        _ = dir.and_then(|dir| unlinkat(dir, name, UnlinkatFlags::RemoveDir));
    }

    /// Opens a placeholder in each home that has it.
    pub(super) fn open_placeholder(&self, name: &[u8]) -> nix::Result<Vec<File>> {
        let open = |drive| {
            let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
            openat(self.dir(drive, Place::Backing)?, name, flags, Mode::empty()).map(File::from)
        };
        let present = match open(self.home) {
            Err(nix::Error::ENOENT) => None,
            file => Some(file?),
        };
        Ok((0..self.home).flat_map(open).chain(present).collect())
    }

    /// The names of all files and placeholders. After a move some come twice.
    pub(super) fn list(&self, place: Place) -> io::Result<impl Iterator<Item = Vec<u8>> + use<'_>> {
        let list = move |dir: &Path| fs::read_dir(dir.join(FILE_DIRS[place.dir()]));
        let others = self.drives.iter().filter(|_| self.home > 0);
        let others = others.flat_map(move |(path, _)| list(path)).flatten().flatten();
        let is_file = |entry: &DirEntry| entry.file_type().is_ok_and(|it| it.is_file());
        let all = list(&self.drives[self.home].0)?.flatten().chain(others.filter(is_file));
        Ok(all.map(|entry| entry.file_name().into_encoded_bytes()))
    }
}
