//! The directory for drafts at a destination, and the clearing of those that dead jobs left.
//!
//! Drafts lie in the *area*, `.mayfly-TAG.part`. Its owner locks a file in it that is named after
//! the machine, and keeps touching that, since a lock need not reach other machines.

use std::fs::{File, TryLockError};
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_base::clock::now_ns;
use mayfly_protocol::Kind;
use nix::fcntl::OFlag;
use tokio::task::{JoinHandle, spawn_local};

use super::posix;
use crate::external::{
    Bucket, Dir, EntryKind, PosixDir, Sentinel, Stat, blocking, hidden_name, is_transient,
};
use crate::paths::join;
use crate::writeback::names::{WAITING, is_hidden_name};

const OWNER_PREFIX: &[u8] = b"owner-";
const TOUCH_INTERVAL: Duration = Duration::from_secs(15);
/// What nobody has locked or touched for this long is a dead job's.
const IDLE_MAX: Duration = Duration::from_secs(120);
/// The same in S3, where an area shows only when it was last added to.
const S3_IDLE_MAX: Duration = Duration::from_secs(6 * 3600);
const REMOVALS_AT_ONCE: usize = 32;

static OWNER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    [OWNER_PREFIX, boot.trim_ascii()].concat()
});

/// A hold on an area in a POSIX file system. Dropping it leaves the drafts for a retry.
pub(crate) struct Area {
    top: PosixDir,
    name: Vec<u8>,
    /// By which other daemons know that they see the same destination.
    pub sentinel: Sentinel,
    toucher: JoinHandle<()>,
    _owner: Arc<File>,
}

impl Area {
    /// Makes the area, or takes up the one that an earlier try has left.
    pub(crate) async fn claim(top: &PosixDir, name: &[u8]) -> io::Result<Area> {
        let (owner, sentinel) = top.with(name, claim).await?;
        let owner = Arc::new(owner);
        let touched = Arc::downgrade(&owner);
        let toucher = spawn_local(async move {
            loop {
                tokio::time::sleep(TOUCH_INTERVAL).await;
                let Some(owner) = touched.upgrade() else { return };
                _ = blocking(move || owner.set_modified(SystemTime::now())).await;
            }
        });
        Ok(Area { top: top.clone(), name: name.into(), sentinel, toucher, _owner: owner })
    }

    /// Whether the area is still there, in the directory that the destination's path now leads to.
    pub(super) async fn is_in(&self, top: &PosixDir) -> bool {
        matches!(top.with(&self.sentinel.name, posix::stat).await, Ok(Some(_)))
    }

