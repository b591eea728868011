//! Sends a call to the daemon or the kernel, by where its file is.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;

use super::location::Location;
use super::operand::Operand;
use super::{mount_point, screening};
use crate::client::{Stop, Target};
use crate::files::descriptors::{self, Descriptor};
use crate::sys::kernel::{self, Result};
use crate::sys::{cold_path, memory};

/// What became of a call.
pub(crate) enum Outcome {
    /// It is none of Mayfly's, and the program makes it as usual.
    Pass,
    /// It is none of Mayfly's, but the shim had to make it.
    Native(Result<usize>),
    Served(Result<usize>),
}

/// Serves a call on one path. `outside` returns `None` if it found a way into the mount.
#[inline(always)]
pub(crate) fn route(
    call: &Call,
    operand: Operand,
    mut outside: impl FnMut(&Call, &mut Location) -> Option<Outcome>,
    mut inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let Some(mut location) = operand.locate(call) else { return Outcome::Pass };
    loop {
        let escape = match location.target().map(&mut inside) {
            Some(Ok(value)) => return Outcome::Served(Ok(value)),
            Some(Err(Stop::Failed(error))) => return Outcome::Served(Err(error)),
            Some(Err(Stop::Escaped { path, .. })) => location.escape(path),
            None => match outside(&operand.redirect(call, &location), &mut location) {
                Some(outcome) => return outcome,
                None => Ok(()),
            },
        };
        if let Err(error) = escape {
            return Outcome::Served(Err(error));
        }
    }
}

/// For calls that fail on what the kernel cannot see. They are tried first, which is free.
#[inline(always)]
pub(crate) fn try_first(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    match operand.is_for_kernel(call) {
        true => Outcome::Pass,
        false => try_with_care(call, operand, None, is_unseen, inside),
    }
}

/// Whether a call has failed as it would on something in the mount.
#[inline(always)]
pub(crate) fn is_unseen(result: Result<usize>) -> bool {
    matches!(result, Err(Errno::ENOENT | Errno::EACCES | Errno::EROFS))
        && !mount_point::kernel_finds_way()
}

/// Tries a call before most of its path has been looked at. So it must do no harm to the real
/// directory at the mount's path, and `suspect` must tell if that has given a wrong result.
///
/// Unless that settles it, `go_on` gets the kernel's result, if it was asked.
#[inline(always)]
pub(crate) fn try_at_once(
    call: &Call,
    operand: Operand,
    suspect: impl Fn(Result<usize>) -> bool,
    go_on: impl FnOnce(Option<Result<usize>>) -> Outcome,
) -> Outcome {
    if !operand.follows() && operand.name_outside(call).is_some() {
        return Outcome::Pass;
    }
    match operand.starting_outside(call).map(|_| kernel::run(call)) {
        Some(result) if !suspect(result) => Outcome::Native(result),
        tried => {
            cold_path();
            go_on(tried)
        }
    }
}

/// As [`try_first`]. `tried` is the kernel's result for the path as it was given.
#[inline(never)]
pub(crate) fn try_with_care(
    call: &Call,
    operand: Operand,
    tried: Option<Result<usize>>,
    suspect: impl Fn(Result<usize>) -> bool,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let outside = |call: &Call, location: &mut Location| {
        let tried = tried.filter(|_| !location.is_rewritten());
        let result = tried.unwrap_or_else(|| kernel::run(call));
        (!(suspect(result) && location.follow_links())).then_some(Outcome::Native(result))
    };
    route(call, operand, outside, inside)
}

/// For calls that would succeed on the real directory at the mount's path, or create something in
/// it.
#[inline(never)]
pub(crate) fn look_first(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let outside = |call: &Call, location: &mut Location| {
        (!location.follow_links()).then(|| leave_to_kernel(call, location.is_rewritten()))
    };
    route(call, operand, outside, inside)
}

/// For calls that create a name.
#[inline(always)]
pub(crate) fn to_new(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let operand = operand.entry();
    if operand.is_for_kernel(call) { Outcome::Pass } else { look_first(call, operand, inside) }
}

/// For calls that create nothing, but would succeed on the real directory at the mount's path.
#[inline(always)]
pub(crate) fn to_existing(
    call: &Call,
    operand: Operand,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    if operand.is_for_kernel(call) {
        return Outcome::Pass;
    }
    let path = || memory::path(operand.address(call)?).ok();
    match operand.follows()
        || path().is_some_and(|path| screening::may_name_mount_point(path.to_bytes()))
    {
        true => look_first(call, operand, inside),
        false => try_with_care(call, operand, None, is_unseen, inside),
    }
}

pub(crate) fn leave_to_kernel(call: &Call, rewritten: bool) -> Outcome {
    if rewritten { Outcome::Native(kernel::run(call)) } else { Outcome::Pass }
}

/// Serves a call whose first argument is a descriptor of which one of `facts` holds.
#[inline]
pub(crate) fn on_descriptor(
    call: &Call,
    facts: u64,
    serve: impl FnOnce(Descriptor) -> Result<usize>,
) -> Outcome {
    match descriptors::get(call.args[0] as i32) {
        Some(descriptor) if descriptor.is(facts) => Outcome::Served(serve(descriptor)),
        _ => Outcome::Pass,
    }
}

/// As [`on_descriptor`], for calls that would go wrong on the real directory at the mount's path.
pub(crate) fn on_checked_descriptor(
    call: &Call,
    facts: u64,
    serve: impl FnOnce(Descriptor) -> Result<usize>,
) -> Outcome {
    let descriptor =
        mount_point::checked_descriptor(call.args[0] as i32).filter(|found| found.is(facts));
    descriptor.map_or(Outcome::Pass, |descriptor| Outcome::Served(serve(descriptor)))
}
