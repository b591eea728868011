//! The symbolic links in the runtime directory that lead to shares which have been set aside.

use std::fs;
use std::path::Path;

use crate::host::{dirs, storage};
use crate::instance::names;

pub(super) fn add(share: &Path) {
    // A link is only a help: `--scratch` finds the share without it.
    if let Some(name) = share.file_name() {
        let _ = std::os::unix::fs::symlink(share, storage::runtime_dir().join(name));
    }
}

pub(crate) fn prune() {
    let prefix = names::label_prefix();
    for entry in dirs::entries(storage::runtime_dir()) {
        let is_link = entry.file_name().to_string_lossy().starts_with(&prefix)
            && entry.file_type().is_ok_and(|it| it.is_symlink());
        if is_link && matches!(entry.path().try_exists(), Ok(false)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
