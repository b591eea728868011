//! Remembers whether the working directory is in the mount.
//!
//! The kernel's own working directory is a stand-in then, so it passes over fork and exec.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Errno, Ino};

use crate::client::{self, Target};
use crate::kernel::{self, Result, sys};
use crate::scratch::Text;
use crate::{location, process, stand_in};

/// An inode or [`OUTSIDE`], or a number from [`UNKNOWN`] on that no earlier change has used.
pub(crate) static STATE: AtomicU64 = AtomicU64::new(UNKNOWN);
static CHANGES: AtomicU64 = AtomicU64::new(0);
pub(crate) const OUTSIDE: u64 = 0;
/// No inode's home has so high a rank.
const UNKNOWN: u64 = 1 << 63;

/// The working directory, if it is in the mount.
#[inline]
pub(crate) fn get() -> Option<Ino> {
    if process::is_guest() {
        return find();
    }
    let mut state = STATE.load(SeqCst);
    if state >= UNKNOWN {
        let found = find().map_or(OUTSIDE, |ino| ino.0);
        let _ = STATE.compare_exchange(state, found, SeqCst, SeqCst);
        state = found;
    }
    (state != OUTSIDE).then_some(Ino(state))
}

/// Call after the kernel's working directory has changed.
pub(crate) fn forget() {
    if !process::is_guest() {
        STATE.store(UNKNOWN + 1 + CHANGES.fetch_add(1, SeqCst), SeqCst);
    }
}

#[cold]
fn find() -> Option<Ino> {
    // SAFETY: the kernel writes within the slice.
    let path =
        Text::filled(|room| unsafe { Ok(sys!(SYS_getcwd, room.as_mut_ptr(), room.len())? - 1) });
    let found = match path {
        Ok(path) => match location::below_mount(&path) {
            Some(skip) => return really_in_mount(&path[skip..]),
            None => stand_in::identify(&path),
        },
        Err(Errno::ENOENT) => stand_in::behind_link(c"/proc/thread-self/cwd"),
        Err(_) => None,
    };
    found.filter(|(kind, _)| *kind == Placeholder::Directory).map(|(_, ino)| ino)
}

/// The kernel's working directory is the mount's own folder, or one that FUSE serves.
fn really_in_mount(path: &[u8]) -> Option<Ino> {
    if path.is_empty() {
        return Some(Ino::ROOT);
    }
    let target = Target { start: Ino::ROOT, path };
    let reply = client::ask_at(target, |at| Request::Stat { at, follow: false }).ok()?;
    client::attr_in(reply).ok().map(|attr| attr.ino)
}

pub(crate) fn enter(ino: Ino) -> Result<()> {
    stand_in::with_directory(ino, |path| kernel::on_path(libc::SYS_chdir, path, 0))?;
    forget();
    Ok(())
}

/// Gives a program that the shim cannot serve the best working directory there is.
///
/// Without FUSE that is a removed folder: what the program tried to create in a stand-in would be
/// lost in silence. A later program with the shim still finds its way from the folder's name.
pub(crate) fn prepare_for_stranger() -> Result<()> {
    let Some(ino) = get() else { return Ok(()) };
    if crate::attach::has_fuse()
        && let Ok(path) = client::path_of(ino)
    {
        return kernel::on_path(libc::SYS_chdir, path.c_str(), 0);
    }
    let path = stand_in::private_path(Placeholder::Directory, ino)?;
    stand_in::make(&path, Placeholder::Directory)?;
    kernel::on_path(libc::SYS_chdir, path.c_str(), 0)?;
    kernel::on_path(libc::SYS_rmdir, path.c_str(), 0)
}
