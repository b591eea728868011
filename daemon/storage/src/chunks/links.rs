//! Which drive a file lies on, and the symbolic links by which clients find all files in the home.
//!
//! A home that has moved starts with links for the files in use, and gets the others as they are
//! looked for.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use mayfly_base::{Error, Result};
use mayfly_cluster::CopyId;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstatat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

use super::drives::{DEVICES_DIR, Drives, FILE_DIRS, Place};

pub(super) struct Links {
    drives: Rc<Drives>,
    /// Those of the home, by [`Place::dir`].
    dirs: [File; 2],
}

fn target(index: usize, place: Place, name: &[u8]) -> Vec<u8> {
    [format!("../{DEVICES_DIR}/{index}/{}/", FILE_DIRS[place.dir()]).as_bytes(), name].concat()
}

impl Links {
    pub(super) fn open(drives: &Rc<Drives>) -> Result<Links> {
        let open = |place| Ok::<_, Error>(drives.home().dir(place)?.try_clone()?);
        let dirs = [open(Place::Backing)?, open(Place::Copy(CopyId(0)))?];
        Ok(Links { drives: drives.clone(), dirs })
    }

    /// The drive on which a name lies. `None` if it has none yet.
    pub(super) fn locate(&self, place: Place, name: &[u8]) -> Option<usize> {
        let (home, count) = (self.drives.home, self.drives.all.len());
        if count == 1 {
            return Some(home);
        }
        match readlinkat(&self.dirs[place.dir()], name) {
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
            let dir = self.drives.all[*index].dir(place);
            let found = dir.and_then(|dir| fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW));
            found.is_ok_and(|found| found.st_mode & libc::S_IFMT == libc::S_IFREG)
        };
        (0..self.drives.all.len()).filter(|index| *index != self.drives.home).find(has_file)
    }

    /// Makes the link that a file on this drive needs, if any.
    pub(super) fn link(&self, index: usize, place: Place, name: &[u8]) -> nix::Result<()> {
        if index == self.drives.home {
            return Ok(());
        }
        symlinkat(&target(index, place, name)[..], &self.dirs[place.dir()], name)
            .inspect_err(|error| self.drives.home().metadata.report(&(*error).into()))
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

    /// Removes a file, and then its link.
    pub(super) fn unlink(&self, place: Place, name: &[u8]) {
        let other = self.locate(place, name).filter(|index| *index != self.drives.home);
        let other = other.and_then(|index| self.drives.all[index].dir(place).ok());
        for dir in other.into_iter().chain([&self.dirs[place.dir()]]) {
            _ = unlinkat(dir, name, UnlinkatFlags::NoRemoveDir);
        }
    }

    pub(super) fn remove_directory(&self, name: &[u8]) {
        _ = unlinkat(&self.dirs[Place::Backing.dir()], name, UnlinkatFlags::RemoveDir);
    }

    /// Whether a client has locked `byte` of a placeholder, in any home. In doubt, one has.
    pub(super) fn is_locked(&self, name: &[u8], byte: i64) -> bool {
        let is_locked_in = |dir: &File| {
            let file = openat(dir, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
            file.map(|file| mayfly_base::io::is_locked(&file.into(), byte))
        };
        let former = &self.drives.all[..self.drives.home];
        is_locked_in(&self.dirs[Place::Backing.dir()]).unwrap_or_else(|it| it != nix::Error::ENOENT)
            || former.iter().any(|it| it.dir(Place::Backing).and_then(is_locked_in) == Ok(true))
    }

    /// The names of all files and placeholders. After a move some come twice.
    pub(super) fn list(&self, place: Place) -> io::Result<impl Iterator<Item = Vec<u8>> + use<'_>> {
        let list = move |dir: &Path| fs::read_dir(dir.join(FILE_DIRS[place.dir()]));
        let others = self.drives.all.iter().filter(|_| self.drives.home > 0);
        let others = others.flat_map(move |drive| list(drive.path())).flatten().flatten();
        let is_file = |entry: &DirEntry| entry.file_type().is_ok_and(|it| it.is_file());
        let all = list(self.drives.home().path())?.flatten().chain(others.filter(is_file));
        Ok(all.map(|entry| entry.file_name().into_encoded_bytes()))
    }
}
