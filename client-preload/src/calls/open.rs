//! `open` and its kin.

use core::ffi::CStr;
use core::hint::cold_path;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{O_ACCMODE, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_PATH, O_TMPFILE, O_TRUNC};
use mayfly_patcher::Call;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::message::Request;
use mayfly_protocol::shared_cache::View;
use mayfly_protocol::{Attr, Errno, Ino, Kind};

use super::{through_fuse, unclosed, uring};
use crate::client::{self, Client, Stop, Target};
use crate::descriptors::{self, Descriptor};
use crate::kernel::{self, Fd, Result, sys};
use crate::location::{self, Location};
use crate::process::{self, PROCESS};
use crate::route::{self, Operand, Outcome};
use crate::{attach, memory, mount_point, stand_in};

/// The argument of `openat2`.
#[derive(Clone, Copy)]
#[repr(C)]
struct How {
    flags: u64,
    mode: u64,
    resolve: u64,
}

/// Set on a kernel before 5.6, or under a filter that refuses the call.
static LACKS_OPENAT2: AtomicBool = AtomicBool::new(false);

fn creates(flags: i32) -> bool {
    flags & O_CREAT != 0 || flags & O_TMPFILE == O_TMPFILE
}

/// The flags that have an effect, and the operand as they would have it resolved.
fn interpret(operand: Operand, flags: i32) -> (Operand, i32) {
    let path_flags = O_PATH | O_DIRECTORY | O_NOFOLLOW | libc::O_CLOEXEC;
    let flags = if flags & O_PATH != 0 { flags & path_flags } else { flags };
    let follows = flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
    (if follows { operand } else { operand.no_follow() }, flags)
}

#[inline(always)]
pub(crate) fn open(call: &Call, operand: Operand, flags: i32, mode: u32) -> Outcome {
    let (operand, flags) = interpret(operand, flags);
    let mode = if creates(flags) { mode & 0o7777 } else { 0 };
    if !operand.follows() && operand.name_outside(call).is_some() {
        let remember = |&fd: &usize| descriptors::remember_foreign(fd as i32, true);
        return Outcome::Native(kernel::run(call).inspect(remember));
    }
    let mut tried = None;
    if let Some(address) = operand.starting_outside(call)
        && let Ok(path) = memory::path(address)
        && !location::may_end_in_mount_point(path.to_bytes())
    {
        match try_outside(operand.directory(), path, flags, mode) {
            Err(Errno::ENOENT) if !mount_point::kernel_finds_way() => tried = Some(Errno::ENOENT),
            Err(error) if needs_plain_open(error) => tried = Some(error),
            result => return Outcome::Native(result),
        }
    }
    cold_path();
    open_anywhere(call, operand, flags, mode, tried)
}

/// `tried` is how [`try_outside`] has failed on the path as it is.
#[inline(never)]
fn open_anywhere(
    call: &Call,
    operand: Operand,
    flags: i32,
    mode: u32,
    tried: Option<Errno>,
) -> Outcome {
    route::route(
        call,
        operand,
        |call, location| open_outside(call, location, flags, mode, tried),
        |target| open_for_program(target, flags, mode),
    )
}

/// `openat2`. Its rules for resolving a path are left to FUSE, or else refused as an older kernel
/// would refuse them.
pub(crate) fn open_with_rules(call: &Call) -> Outcome {
    let Ok(how) = memory::load::<How>(call.args[2]) else { return Outcome::Pass };
    if how.resolve != 0 && mount_point::is_on_fuse() {
        return through_fuse::open_with_rules(call, how.resolve);
    }
    let (operand, flags) = interpret(Operand::at(call, 0), how.flags as i32);
    route::look_first(call, operand, |target| match how.resolve {
        0 => open_for_program(target, flags, how.mode as u32 & 0o7777),
        _ => Err(Errno::ENOSYS.into()),
    })
}

/// Whether an open is for reading alone, and does not ask for a directory.
fn only_reads(flags: i32) -> bool {
    flags & (O_ACCMODE | O_CREAT | O_TRUNC | O_DIRECTORY | O_PATH) == 0
}

/// The kernel is told to stop at links that could do harm, so an ordinary open costs no further call.
#[inline(always)]
fn try_outside(directory: i32, path: &CStr, flags: i32, mode: u32) -> Result<usize> {
    if LACKS_OPENAT2.load(Relaxed) {
        return Err(Errno::ENOSYS);
    }
    let follows_links = only_reads(flags);
    let resolve =
        if follows_links { libc::RESOLVE_NO_MAGICLINKS } else { libc::RESOLVE_NO_SYMLINKS };
    let how = How { flags: flags as u32 as u64, mode: mode.into(), resolve };
    // SAFETY: the kernel only reads the path and the rules.
    let fd =
        unsafe { sys!(SYS_openat2, directory, path.as_ptr(), &raw const how, size_of::<How>()) }?;
    let ends_as_named =
        || flags & O_NOFOLLOW != 0 && !location::may_name_mount_point(path.to_bytes());
    descriptors::remember_foreign(fd as i32, !follows_links || ends_as_named());
    Ok(fd)
}

