//! All that an instance puts on one machine, which its keeper claims and provisions.
//!
//! The keeper holds a lock on the instance directory for as long as it lives.

use std::fs;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Note, unsaved_mark};
use mayfly_daemon::process::further_devices;

use super::cleanup;
use super::held_files::HeldFiles;
use super::kept::{Description, Share, devices, share};
use super::record::{LocalNode, RECORD_FILE, Record};
use super::role::Role;
use super::spec::Spec;
use crate::host::dirs::{
    LOCK_PAUSE, LOCK_TRIES, is_at, is_locked, is_own, lock, lock_soon, make_private_dir,
    remove_tree,
};
use crate::host::{shim, storage};

const WRITE_BITS: u32 = 0o222;

/// A machine's share of an instance. It stays claimed for as long as this lives.
pub(crate) struct Resources {
    pub(crate) record: Record,
    lock: File,
    other_locks: Vec<File>,
    held_files: HeldFiles,
    was_cleared: bool,
}

impl Resources {
    /// Takes the instance's name, and removes what a dead instance of that name has left.
    pub(crate) fn claim(spec: &Spec) -> Result<Resources> {
        let (name, dir) = (&spec.name, &spec.dir);
        for _ in 0..LOCK_TRIES {
            make_private_dir(dir)?;
            match lock(dir) {
                Some(lock) if Record::read(dir)?.is_some() => drop(cleanup::remove(dir, lock)?),
                Some(lock) => {
                    let record = Record::new(spec.clone());
                    let (other_locks, held_files, was_cleared) = Default::default();
                    return Ok(Resources { record, lock, other_locks, held_files, was_cleared });
                }
                None => std::thread::sleep(LOCK_PAUSE),
            }
        }
        bail!(
            "the name {name} is in use; choose another --name, or run `mayfly down --name {name}`"
        )
    }

    /// Creates the directories and the shim for these daemons.
    pub(crate) fn provision(&mut self, ranks: &[u16], with_fuse: bool) -> Result<()> {
        let spec = self.record.spec.clone();
        for (index, &rank) in ranks.iter().enumerate() {
            let mount =
                if with_fuse && index > 0 { spec.extra_mount(rank) } else { spec.mount.clone() };
            let (dir, scratch) = (spec.node_dir(rank), spec.node_scratch(rank));
            self.record.nodes.push(LocalNode { rank, dir, scratch, further: Vec::new(), mount });
        }
        let nodes = self.record.nodes.clone();
        if !nodes.is_empty() {
            self.take_mount(&spec.mount)?;
        }
        if !with_fuse && !nodes.is_empty() {
            self.seal_mount()?;
        }
        let scratches: Vec<_> = nodes.iter().map(|node| node.scratch.as_path()).collect();
        self.take_scratches(&scratches)
            .with_context(|| format!("cannot use {} as scratch", spec.scratch.display()))?;
        for parent in spec.further_scratch.iter().filter(|_| !nodes.is_empty()) {
            self.create_missing(parent)
                .with_context(|| format!("cannot use {} as scratch", parent.display()))?;
        }
        for node in &mut self.record.nodes {
            node.further = devices::attach(&node.scratch, &spec.further_scratch)?;
            self.other_locks.extend(node.further.iter().filter_map(|dir| lock_soon(dir)));
            if spec.transfers.has_copy_out() {
                let description = Description::of(&spec, node.rank);
                description.write(&node.scratch)?;
                // A device that is full or failing is no reason not to start.
                node.further.iter().for_each(|dir| _ = description.write(dir));
            }
        }

        let extra = nodes.iter().map(|node| &node.mount).filter(|mount| **mount != spec.mount);
        let shim_dir = spec.shim.as_deref().and_then(Path::parent).filter(|it| *it != spec.dir);
        self.record.created.extend(extra.clone().cloned());
        self.record.private.extend(shim_dir.map(Path::to_owned));
        if let Some(parent) = shim_dir.and_then(Path::parent) {
            self.create_missing(parent)?;
        }
        self.record.write()?;
        let dirs = nodes.iter().map(|node| &node.dir).chain(extra).map(PathBuf::as_path);
        dirs.chain(shim_dir).try_for_each(make_private_dir)?;
        spec.shim.as_deref().map_or(Ok(()), shim::install)
    }

