//! `stat` and `access`.

use core::mem::zeroed;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use mayfly_patcher::Call;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Attr, Errno};

use crate::client::{self, Target};
use crate::files::descriptors::{self, Descriptor};
use crate::files::{device, reading};
use crate::paths::mount_point;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::{self, Result};
use crate::sys::{cold_path, memory};

/// What programs size their buffers by.
const PREFERRED_IO_BYTES: u32 = 64 << 10;
const SECTOR_BYTES: u64 = 512;
const NANOSECONDS: i64 = 1_000_000_000;

/// Set by a `stat` outside that finds nothing, and cleared by one that ends at a link. Either guess
/// gives the same answers.
static EXPECTS_MISSES: AtomicBool = AtomicBool::new(false);

/// A form in which the kernel describes a file.
trait Description: Copy {
    fn of(attr: &Attr) -> Self;
    fn mode(&self) -> u32;
    fn device(&self) -> u64;
    fn inode(&self) -> u64;
    fn with_minor(self, minor: u32) -> Self;

    fn is_link(&self) -> bool {
        self.mode() & libc::S_IFMT == libc::S_IFLNK
    }

    /// Whether the shim would have described the file in another way.
    #[inline(always)]
    fn is_misleading(&self) -> bool {
        mount_point::is(self.mode(), self.device(), self.inode())
            || device::is_renumbered(self.device())
    }
}

/// What the kernel has put at `into`, in a call that has succeeded.
#[inline(always)]
fn filled<T: Description>(into: usize) -> T {
    // SAFETY: the kernel has just filled this structure.
    unsafe { (into as *const T).read_unaligned() }
}

/// Whether the kernel, which was to describe a file at `into`, has missed one in the mount.
#[inline(always)]
fn is_suspect<T: Description>(result: Result<usize>, into: usize) -> bool {
    match result {
        Ok(_) => filled::<T>(into).is_misleading(),
        Err(error) => error == Errno::ENOENT && !mount_point::kernel_finds_way(),
    }
}

#[inline(always)]
fn describe<T: Description>(call: &Call, operand: Operand, into: usize) -> Outcome {
    if let Some(fd) = operand.lone_descriptor(call) {
        return match descriptors::is_elsewhere(fd) {
            true => Outcome::Pass,
            false => describe_descriptor::<T>(call, fd, into),
        };
    }
    if EXPECTS_MISSES.load(Relaxed) && operand.follows() && operand.starting_outside(call).is_some()
    {
        // If this finds nothing, the last name is no link, which spares a second lookup of it.
        let result = kernel::run(&without_following(call));
        match result {
            Ok(_) if filled::<T>(into).is_link() => EXPECTS_MISSES.store(false, Relaxed),
            Ok(_) if filled::<T>(into).is_misleading() => {}
            Err(Errno::ENOENT) if leads_inside(call, operand.no_follow()) => {}
            _ => return Outcome::Native(result),
        }
        cold_path();
        return describe_with_care::<T>(call, operand, into, None);
    }
    let go_on = |tried| {
        if tried == Some(Err(Errno::ENOENT)) && operand.follows() {
            EXPECTS_MISSES.store(true, Relaxed);
        }
        describe_with_care::<T>(call, operand, into, tried)
    };
    route::try_at_once(call, operand, |result| is_suspect::<T>(result, into), go_on)
}

#[inline(always)]
fn without_following(call: &Call) -> Call {
    let mut call = *call;
    match call.number {
        libc::SYS_statx => call.args[2] |= libc::AT_SYMLINK_NOFOLLOW as usize,
        _ => call.args[3] |= libc::AT_SYMLINK_NOFOLLOW as usize,
    }
    call
}

#[inline(never)]
fn leads_inside(call: &Call, operand: Operand) -> bool {
    operand.locate(call).is_some_and(|mut location| location.follow_hidden_links())
}

#[inline(never)]
fn describe_with_care<T: Description>(
    call: &Call,
    operand: Operand,
    into: usize,
    tried: Option<Result<usize>>,
) -> Outcome {
    let suspect = move |result| is_suspect::<T>(result, into);
    let inside =
        move |target: Target| Ok(store::<T>(&client::attr_at(target, operand.follows())?, into)?);
    match route::try_with_care(call, operand, tried, suspect, inside) {
        Outcome::Native(result) => renumber::<T>(result, into),
        outcome => outcome,
    }
}

/// Gives a file that the kernel has found through FUSE the device number that this process knows.
fn renumber<T: Description>(result: Result<usize>, into: usize) -> Outcome {
    match result.map(|_| filled::<T>(into)) {
        Ok(found) if device::is_renumbered(found.device()) => {
            Outcome::Native(memory::store(into, found.with_minor(device::minor())).and(result))
        }
        _ => Outcome::Native(result),
    }
}

