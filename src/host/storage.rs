//! What this machine's file systems are like, and which of them suit what.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};

use crate::ui::units;

/// The variable that says where instance directories go.
const RUNTIME_VARIABLE: &str = "MAYFLY_RUNTIME_DIR";
/// A container's `/dev/shm` is often 64 MiB, and shared memory that outgrows it gives `SIGBUS`.
const RUNTIME_BYTES_MIN: u64 = 512 << 20;
/// The `statfs` types of NFS, Lustre, GPFS, BeeGFS, Ceph, PanFS, Weka, CIFS, SMB2, AFS, 9P and
/// FUSE.
const REMOTE_TYPES: [u32; 12] = [
    0x6969,
    0x0bd0_0bd0,
    0x4750_4653,
    0x1983_0326,
    0x00c3_6400,
    0xaad7_aaea,
    0x1803_1977,
    0xff53_4d42,
    0xfe53_4d42,
    0x5346_414f,
    0x0102_1997,
    0x6573_5546,
];
/// The share of scratch's free space that an instance takes by default.
const DISK_PERCENT: u64 = 90;
/// The share of the machine's available memory that it takes at most, if scratch is memory.
const MEMORY_PERCENT: u64 = 50;

/// `path` if it exists, or else the closest directory above it that does.
pub(crate) fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(Path::new("/"))
}

/// What it would take to create `dir`, parents first.
pub(crate) fn missing_dirs(dir: &Path) -> Vec<PathBuf> {
    let existing = nearest_existing(dir);
    let mut missing =
        Vec::from_iter(dir.ancestors().take_while(|it| *it != existing).map(Into::into));
    missing.reverse();
    missing
}

/// Makes an absolute path canonical, though its end need not exist yet.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            _ => resolved.push(component),
        }
        if let Ok(real) = resolved.canonicalize() {
            resolved = real;
        }
    }
    resolved
}

/// Where the user's relative paths start.
pub(crate) fn working_directory() -> Result<PathBuf> {
    env::current_dir().context("cannot find the working directory")
}

pub(crate) fn is_writable_dir(path: &Path) -> bool {
    path.is_dir() && access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}

/// Whether a library that is put at `path` could be loaded.
pub(crate) fn allows_exec(path: &Path) -> bool {
    statvfs(nearest_existing(path))
        .is_ok_and(|metadata| !metadata.flags().contains(FsFlags::ST_NOEXEC))
}

pub(crate) fn is_remote(path: &Path) -> bool {
    statfs(nearest_existing(path))
        .is_ok_and(|metadata| REMOTE_TYPES.contains(&(metadata.filesystem_type().0 as u32)))
}

/// Where instance directories go: a short path, in memory if possible.
///
/// Not `XDG_RUNTIME_DIR`, which goes at logout and which compute nodes seldom have.
pub(crate) fn runtime_dir() -> PathBuf {
    let chosen = env::var_os(RUNTIME_VARIABLE).map(PathBuf::from).filter(|path| path.is_absolute());
    let is_large = |path: &Path| {
        statvfs(path)
            .is_ok_and(|metadata| metadata.blocks() * metadata.fragment_size() >= RUNTIME_BYTES_MIN)
    };
    let shared_memory =
        || Some(PathBuf::from("/dev/shm")).filter(|path| is_writable_dir(path) && is_large(path));
    resolve(&chosen.or_else(shared_memory).unwrap_or_else(|| "/tmp".into()))
}

/// The directories of this machine's own that are meant for temporary files, the best first.
pub(crate) fn temporary_dirs() -> impl Iterator<Item = PathBuf> {
    let surrounding = env::var_os(mayfly_protocol::layout::MOUNT_VARIABLE);
    let named = ["SLURM_TMPDIR", "TMPDIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    named
        .filter(move |path| !surrounding.as_ref().is_some_and(|mount| path.starts_with(mount)))
        .chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from))
        .filter(|path| path.is_absolute() && is_writable_dir(path) && !is_remote(path))
        .map(|path| resolve(&path))
}

/// Scratch for a user who has named none. Programs run from the mount only if it allows exec.
pub(crate) fn default_scratch() -> Result<PathBuf> {
    temporary_dirs()
        .min_by_key(|path| !allows_exec(path))
        .context("this machine has no writable local folder for scratch; name one with --scratch")
}

pub(crate) fn free_bytes(scratch: &Path) -> Result<u64> {
    let metadata =
        statvfs(scratch).with_context(|| format!("cannot examine {}", scratch.display()))?;
    Ok(metadata.blocks_available().saturating_mul(metadata.fragment_size()))
}

/// The bytes that an instance may put in `scratches` by default. Kept results count as free.
pub(crate) fn default_capacity(scratches: &[PathBuf], kept_bytes: &[u64]) -> Result<u64> {
    let by_disk =
        BTreeMap::from_iter(scratches.iter().zip(kept_bytes).map(|it| (device(it.0), it)));
    by_disk.into_values().map(|(scratch, kept_bytes)| capacity_of(scratch, *kept_bytes)).sum()
}

fn capacity_of(scratch: &Path, kept_bytes: u64) -> Result<u64> {
    let capacity = free_bytes(scratch)?.saturating_add(kept_bytes) / 100 * DISK_PERCENT;
    let memory = available_memory_bytes()
        .into_iter()
        .chain(job_memory_bytes())
        .filter(|_| is_memory(scratch));
    Ok(memory.map(capacity_in_memory).fold(capacity, u64::min))
}

pub(crate) fn is_memory(path: &Path) -> bool {
    statfs(path).is_ok_and(|metadata| metadata.filesystem_type() == TMPFS_MAGIC)
}

/// What scratch may take of so much memory.
pub(crate) fn capacity_in_memory(bytes: u64) -> u64 {
    bytes / 100 * MEMORY_PERCENT
}

/// The limit of the Slurm job that this process is in, against which files in memory count.
fn job_memory_bytes() -> Option<u64> {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok().filter(|it| *it > 0);
    let by_cpu = || Some(number("SLURM_MEM_PER_CPU")? * number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(by_cpu).map(|mib| mib << 20)
}

fn available_memory_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    units::parse_size(line).ok()
}

pub(crate) fn is_fuse_mount_point(path: &Path) -> bool {
    let is_fuse = statfs(path).is_ok_and(|metadata| metadata.filesystem_type() == FUSE_SUPER_MAGIC);
    is_fuse && device(path) != path.parent().and_then(device)
}

/// The device of the file system that holds `path`.
pub(crate) fn device(path: &Path) -> Option<u64> {
    path.metadata().map(|metadata| metadata.dev()).ok()
}