    /// Makes the mount point read-only, so that a program which cannot load the shim fails
    /// instead of leaving files there. Root is not stopped; the daemons report what it leaves.
    pub(crate) fn seal_mount(&mut self) -> Result<()> {
        let mount = self.record.spec.mount.clone();
        // Another machine that shares the directory may have sealed it already.
        let mode = self.record.spec.shared_mount.mode.unwrap_or(mount.metadata()?.mode() & 0o7777);
        if mode & WRITE_BITS != 0 && is_own(&mount) && !storage::is_fuse_mount_point(&mount) {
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
            let lock = share::take(&scratch);
            let Some((mut share, lock)) = Share::open(&scratch).zip(lock) else {
                bail!("{} is in use, or has just been removed", scratch.display());
            };
            share.description()?;
            share.record_end(None);
            self.other_locks.push(lock);
            let (dir, mount) = (self.record.spec.node_dir(rank), PathBuf::new());
            make_private_dir(&dir)?;
            self.record.private.push(scratch.clone());
            let further = further_devices(&scratch);
            self.record.nodes.push(LocalNode { rank, dir, scratch, further, mount });
        }
        self.record.write()
    }

    /// Puts the instance directory back if something has cleared it. Call it every second or so.
    pub(crate) fn restore_if_cleared(&mut self) -> Result<()> {
        let Record { spec, nodes, .. } = &self.record;
        if !is_at(&self.lock, &spec.dir) {
            fs::create_dir_all(spec.dir.parent().unwrap_or(&spec.dir))?;
            make_private_dir(&spec.dir)?;
            self.lock = lock_soon(&spec.dir).context("another instance has taken the name")?;
        }
        let has_record = spec.dir.join(RECORD_FILE).exists();
        self.was_cleared |= !has_record;
        if self.was_cleared {
            self.held_files.restore();
            if let Some(shim) = spec.shim.as_deref().filter(|shim| !shim.exists()) {
                shim.parent().map(make_private_dir).transpose()?;
                shim::install(shim)?;
            }
            for node in nodes.iter().filter(|node| Note::Ready.read(&node.dir).is_none()) {
                unsaved_mark(&node.home())
                    .map(|id| Note::Ready.write(&node.dir, &id))
                    .transpose()?;
            }
        }
        if !has_record {
            tracing::warn!("{} has been cleared, and is put back", spec.dir.display());
            self.record.write()?;
        }
        self.held_files.hold(&spec.dir);
        nodes.iter().for_each(|node| self.held_files.hold(&node.dir));
        Ok(())
    }

    /// Makes sure that `mount` is an empty directory that no other instance uses.
    fn take_mount(&mut self, mount: &Path) -> Result<()> {
        let shown = mount.display();
        let in_use = format!("the mount {shown} is in use; choose another --mount");
        ensure!(!storage::is_fuse_mount_point(mount), in_use);
        self.record.created.extend(self.record.spec.shared_mount.missing.iter().cloned());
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
        if !storage::is_remote(mount) && matches!(self.record.spec.role, Role::Local) {
            self.other_locks.push(lock(mount).context(in_use)?);
        }
        Ok(())
    }

    fn take_scratches(&mut self, dirs: &[&Path]) -> Result<()> {
        let Some(parent) = dirs.first().and_then(|dir| dir.parent()) else {
            return Ok(());
        };
        self.create_missing(parent)?;
        // A directory that is there already is from before a reboot, which took its record away,
        // unless another machine or runtime directory has an instance of this name.
        for dir in dirs.iter().filter(|dir| is_own(dir)) {
            if !storage::is_remote(dir) {
                share::settle(dir, None)?;
            }
            ensure!(
                !dir.exists(),
                "{} may be in use; remove it, or choose another --name",
                dir.display()
            );
        }
        self.record.private.extend(dirs.iter().map(|dir| dir.to_path_buf()));
        self.record.write()?;
        for dir in dirs {
            make_private_dir(dir)?;
            self.other_locks.extend(lock_soon(dir));
        }
        Ok(())
    }

    fn create_missing(&mut self, dir: &Path) -> Result<()> {
        let missing = storage::missing_dirs(dir);
        self.record.created.extend(missing.iter().cloned());
        self.record.write()?;
        Ok(missing.into_iter().try_for_each(fs::create_dir_all)?)
    }

    /// Removes everything but kept results. The daemons must have ended.
    pub(crate) fn remove(self) -> Result<()> {
        drop(self.other_locks);
        let removed = cleanup::remove_paths(&self.record);
        // After a clearing, the directory may be another instance's.
        let dir = &self.record.spec.dir;
        if is_at(&self.lock, dir) || !is_locked(dir) {
            remove_tree(dir)?;
        }
        drop(self.lock);
        removed
    }
}
