//! A scratch's directories on further devices. They belong to it, and stay or go with it.
//!
//! The scratch has a link to each. Since it is renamed when it is kept, each links back only to the
//! directory that holds it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_daemon::process::{further_devices, link_devices};

use crate::host::dirs::{self, is_own, make_private_dir, remove_tree};
use crate::host::random;
use crate::instance::names;

const BACK_LINK: &str = "first";

fn prefix() -> String {
    names::label_prefix() + "device+"
}

/// Makes a directory for `scratch` in each of `parents`.
pub(crate) fn attach(scratch: &Path, parents: &[PathBuf]) -> Result<()> {
    let name = format!("{}{:016x}", prefix(), u64::from_le_bytes(random::bytes()?));
    let dirs: Vec<_> = parents.iter().map(|parent| parent.join(&name)).collect();
    link_devices(scratch, &dirs)?;
    dirs.iter().zip(parents).try_for_each(|(dir, parent)| {
        let made = make_private_dir(dir)
            .and_then(|()| Ok(symlink(scratch.parent().unwrap_or(scratch), dir.join(BACK_LINK))?));
        made.with_context(|| format!("cannot use {} as scratch", parent.display()))
    })
}

pub(crate) fn is_device(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix())) && is_own(dir)
}

/// The scratch and its directories on further devices.
pub(crate) fn all_of(scratch: &Path) -> Vec<PathBuf> {
    let further = further_devices(scratch).into_iter().filter(|dir| is_device(dir));
    [scratch.to_owned()].into_iter().chain(further).collect()
}

/// The scratch that a directory on a further device belongs to.
pub(crate) fn owner(dir: &Path) -> Option<PathBuf> {
    let parent = fs::read_link(dir.join(BACK_LINK)).ok()?;
    let find = || {
        let ours = dirs::entries(&parent)
            .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"mayfly-"));
        // A mount point may hang whoever looks at it.
        let ours = ours.filter(|it| !it.file_name().to_string_lossy().contains("+mount"));
        ours.map(|it| it.path())
            .find(|it| is_own(it) && further_devices(it).iter().any(|it| it == dir))
    };
    // A listing can miss a scratch that is being renamed.
    find().or_else(find)
}

/// Removes a directory on a further device if its scratch has gone, as with a disk that was wiped.
pub(crate) fn remove_if_orphan(dir: &Path) -> Result<()> {
    let is_orphan =
        fs::read_link(dir.join(BACK_LINK)).is_ok_and(|parent| match fs::read_dir(parent) {
            Ok(_) => owner(dir).is_none(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        });
    if is_orphan && !crate::host::storage::is_remote(dir) { remove_tree(dir) } else { Ok(()) }
}
