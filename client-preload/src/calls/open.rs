//! `open` and its kin.

use core::ffi::CStr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use libc::{O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_PATH};
use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::through_fuse;
use crate::client::{Stop, Target};
use crate::files::opening::{self, creates, only_reads};
use crate::files::{descriptors, pins};
use crate::paths::location::Location;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::paths::{mount_point, screening};
use crate::sys::kernel::{self, How, Result};
use crate::sys::{cold_path, memory};

/// Set on a kernel before 5.6, or under a filter that refuses the call.
static LACKS_OPENAT2: AtomicBool = AtomicBool::new(false);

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
        && !screening::may_end_in_mount_point(path.to_bytes())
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
    let enters_view = || Operand::at(call, 0).locate(call).is_some_and(|it| it.is_rewritten());
    if how.resolve != 0 && mount_point::is_on_fuse() && !enters_view() {
        return through_fuse::open_with_rules(call, how.resolve);
    }
    let (operand, flags) = interpret(Operand::at(call, 0), how.flags as i32);
    route::look_first(call, operand, |target| match how.resolve {
        0 => open_for_program(target, flags, how.mode as u32 & 0o7777),
        _ => Err(Errno::ENOSYS.into()),
    })
}

/// The kernel is told to stop at links that could do harm, so an ordinary open costs no further
/// call.
#[inline(always)]
fn try_outside(directory: i32, path: &CStr, flags: i32, mode: u32) -> Result<usize> {
    if LACKS_OPENAT2.load(Relaxed) {
        return Err(Errno::ENOSYS);
    }
    let follows_links = only_reads(flags);
    let resolve =
        if follows_links { libc::RESOLVE_NO_MAGICLINKS } else { libc::RESOLVE_NO_SYMLINKS };
    let fd = kernel::open_with_rules(directory, path, flags, mode, resolve)?.release() as usize;
    let ends_as_named =
        || flags & O_NOFOLLOW != 0 && !screening::may_name_mount_point(path.to_bytes());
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
        && screening::may_end_in_mount_point(location.path().to_bytes())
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
    let opened = opening::open_inside(target, flags, mode)?;
    let descriptor = match opened.attr.immutable {
        true => opened.descriptor.remember_with(&opened.attr),
        false => opened.descriptor.remember(),
    };
    if let Err(error) = pins::prepare_for_rings(descriptor) {
        descriptors::forget(descriptor.fd);
        return Err(error.into());
    }
    Ok(opened.fd.release() as usize)
}
