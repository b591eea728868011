//! A scratch's directories on further devices. They belong to it, and stay or go with it.
//!
//! Each has a link to all the others. The scratch is renamed when it is kept, so a link to that tells
//! only the directory that holds it. If its drive is lost, the one that has the records stands in.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_daemon::control::unsaved_mark;
use mayfly_daemon::process::{
    first_device, further_devices, has_records, home_of, is_served, link_back, link_devices,
};

use crate::host::dirs::{self, is_own, make_private_dir, remove_tree};
use crate::host::random;
use crate::host::storage::is_remote;
use crate::instance::names;

fn prefix() -> String {
    names::label_prefix() + "device+"
}

/// Makes a directory for `scratch` in each of `parents`, and returns those.
pub(crate) fn attach(scratch: &Path, parents: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let name = format!("{}{:016x}", prefix(), u64::from_le_bytes(random::bytes()?));
    let dirs: Vec<_> = parents.iter().map(|parent| parent.join(&name)).collect();
    link_devices(scratch, &dirs)?;
    for (dir, parent) in dirs.iter().zip(parents) {
        let made = make_private_dir(dir).and_then(|()| Ok(link_back(dir, scratch)?));
        made.with_context(|| format!("cannot use {} as scratch", parent.display()))?;
    }
    Ok(dirs)
}

pub(crate) fn is_device(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix())) && is_own(dir)
}

/// The scratch and its directories on further devices.
pub(crate) fn all_of(scratch: &Path) -> Vec<PathBuf> {
    let further =
        further_devices(scratch).into_iter().filter(|dir| is_device(dir) && dir != scratch);
    [scratch.to_owned()].into_iter().chain(further).collect()
}

/// Whether this is a directory on a further device that goes with another, and is no scratch itself.
pub(crate) fn is_dependent(dir: &Path) -> bool {
    is_device(dir) && !(home_of(dir) == dir && has_records(dir) && owner(dir).is_none())
}

fn parent_of_scratch(dir: &Path) -> Option<PathBuf> {
    Some(first_device(dir)?.parent()?.into())
}

/// The scratch that a directory on a further device belongs to.
pub(crate) fn owner(dir: &Path) -> Option<PathBuf> {
    let parent = parent_of_scratch(dir)?;
    let find = || {
        let ours = dirs::entries(&parent)
            .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"mayfly-"));
        // A mount point may hang whoever looks at it.
        let ours = ours.filter(|it| !it.file_name().to_string_lossy().contains("+mount"));
        ours.map(|it| it.path())
            .filter(|it| is_own(it) && !is_device(it))
            .find(|it| further_devices(it).iter().any(|it| it == dir))
    };
    // A listing can miss a scratch that is being renamed.
    find().or_else(find)
}

/// Removes a directory on a further device if its scratch has gone, as with a disk that was wiped.
pub(crate) fn remove_if_orphan(dir: &Path) -> Result<()> {
    let is_orphan = parent_of_scratch(dir).is_some_and(|parent| match fs::read_dir(parent) {
        Ok(_) => owner(dir).is_none(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    });
    let has_results = has_records(&home_of(dir)) && unsaved_mark(dir).is_some();
    let is_needed = has_results || dirs::is_locked(dir) || is_served(dir) || is_remote(dir);
    if is_orphan && !is_needed { remove_tree(dir) } else { Ok(()) }
}