/// Whether an error of [`try_outside`] may be due to `openat2` or its rules.
fn needs_plain_open(error: Errno) -> bool {
    matches!(error, Errno::ELOOP | Errno::ENOSYS | Errno::EPERM | Errno::EINVAL)
}

/// Opens a path that seems to be outside.
#[inline(always)]
fn open_outside(
    call: &Call,
    location: &mut Location,
    flags: i32,
    mode: u32,
    tried: Option<Errno>,
) -> Option<Outcome> {
    if creates(flags)
        && location::may_end_in_mount_point(location.path().to_bytes())
        && location.follow_links()
    {
        return None;
    }
    let tried = tried.filter(|_| !location.is_rewritten());
    let result =
        tried.map_or_else(|| try_outside(location.directory, location.path(), flags, mode), Err);
    match result {
        Err(Errno::ENOENT) if location.follow_hidden_links() => return None,
        Err(error) if needs_plain_open(error) => {
            if error == Errno::ENOSYS {
                LACKS_OPENAT2.store(true, Relaxed);
            }
            return open_outside_with_care(
                call,
                location,
                only_reads(flags) && error != Errno::ELOOP,
            );
        }
        _ => {}
    }
    Some(Outcome::Native(result))
}

#[cold]
fn open_outside_with_care(call: &Call, location: &mut Location, harmless: bool) -> Option<Outcome> {
    let rewritten = location.is_rewritten();
    if !harmless || location.path().to_bytes().starts_with(b"/dev/") {
        return (!location.follow_links()).then(|| route::leave_to_kernel(call, rewritten));
    }
    match kernel::run(call) {
        Err(Errno::ENOENT) if location.follow_hidden_links() => None,
        result => Some(Outcome::Native(result)),
    }
}

#[inline(never)]
fn open_for_program(target: Target, flags: i32, mode: u32) -> Result<usize, Stop> {
    let opened = open_inside(target, flags, mode)?;
    let descriptor = match opened.attr.immutable {
        true => opened.descriptor.remember_with(&opened.attr),
        false => opened.descriptor.remember(),
    };
    if let Err(error) = uring::prepare_for_rings(descriptor) {
        descriptors::forget(descriptor.fd);
        return Err(error.into());
    }
    Ok(opened.fd.release() as usize)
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

/// The attributes of a dataset's file that this node holds in full.
pub(super) fn whole_file(target: Target) -> Option<Attr> {
    let shared_cache = attach::shared_cache().ok().filter(|_| target.start == Ino::ROOT)?;
    shared_cache.whole_file(target.path.strip_prefix(b"./").unwrap_or(target.path))
}

/// Any other file whose path this node holds.
pub(super) fn held_file(target: Target) -> Option<View> {
    let (shared_cache, now_ms) = (attach::shared_cache().ok()?, kernel::coarse_now_ms());
    shared_cache.find(target.start, target.path, |home| shared_cache.has_lease(home, now_ms))
}

/// Opens a file for reading with no message, if this node has all of it.
fn open_natively(target: Target, flags: i32) -> Option<Opened> {
    if let Some(attr) = whole_file(target)
        && let Ok(fd) = stand_in::open_whole(attr.ino, flags)
    {
        return Some(Opened::new(fd, Placeholder::WholeFile, attr, flags));
    }
    let View { attr, generation, .. } = held_file(target).filter(|view| view.complete)?;
    let fd = stand_in::open_image(attr.ino, flags, false).ok()?;
    // Unless the view has outlasted the lock, the daemon may have removed that image.
    let view = held_file(target).filter(|view| view.generation == generation)?;
    Some(Opened::new(fd, Placeholder::BackingFile, view.attr, flags))
}

pub(crate) fn open_inside(target: Target, flags: i32, mode: u32) -> Result<Opened, Stop> {
    if only_reads(flags)
        && let Some(opened) = open_natively(target, flags)
    {
        PROCESS.totals.count_native_open();
        return Ok(opened);
    }
    let mode = if creates(flags) { mode & !process::umask() } else { 0 };
    let client = Client::begin()?;
    let mut exchange = client.exchange()?;
    let at = exchange.at(target)?;
    let attr = client::attr_in(exchange.ask(Request::Open { at, flags, mode })?)?;
    let (fd, kind) = match attr.kind() {
        Kind::Directory => (stand_in::open_directory(attr.ino, flags)?, Placeholder::Directory),
        _ if flags & O_PATH != 0 => (stand_in::open_path(attr.ino, flags)?, Placeholder::Directory),
        Kind::File => {
            let image = stand_in::open_image(attr.ino, flags, true)?;
            if flags & O_ACCMODE != libc::O_RDONLY
                && flags & (O_CREAT | O_TRUNC) != 0
                && attr.size == 0
            {
                unclosed::mark(&client, image.0, attr.ino);
            }
            (image, Placeholder::BackingFile)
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
    let path = stand_in::path(Placeholder::Special, attr.ino)?;
    stand_in::make(&path, Placeholder::Special)?;
    let flags = flags & !(O_CREAT | O_EXCL);
    kernel::open_at(libc::AT_FDCWD, path.c_str(), flags, 0)
}
