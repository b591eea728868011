//! Finding this user's shares on this machine, with no process and no record to ask.

use std::collections::BTreeSet;
use std::fs;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::share::Share;
use crate::host::{dirs, storage};
use crate::slurm::job_dirs::{SCRATCH_PREFIX, kept_dir, user_dir};

/// Where to look.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Search {
    /// Holds instance directories, and a symbolic link to each share that has been set aside.
    pub(crate) runtime: PathBuf,
    scratches: Vec<PathBuf>,
}

impl Search {
    /// The usual places, and those that the user has named.
    pub(crate) fn new<'a>(scratch: impl IntoIterator<Item = &'a Path>) -> Search {
        let named = scratch.into_iter().filter_map(|scratch| scratch.canonicalize().ok());
        let scratches = named.chain(storage::temporary_dirs()).collect();
        Search { runtime: storage::runtime_dir(), scratches }
    }

    /// What Mayfly has put in these places, of any user.
    fn entries(&self) -> Vec<(PathBuf, Metadata)> {
        let kept_by_hooks = kept_dir();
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
        let metadata = self.entries().into_iter().filter_map(|(path, metadata)| {
            if is_of_hooks(&path, &metadata) {
                user_dir(&path).metadata().ok()
            } else {
                Some(metadata)
            }
        });
        metadata.map(|metadata| (metadata.uid(), metadata.gid())).collect()
    }

    /// The directories that may be shares of this user's. No other user's link is followed.
    pub(crate) fn candidates(&self) -> BTreeSet<PathBuf> {
        let mut found = BTreeSet::new();
        for (path, metadata) in self.entries() {
            let target = fs::read_link(&path).unwrap_or_else(|_| path.clone());
            if is_of_hooks(&path, &metadata) {
                found.extend(list(&user_dir(&target)));
            } else if metadata.uid() == nix::unistd::geteuid().as_raw() {
                found.insert(target);
            }
        }
        found
    }

    /// This user's shares, those in use too. `more` are scratches that records name.
    pub(crate) fn shares(&self, more: impl IntoIterator<Item = PathBuf>) -> Vec<Share> {
        let mut dirs = self.candidates();
        dirs.extend(more);
        dirs.iter().filter_map(|dir| Share::open(dir)).collect()
    }
}

fn list(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dirs::entries(dir).map(|entry| entry.path())
}

/// Whether this is one of root's directories in scratch, or root's link to one.
fn is_of_hooks(path: &Path, metadata: &Metadata) -> bool {
    let name = path.file_name().unwrap_or_default();
    metadata.uid() == 0 && name.to_string_lossy().starts_with(SCRATCH_PREFIX)
}
