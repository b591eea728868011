//! All that an instance puts on one machine: claiming it, and removing it.
//!
//! The keeper holds a lock on the instance folder, and enters each path in the [`Record`] before
//! it creates it. So a folder whose lock is free, and on whose scratch no daemon runs, belongs to a
//! dead instance, and its record tells what is left to remove. Scratch that may hold unsaved results
//! is [`kept`].

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Note, unsaved_mark};
use mayfly_daemon::process::{clear_stale_mount, is_served};
use serde::{Deserialize, Serialize};

use crate::anchors::Anchors;
use crate::folders::{
    LOCK_PAUSE, LOCK_TRIES, is_at, is_locked, is_mine, lock, lock_soon, make_private_folder,
    remove_tree,
};
use crate::kept::description::Description;
use crate::kept::search::{self, Search};
use crate::kept::{self, Share};
use crate::plan::{self, Layout, Plan};
use crate::{network, output, program, shim, storage};

const RECORD_FILE: &str = "instance.json";
const RECORD_VERSION: u32 = 1;
const WRITE_BITS: u32 = 0o222;

/// What every command needs to know about an instance on this machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) plan: Plan,
    pub(crate) nodes: Vec<LocalNode>,
    /// Folders that are removed with all that is in them, unless that is unsaved results.
    private: Vec<PathBuf>,
    /// Folders that were missing, parents first. They are removed only if they are empty.
    created: Vec<PathBuf>,
    /// The mode that the mount point had before it was made read-only.
    mount_mode: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LocalNode {
    pub(crate) rank: u16,
    pub(crate) folder: PathBuf,
    pub(crate) scratch: PathBuf,
    pub(crate) mount: PathBuf,
}

impl Record {
    /// The record in an instance folder of this user's, if there is one.
    pub(crate) fn read(folder: &Path) -> Result<Option<Record>> {
        let path = folder.join(RECORD_FILE);
        if !is_mine(folder) {
            return Ok(None);
        }
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let record = serde_json::from_slice::<Record>(&text).ok();
        let record = record.filter(|record| record.version == RECORD_VERSION);
        let path = path.display();
        record.map(Some).with_context(|| format!("{path} is from another version of mayfly"))
    }

    fn write(&self) -> Result<()> {
        output::replace(&self.plan.folder.join(RECORD_FILE), serde_json::to_vec(self)?)
    }

    /// Whether any of its daemons runs on this machine.
    pub(crate) fn is_served(&self) -> bool {
        self.nodes.iter().any(|node| is_served(&node.scratch))
    }

    /// Removes all but kept results and the instance folder itself, which holds the lock and this
    /// record.
    fn remove_paths(&self) -> Result<()> {
        for node in &self.nodes {
            // Without this, a dead instance's leftovers could cost a live one its mount point.
            if File::open(&node.mount).is_err() {
                clear_stale_mount(&node.mount);
            }
        }
        if let Some(mode) = self.mount_mode.filter(|_| is_mine(&self.plan.mount)) {
            let _ = fs::set_permissions(&self.plan.mount, fs::Permissions::from_mode(mode));
        }
        let error = self.nodes.iter().find_map(|node| Note::Unsaved.read(&node.folder));
        let settle = |folder: &PathBuf| kept::settle(folder, error.clone());
        let removed: Vec<_> = self.private.iter().map(settle).collect();
        for folder in self.created.iter().rev() {
            if File::open(folder).is_ok_and(|folder| folder.try_lock().is_ok()) {
                let _ = fs::remove_dir(folder);
            }
        }
        removed.into_iter().collect()
    }
}

/// A machine's share of an instance. It stays claimed for as long as this lives.
pub(crate) struct Footprint {
    pub(crate) record: Record,
    lock: File,
    other_locks: Vec<File>,
    anchors: Anchors,
    was_cleared: bool,
}

impl Footprint {
    /// Takes the instance's name, and removes what a dead instance of that name has left.
    pub(crate) fn claim(plan: &Plan) -> Result<Footprint> {
        let (name, folder) = (&plan.name, &plan.folder);
        for _ in 0..LOCK_TRIES {
            make_private_folder(folder)?;
            match lock(folder) {
                Some(lock) if Record::read(folder)?.is_some() => drop(remove(folder, lock)?),
                Some(lock) => {
                    let (nodes, private, created, mount_mode) = Default::default();
                    let plan = plan.clone();
                    let record = Record {
                        version: RECORD_VERSION,
                        plan,
                        nodes,
                        private,
                        created,
                        mount_mode,
                    };
                    let (other_locks, anchors, was_cleared) = Default::default();
                    return Ok(Footprint { record, lock, other_locks, anchors, was_cleared });
                }
                None => std::thread::sleep(LOCK_PAUSE),
            }
        }
        bail!(
            "the name {name} is in use; choose another --name, or run `mayfly down --name {name}`"
        )
    }

