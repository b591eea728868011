//! This program's other processes, and finding other programs.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::ui::logging;

/// Where a process's standard error goes, if that has a path. `process` is a pid, or `self`.
pub(crate) fn stderr_path(process: impl std::fmt::Display) -> Option<PathBuf> {
    let path = std::fs::read_link(format!("/proc/{process}/fd/2")).ok()?;
    (path.is_absolute() && path.to_str().is_some()).then_some(path)
}

/// Another process of this very binary, even if its file has been replaced or removed since.
pub(crate) fn myself(subcommand: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("mayfly").arg(subcommand);
    command
}

/// Looks a program up as a shell would.
pub(crate) fn find_on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
    };
    let dirs = std::env::var_os("PATH")?;
    std::env::split_paths(&dirs).map(|dir| dir.join(&name)).find(is_program)
}

/// Prepares a background process: its name in `ps`, which would be "exe", and its log.
pub(crate) fn become_background(name: &std::ffi::CStr) {
    let _ = nix::sys::prctl::set_name(name);
    logging::start();
}
