//! The shim that this binary carries, and the variables that put a process inside an instance.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mayfly_protocol::layout::{IN_PLACE_VARIABLE, MOUNT_VARIABLE, NODE_DIR_VARIABLE, is_shim};

use super::{network, storage};

/// The shim, as `build.rs` has built it. It is empty where there is none.
pub(crate) const LIBRARY: &[u8] = include_bytes!(env!("MAYFLY_SHIM"));
pub(crate) const PRELOAD_VARIABLE: &str = "LD_PRELOAD";

/// The directory of the node that this process is attached to.
pub(crate) fn surrounding_node() -> Option<PathBuf> {
    env::var_os(NODE_DIR_VARIABLE).filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// This process's `LD_PRELOAD`, with `shim` in place of any other instance's.
pub(crate) fn preload_with(shim: Option<&Path>) -> OsString {
    let current = env::var_os(PRELOAD_VARIABLE).unwrap_or_default();
    let others = current.as_bytes().split(|byte| b": ".contains(byte));
    // The shim goes last, because sanitizers insist on being first.
    let libraries: Vec<_> = others
        .filter(|library| !library.is_empty() && !is_shim(library))
        .chain(shim.map(|shim| shim.as_os_str().as_bytes()))
        .collect();
    OsString::from_vec(libraries.join(&b':'))
}

/// Keeps a process of Mayfly's own out of the surrounding instance.
pub(crate) fn detach(command: &mut Command) -> &mut Command {
    command.env(PRELOAD_VARIABLE, preload_with(None));
    // The shim would put back a variable that is missing.
    command.env_remove(MOUNT_VARIABLE).env_remove(IN_PLACE_VARIABLE).env(NODE_DIR_VARIABLE, "")
}

/// Starts this command anew if it sees folders in place, so that it sees the real ones.
pub(crate) fn leave_views() -> Result<()> {
    if env::var_os(IN_PLACE_VARIABLE).is_none_or(|views| views.is_empty()) {
        return Ok(());
    }
    let mut again = Command::new("/proc/self/exe");
    again.arg0("mayfly").args(env::args_os().skip(1)).env(IN_PLACE_VARIABLE, "");
    Err(again.exec()).context("cannot start again outside the folders that are served in place")
}

/// Writes the shim to `path`, for programs to load.
pub(crate) fn install(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(storage::allows_exec(path), "{shown} is on a noexec mount; choose another --scratch");
    // Machines that share the directory each write it, and a program must never load half of it.
    let temporary = path.with_extension(network::host_name());
    let _ = fs::remove_file(&temporary);
    let file = File::options().write(true).create_new(true).mode(0o500).open(&temporary);
    file.and_then(|mut file| file.write_all(LIBRARY))
        .and_then(|()| fs::rename(&temporary, path))
        .with_context(|| format!("cannot write {shown}"))
}
