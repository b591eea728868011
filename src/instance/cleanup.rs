//! Removes what an instance has left on this machine, but for unsaved results, which are kept.
//!
//! An instance is dead when the lock on its directory is free and no daemon runs on its scratch.

use std::fs;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mayfly_daemon::control::Note;
use mayfly_daemon::process::clear_stale_mount;

use super::kept::{Search, Share, devices, links, share};
use super::record;
use super::record::Record;
use crate::host::dirs;
use crate::host::dirs::{is_locked, lock, remove_tree};
use crate::ui::output;

/// Removes what the instance in `dir` has left, if it is dead. Returns whether it is.
pub(crate) fn remove_if_dead(dir: &Path) -> Result<bool> {
    match lock(dir) {
        Some(lock) => remove(dir, lock),
        None => Ok(!dir.exists()),
    }
}

/// Returns false, and removes nothing, while daemons outlive their keeper.
pub(super) fn remove(dir: &Path, _lock: File) -> Result<bool> {
    let record = Record::read(dir)?;
    if record.as_ref().is_some_and(Record::is_served) {
        return Ok(false);
    }
    let removed = record.map_or(Ok(()), |record| remove_paths(&record));
    remove_tree(dir).and(removed).map(|()| true)
}

/// Removes what this user's dead instances have left, and the kept results that have expired.
pub(crate) fn sweep(search: &Search) {
    let dead = record::records(&search.runtime).into_iter().filter(|it| !is_locked(&it.spec.dir));
    let removed: Vec<_> = dead.map(|it| remove_if_dead(&it.spec.dir).map(drop)).collect();
    let idle = search.shares([]).into_iter().filter(|share| !share.in_use);
    let settled = idle.map(|share| share::settle(&share.dir, None));
    let further = search.candidates().into_iter().filter(|dir| devices::is_device(dir));
    let orphans = further.map(|dir| devices::remove_if_orphan(&dir));
    for error in removed.into_iter().chain(settled).chain(orphans).filter_map(Result::err) {
        output::say_error(&error);
    }
    links::prune();
}

/// This user's shares on this machine, those in use too.
pub(crate) fn shares(search: &Search) -> Vec<Share> {
    let nodes = record::records(&search.runtime).into_iter().flat_map(|record| record.nodes);
    search.shares(nodes.flat_map(|node| [node.home(), node.scratch]))
}

/// Removes all but kept results and the instance directory itself, which holds the lock and the
/// record.
pub(super) fn remove_paths(record: &Record) -> Result<()> {
    for node in &record.nodes {
        // Without this, a dead instance's leftovers could cost a live one its mount point.
        if File::open(&node.mount).is_err() {
            clear_stale_mount(&node.mount);
        }
    }
    if let Some(mode) = record.mount_mode.filter(|_| dirs::is_own(&record.spec.mount)) {
        let _ = fs::set_permissions(&record.spec.mount, fs::Permissions::from_mode(mode));
    }
    let error = record.nodes.iter().find_map(|node| Note::Unsaved.read(&node.dir));
    let settle = |dir: &PathBuf| share::settle(dir, error.clone());
    let further = record.nodes.iter().flat_map(|node| &node.further);
    let removed: Vec<_> = record.private.iter().chain(further).map(settle).collect();
    for dir in record.created.iter().rev() {
        if File::open(dir).is_ok_and(|dir| dir.try_lock().is_ok()) {
            let _ = fs::remove_dir(dir);
        }
    }
    removed.into_iter().collect()
}
