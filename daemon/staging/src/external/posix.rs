//! Directories of a POSIX file system, held by descriptor. Every call but `with` blocks.
//!
//! Each step below the top is one name opened with `O_NOFOLLOW`, so no symbolic link leads out of
//! the tree, even one that is swapped in during the walk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use mayfly_protocol::Kind;
use mayfly_server::api::Stat;
use nix::dir::{OwningIter, Type};
use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, FileStat, Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, UnlinkatFlags, Whence};

use super::errors::changed;
use super::file::{DirEntry, Extent, Fetched, copied_mode};
use super::threads::blocking;
use crate::paths::components;

const NANOSECONDS: i64 = 1_000_000_000;
const BELOW: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_CLOEXEC);
const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

#[derive(Clone)]
pub struct PosixDir(Arc<OwnedFd>);

impl PosixDir {
    /// Runs blocking calls about one name on another thread.
    pub(crate) async fn with<T: Send + 'static>(
        &self,
        name: &[u8],
        work: impl FnOnce(&PosixDir, &[u8]) -> T + Send + 'static,
    ) -> T {
        let (dir, name) = (self.clone(), name.to_vec());
        blocking(move || work(&dir, &name)).await
    }
}

/// Reading.
impl PosixDir {
    /// Opens a path that the user named, following links.
    pub fn open(path: &Path) -> io::Result<PosixDir> {
        Ok(PosixDir(Arc::new(fcntl::open(path, HANDLE, Mode::empty())?)))
    }

    pub(crate) fn descend(&self, path: &[u8]) -> io::Result<PosixDir> {
        components(path).try_fold(self.clone(), |dir, name| {
            if name == b".." {
                return Err(Errno::EXDEV.into());
            }
            Ok(PosixDir(Arc::new(fcntl::openat(&dir.0, name, HANDLE | BELOW, Mode::empty())?)))
        })
    }

    pub(crate) fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match stat::fstatat(&self.0, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) => Ok(Some(convert(&found))),
            Err(Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// As [`PosixDir::stat`], for a view in which the user owns all. The owner's bits of somebody
    /// else's file say what this user may do with it, by whatever group or ACL.
    pub(crate) fn stat_as_own(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        let found = match stat::fstatat(&self.0, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) => return Ok(None),
            found => found?,
        };
        let mut stat = convert(&found);
        if ![0, found.st_uid].contains(&unistd::geteuid().as_raw()) && stat.kind() != Kind::Symlink
        {
            let rights = unistd::AccessFlags::all().iter();
            let granted =
                rights.filter(|it| unistd::faccessat(&self.0, name, *it, AtFlags::empty()).is_ok());
            stat.mode =
                granted.fold(stat.mode & !libc::S_IRWXU, |mode, it| mode | (it.bits() as u32) << 6);
        }
        Ok(Some(stat))
    }

    /// Lets the owner add and remove names, if the directory is the user's own.
    pub(crate) fn open_up(&self) -> io::Result<()> {
        let mode = permissions(stat::fstat(&self.0)?.st_mode) | Mode::S_IRWXU;
        Ok(stat::fchmodat(&self.0, ".", mode, stat::FchmodatFlags::FollowSymlink)?)
    }

    pub(crate) fn names(&self) -> io::Result<Names> {
        let entries = nix::dir::Dir::from_fd(self.readable()?.into())?.into_iter();
        Ok(Names { dir: self.clone(), entries })
    }

