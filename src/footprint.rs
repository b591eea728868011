//! All that an instance puts on one machine: claiming it, and removing it.
//!
//! The keeper holds a lock on the instance folder, and enters each path in the [`Record`] before
//! it creates it. So a folder whose lock is free belongs to a dead instance, and its record tells
//! what is left to remove.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::process::clear_stale_mount;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::plan::{self, Layout, Plan};
use crate::{network, output, shim, storage};

const RECORD_FILE: &str = "instance.json";
const RECORD_VERSION: u32 = 1;
const WRITE_BITS: u32 = 0o222;
/// A lock may be held for an instant by a command that only looks.
const LOCK_TRIES: u32 = 5;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// What every command needs to know about an instance on this machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) plan: Plan,
    pub(crate) nodes: Vec<LocalNode>,
    /// Folders that are removed with all that is in them.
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

    /// Removes all but the instance folder itself, which holds the lock and this record.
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
        let removed: Vec<_> = self.private.iter().map(|folder| remove_tree(folder)).collect();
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
}

impl Footprint {
    /// Takes the instance's name, and removes what a dead instance of that name has left.
    pub(crate) fn claim(plan: &Plan) -> Result<Footprint> {
        let (name, folder) = (&plan.name, &plan.folder);
        for _ in 0..LOCK_TRIES {
            make_private_folder(folder)?;
            match lock(folder) {
                Some(lock) if Record::read(folder)?.is_some() => remove(folder, lock)?,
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
                    return Ok(Footprint { record, lock, other_locks: Vec::new() });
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
            let is_dead = !storage::is_remote(folder) && !is_kept(folder);
            ensure!(
                is_dead,
                "{} may be in use; remove it, or choose another --name",
                folder.display()
            );
            remove_tree(folder)?;
        }
        self.record.private.extend(folders.iter().map(|folder| folder.to_path_buf()));
        self.record.write()?;
        for folder in folders {
            make_private_folder(folder)?;
            self.other_locks.extend(lock(folder));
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

    /// Removes everything. The daemons must have ended.
    pub(crate) fn remove(self) -> Result<()> {
        drop(self.other_locks);
        let removed = self.record.remove_paths();
        remove_tree(&self.record.plan.folder)?;
        drop(self.lock);
        removed
    }
}

/// Removes what the instance in `folder` has left, if it is dead. Returns whether it is.
pub(crate) fn remove_if_dead(folder: &Path) -> Result<bool> {
    match lock(folder) {
        Some(lock) => remove(folder, lock).map(|()| true),
        None => Ok(!folder.exists()),
    }
}

fn remove(folder: &Path, _lock: File) -> Result<()> {
    let removed = Record::read(folder)?.map_or(Ok(()), |record| record.remove_paths());
    remove_tree(folder).and(removed)
}

/// The records of this user's instances on this machine, dead ones too.
pub(crate) fn records() -> Vec<Record> {
    let prefix = plan::label_prefix();
    let entries = fs::read_dir(storage::runtime_folder()).into_iter().flatten().flatten();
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

/// Whether a keeper holds the instance in `folder`.
pub(crate) fn is_kept(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| folder.try_lock_shared().is_err())
}

fn lock(folder: &Path) -> Option<File> {
    let file = File::open(folder).ok()?;
    file.try_lock().ok()?;
    // Its last holder may have removed the folder between the open and the lock.
    (file.metadata().ok()?.ino() == folder.metadata().ok()?.ino()).then_some(file)
}

fn is_mine(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|facts| facts.is_dir() && facts.uid() == geteuid().as_raw())
}

fn is_fuse_mount_point(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|facts| facts.dev()).ok();
    let is_fuse = nix::sys::statfs::statfs(path)
        .is_ok_and(|facts| facts.filesystem_type() == nix::sys::statfs::FUSE_SUPER_MAGIC);
    is_fuse && device(path) != path.parent().and_then(device)
}

fn make_private_folder(folder: &Path) -> Result<()> {
    let shown = folder.display();
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            return Err(error).with_context(|| format!("cannot create {shown}"));
        }
        _ => ensure!(is_mine(folder), "{shown} is someone else's; choose another --name"),
    }
    Ok(fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?)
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