    pub(crate) async fn remove(self) -> io::Result<()> {
        let (top, name) = (self.top.clone(), self.name.clone());
        // NFS cannot remove a directory with an open file.
        drop(self);
        match top.with(&name, posix::remove_tree).await {
            // Without its lock, another job may have been clearing it too.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        self.toucher.abort();
    }
}

fn claim(top: &PosixDir, name: &[u8]) -> io::Result<(File, Sentinel)> {
    let area = top.make_directory(name, 0o700)?;
    // Locked before it has its name, or another job could take this one for dead.
    let hidden = hidden_name()?.into_bytes();
    let owner = area.create(&hidden)?;
    _ = owner.try_lock();
    area.rename(&hidden, &area, &OWNER)?;
    // Of what a killed daemon has left, only complete drafts are of use.
    posix::each_name(&area, |listed| match &listed.name[..] {
        name if name == *OWNER => Ok(()),
        name if name.iter().all(u8::is_ascii_digit) => {
            let drafts = area.descend(name)?;
            posix::each_name(&drafts, |draft| match is_hidden_name(&draft.name) {
                true => drafts.remove(&draft.name, false),
                false => Ok(()),
            })
        }
        name => posix::remove_tree(&area, name),
    })?;
    area.create(&hidden)?;
    let version = area.stat(&hidden)?.ok_or(io::ErrorKind::NotFound)?.version();
    Ok((owner, Sentinel { name: join(name, &hidden), version }))
}

/// Removes the hidden names in a directory that no living job owns. It blocks.
pub(crate) fn sweep(dir: &PosixDir, own: &[u8]) {
    // Another user's may be neither readable nor removable.
    _ = posix::each_name(dir, |listed| {
        let name = &listed.name[..];
        if is_hidden_name(name) && name != own && is_dead(dir, name).unwrap_or(false) {
            _ = remove_at_once(dir, name);
        }
        Ok(())
    });
}

/// In one step first, so that an owner who was only paused finds all of it gone.
fn remove_at_once(dir: &PosixDir, name: &[u8]) -> io::Result<()> {
    let doomed = hidden_name()?.into_bytes();
    dir.rename(name, dir, &doomed).map(|()| _ = posix::remove_tree(dir, &doomed))
}

/// Takes the drafts away from a node that has led the transfer.
pub(super) async fn retire(top: &Dir, name: &[u8]) -> io::Result<()> {
    let removed = match top {
        Dir::Posix(top) => top.with(name, remove_at_once).await,
        Dir::S3(bucket, _) => clear_prefix(bucket, name, Duration::ZERO).await,
    };
    removed.or_else(|error| if is_transient(&error) { Err(error) } else { Ok(()) })
}

fn is_idle(stat: &Stat, limit: Duration) -> bool {
    now_ns().saturating_sub(stat.mtime_ns) > limit.as_nanos() as i64
}

fn is_dead(dir: &PosixDir, name: &[u8]) -> io::Result<bool> {
    let stat = dir.stat(name)?.ok_or(io::ErrorKind::NotFound)?;
    // `None` where the file system has no locks.
    let is_locked = |dir: &PosixDir, name: &[u8]| {
        io::Result::Ok(match dir.open_file(name, OFlag::O_RDONLY)?.try_lock_shared() {
            Ok(()) => Some(false),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        })
    };
    if stat.kind() != Kind::Directory {
        let is_held = stat.kind() == Kind::File && is_locked(dir, name)? == Some(true);
        return Ok(is_idle(&stat, IDLE_MAX) && !is_held);
    }
    let (area, mut is_dead) = (dir.descend(name)?, is_idle(&stat, IDLE_MAX));
    posix::each_name(&area, |listed| {
        if listed.name.starts_with(OWNER_PREFIX) {
            let owner = area.stat(&listed.name)?.ok_or(io::ErrorKind::NotFound)?;
            is_dead = match is_locked(&area, &listed.name)? {
                Some(true) => false,
                Some(false) if listed.name == *OWNER => true,
                _ => is_idle(&owner, IDLE_MAX),
            };
        }
        Ok(())
    })?;
    Ok(is_dead)
}

/// Removes the areas below a prefix that no living job owns. Returns whether there is
/// anything that an earlier try of this transfer may have left.
pub(super) async fn sweep_bucket(bucket: &Arc<Bucket>, own: &[u8]) -> io::Result<bool> {
    let mut has_leftovers = false;
    let mut listing = Dir::S3(bucket.clone(), Vec::new()).list().await?;
    // Keys come in order, and few sort before a dot.
    while let Some(page) = listing.next_page().await? {
        let is_last = page.iter().any(|listed| listed.name[..] > b".n"[..]);
        for name in page.into_iter().map(|listed| listed.name) {
            has_leftovers |= name == own || name == WAITING;
            if is_hidden_name(&name) && name != own {
                clear_prefix(bucket, &name, S3_IDLE_MAX).await?;
            }
        }
        if is_last {
            break;
        }
    }
    Ok(has_leftovers)
}

/// Removes the drafts in an area, unless one is younger than `idle_time`.
pub(crate) async fn clear_prefix(
    bucket: &Arc<Bucket>,
    area: &[u8],
    idle_time: Duration,
) -> io::Result<()> {
    for removes in [false, true].into_iter().skip(idle_time.is_zero().into()) {
        let mut listing = Dir::S3(bucket.clone(), area.into()).list().await?;
        while let Some(page) = listing.next_page().await? {
            let is_young = |kind: &EntryKind| match kind {
                EntryKind::File(Some(stat)) => !is_idle(stat, idle_time),
                _ => false,
            };
            if removes {
                let removals =
                    page.iter().map(async |it| bucket.remove(&join(area, &it.name)).await);
                stream::iter(removals)
                    .buffer_unordered(REMOVALS_AT_ONCE)
                    .try_collect::<()>()
                    .await?;
            } else if page.iter().any(|listed| is_young(&listed.kind)) {
                return Ok(());
            }
        }
    }
    Ok(())
}
