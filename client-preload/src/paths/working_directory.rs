//! Remembers whether the working directory is in the mount.
//!
//! The kernel's own working directory is a placeholder then, so it passes over fork and exec.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use mayfly_protocol::layout::{IN_PLACE_DIR, Placeholder};
use mayfly_protocol::message::Request;
use mayfly_protocol::{Errno, Ino};

use super::in_place;
use crate::client::{self, Target, attach};
use crate::files::placeholder;
use crate::process::{fork, settings};
use crate::sys::kernel::{self, Result, sys};
use crate::sys::text::Text;

/// An inode or [`OUTSIDE`], or a number from [`UNKNOWN`] on that no earlier change has used.
static STATE: AtomicU64 = AtomicU64::new(UNKNOWN);
static CHANGES: AtomicU64 = AtomicU64::new(0);
const OUTSIDE: u64 = 0;
/// No inode's owner has so high a rank.
const UNKNOWN: u64 = 1 << 63;

/// The working directory, if it is in the mount.
#[inline]
pub(crate) fn get() -> Option<Ino> {
    if fork::is_vfork_child() {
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
    if !fork::is_vfork_child() {
        STATE.store(UNKNOWN + 1 + CHANGES.fetch_add(1, SeqCst), SeqCst);
    }
}

#[cold]
fn find() -> Option<Ino> {
    // SAFETY: the kernel writes within the slice.
    let path =
        Text::filled(|space| unsafe { Ok(sys!(SYS_getcwd, space.as_mut_ptr(), space.len())? - 1) });
    let found = match path {
        Ok(path) => match settings::below_mount(&path) {
            Some(skip) => return really_in_mount(&path[skip..]),
            None if in_place::covers(&path) => {
                return really_in_mount(&Text::of(&[IN_PLACE_DIR.as_bytes(), &path]).ok()?);
            }
            None => placeholder::identify(&path),
        },
        Err(Errno::ENOENT) => placeholder::behind_link(c"/proc/thread-self/cwd"),
        Err(_) => None,
    };
    found.filter(|(kind, _)| *kind == Placeholder::Directory).map(|(_, ino)| ino)
}

/// The kernel's working directory is the mount's own directory, one that FUSE serves, or the real
/// one beneath a view.
fn really_in_mount(path: &[u8]) -> Option<Ino> {
    if path.is_empty() {
        return Some(Ino::ROOT);
    }
    let target = Target { start: Ino::ROOT, path };
    let reply = client::ask_at(target, |at| Request::Stat { at, follow: false }).ok()?;
    client::attr_in(reply).ok().map(|attr| attr.ino)
}

pub(crate) fn enter(ino: Ino) -> Result<()> {
    placeholder::with_directory(ino, kernel::change_dir)?;
    forget();
    Ok(())
}

pub(crate) fn leave_view() {
    if let Some(Ok(path)) = get().map(client::path_of) {
        enter_real(&path);
    }
}

/// Goes to the real folder beneath a view, if `path` is in one. Returns whether it has.
fn enter_real(path: &[u8]) -> bool {
    let real = in_place::real_path(path).and_then(|real| Text::of(&[real]).ok());
    real.is_some_and(|real| kernel::change_dir(real.c_str()).is_ok())
}

/// Gives a program that the shim cannot serve the best working directory there is.
///
/// Without FUSE that is a removed directory: what the program tried to create in a placeholder
/// would be lost in silence. A later program with the shim still finds its way from the directory's
/// name.
pub(crate) fn prepare_for_unserved() -> Result<()> {
    let Some(ino) = get() else { return Ok(()) };
    let path = client::path_of(ino);
    if path.as_deref().is_ok_and(enter_real) {
        return Ok(());
    }
    if attach::has_fuse()
        && let Ok(path) = path
    {
        return kernel::change_dir(path.c_str());
    }
    let path = placeholder::private_path(Placeholder::Directory, ino)?;
    placeholder::make(&path, Placeholder::Directory)?;
    kernel::change_dir(path.c_str())?;
    kernel::remove_dir(path.c_str())
}
