//! Folders of this user's own: making, locking and removing them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// A lock may be held for an instant by a command that only looks.
pub(crate) const LOCK_TRIES: u32 = 5;
pub(crate) const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// Whether a keeper holds `folder`.
pub(crate) fn is_locked(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| folder.try_lock_shared().is_err())
}

pub(crate) fn lock(folder: &Path) -> Option<File> {
    let file = File::open(folder).ok()?;
    file.try_lock().ok()?;
    // Its last holder may have removed the folder between the open and the lock.
    is_at(&file, folder).then_some(file)
}

/// Like [`lock`], but outlasts a command that only looks.
pub(crate) fn lock_soon(folder: &Path) -> Option<File> {
    (0..LOCK_TRIES).find_map(|turn| {
        std::thread::sleep(LOCK_PAUSE * turn.min(1));
        lock(folder)
    })
}

/// Whether `path` still leads to `file`.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    let both = file.metadata().ok().zip(path.metadata().ok());
    both.is_some_and(|(one, other)| (one.dev(), one.ino()) == (other.dev(), other.ino()))
}

pub(crate) fn is_mine(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|facts| facts.is_dir() && facts.uid() == geteuid().as_raw())
}

pub(crate) fn make_private_folder(folder: &Path) -> Result<()> {
    let shown = folder.display();
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            return Err(error).with_context(|| format!("cannot create {shown}"));
        }
        _ => ensure!(is_mine(folder), "{shown} is someone else's; choose another --name"),
    }
    Ok(fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?)
}

/// Removes a tree of this user's, even if it has folders that deny their owner.
pub(crate) fn remove_tree(folder: &Path) -> Result<()> {
    fn open_up(folder: &Path) -> io::Result<()> {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
        let entries = fs::read_dir(folder)?.flatten();
        entries.filter(|entry| is_mine(&entry.path())).try_for_each(|entry| open_up(&entry.path()))
    }
    if is_mine(folder) && fs::remove_dir_all(folder).is_err() && is_mine(folder) {
        open_up(folder)
            .and_then(|()| fs::remove_dir_all(folder))
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}