    /// Creates the folders and the shim for these daemons.
    pub(crate) fn furnish(&mut self, ranks: &[u16], with_fuse: bool) -> Result<()> {
        let plan = self.record.plan.clone();
        for (index, &rank) in ranks.iter().enumerate() {
            let mount =
                if with_fuse && index > 0 { plan.further_mount(rank) } else { plan.mount.clone() };
            let (folder, scratch) = (plan.node_folder(rank), plan.node_scratch(rank));
            self.record.nodes.push(LocalNode { rank, folder, scratch, mount });
        }
        let nodes = self.record.nodes.clone();
        if !nodes.is_empty() {
            self.take_mount(&plan.mount)?;
        }
        if !with_fuse && !nodes.is_empty() {
            self.seal_mount()?;
        }
        let scratches: Vec<_> = nodes.iter().map(|node| node.scratch.as_path()).collect();
        self.take_scratches(&scratches)
            .with_context(|| format!("cannot use {} as scratch", plan.scratch.display()))?;

        let further = nodes.iter().map(|node| &node.mount).filter(|mount| **mount != plan.mount);
        let shim_folder =
            plan.shim.as_deref().and_then(Path::parent).filter(|it| *it != plan.folder);
        self.record.created.extend(further.clone().cloned());
        self.record.private.extend(shim_folder.map(Path::to_owned));
        if let Some(parent) = shim_folder.and_then(Path::parent) {
            self.create_missing(parent)?;
        }
        self.record.write()?;
        let folders = nodes.iter().map(|node| &node.folder).chain(further).map(PathBuf::as_path);
        folders.chain(shim_folder).try_for_each(make_private_folder)?;
        plan.shim.as_deref().map_or(Ok(()), write_shim)
    }

    /// Makes the mount point read-only, so that a program which cannot load the shim fails
    /// instead of leaving files there. Root is not stopped; the daemons report what it leaves.
    pub(crate) fn seal_mount(&mut self) -> Result<()> {
        let mount = self.record.plan.mount.clone();
        let mode = mount.metadata()?.mode() & 0o7777;
        // Another machine that shares the folder may have sealed it, and will restore it.
        if mode & WRITE_BITS != 0 && is_mine(&mount) && !is_fuse_mount_point(&mount) {
            self.record.mount_mode = Some(mode);
            self.record.write()?;
            // Not every file system has modes.
            let _ = fs::set_permissions(&mount, fs::Permissions::from_mode(mode & !WRITE_BITS));
        }
        Ok(())
    }

    /// For a rescue: takes these ranks' shares of kept results in place of new scratch.
    pub(crate) fn adopt(&mut self, shares: Vec<(u16, PathBuf)>) -> Result<()> {
        for (rank, scratch) in shares {
            let lock = kept::take(&scratch);
            let Some((mut share, lock)) = Share::open(&scratch).zip(lock) else {
                bail!("{} is in use, or has just been removed", scratch.display());
            };
            share.description()?;
            share.record_end(None);
            self.other_locks.push(lock);
            let (folder, mount) = (self.record.plan.node_folder(rank), PathBuf::new());
            make_private_folder(&folder)?;
            self.record.private.push(scratch.clone());
            self.record.nodes.push(LocalNode { rank, folder, scratch, mount });
        }
        self.record.write()
    }

    /// Puts the instance folder back if something has cleared it. Call it every second or so.
    pub(crate) fn tend(&mut self) -> Result<()> {
        let Record { plan, nodes, .. } = &self.record;
        if !is_at(&self.lock, &plan.folder) {
            fs::create_dir_all(plan.folder.parent().unwrap_or(&plan.folder))?;
            make_private_folder(&plan.folder)?;
            self.lock = lock_soon(&plan.folder).context("another instance has taken the name")?;
        }
        let has_record = plan.folder.join(RECORD_FILE).exists();
        self.was_cleared |= !has_record;
        if self.was_cleared {
            self.anchors.restore();
            if let Some(shim) = plan.shim.as_deref().filter(|shim| !shim.exists()) {
                shim.parent().map(make_private_folder).transpose()?;
                write_shim(shim)?;
            }
            for node in nodes.iter().filter(|node| Note::Ready.read(&node.folder).is_none()) {
                unsaved_mark(&node.scratch)
                    .map(|id| Note::Ready.write(&node.folder, &id))
                    .transpose()?;
            }
        }
        if !has_record {
            tracing::warn!("{} has been cleared, and is put back", plan.folder.display());
            self.record.write()?;
        }
        self.anchors.hold(&plan.folder);
        nodes.iter().for_each(|node| self.anchors.hold(&node.folder));
        Ok(())
    }

    /// Makes sure that `mount` is an empty folder that no other instance uses.
    fn take_mount(&mut self, mount: &Path) -> Result<()> {
        let shown = mount.display();
        let in_use = format!("the mount {shown} is in use; choose another --mount");
        ensure!(!is_fuse_mount_point(mount), in_use);
        self.create_missing(mount).with_context(|| format!("cannot create the mount {shown}"))?;
        let mut entries =
            fs::read_dir(mount).with_context(|| format!("cannot use {shown} as the mount"))?;
        if let Some(entry) = entries.next() {
            bail!(
                "the mount {shown} would hide existing files, such as {:?}; choose an empty or \
                 new folder with --mount",
                entry?.file_name()
            );
        }
        // On a shared file system, the lock would keep out this instance's other machines.
        if !storage::is_remote(mount) && matches!(self.record.plan.layout, Layout::Local) {
            self.other_locks.push(lock(mount).context(in_use)?);
        }
        Ok(())
    }

