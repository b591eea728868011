//! The real directory at the mount's path, where the kernel ends up on its way into the mount.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use mayfly_protocol::Ino;
use mayfly_protocol::layout::Placeholder;

use super::{in_place, working_directory};
use crate::client::attach;
use crate::files::descriptors::{self, Descriptor};
use crate::files::{device, placeholder};
use crate::process::settings;
use crate::sys::kernel::{self, Result, sys};

/// The device and inode number of the real directory at the mount's path.
static MOUNT_DEVICE: AtomicU64 = AtomicU64::new(0);
static MOUNT_INODE: AtomicU64 = AtomicU64::new(0);
/// That device's minor number if it has been seen to be the node's FUSE mount, or one of these.
static SEEN_MINOR: AtomicU32 = AtomicU32::new(UNKNOWN);
const UNKNOWN: u32 = u32::MAX;
const NOT_FUSE: u32 = u32::MAX - 1;

/// Whether the kernel has described the real directory at the mount's path.
#[inline(always)]
pub(crate) fn is(mode: u32, device: u64, inode: u64) -> bool {
    mode & libc::S_IFMT == libc::S_IFDIR && is_mount_dir(device, inode)
}

#[inline(never)]
fn is_mount_dir(device: u64, inode: u64) -> bool {
    settings::get().serves_paths && identity() == Some((device, inode))
}

#[inline(always)]
fn identity() -> Option<(u64, u64)> {
    if MOUNT_INODE.load(Acquire) == 0 {
        let stat = kernel::stat_at(libc::AT_FDCWD, settings::get().mount).ok()?;
        MOUNT_DEVICE.store(stat.st_dev, Relaxed);
        MOUNT_INODE.store(stat.st_ino, Release);
    }
    Some((MOUNT_DEVICE.load(Relaxed), MOUNT_INODE.load(Relaxed)))
}

/// Whether the kernel can be left to follow a link from outside, wherever that leads.
///
/// It can while it finds the mount's files through FUSE. But a link to `/dev/stdout` or
/// `/proc/self/cwd` would still end at a placeholder, if those are in the mount.
#[inline(always)]
pub(crate) fn kernel_finds_way() -> bool {
    !in_place::has_views()
        && is_on_fuse()
        && working_directory::get().is_none()
        && !descriptors::has_stream_in_mount()
}

#[inline(always)]
pub(crate) fn is_on_fuse() -> bool {
    let seen = SEEN_MINOR.load(Relaxed);
    seen != NOT_FUSE && (seen != UNKNOWN && attach::fuse_minor() == seen || look_for_fuse(seen))
}

/// The shared cache alone cannot tell: a container may have another directory at the mount's path.
#[cold]
fn look_for_fuse(seen: u32) -> bool {
    if seen != UNKNOWN {
        // That mount has gone with its daemon.
        MOUNT_INODE.store(0, Release);
    }
    let minor = identity().filter(|&(_, inode)| inode == Ino::ROOT.0).and_then(|(device, _)| {
        let minor = attach::fuse_minor();
        (device == libc::makedev(0, minor)).then_some(minor)
    });
    SEEN_MINOR.store(minor.unwrap_or(NOT_FUSE), Relaxed);
    minor.is_some()
}

#[inline(always)]
pub(super) fn is_described_by(stat: &libc::stat) -> bool {
    is(stat.st_mode, stat.st_dev, stat.st_ino)
}

/// The inode that the kernel has described, if it has found it through the node's FUSE mount.
pub(crate) fn inode_on_fuse(stat: &libc::stat) -> Option<Ino> {
    (is_on_fuse() && identity()?.0 == stat.st_dev).then_some(Ino(stat.st_ino))
}

/// As [`descriptors::get`], for a call that would go wrong on the real directory.
///
/// An `open` for reading that follows a link, or one without the shim, may have given the real
/// directory. Looking at each open would slow them all, so such a descriptor is replaced here.
#[inline]
pub(crate) fn checked_descriptor(fd: i32) -> Option<Descriptor> {
    if descriptors::is_elsewhere(fd) { None } else { descriptors::get(fd).or_else(|| look_at(fd)) }
}

#[cold]
fn look_at(fd: i32) -> Option<Descriptor> {
    let mut is_top = false;
    descriptors::note_if_elsewhere(fd, || {
        let Ok(stat) = kernel::stat_at(fd, c"") else { return true };
        is_top = is_described_by(&stat);
        !is_top && !device::is_renumbered(stat.st_dev)
    });
    is_top.then(|| put_on_placeholder(fd).ok())?
}

fn put_on_placeholder(fd: i32) -> Result<Descriptor> {
    let flags = kernel::status_flags(fd)?;
    let top = placeholder::open_directory(Ino::ROOT, flags | libc::O_CLOEXEC)?;
    // SAFETY: no memory is involved.
    unsafe {
        let closes_on_exec = sys!(SYS_fcntl, fd, libc::F_GETFD)? as i32 & libc::FD_CLOEXEC != 0;
        sys!(SYS_dup3, top.0, fd, if closes_on_exec { libc::O_CLOEXEC } else { 0 })?;
    }
    Ok(Descriptor::new(fd, Placeholder::Directory, Ino::ROOT, flags).remember())
}
