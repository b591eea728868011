//! `close`, and the other calls that end a descriptor.
//!
//! One that was neither written nor locked ends with no message.

use mayfly_patcher::Call;

use super::locks;
use crate::files::descriptors::{self, Descriptor, fact};
use crate::files::{unclosed, writing};
use crate::paths::route::Outcome;
use crate::process::fork::{self, PROCESS};
use crate::sys::kernel::{self, Result};

/// The descriptor, if the daemon may have to hear of its end.
#[inline]
fn with_duties(fd: i32) -> Option<Descriptor> {
    if fork::is_vfork_child() {
        None
    } else if PROCESS.locked_files.may_hold_any() {
        descriptors::get(fd)
    } else {
        descriptors::get_if_used(fd)
            .filter(|file| file.is(fact::DIRTY | fact::EXPOSED | fact::LOCKS))
    }
}

/// Commits, and then lets go of the locks that guard what was written.
#[inline(never)]
fn finish(file: Descriptor) -> Result<usize> {
    let committed =
        if file.is(fact::DIRTY | fact::EXPOSED) { writing::commit(file) } else { Ok(0) };
    locks::before_close(file);
    committed
}

#[inline(always)]
pub(crate) fn close(call: &Call) -> Outcome {
    let fd = call.args[0] as i32;
    if descriptors::forget_if_foreign(fd) { Outcome::Pass } else { close_with_care(call, fd) }
}

#[inline(never)]
fn close_with_care(call: &Call, fd: i32) -> Outcome {
    let finished = with_duties(fd).map(|file| (file, finish(file)));
    unclosed::clear(fd);
    descriptors::forget(fd);
    match finished {
        Some((file, result)) => {
            let closed = kernel::run(call);
            locks::after_close(file);
            Outcome::Served(closed.and(result))
        }
        None => Outcome::Pass,
    }
}

/// Call when a ring is about to close a descriptor.
pub(super) fn before_unseen_close(fd: i32) {
    // The descriptor must still be closed, and an error sticks to its file.
    let _ = with_duties(fd).map(finish);
    unclosed::clear(fd);
    descriptors::forget(fd);
}

pub(crate) fn close_range(call: &Call) -> Outcome {
    let [first, last, flags, ..] = call.args.map(|argument| argument as u32);
    if flags & !libc::CLOSE_RANGE_UNSHARE == 0 && !fork::is_vfork_child() {
        for fd in descriptors::used_among(first, last) {
            // The call reports no errors of single descriptors.
            let _ = with_duties(fd).map(finish);
            unclosed::clear(fd);
            descriptors::forget(fd);
        }
    }
    Outcome::Pass
}

/// `dup2` and `dup3`. They are made here, so that the old file's row cannot outlast them.
pub(crate) fn replace(call: &Call) -> Outcome {
    let (from, to) = (call.args[0] as i32, call.args[1] as i32);
    if from == to || fork::is_vfork_child() {
        return Outcome::Pass;
    }
    if let Some(old) = with_duties(to)
        && kernel::status_flags(from).is_ok()
    {
        // As in the kernel, an error of the replaced descriptor is lost.
        let _ = finish(old);
    }
    let result = kernel::run(call);
    if result.is_ok() {
        unclosed::duplicate(from, to);
        descriptors::forget(to);
        descriptors::get_if_used(from).map(|file| file.duplicate(to).remember());
    }
    Outcome::Native(result)
}
