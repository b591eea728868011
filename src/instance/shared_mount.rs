//! A mount point that several machines may see. The one that creates it or makes it read-only may
//! be lost, so all of them are told how it was found, and each puts it back.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::storage;

/// The mount point before any machine has taken it. Empty if each has one of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SharedMount {
    /// Parents first.
    pub(super) missing: Vec<PathBuf>,
    pub(super) mode: Option<u32>,
}

impl SharedMount {
    /// A default mount point is named after its instance, so it is nobody else's on any machine.
    pub(super) fn survey(mount: &Path, is_default: bool) -> SharedMount {
        let missing = storage::missing_dirs(mount);
        if storage::is_remote(mount) {
            SharedMount { missing, mode: mount.metadata().ok().map(|it| it.mode() & 0o7777) }
        } else {
            let own = missing.last().filter(|_| is_default).cloned();
            SharedMount { missing: Vec::from_iter(own), mode: None }
        }
    }
}
