//! The real files and directories that a program's descriptors and working directory are on.
//!
//! Everything about a description can be learnt again from the kernel, after exec or `SCM_RIGHTS`:
//! its inode from the placeholder's name, and the rest from status flags that nothing can change.

use core::ffi::CStr;

use mayfly_protocol::layout::{IN_USE_BYTE, Placeholder, WRITER_BYTE};
use mayfly_protocol::shared_cache::SharedPath;
use mayfly_protocol::{Errno, Ino};

use crate::client::attach;
use crate::process::umask;
use crate::sys::kernel::{self, Fd, Result};
use crate::sys::text::{Text, split_path};

/// Marks a description as the shim's. On files and directories `O_ASYNC` does nothing and stays
/// set.
pub(crate) const MARK: i32 = libc::O_ASYNC;
/// Marks a backing file that the program may only write; see [`WRITER_BYTE`].
pub(crate) const WRITE_ONLY_MARK: i32 = libc::O_NOFOLLOW;
/// The program's flags that the kernel keeps for it.
const KEPT_FLAGS: i32 = libc::O_CLOEXEC | libc::O_APPEND | libc::O_NONBLOCK | libc::O_SYNC;
const NAME_BYTES: usize = 17;

pub(crate) fn backing_dir() -> Result<Text> {
    text_of(attach::shared_cache()?.backing_dir())
}

fn text_of(path: &SharedPath) -> Result<Text> {
    Text::filled(|space| path.get(space).map(<[u8]>::len).ok_or(Errno::EIO))
}

pub(crate) fn path(kind: Placeholder, ino: Ino) -> Result<Text> {
    let mut path = backing_dir()?;
    path.push(b"/")?;
    path.push(&kind.name(ino))?;
    Ok(path)
}

/// A name in the backing directory that only this thread uses, and that [`identify`] still knows.
pub(crate) fn private_path(kind: Placeholder, ino: Ino) -> Result<Text> {
    let mut path = backing_dir()?;
    path.push(b"/")?;
    path.push_number(kernel::query(libc::SYS_gettid).into(), 10, 1)?;
    path.push(b".")?;
    path.push(&kind.name(ino))?;
    Ok(path)
}

/// What a name in the backing directory stands for.
pub(crate) fn parse(name: &[u8]) -> Option<(Placeholder, Ino)> {
    Placeholder::parse(&name[name.len().checked_sub(NAME_BYTES)?..])
}

/// What a path that the kernel reports stands for, if anything.
pub(crate) fn identify(path: &[u8]) -> Option<(Placeholder, Ino)> {
    let (dir, name) = split_path(path.strip_suffix(b" (deleted)").unwrap_or(path));
    let (kind, ino) = parse(name)?;
    // Without the shared cache nothing can be served, and an errno is better than a backing file's
    // raw bytes.
    let Ok(own) = backing_dir() else { return Some((kind, ino)) };
    // A directory holds no state, so one from another daemon on this machine serves as well.
    let neighbour = kind == Placeholder::Directory && split_path(dir).1 == split_path(&own).1;
    (dir == &*own || neighbour || is_on_own_device(dir)).then_some((kind, ino))
}

fn is_on_own_device(dir: &[u8]) -> bool {
    let is_named = |name: Text| !name.is_empty() && split_path(split_path(dir).0).1 == &*name;
    let names = attach::shared_cache().map(|shared_cache| &shared_cache.device_names);
    names.is_ok_and(|names| names.iter().any(|name| text_of(name).is_ok_and(is_named)))
}

/// What a link in `/proc` leads to, if that is a placeholder.
pub(crate) fn behind_link(link: &CStr) -> Option<(Placeholder, Ino)> {
    identify(&Text::filled(|space| kernel::read_link_at(libc::AT_FDCWD, link, space)).ok()?)
}

