//! Finding this user's shares on this machine, with no process and no record to ask.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Share;
use crate::slurm::folders::{SCRATCH_PREFIX, kept_folder, user_folder};
use crate::{plan, storage};

/// Where to look.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Search {
    /// Holds instance folders, and a symbolic link to each share that has been set aside.
    pub(crate) runtime: PathBuf,
    pub(crate) scratches: Vec<PathBuf>,
}

impl Search {
    /// The usual places, and a scratch that the user has named.
    pub(crate) fn new(scratch: Option<&Path>) -> Search {
        let named = scratch.and_then(|scratch| scratch.canonicalize().ok());
        let scratches = named.into_iter().chain(storage::temporary_folders()).collect();
        Search { runtime: storage::runtime_folder(), scratches }
    }

    /// All that is in these places, with links followed, and a job's folders of the hooks entered.
    pub(crate) fn entries(&self) -> BTreeSet<PathBuf> {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let kept_by_hooks = kept_folder();
        let mut found = BTreeSet::new();
        for entry in
            self.scratches.iter().chain([&self.runtime, &kept_by_hooks]).flat_map(|it| list(it))
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            // A mount point may hang whoever looks at it.
            if !name.starts_with("mayfly-") || name.contains("+mount") {
                continue;
            }
            let path = fs::read_link(entry.path()).unwrap_or_else(|_| entry.path());
            if name.starts_with(SCRATCH_PREFIX) {
                found.extend(list(&user_folder(&path)).map(|entry| entry.path()));
            } else {
                found.insert(path);
            }
        }
        found
    }

    /// This user's shares, those in use too. `more` are scratches that records name.
    pub(crate) fn shares(&self, more: impl IntoIterator<Item = PathBuf>) -> Vec<Share> {
        let mut folders = self.entries();
        folders.extend(more);
        folders.iter().filter_map(|folder| Share::open(folder)).collect()
    }
}

pub(super) fn leave_pointer(share: &Path) {
    // A pointer is only a help: `--scratch` finds the share without it.
    if let Some(name) = share.file_name() {
        let _ = std::os::unix::fs::symlink(share, storage::runtime_folder().join(name));
    }
}

pub(crate) fn prune_pointers() {
    let prefix = plan::label_prefix() + "kept+";
    for entry in fs::read_dir(storage::runtime_folder()).into_iter().flatten().flatten() {
        let is_pointer = entry.file_name().to_string_lossy().starts_with(&prefix);
        if is_pointer && matches!(entry.path().try_exists(), Ok(false)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
