//! The names that write-back keeps at a destination, and the clearing of those that dead jobs left.
//!
//! Drafts lie in the *area*, `.mayfly-TAG.part`. Its owner locks a file in it that is named after
//! the machine, and keeps touching that, since a lock need not reach other machines.

use std::fs::{File, TryLockError};
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_protocol::Kind;
use mayfly_protocol::limits::NAME_BYTES_MAX;
use nix::fcntl::OFlag;
use tokio::task::{JoinHandle, spawn_local};

use super::posix;
use crate::clock::now_ns;
use crate::staging::outside::{
    Bucket, Directory, Folder, Found, Stat, Witness, blocking, hidden_name, join, split,
};

/// Where the files of a copy that could not be completed wait, under their own paths.
pub(super) const WAITING: &[u8] = b".mayfly-incomplete";
const UNFINISHED_SUFFIX: &[u8] = b".unfinished";
const OWNER_PREFIX: &[u8] = b"owner-";
const TOUCH_INTERVAL: Duration = Duration::from_secs(15);
/// What nobody has locked or touched for this long is a dead job's.
const SILENCE_MAX: Duration = Duration::from_secs(120);
/// The same in S3, where an area shows only when it was last added to.
const S3_SILENCE_MAX: Duration = Duration::from_secs(6 * 3600);
const REMOVALS_AT_ONCE: usize = 32;

static OWNER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    [OWNER_PREFIX, boot.trim_ascii()].concat()
});

/// Where an unfinished file goes if a whole one has its name.
pub(super) fn unfinished_name(path: &[u8]) -> Vec<u8> {
    let (folder, name) = split(path);
    let mut kept = name.len().min(NAME_BYTES_MAX - UNFINISHED_SUFFIX.len());
    // Not inside a character.
    while kept > 0 && name.get(kept).is_some_and(|byte| byte & 0xc0 == 0x80) {
        kept -= 1;
    }
    join(folder, &[&name[..kept], UNFINISHED_SUFFIX].concat())
}

pub(super) fn area_name(tag: u64) -> Vec<u8> {
    format!(".mayfly-{tag:016x}.part").into_bytes()
}

fn is_hidden_name(name: &[u8]) -> bool {
    let tag = name.strip_prefix(b".mayfly-").and_then(|rest| rest.strip_suffix(b".part"));
    tag.is_some_and(|tag| tag.len() == 16 && tag.iter().all(u8::is_ascii_hexdigit))
}

/// A hold on an area in a POSIX file system. Dropping it leaves the drafts for a retry.
pub(super) struct Area {
    top: Directory,
    name: Vec<u8>,
    /// By which other daemons know that they see the same destination.
    pub witness: Witness,
    toucher: JoinHandle<()>,
    _owner: Arc<File>,
}

impl Area {
    /// Makes the area, or takes up the one that an earlier try has left.
    pub(super) async fn claim(top: &Directory, name: &[u8]) -> io::Result<Area> {
        let (owner, witness) = top.with(name, claim).await?;
        let owner = Arc::new(owner);
        let touched = Arc::downgrade(&owner);
        let toucher = spawn_local(async move {
            loop {
                tokio::time::sleep(TOUCH_INTERVAL).await;
                let Some(owner) = touched.upgrade() else { return };
                _ = blocking(move || owner.set_modified(SystemTime::now())).await;
            }
        });
        Ok(Area { top: top.clone(), name: name.into(), witness, toucher, _owner: owner })
    }

    /// Whether the area is still there, in the folder that the destination's path now leads to.
    pub(super) async fn is_in(&self, top: &Directory) -> bool {
        matches!(top.with(&self.witness.name, posix::stat).await, Ok(Some(_)))
    }

    pub(super) async fn remove(self) -> io::Result<()> {
        let (top, name) = (self.top.clone(), self.name.clone());
        // NFS cannot remove a folder with an open file.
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

fn claim(top: &Directory, name: &[u8]) -> io::Result<(File, Witness)> {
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
    Ok((owner, Witness { name: join(name, &hidden), version }))
}

/// Removes the hidden names in a folder that no living job owns. It blocks.
pub(super) fn sweep(folder: &Directory, own: &[u8]) {
    // Another user's may be neither readable nor removable.
    _ = posix::each_name(folder, |listed| {
        let name = &listed.name[..];
        if is_hidden_name(name) && name != own && is_dead(folder, name).unwrap_or(false) {
            // In one step first, so that an owner who was only paused finds all of it gone.
            let doomed = hidden_name()?.into_bytes();
            _ = folder
                .rename(name, folder, &doomed)
                .and_then(|()| posix::remove_tree(folder, &doomed));
        }
        Ok(())
    });
}

fn is_silent(stat: &Stat, limit: Duration) -> bool {
    now_ns().saturating_sub(stat.mtime_ns) > limit.as_nanos() as i64
}

fn is_dead(folder: &Directory, name: &[u8]) -> io::Result<bool> {
    let stat = folder.stat(name)?.ok_or(io::ErrorKind::NotFound)?;
    // `None` where the file system has no locks.
    let is_locked = |folder: &Directory, name: &[u8]| {
        io::Result::Ok(match folder.open_file(name, OFlag::O_RDONLY)?.try_lock_shared() {
            Ok(()) => Some(false),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        })
    };
    if stat.kind() != Kind::Directory {
        let is_held = stat.kind() == Kind::File && is_locked(folder, name)? == Some(true);
        return Ok(is_silent(&stat, SILENCE_MAX) && !is_held);
    }
    let (area, mut is_dead) = (folder.descend(name)?, is_silent(&stat, SILENCE_MAX));
    posix::each_name(&area, |listed| {
        if listed.name.starts_with(OWNER_PREFIX) {
            let owner = area.stat(&listed.name)?.ok_or(io::ErrorKind::NotFound)?;
            is_dead = match is_locked(&area, &listed.name)? {
                Some(true) => false,
                Some(false) if listed.name == *OWNER => true,
                _ => is_silent(&owner, SILENCE_MAX),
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
    let mut listing = Folder::S3(bucket.clone(), Vec::new()).list().await?;
    // Keys come in order, and few sort before a dot.
    while let Some(page) = listing.next_page().await? {
        let is_last = page.iter().any(|listed| listed.name[..] > b".n"[..]);
        for name in page.into_iter().map(|listed| listed.name) {
            has_leftovers |= name == own || name == WAITING;
            if is_hidden_name(&name) && name != own {
                clear_prefix(bucket, &name, S3_SILENCE_MAX).await?;
            }
        }
        if is_last {
            break;
        }
    }
    Ok(has_leftovers)
}

/// Removes the drafts in an area, unless one is younger than `silence`.
pub(super) async fn clear_prefix(
    bucket: &Arc<Bucket>,
    area: &[u8],
    silence: Duration,
) -> io::Result<()> {
    for removes in [false, true].into_iter().skip(silence.is_zero().into()) {
        let mut listing = Folder::S3(bucket.clone(), area.into()).list().await?;
        while let Some(page) = listing.next_page().await? {
            let is_young =
                |found: &Found| matches!(found, Found::Leaf(Some(it)) if !is_silent(it, silence));
            if removes {
                let removals =
                    page.iter().map(async |it| bucket.remove(&join(area, &it.name)).await);
                stream::iter(removals)
                    .buffer_unordered(REMOVALS_AT_ONCE)
                    .try_collect::<()>()
                    .await?;
            } else if page.iter().any(|listed| is_young(&listed.found)) {
                return Ok(());
            }
        }
    }
    Ok(())
}
