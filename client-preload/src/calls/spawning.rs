//! The calls that begin and end a process, which the shim only takes note of.

use mayfly_patcher::Call;

use super::{locks, mapping, unclosed, write};
use crate::kernel::Result;
use crate::process::{self, PROCESS};
use crate::route::Outcome;

pub(crate) fn clone(flags: Result<u64>) -> Outcome {
    if let Ok(flags) = flags {
        process::note_clone(flags);
    }
    Outcome::Pass
}

pub(crate) fn set_umask(call: &Call) -> Outcome {
    process::note_umask(call.args[0] as u32);
    Outcome::Pass
}

/// Commits what the program wrote, before exit or exec takes its memory. An error sticks to its
/// file, and fails the stage-out.
pub(super) fn settle_accounts() {
    let _ = write::commit_all();
    if !process::is_guest() {
        mapping::commit_all();
        unclosed::note_exit();
        PROCESS.totals.flush();
    }
}

pub(crate) fn exit() -> Outcome {
    settle_accounts();
    if !process::is_guest() && PROCESS.locked_files.may_hold_any() {
        // The daemon would notice too, but perhaps later than the parent does.
        PROCESS.locked_files.listed().for_each(locks::release_process_locks);
    }
    Outcome::Pass
}