    fn take_scratches(&mut self, folders: &[&Path]) -> Result<()> {
        let Some(parent) = folders.first().and_then(|folder| folder.parent()) else {
            return Ok(());
        };
        self.create_missing(parent)?;
        // A folder that is there already is from before a reboot, which took its record away,
        // unless another machine or runtime folder has an instance of this name.
        for folder in folders.iter().filter(|folder| is_mine(folder)) {
            if !storage::is_remote(folder) {
                kept::settle(folder, None)?;
            }
            ensure!(
                !folder.exists(),
                "{} may be in use; remove it, or choose another --name",
                folder.display()
            );
        }
        self.record.private.extend(folders.iter().map(|folder| folder.to_path_buf()));
        self.record.write()?;
        for folder in folders {
            make_private_folder(folder)?;
            self.other_locks.extend(lock_soon(folder));
        }
        let Record { plan, nodes, .. } = &self.record;
        if plan.transfers.has_way_out() {
            nodes.iter().try_for_each(|it| Description::of(plan, it.rank).write(&it.scratch))?;
        }
        Ok(())
    }

    fn create_missing(&mut self, folder: &Path) -> Result<()> {
        let existing = storage::nearest_existing(folder);
        let mut missing: Vec<_> = folder.ancestors().take_while(|path| *path != existing).collect();
        missing.reverse();
        self.record.created.extend(missing.iter().map(|path| path.to_path_buf()));
        self.record.write()?;
        Ok(missing.into_iter().try_for_each(fs::create_dir_all)?)
    }

    /// Removes everything but kept results. The daemons must have ended.
    pub(crate) fn remove(self) -> Result<()> {
        drop(self.other_locks);
        let removed = self.record.remove_paths();
        // After a clearing, the folder may be another instance's.
        let folder = &self.record.plan.folder;
        if is_at(&self.lock, folder) || !is_locked(folder) {
            remove_tree(folder)?;
        }
        drop(self.lock);
        removed
    }
}

/// Removes what the instance in `folder` has left, if it is dead. Returns whether it is.
pub(crate) fn remove_if_dead(folder: &Path) -> Result<bool> {
    match lock(folder) {
        Some(lock) => remove(folder, lock),
        None => Ok(!folder.exists()),
    }
}

/// Returns false, and removes nothing, while daemons outlive their keeper.
fn remove(folder: &Path, _lock: File) -> Result<bool> {
    let record = Record::read(folder)?;
    if record.as_ref().is_some_and(Record::is_served) {
        return Ok(false);
    }
    let removed = record.map_or(Ok(()), |record| record.remove_paths());
    remove_tree(folder).and(removed).map(|()| true)
}

/// Removes what this user's dead instances have left, and the kept results that have expired.
pub(crate) fn sweep(search: &Search) {
    let dead = records(&search.runtime).into_iter().filter(|it| !is_locked(&it.plan.folder));
    let removed: Vec<_> = dead.map(|it| remove_if_dead(&it.plan.folder).map(drop)).collect();
    let idle = search.shares([]).into_iter().filter(|share| !share.in_use);
    let settled = idle.map(|share| kept::settle(&share.folder, None));
    for error in removed.into_iter().chain(settled).filter_map(Result::err) {
        program::say(format_args!("{error:#}"));
    }
    search::prune_pointers();
}

/// This user's shares on this machine, those in use too.
pub(crate) fn shares(search: &Search) -> Vec<Share> {
    let nodes = records(&search.runtime).into_iter().flat_map(|record| record.nodes);
    search.shares(nodes.map(|node| node.scratch))
}

/// The records of this user's instances on this machine, dead ones too.
pub(crate) fn records(runtime: &Path) -> Vec<Record> {
    let prefix = plan::label_prefix();
    let entries = fs::read_dir(runtime).into_iter().flatten().flatten();
    entries
        .filter(|entry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(&prefix) && !name.contains('+'))
        })
        .filter_map(|entry| Record::read(&entry.path()).ok()?)
        .collect()
}

fn is_fuse_mount_point(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|facts| facts.dev()).ok();
    let is_fuse = nix::sys::statfs::statfs(path)
        .is_ok_and(|facts| facts.filesystem_type() == nix::sys::statfs::FUSE_SUPER_MAGIC);
    is_fuse && device(path) != path.parent().and_then(device)
}

fn write_shim(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(storage::allows_exec(path), "{shown} is on a noexec mount; choose another --scratch");
    // Machines that share the folder each write it, and a program must never load half of it.
    let draft = path.with_extension(network::host_name());
    let _ = fs::remove_file(&draft);
    let file = File::options().write(true).create_new(true).mode(0o500).open(&draft);
    file.and_then(|mut file| file.write_all(shim::LIBRARY))
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {shown}"))
}
