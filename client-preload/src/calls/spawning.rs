//! The calls that begin and end a process, which the shim only takes note of.

use mayfly_patcher::Call;

use super::locks;
use crate::client;
use crate::files::{pins, unclosed, writing};
use crate::paths::route::Outcome;
use crate::process::fork::{self, PROCESS};
use crate::process::umask;
use crate::sys::kernel::Result;

pub(crate) fn clone(flags: Result<u64>) -> Outcome {
    if let Ok(flags) = flags {
        fork::note_clone(flags);
    }
    Outcome::Pass
}

pub(crate) fn set_umask(call: &Call) -> Outcome {
    umask::note(call.args[0] as u32);
    Outcome::Pass
}

/// Commits what the program wrote, before exit or exec takes its memory. An error sticks to its
/// file, and fails the stage-out.
pub(super) fn commit_before_exit() {
    let _ = writing::commit_all();
    if !fork::is_vfork_child() {
        pins::commit_all_mapped();
        unclosed::note_exit();
        client::totals().flush();
    }
}

pub(crate) fn exit() -> Outcome {
    commit_before_exit();
    if !fork::is_vfork_child() && PROCESS.locked_files.may_hold_any() {
        // The daemon would notice too, but perhaps later than the parent does.
        PROCESS.locked_files.listed().for_each(locks::release_process_locks);
    }
    Outcome::Pass
}
