//! Looks into a file that is about to be executed.

use core::ffi::CStr;

use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Attr, Errno, Kind};

use super::elf::{self, Elf};
use crate::client::{self, Stop, Target, attach};
use crate::files::descriptors::Descriptor;
use crate::files::reading::{self, Position};
use crate::files::{opening, placeholder};
use crate::paths::location::Location;
use crate::sys::kernel::{self, Fd, Result, sys};
use crate::sys::memory::Buffers;
use crate::sys::temp_buffer::TempBuffer;
use crate::sys::text::Text;

/// As much of a script's first line as Linux reads.
const FIRST_LINE_BYTES_MAX: usize = 255;
/// Enough for the headers and the notes of a program that a linker made.
const HEAD_BYTES: usize = 4096;
const COPY_BYTES: usize = 1 << 20;

/// What it takes to serve a program that can load the shim.
pub(crate) struct Service {
    pub(crate) loader: Text,
    /// Its libraries may be in the mount; see `auditor`.
    pub(crate) links_into_mount: bool,
}

pub(crate) struct Program {
    fd: Fd,
    /// Set for a file in the mount.
    inside: Option<(Descriptor, Attr)>,
    head: Text,
}

/// The interpreter that a script names, and its one argument.
fn first_line(head: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = head[..head.len().min(FIRST_LINE_BYTES_MAX)].strip_prefix(b"#!")?;
    let line = line.split(|&byte| byte == b'\n' || byte == 0).next()?;
    let is_blank = |byte: &u8| *byte == b' ' || *byte == b'\t';
    let line = &line[line.iter().position(|byte| !is_blank(byte))?..];
    let line = &line[..=line.iter().rposition(|byte| !is_blank(byte))?];
    let (name, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    Some((name, &rest[rest.iter().take_while(|byte| is_blank(byte)).count()..]))
}

impl Program {
    /// Opens the file at `location`, which comes to rest on one side of the mount.
    ///
    /// Returns `None` for a file outside that can be executed but not read.
    pub(crate) fn open(location: &mut Location) -> Result<Option<Program>> {
        let (fd, inside) = loop {
            location.follow_links();
            match location.target().map(|target| Program::open_inside(target, location.follow)) {
                Some(Ok(opened)) => break (opened.fd, Some((opened.descriptor, opened.attr))),
                Some(Err(Stop::Escaped { path, .. })) => location.escape(path)?,
                Some(Err(Stop::Failed(error))) => return Err(error),
                None => match Program::open_outside(location)? {
                    Some(fd) => break (fd, None),
                    None => return Ok(None),
                },
            }
        };
        let mut program = Program { fd, inside, head: Text::of(&[])? };
        program.head = Text::filled(|space| program.read(&mut space[..HEAD_BYTES], 0))?;
        Ok(Some(program))
    }

    fn open_inside(target: Target, follow: bool) -> Result<opening::Opened, Stop> {
        let request = |at| Request::Access { at, follow, mask: libc::X_OK as u32 };
        let attr = client::attr_in(client::ask_at(target, request)?)?;
        match attr.kind() {
            Kind::File => opening::open_inside(Target::inode(attr.ino), libc::O_CLOEXEC, 0),
            Kind::Symlink => Err(Errno::ELOOP.into()),
            Kind::Directory | Kind::Special => Err(Errno::EACCES.into()),
        }
    }

    fn open_outside(location: &Location) -> Result<Option<Fd>> {
        let by_number;
        let (directory, path) = if location.path().is_empty() {
            by_number = Text::numbered(b"/proc/thread-self/fd/", location.directory as u64)?;
            (libc::AT_FDCWD, by_number.c_str())
        } else {
            (location.directory, location.path())
        };
        let mut stat = kernel::empty_stat();
        // SAFETY: the kernel reads the path and fills the structure.
        unsafe { sys!(SYS_newfstatat, directory, path.as_ptr(), &raw mut stat, 0) }?;
        if stat.st_mode & libc::S_IFMT != libc::S_IFREG || stat.st_mode & 0o111 == 0 {
            return Err(Errno::EACCES);
        }
        Ok(kernel::open_at(directory, path, libc::O_CLOEXEC, 0).ok())
    }

    fn read(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        match self.inside {
            Some((file, _)) => {
                reading::read_from(file, Buffers::over(&raw mut *into), Position::At(offset as i64))
            }
            None => kernel::read_at(self.fd.0, into, offset),
        }
    }

    pub(super) fn is_inside(&self) -> bool {
        self.inside.is_some()
    }

    /// For a script: its interpreter, and that one's argument, which may be empty.
    pub(crate) fn interpreter(&self) -> Option<(&[u8], &[u8])> {
        first_line(&self.head)
    }

    pub(super) fn is_elf(&self) -> bool {
        elf::has_magic(&self.head)
    }

    /// Returns `None` if the shim will not be loaded, or would not see the program's calls.
    pub(crate) fn service(&self) -> Option<Service> {
        let read = |into: &mut [u8], offset| self.read(into, offset);
        let elf = Elf::new(&self.head, &read).filter(|elf| !elf.is_go())?;
        let loader = elf.glibc_loader().filter(|_| !self.gains_privileges())?;
        let links_into_mount = elf.links_into_mount(self.is_inside()) == Some(true);
        Some(Service { loader, links_into_mount })
    }

    /// ld.so ignores `LD_PRELOAD` in a program that does.
    pub(super) fn gains_privileges(&self) -> bool {
        const CAPABILITIES: &CStr = c"security.capability";
        if self.is_inside() {
            return false;
        }
        let Ok(stat) = kernel::stat_at(self.fd.0, c"") else { return true };
        let uid = kernel::query(libc::SYS_getuid);
        stat.st_mode & libc::S_ISUID != 0 && stat.st_uid != uid
            || stat.st_mode & libc::S_ISGID != 0 && stat.st_gid != kernel::query(libc::SYS_getgid)
            // SAFETY: the kernel only reads the name.
            || uid != 0 && unsafe { sys!(SYS_fgetxattr, self.fd.0, CAPABILITIES.as_ptr()) }.is_ok()
    }

    /// A path by which the kernel can run a program that is in the mount.
    ///
    /// The backing file itself will not do: the daemon has it open for writing.
    pub(super) fn runnable_path(&self) -> Result<Option<Text>> {
        let Some((_, attr)) = self.inside else { return Ok(None) };
        if attach::has_fuse()
            && let Ok(path) = client::path_of(attr.ino)
        {
            client::ask(Request::Commit { ino: attr.ino })?;
            return Ok(Some(path));
        }
        let path = placeholder::path(Placeholder::Executable, attr.ino)?;
        let is_current = kernel::stat_at(libc::AT_FDCWD, path.c_str()).is_ok_and(|copy| {
            (copy.st_size as u64, copy.st_mtime, copy.st_mtime_nsec)
                == (attr.size, version(&attr).tv_sec, version(&attr).tv_nsec)
        });
        if !is_current {
            let draft = placeholder::private_path(Placeholder::Executable, attr.ino)?;
            self.copy_to(&draft, &attr, &path).inspect_err(|_| {
                let _ = kernel::on_path(libc::SYS_unlinkat, draft.c_str(), 0);
            })?;
        }
        Ok(Some(path))
    }

    fn copy_to(&self, draft: &Text, attr: &Attr, path: &Text) -> Result<()> {
        let copy = kernel::open(draft.c_str(), libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)?;
        let (mut buffer, mut offset) = (TempBuffer::take(COPY_BYTES)?, 0);
        while let length @ 1.. = self.read(&mut buffer[..COPY_BYTES], offset)? {
            offset += kernel::write(copy.0, &buffer[..length])? as u64;
        }
        let times = [version(attr); 2];
        // SAFETY: the kernel only reads the times and the paths.
        unsafe {
            sys!(SYS_fchmod, copy.0, 0o700)?;
            sys!(SYS_utimensat, copy.0, 0, times.as_ptr(), 0)?;
            drop(copy);
            sys!(SYS_renameat, libc::AT_FDCWD, draft.as_ptr(), libc::AT_FDCWD, path.as_ptr())
                .map(drop)
        }
    }
}

/// The time that a copy bears, which moves with any change to the file.
fn version(attr: &Attr) -> libc::timespec {
    kernel::timespec(core::time::Duration::from_nanos(attr.ctime_ns as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_line_is_split_as_linux_splits_it() {
        assert_eq!(first_line(b"#!/bin/sh\necho"), Some((&b"/bin/sh"[..], &b""[..])));
        assert_eq!(first_line(b"#! /bin/env\t-S a b \n"), Some((&b"/bin/env"[..], &b"-S a b"[..])));
        assert_eq!(first_line(b"#!  \n/bin/sh"), None);
        assert_eq!(first_line(b"echo"), None);
    }
}