#[inline(always)]
fn describe_descriptor<T: Description>(call: &Call, fd: i32, into: usize) -> Outcome {
    let suspect = |result| is_suspect::<T>(result, into);
    let serve = |file| Outcome::Served(describe_file::<T>(file, into));
    if let Some(file) = descriptors::get(fd) {
        return serve(file);
    }
    // The program's own look spares a later call the shim's.
    let mut result = Ok(0);
    descriptors::note_if_elsewhere(fd, || {
        result = kernel::run(call);
        result.is_ok() && !suspect(result)
    });
    match suspect(result) {
        true => {
            mount_point::checked_descriptor(fd).map_or_else(|| renumber::<T>(result, into), serve)
        }
        false => Outcome::Native(result),
    }
}

#[inline(never)]
fn describe_file<T: Description>(file: Descriptor, into: usize) -> Result<usize> {
    store::<T>(&reading::attr_of(file)?, into)
}

fn store<T: Description>(attr: &Attr, into: usize) -> Result<usize> {
    memory::store(into, T::of(attr).with_minor(device::minor())).map(|()| 0)
}

#[inline(always)]
pub(crate) fn stat(call: &Call, operand: Operand, into: usize) -> Outcome {
    describe::<libc::stat>(call, operand, into)
}

#[inline(always)]
pub(crate) fn statx(call: &Call, operand: Operand, into: usize) -> Outcome {
    describe::<libc::statx>(call, operand, into)
}

fn split_time(time_ns: i64) -> (i64, i64) {
    (time_ns.div_euclid(NANOSECONDS), time_ns.rem_euclid(NANOSECONDS))
}

impl Description for libc::stat {
    fn of(attr: &Attr) -> Self {
        let mut stat = kernel::empty_stat();
        stat.st_ino = attr.ino.0;
        stat.st_nlink = attr.links.into();
        (stat.st_mode, stat.st_uid, stat.st_gid) = (attr.mode, attr.uid, attr.gid);
        stat.st_rdev = attr.device.into();
        stat.st_size = attr.size as i64;
        stat.st_blksize = PREFERRED_IO_BYTES as _;
        stat.st_blocks = attr.allocated.div_ceil(SECTOR_BYTES) as i64;
        (stat.st_atime, stat.st_atime_nsec) = split_time(attr.atime_ns);
        (stat.st_mtime, stat.st_mtime_nsec) = split_time(attr.mtime_ns);
        (stat.st_ctime, stat.st_ctime_nsec) = split_time(attr.ctime_ns);
        stat
    }

    fn mode(&self) -> u32 {
        self.st_mode
    }

    fn device(&self) -> u64 {
        self.st_dev
    }

    fn inode(&self) -> u64 {
        self.st_ino
    }

    fn with_minor(mut self, minor: u32) -> Self {
        self.st_dev = libc::makedev(0, minor);
        self
    }
}

impl Description for libc::statx {
    fn of(attr: &Attr) -> Self {
        // SAFETY: the structure holds only integers.
        let mut stat: libc::statx = unsafe { zeroed() };
        stat.stx_mask = libc::STATX_BASIC_STATS;
        stat.stx_ino = attr.ino.0;
        stat.stx_nlink = attr.links;
        (stat.stx_mode, stat.stx_uid, stat.stx_gid) = (attr.mode as u16, attr.uid, attr.gid);
        stat.stx_rdev_major = libc::major(attr.device.into());
        stat.stx_rdev_minor = libc::minor(attr.device.into());
        stat.stx_size = attr.size;
        stat.stx_blksize = PREFERRED_IO_BYTES;
        stat.stx_blocks = attr.allocated.div_ceil(SECTOR_BYTES);
        for (time, time_ns) in [
            (&mut stat.stx_atime, attr.atime_ns),
            (&mut stat.stx_mtime, attr.mtime_ns),
            (&mut stat.stx_ctime, attr.ctime_ns),
        ] {
            let (seconds, nanoseconds) = split_time(time_ns);
            (time.tv_sec, time.tv_nsec) = (seconds, nanoseconds as u32);
        }
        stat
    }

    fn mode(&self) -> u32 {
        self.stx_mode.into()
    }

    fn device(&self) -> u64 {
        libc::makedev(self.stx_dev_major, self.stx_dev_minor)
    }

    fn inode(&self) -> u64 {
        self.stx_ino
    }

    fn with_minor(mut self, minor: u32) -> Self {
        self.stx_dev_minor = minor;
        self
    }
}

#[inline(always)]
pub(crate) fn access(call: &Call, operand: Operand, mask: usize) -> Outcome {
    let (follow, mask) = (operand.follows(), mask as u32);
    if mask & !0o7 != 0 {
        return Outcome::Pass;
    }
    route::try_first(call, operand, |target| {
        client::check_not_missing(target)?;
        client::ask_at(target, |at| Request::Access { at, follow, mask }).map(|_| 0)
    })
}
