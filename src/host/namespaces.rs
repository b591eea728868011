//! Finds out whether the shim may put a program into a mount namespace of its own.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use super::process;

/// Whether a user namespace can be made, and mounted in. The shim cannot try for itself: where a
/// security module allows only the first step, it would leave the program without its user id.
pub(crate) fn are_usable() -> bool {
    let maps = [
        ("/proc/self/setgroups", "deny".to_owned()),
        ("/proc/self/uid_map", format!("{0} {0} 1", geteuid())),
        ("/proc/self/gid_map", format!("{0} {0} 1", getegid())),
    ];
    let enter = move || {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        maps.iter().try_for_each(|(path, text)| fs::write(path, text))?;
        let none = None::<&str>;
        Ok(mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?)
    };
    let mut trial = process::myself("--version");
    // SAFETY: `enter` only makes system calls; paths this short need no heap.
    unsafe { trial.pre_exec(enter) };
    trial.stdin(Stdio::null()).stdout(Stdio::null()).status().is_ok_and(|status| status.success())
}