/// Gives a new placeholder its mode if the program's umask has taken some of it.
fn undo_umask(path: &Text, mode: u32) {
    if umask::get() & mode != 0 {
        let _ = kernel::on_path(libc::SYS_fchmodat, path.c_str(), mode);
    }
}

/// Makes a directory that nobody should write in, or a FIFO, unless it is there.
pub(crate) fn make(path: &Text, kind: Placeholder) -> Result<()> {
    let (number, mode) = match kind {
        Placeholder::Directory => (libc::SYS_mkdirat, 0o500),
        _ => (libc::SYS_mknodat, libc::S_IFIFO | 0o600),
    };
    match kernel::on_path(number, path.c_str(), mode) {
        Ok(()) => undo_umask(path, mode & 0o777),
        Err(Errno::EEXIST) => {}
        Err(error) => return Err(attach::as_seen_by_program(error)),
    }
    Ok(())
}

/// Runs `use_it` on a directory's placeholder, which is made if it is missing.
pub(crate) fn with_directory<T>(ino: Ino, use_it: impl Fn(&CStr) -> Result<T>) -> Result<T> {
    let path = path(Placeholder::Directory, ino)?;
    loop {
        match use_it(path.c_str()) {
            Err(Errno::ENOENT) => make(&path, Placeholder::Directory)?,
            result => return result,
        }
    }
}

pub(crate) fn open_directory(ino: Ino, flags: i32) -> Result<Fd> {
    let flags = flags & (KEPT_FLAGS | libc::O_PATH) | libc::O_DIRECTORY | MARK;
    with_directory(ino, |path| kernel::open_at(libc::AT_FDCWD, path, flags, 0))
}

/// Opens anything but a directory with `O_PATH`. A removed directory serves, and leaves nothing
/// behind.
pub(super) fn open_path(ino: Ino, flags: i32) -> Result<Fd> {
    let dir = open_directory(ino, flags)?;
    let _ = kernel::remove_dir(path(Placeholder::Directory, ino)?.c_str());
    Ok(dir)
}

pub(super) fn open_whole(ino: Ino, flags: i32) -> Result<Fd> {
    let path = path(Placeholder::WholeFile, ino)?;
    kernel::open_at(libc::AT_FDCWD, path.c_str(), flags & KEPT_FLAGS | MARK, 0)
}

/// Opens a backing file for the program, and locks it so that the daemon keeps it.
pub(super) fn open_backing_file(ino: Ino, flags: i32, create: bool) -> Result<Fd> {
    let (access, last_locked) = match flags & libc::O_ACCMODE {
        libc::O_RDONLY => (libc::O_RDONLY, IN_USE_BYTE),
        libc::O_WRONLY => (libc::O_RDWR | WRITE_ONLY_MARK, WRITER_BYTE),
        _ => (libc::O_RDWR, WRITER_BYTE),
    };
    let path = path(Placeholder::BackingFile, ino)?;
    let flags = flags & KEPT_FLAGS | access | MARK | if create { libc::O_CREAT } else { 0 };
    let open = |path: &Text| kernel::open_at(libc::AT_FDCWD, path.c_str(), flags, 0o600);
    let backing_file = match open(&path) {
        // The mark for writing only keeps the kernel from following a link to another device.
        Err(Errno::ELOOP) => open(&behind(&path)?),
        opened => opened,
    };
    let backing_file = backing_file.map_err(attach::as_seen_by_program)?;
    undo_umask(&path, 0o600);
    kernel::lock_bytes(backing_file.0, IN_USE_BYTE, last_locked - IN_USE_BYTE + 1)?;
    Ok(backing_file)
}

/// Where a link in the backing directory leads.
#[cold]
fn behind(link: &Text) -> Result<Text> {
    let mut path = backing_dir()?;
    path.push(b"/")?;
    path.push(&Text::filled(|space| kernel::read_link_at(libc::AT_FDCWD, link.c_str(), space))?)?;
    Ok(path)
}
