//! Opens a file in the mount, and gives it a descriptor on its placeholder.

use libc::{O_ACCMODE, O_CREAT, O_DIRECTORY, O_EXCL, O_PATH, O_TMPFILE, O_TRUNC};
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::message::Request;
use mayfly_protocol::shared_cache::View;
use mayfly_protocol::{Attr, Errno, Kind};

use super::descriptors::Descriptor;
use super::{placeholder, unclosed};
use crate::client::{self, Client, Stop, Target};
use crate::process::umask;
use crate::sys::kernel::{self, Fd, Result};

pub(crate) fn creates(flags: i32) -> bool {
    flags & O_CREAT != 0 || flags & O_TMPFILE == O_TMPFILE
}

/// Whether an open is for reading alone, and does not ask for a directory.
pub(crate) fn only_reads(flags: i32) -> bool {
    flags & (O_ACCMODE | O_CREAT | O_TRUNC | O_DIRECTORY | O_PATH) == 0
}

pub(crate) struct Opened {
    pub(crate) fd: Fd,
    pub(crate) descriptor: Descriptor,
    pub(crate) attr: Attr,
}

impl Opened {
    fn new(fd: Fd, kind: Placeholder, attr: Attr, flags: i32) -> Opened {
        Opened { descriptor: Descriptor::new(fd.0, kind, attr.ino, flags), fd, attr }
    }
}

/// Opens a file for reading with no message, if this node has all of it.
fn open_natively(target: Target, flags: i32) -> Option<Opened> {
    if let Some(attr) = client::whole_file(target)
        && let Ok(fd) = placeholder::open_whole(attr.ino, flags)
    {
        return Some(Opened::new(fd, Placeholder::WholeFile, attr, flags));
    }
    let View { attr, generation, .. } =
        client::held_file(target).filter(|view| view.complete && view.attr.kind() == Kind::File)?;
    let fd = placeholder::open_backing_file(attr.ino, flags, false).ok()?;
    // Unless the view has outlasted the lock, the daemon may have removed that backing file.
    let view = client::held_file(target).filter(|view| view.generation == generation)?;
    Some(Opened::new(fd, Placeholder::BackingFile, view.attr, flags))
}

pub(crate) fn open_inside(target: Target, flags: i32, mode: u32) -> Result<Opened, Stop> {
    if only_reads(flags)
        && let Some(opened) = open_natively(target, flags)
    {
        client::totals().count_native_open(opened.attr.ino);
        return Ok(opened);
    }
    if !creates(flags) {
        client::check_not_missing(target)?;
    }
    let mode = if creates(flags) { mode & !umask::get() } else { 0 };
    let client = Client::begin()?;
    let mut exchange = client.exchange()?;
    let at = exchange.at(target)?;
    let attr = client::attr_in(exchange.ask(Request::Open { at, flags, mode })?)?;
    let (fd, kind) = match attr.kind() {
        Kind::Directory => (placeholder::open_directory(attr.ino, flags)?, Placeholder::Directory),
        _ if flags & O_PATH != 0 => {
            (placeholder::open_path(attr.ino, flags)?, Placeholder::Directory)
        }
        Kind::File => {
            let backing_file = placeholder::open_backing_file(attr.ino, flags, true)?;
            if flags & O_ACCMODE != libc::O_RDONLY
                && flags & (O_CREAT | O_TRUNC) != 0
                && attr.size == 0
            {
                unclosed::mark(&client, backing_file.0, attr.ino);
            }
            (backing_file, Placeholder::BackingFile)
        }
        Kind::Special => {
            // Opening a FIFO waits for its other end.
            drop(exchange);
            drop(client);
            (open_special(&attr, flags)?, Placeholder::Special)
        }
        Kind::Symlink => return Err(Errno::ELOOP.into()),
    };
    Ok(Opened::new(fd, kind, attr, flags))
}

fn open_special(attr: &Attr, flags: i32) -> Result<Fd> {
    match attr.mode & libc::S_IFMT {
        libc::S_IFIFO => {}
        libc::S_IFSOCK => return Err(Errno::ENXIO),
        // As on any mount with `nodev`.
        _ => return Err(Errno::EACCES),
    }
    let path = placeholder::path(Placeholder::Special, attr.ino)?;
    placeholder::make(&path, Placeholder::Special)?;
    let flags = flags & !(O_CREAT | O_EXCL);
    kernel::open_at(libc::AT_FDCWD, path.c_str(), flags, 0)
}
