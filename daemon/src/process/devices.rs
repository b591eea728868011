//! A node's directories on its devices: how each leads to the others, and which is its *home*.
//!
//! The home has the records, and is where clients find all files. That is the first directory, the
//! scratch, until its drive fails or fills up. The home then moves to a later one.

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mayfly_storage::chunks::DEVICES_DIR;
use mayfly_storage::metadata::MetadataStore;

fn link_path(dir: &Path, index: usize) -> PathBuf {
    dir.join(DEVICES_DIR).join(index.to_string())
}

fn link(dir: &Path, index: usize, target: &Path) -> io::Result<()> {
    let (path, draft) = (link_path(dir, index), dir.join(DEVICES_DIR).join("new"));
    if fs::read_link(&path).is_ok_and(|known| known == target) {
        return Ok(());
    }
    _ = fs::create_dir(dir.join(DEVICES_DIR));
    _ = fs::remove_file(&draft);
    symlink(target, &draft).and_then(|()| fs::rename(draft, path))
}

/// Gives a scratch these further devices. They must all have the same last name, by which the shim
/// knows their files, and no other daemon's may.
pub fn link_devices(scratch: &Path, dirs: &[PathBuf]) -> io::Result<()> {
    (1..).zip(dirs).try_for_each(|(index, dir)| link(scratch, index, dir))
}

/// Has one of them lead to all, and to the scratch by the name that it has now.
pub fn link_back(dir: &Path, scratch: &Path) -> io::Result<()> {
    link(dir, 0, scratch).and_then(|()| link_devices(dir, &further_devices(scratch)))
}

/// Those of a scratch, by any of its directories. They need not exist any more.
pub fn further_devices(dir: &Path) -> Vec<PathBuf> {
    (1..).map_while(|index| fs::read_link(link_path(dir, index)).ok()).collect()
}

/// Where the scratch of a further device was last seen.
pub fn first_device(dir: &Path) -> Option<PathBuf> {
    fs::read_link(link_path(dir, 0)).ok()
}

/// All directories of a node in their order, by any of them.
pub(crate) fn all_devices(dir: &Path) -> Vec<PathBuf> {
    let further = further_devices(dir);
    let is_anothers = |first: &Path| match fs::read_link(link_path(first, 1)) {
        Ok(second) => further.first() != Some(&second),
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    let first = match first_device(dir) {
        // A later job may have taken the name, on a new disk.
        Some(first) if is_anothers(&first) => first.join("gone"),
        first => first.unwrap_or(dir.into()),
    };
    [first].into_iter().chain(further).collect()
}

pub fn has_records(dir: &Path) -> bool {
    MetadataStore::exists(dir)
}

/// The home of the node that has the directory `dir`, and these further devices.
pub fn home_among(dir: &Path, further: &[PathBuf]) -> PathBuf {
    further.iter().rfind(|it| has_records(it)).map_or(dir.into(), PathBuf::clone)
}

/// The home of a node, by any of its directories that can be read.
pub fn home_of(dir: &Path) -> PathBuf {
    home_among(dir, &further_devices(dir))
}