    /// Up to `count` of its names.
    pub fn first_names(&self, count: usize) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.names()?.next_page(count)?.into_iter().map(|entry| entry.name).collect())
    }

    pub(crate) fn read_link(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        Ok(fcntl::readlinkat(&self.0, name)?.into_vec())
    }

    /// A name's attributes, and its bytes if there are at most `bytes_max`.
    pub(crate) fn fetch(&self, name: &[u8], bytes_max: u64) -> io::Result<Fetched> {
        let stat = self.stat(name)?.ok_or(Errno::ENOENT)?;
        let content = match stat.kind() {
            Kind::Symlink => Some(vec![(0, self.read_link(name)?.into())]),
            Kind::File if stat.size == 0 => Some(Vec::new()),
            Kind::File if stat.size <= bytes_max => Some(self.read(name, &stat, 0..stat.size)?),
            _ => None,
        };
        Ok(Fetched { stat, content })
    }

    /// The data within `range`, provided that the file is still the one that `stat` describes.
    pub(crate) fn read(
        &self,
        name: &[u8],
        stat: &Stat,
        range: Range<u64>,
    ) -> io::Result<Vec<Extent>> {
        let file = self.open_file(name, OFlag::O_RDONLY)?;
        let mut extents = Vec::new();
        let mut offset = range.start;
        while offset < range.end {
            let Some(data) = next_data(&file, stat, offset)?.filter(|data| data.start < range.end)
            else {
                break;
            };
            offset = data.end.min(range.end);
            let bytes =
                mayfly_base::io::read_up_to(&file, data.start, (offset - data.start) as usize)?;
            if data.start + (bytes.len() as u64) < offset {
                return Err(changed());
            }
            extents.push((data.start, bytes.into()));
        }
        // A writer moves the times before the bytes, so a look after the read is enough.
        let same = convert(&stat::fstat(&file)?).version() == stat.version();
        if same { Ok(extents) } else { Err(changed()) }
    }

    /// The first run of data at or after `offset`.
    pub(crate) fn next_data(
        &self,
        name: &[u8],
        stat: &Stat,
        offset: u64,
    ) -> io::Result<Option<Range<u64>>> {
        next_data(&self.open_file(name, OFlag::O_RDONLY)?, stat, offset)
    }

    pub(crate) fn open_file(&self, name: &[u8], flags: OFlag) -> io::Result<File> {
        // Should the name have become a FIFO, opening it must not wait.
        let flags = flags | BELOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        Ok(fcntl::openat(&self.0, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    fn readable(&self) -> io::Result<File> {
        self.open_file(b".", OFlag::O_RDONLY | OFlag::O_DIRECTORY)
    }
}

/// Writing.
impl PosixDir {
    /// Creates an empty, private file in place of any leftover of that name.
    pub(crate) fn create(&self, name: &[u8]) -> io::Result<File> {
        self.afresh(name, || self.open_file(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL))
    }

    /// Makes sure of a directory that its owner can fill. [`PosixDir::finish`] sets its real mode.
    pub(crate) fn make_directory(&self, name: &[u8], mode: u32) -> io::Result<PosixDir> {
        match stat::mkdirat(&self.0, name, permissions(mode) | Mode::S_IRWXU) {
            Ok(()) => self.descend(name),
            Err(Errno::EEXIST) => {
                let dir = self.descend(name)?;
                let present = stat::fstat(&dir.0)?.st_mode;
                // An earlier run left the copy of a read-only directory read-only.
                if present & 0o700 != 0o700 && present & 0o777 == mode & 0o777 {
                    let open = permissions(present) | Mode::S_IRWXU;
                    stat::fchmodat(&self.0, name, open, stat::FchmodatFlags::FollowSymlink)?;
                }
                Ok(dir)
            }
            Err(errno) => Err(errno.into()),
        }
    }

    pub(crate) fn symlink(&self, name: &[u8], target: &[u8], mtime_ns: i64) -> io::Result<()> {
        self.afresh(name, || Ok(unistd::symlinkat(target, &self.0, name)?))?;
        let (omit, flag) = (TimeSpec::UTIME_OMIT, UtimensatFlags::NoFollowSymlink);
        Ok(tolerate(stat::utimensat(&self.0, name, &omit, &time(mtime_ns), flag))?)
    }

    pub(crate) fn link(&self, name: &[u8], to: &PosixDir, new_name: &[u8]) -> io::Result<()> {
        to.afresh(new_name, || {
            Ok(unistd::linkat(&self.0, name, &to.0, new_name, AtFlags::empty())?)
        })
    }

    pub(crate) fn rename(&self, name: &[u8], to: &PosixDir, new_name: &[u8]) -> io::Result<()> {
        Ok(fcntl::renameat(&self.0, name, &to.0, new_name)?)
    }

    /// Swaps two names in one step, where the file system can.
    pub(crate) fn exchange(
        &self,
        name: &[u8],
        other: &PosixDir,
        other_name: &[u8],
    ) -> io::Result<()> {
        Ok(fcntl::renameat2(
            &self.0,
            name,
            &other.0,
            other_name,
            fcntl::RenameFlags::RENAME_EXCHANGE,
        )?)
    }

    pub(crate) fn leads_to_directory(&self, link: &[u8]) -> bool {
        let found = stat::fstatat(&self.0, link, AtFlags::empty());
        found.is_ok_and(|found| Kind::of(found.st_mode) == Kind::Directory)
    }

    pub(crate) fn check_writable(&self) -> io::Result<()> {
        Ok(unistd::faccessat(&self.0, ".", unistd::AccessFlags::W_OK, AtFlags::empty())?)
    }

    /// Removes a file or an empty directory, if it is there.
    pub(crate) fn remove(&self, name: &[u8], directory: bool) -> io::Result<()> {
        let flag = if directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        match unistd::unlinkat(&self.0, name, flag) {
            Ok(()) | Err(Errno::ENOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives the directory its mode and time, and makes its names durable.
    pub(crate) fn finish(&self, mode: u32, mtime_ns: i64) -> io::Result<()> {
        let file = self.readable()?;
        // A project's set-group-id bit is what gives later files the right group.
        let inherited = stat::fstat(&file)?.st_mode & libc::S_ISGID;
        PosixDir::set_mode_and_time(&file, mode | inherited, mtime_ns)?;
        sync_names(&file)
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        match self.readable() {
            // A drop box can be written but not opened.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            opened => sync_names(&opened?),
        }
    }

    /// Sets a mode and a time, where the file system has them and the user may.
    pub(crate) fn set_mode_and_time(file: &File, mode: u32, mtime_ns: i64) -> io::Result<()> {
        tolerate(stat::futimens(file, &TimeSpec::UTIME_OMIT, &time(mtime_ns)))?;
        Ok(tolerate(stat::fchmod(file, permissions(mode)))?)
    }

    fn afresh<T>(&self, name: &[u8], make: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(name, false)?;
                make()
            }
            made => made,
        }
    }
}

/// A listing in progress.
pub(crate) struct Names {
    dir: PosixDir,
    entries: OwningIter,
}

impl Names {
    /// Up to `count` more names. None means the end.
    pub(crate) fn next_page(&mut self, count: usize) -> io::Result<Vec<DirEntry>> {
        let mut page = Vec::new();
        while page.len() < count {
            let Some(entry) = self.entries.next().transpose()? else { break };
            let name = entry.file_name().to_bytes();
            let mode = match entry.file_type() {
                _ if name == b"." || name == b".." => continue,
                Some(Type::Directory) => libc::S_IFDIR,
                Some(Type::File) => libc::S_IFREG,
                Some(Type::Symlink) => libc::S_IFLNK,
                _ => self.dir.stat(name)?.map_or(libc::S_IFREG, |stat| stat.mode & libc::S_IFMT),
            };
            page.push(DirEntry::new(name.to_vec(), mode));
        }
        Ok(page)
    }
}

fn next_data(file: &File, stat: &Stat, offset: u64) -> io::Result<Option<Range<u64>>> {
    let rest = (offset < stat.size).then_some(offset..stat.size);
    if stat.allocated >= stat.size {
        return Ok(rest);
    }
    match unistd::lseek(file, offset as i64, Whence::SeekData) {
        Ok(start) => match unistd::lseek(file, start, Whence::SeekHole)? {
            end if end > start => Ok(Some(start as u64..end as u64)),
            _ => Err(changed()),
        },
        Err(Errno::ENXIO) => Ok(None),
        Err(Errno::EINVAL | Errno::EOPNOTSUPP) => Ok(rest),
        Err(errno) => Err(errno.into()),
    }
}

fn sync_names(directory: &File) -> io::Result<()> {
    match unistd::fsync(directory) {
        Ok(()) | Err(Errno::EINVAL | Errno::EOPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn tolerate(result: nix::Result<()>) -> nix::Result<()> {
    match result {
        Err(Errno::EPERM | Errno::EOPNOTSUPP | Errno::ENOSYS) => Ok(()),
        other => other,
    }
}

fn permissions(mode: u32) -> Mode {
    Mode::from_bits_truncate(mode & 0o7777)
}

fn time(nanoseconds: i64) -> TimeSpec {
    TimeSpec::new(nanoseconds.div_euclid(NANOSECONDS), nanoseconds.rem_euclid(NANOSECONDS))
}

fn convert(found: &FileStat) -> Stat {
    let nanoseconds =
        |whole: i64, part: i64| whole.saturating_mul(NANOSECONDS).saturating_add(part);
    Stat {
        mode: copied_mode(found.st_mode, found.st_uid, found.st_gid),
        links: found.st_nlink as u32,
        size: found.st_size as u64,
        allocated: found.st_blocks as u64 * 512,
        mtime_ns: nanoseconds(found.st_mtime, found.st_mtime_nsec),
        ctime_ns: nanoseconds(found.st_ctime, found.st_ctime_nsec),
        inode: found.st_ino,
        tag: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_leads_out_of_the_tree() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join("tree")).unwrap();
        std::os::unix::fs::symlink("..", top.path().join("tree/out")).unwrap();
        let tree = PosixDir::open(&top.path().join("tree")).unwrap();
        assert!(tree.descend(b"out").is_err());
        assert!(tree.descend(b"..").is_err());
        assert!(tree.make_directory(b"out", 0o755).is_err());
        assert_eq!(tree.fetch(b"out", 0).unwrap().content.unwrap()[0].1, &b".."[..]);
    }

    #[test]
    fn a_replaced_file_is_not_read() {
        let top = tempfile::tempdir().unwrap();
        std::fs::write(top.path().join("a"), "first").unwrap();
        std::fs::write(top.path().join("b"), "second").unwrap();
        let tree = PosixDir::open(top.path()).unwrap();
        let stat = tree.stat(b"a").unwrap().unwrap();
        assert_eq!(tree.read(b"a", &stat, 1..3).unwrap(), [(1, "ir".into())]);
        tree.rename(b"b", &tree, b"a").unwrap();
        assert_eq!(tree.read(b"a", &stat, 1..3).unwrap_err().kind(), changed().kind());
    }
}
