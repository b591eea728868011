//! Puts back the sockets and shared memory of an instance whose directory has been cleared.
//!
//! systemd empties a user's `/dev/shm` when they log out of a node. What is in use lives on without
//! a name, and Linux cannot link it again. So the keeper holds a descriptor on each such file, and
//! gives the old name to a symbolic link to that, by way of `/proc`.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::host::dirs;
use crate::host::dirs::is_at;

/// By path. A directory needs no descriptor: it is made anew.
#[derive(Default)]
pub(super) struct HeldFiles(BTreeMap<PathBuf, Option<File>>);

impl HeldFiles {
    /// Takes hold of what is in `dir` now, but for names with an extension: the record, the shim
    /// and temporary files.
    pub(super) fn hold(&mut self, dir: &Path) {
        for entry in dirs::entries(dir) {
            let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
            let is_held = |file: &Option<File>| file.as_ref().is_none_or(|it| is_at(it, &path));
            if path.extension().is_some() || self.0.get(&path).is_some_and(is_held) {
                continue;
            }
            if kind.is_dir() {
                self.0.insert(path, None);
            } else if let Ok(file) =
                File::options().read(true).custom_flags(nix::libc::O_PATH).open(&path)
            {
                self.0.insert(path, Some(file));
            }
        }
    }

    /// Gives its name back to all that has lost it, parents first.
    pub(super) fn restore(&self) {
        let process = std::process::id();
        for (path, file) in &self.0 {
            // Either fails where the name is still there.
            let _ = match file {
                None => DirBuilder::new().mode(0o700).create(path),
                Some(file) => symlink(format!("/proc/{process}/fd/{}", file.as_raw_fd()), path),
            };
        }
    }
}
