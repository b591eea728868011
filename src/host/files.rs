//! The files that the command writes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

use super::{network, storage};

/// Takes the absolute path of a file to be written at the end, unless that is bound to fail.
pub(crate) fn place(path: &Path, mount: &Path) -> Result<PathBuf> {
    let (real, shown) = (storage::resolve(path), path.display());
    ensure!(!real.starts_with(mount), "{shown} would go with the mount; choose a place outside it");
    ensure!(!real.is_dir(), "{shown} is a folder; name a file");
    let nearest = storage::nearest_existing(&real);
    ensure!(
        storage::is_writable_dir(nearest)
            || nearest == real && access(nearest, AccessFlags::W_OK).is_ok(),
        "cannot write {shown}: {} is no place that you can write to",
        nearest.display()
    );
    Ok(path.to_owned())
}

/// Writes a file that the user has named, and the directories above it. It may be a device or a
/// pipe.
pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, text))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file so that no reader finds a part of it, even if other machines write it too.
pub(crate) fn replace(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let temporary = path.with_extension(format!("{}.draft", network::host_name()));
    let written = fs::write(&temporary, bytes).and_then(|()| fs::rename(&temporary, path));
    written
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .with_context(|| format!("cannot write {}", path.display()))
}
