//! Finding this user's shares on this machine, with no process and no record to ask.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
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

    /// What Mayfly has put in these places, of any user.
    fn entries(&self) -> Vec<(PathBuf, Metadata)> {
        let kept_by_hooks = kept_folder();
        let places = self.scratches.iter().chain([&self.runtime, &kept_by_hooks]);
        let entries = places.flat_map(|place| list(place)).filter(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // A mount point may hang whoever looks at it.
            name.starts_with("mayfly-") && !name.contains("+mount")
        });
        entries.filter_map(|path| Some((path.clone(), path.symlink_metadata().ok()?))).collect()
    }

    /// The users and groups that own something in these places.
    pub(crate) fn owners(&self) -> Vec<(u32, u32)> {
        let facts = self.entries().into_iter().filter_map(|(path, facts)| {
            if is_of_hooks(&path, &facts) {
                user_folder(&path).metadata().ok()
            } else {
                Some(facts)
            }
        });
        facts.map(|facts| (facts.uid(), facts.gid())).collect()
    }

    /// The folders that may be shares of this user's. No other user's link is followed.
    fn candidates(&self) -> BTreeSet<PathBuf> {
        let mut found = BTreeSet::new();
        for (path, facts) in self.entries() {
            let target = fs::read_link(&path).unwrap_or_else(|_| path.clone());
            if is_of_hooks(&path, &facts) {
                found.extend(list(&user_folder(&target)));
            } else if facts.uid() == nix::unistd::geteuid().as_raw() {
                found.insert(target);
            }
        }
        found
    }

    /// This user's shares, those in use too. `more` are scratches that records name.
    pub(crate) fn shares(&self, more: impl IntoIterator<Item = PathBuf>) -> Vec<Share> {
        let mut folders = self.candidates();
        folders.extend(more);
        folders.iter().filter_map(|folder| Share::open(folder)).collect()
    }
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether this is one of root's folders in scratch, or root's link to one.
fn is_of_hooks(path: &Path, facts: &Metadata) -> bool {
    let name = path.file_name().unwrap_or_default();
    facts.uid() == 0 && name.to_string_lossy().starts_with(SCRATCH_PREFIX)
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
