//! The real folder at the mount's path, where the kernel ends up on its way into the mount.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mayfly_protocol::Ino;
use mayfly_protocol::layout::StandIn;

use crate::descriptors::{self, Descriptor};
use crate::kernel::{self, Result, sys};
use crate::{settings, stand_in};

/// The device and inode number of the real folder at the mount's path.
static MOUNT_DEVICE: AtomicU64 = AtomicU64::new(0);
static MOUNT_INODE: AtomicU64 = AtomicU64::new(0);

/// Whether the kernel has described the real folder at the mount's path.
#[inline(always)]
pub(crate) fn is(mode: u32, device: u64, inode: u64) -> bool {
    mode & libc::S_IFMT == libc::S_IFDIR && is_mount_folder(device, inode)
}

#[inline(never)]
fn is_mount_folder(device: u64, inode: u64) -> bool {
    if !settings::get().serves_paths {
        return false;
    }
    if MOUNT_INODE.load(Acquire) == 0 {
        let Ok(stat) = kernel::stat_at(libc::AT_FDCWD, settings::get().mount) else { return false };
        MOUNT_DEVICE.store(stat.st_dev, Relaxed);
        MOUNT_INODE.store(stat.st_ino, Release);
    }
    (MOUNT_DEVICE.load(Relaxed), MOUNT_INODE.load(Relaxed)) == (device, inode)
}

#[inline(always)]
pub(crate) fn is_described_by(stat: &libc::stat) -> bool {
    is(stat.st_mode, stat.st_dev, stat.st_ino)
}

/// As [`descriptors::get`], for a call that would go wrong on the real folder.
///
/// An `open` for reading that follows a link, or one without the shim, may have given the real
/// folder. Looking at each open would slow them all, so such a descriptor is mended here.
#[inline]
pub(crate) fn mended(fd: i32) -> Option<Descriptor> {
    if descriptors::is_elsewhere(fd) { None } else { descriptors::get(fd).or_else(|| look_at(fd)) }
}

#[cold]
fn look_at(fd: i32) -> Option<Descriptor> {
    let mut is_top = false;
    descriptors::note_if_elsewhere(fd, || {
        is_top = kernel::stat_at(fd, c"").is_ok_and(|stat| is_described_by(&stat));
        !is_top
    });
    is_top.then(|| put_on_stand_in(fd).ok())?
}

fn put_on_stand_in(fd: i32) -> Result<Descriptor> {
    let flags = kernel::status_flags(fd)?;
    let top = stand_in::open_directory(Ino::ROOT, flags | libc::O_CLOEXEC)?;
    // SAFETY: no memory is involved.
    unsafe {
        let closes_on_exec = sys!(SYS_fcntl, fd, libc::F_GETFD)? as i32 & libc::FD_CLOEXEC != 0;
        sys!(SYS_dup3, top.0, fd, if closes_on_exec { libc::O_CLOEXEC } else { 0 })?;
    }
    Ok(Descriptor::new(fd, StandIn::Directory, Ino::ROOT, flags).remember())
}
