//! Directories of this user's own: listing, making, locking and removing them.

use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::iter::Flatten;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// A lock may be held for an instant by a command that only looks.
pub(crate) const LOCK_TRIES: u32 = 5;
pub(crate) const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// What can be read of a directory. One that is missing is empty.
pub(crate) fn entries(
    dir: impl AsRef<Path>,
) -> Flatten<Flatten<std::result::IntoIter<fs::ReadDir>>> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// Whether a keeper holds `dir`.
pub(crate) fn is_locked(dir: &Path) -> bool {
    File::open(dir).is_ok_and(|dir| dir.try_lock_shared().is_err())
}

pub(crate) fn lock(dir: &Path) -> Option<File> {
    let file = File::open(dir).ok()?;
    file.try_lock().ok()?;
    // Its last holder may have removed the directory between the open and the lock.
    is_at(&file, dir).then_some(file)
}

/// Like [`lock`], but outlasts a command that only looks.
pub(crate) fn lock_soon(dir: &Path) -> Option<File> {
    (0..LOCK_TRIES).find_map(|turn| {
        std::thread::sleep(LOCK_PAUSE * turn.min(1));
        lock(dir)
    })
}

/// Whether `path` still leads to `file`.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    let both = file.metadata().ok().zip(path.metadata().ok());
    both.is_some_and(|(one, other)| (one.dev(), one.ino()) == (other.dev(), other.ino()))
}

pub(crate) fn is_own(dir: &Path) -> bool {
    dir.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw())
}

pub(crate) fn make_private_dir(dir: &Path) -> Result<()> {
    let shown = dir.display();
    match DirBuilder::new().mode(0o700).create(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            return Err(error).with_context(|| format!("cannot create {shown}"));
        }
        _ => ensure!(is_own(dir), "{shown} is someone else's; choose another --name"),
    }
    Ok(fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?)
}

/// Removes a tree of this user's, even if it has directories that deny their owner.
pub(crate) fn remove_tree(dir: &Path) -> Result<()> {
    fn open_up(dir: &Path) -> io::Result<()> {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
        let entries = fs::read_dir(dir)?.flatten();
        entries.filter(|entry| is_own(&entry.path())).try_for_each(|entry| open_up(&entry.path()))
    }
    if is_own(dir) && fs::remove_dir_all(dir).is_err() && is_own(dir) {
        open_up(dir)
            .and_then(|()| fs::remove_dir_all(dir))
            .with_context(|| format!("cannot remove {}", dir.display()))?;
    }
    Ok(())
}
