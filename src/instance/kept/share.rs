//! One node's share of kept results: opening it, setting it aside and removing it.

use std::fs;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use mayfly_daemon::control::{remove_unsaved_mark, unsaved_mark};
use mayfly_daemon::process::{home_of, is_served};
use serde::{Deserialize, Serialize};

use super::description::{Description, End};
use super::{devices, links};
use crate::host::dirs::{is_own, remove_tree};
use crate::host::{dirs, network, storage};
use crate::instance::names;
use crate::slurm::environment;
use crate::slurm::job_result::StoredResult;
use crate::ui::output;

/// One node's scratch, while it may hold unsaved results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Share {
    /// The machine on which it has been found.
    pub(crate) host: String,
    pub(crate) dir: PathBuf,
    /// The same in all shares of one instance.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) job_id: Option<u32>,
    /// A keeper or a daemon runs on it.
    pub(crate) in_use: bool,
    /// When its instance last changed anything on this node.
    pub(crate) last_change: SystemTime,
    /// Or why this release cannot open it.
    description: Result<Description, String>,
}

impl Share {
    pub(crate) fn open(dir: &Path) -> Option<Share> {
        let is_scratch = is_own(dir) && !devices::is_dependent(dir);
        let (id, home) = (is_scratch.then(|| unsaved_mark(dir)).flatten()?, home_of(dir));
        let (label, description) = Description::read(&home)?;
        // Locks may not reach across a network file system.
        let is_foreign = |it: &Description| {
            it.end.is_none() && it.host != network::host_name() && storage::is_remote(dir)
        };
        let end = description.as_ref().ok().and_then(|it| it.end.as_ref());
        Some(Share {
            last_change: end.map_or_else(|| newest_stamp(&home), |end| end.last_change),
            host: environment::this_node(),
            dir: dir.to_owned(),
            id,
            name: label.name,
            job_id: label.job_id,
            in_use: is_in_use(dir) || description.as_ref().is_ok_and(is_foreign),
            description,
        })
    }

    pub(crate) fn description(&self) -> Result<&Description> {
        let (dir, host) = (self.dir.display(), &self.host);
        self.description.as_ref().map_err(|why| anyhow!("cannot open {dir} on {host}: {why}"))
    }

    /// Whether a user who gives `word` means this.
    pub(crate) fn is_called(&self, word: &str) -> bool {
        self.name == word || self.id == word || self.job_id.is_some_and(|it| word.parse() == Ok(it))
    }

    /// How its instance has ended: as recorded, or else as it looks now.
    pub(crate) fn end(&self) -> End {
        let recorded = self.description.as_ref().ok().and_then(|it| it.end.clone());
        recorded.unwrap_or_else(|| {
            let (time, last_change) = (SystemTime::now(), self.last_change);
            End { time, last_change, bytes: scratch_bytes(&self.dir), error: None }
        })
    }

    /// Records the end, once. On a full disk that fails, and is tried again by the next to look.
    pub(crate) fn record_end(&mut self, error: Option<String>) {
        let end = self.end();
        if let Some(description) = self.description.as_mut().ok().filter(|it| it.end.is_none()) {
            description.end = Some(End { error, ..end });
            let _ = description.write(&home_of(&self.dir));
        }
    }

    /// What this release cannot open never expires.
    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        let description = self.description.as_ref().ok()?;
        description.end.as_ref()?.time.checked_add(description.keep_for)
    }

    /// The result file of the attempt that has left it, if that was a job of the hooks.
    pub(crate) fn job_result(&self) -> Option<StoredResult> {
        let (latest, attempt) = self.description().ok()?.result.as_ref()?;
        StoredResult::find(latest, *attempt, &self.id)
    }

    /// Says in its job's result that it is gone unsaved, and why.
    pub(crate) fn record_removal(&self, why: &str) {
        if let Some(result) = self.job_result() {
            result.write_removal(why);
        }
    }

    /// Removes it, unless it is in use.
    pub(crate) fn remove(&self) -> Result<()> {
        let _lock = take(&self.dir).with_context(|| format!("{} is in use", self.name))?;
        erase(&self.dir)
    }
}

fn is_in_use(scratch: &Path) -> bool {
    dirs::is_locked(scratch) || is_served(scratch)
}

/// Locks a scratch on which nothing runs.
pub(crate) fn take(scratch: &Path) -> Option<File> {
    dirs::lock_soon(scratch).filter(|_| !is_served(scratch))
}

fn erase(scratch: &Path) -> Result<()> {
    // If this is cut short, what is left must not pass for whole.
    remove_unsaved_mark(scratch);
    // A device that has failed keeps no other from being freed.
    let removed: Vec<_> =
        devices::all_of(scratch).iter().rev().map(|dir| remove_tree(dir)).collect();
    links::prune();
    removed.into_iter().collect()
}

/// Deals with a scratch whose instance is over: removes it, or sets it aside as kept results.
///
/// One that is in use is left alone. `error` is why stage-out has failed, if that is known.
pub(crate) fn settle(scratch: &Path, error: Option<String>) -> Result<()> {
    if !is_own(scratch) {
        return Ok(());
    } else if devices::is_dependent(scratch) {
        return devices::remove_if_orphan(scratch);
    }
    let _ = fs::set_permissions(scratch, fs::Permissions::from_mode(0o700));
    let share = Share::open(scratch);
    let Some(_lock) = take(scratch) else { return Ok(()) };
    // With the lock held, only the mark can have changed.
    let Some(mut share) = share.filter(|_| unsaved_mark(scratch).is_some()) else {
        return erase(scratch);
    };
    if share.in_use {
        return Ok(());
    }
    share.record_end(error);
    if share.expiry().is_some_and(|expiry| expiry <= SystemTime::now()) {
        if share.description().is_ok_and(|it| it.keep_for > Duration::ZERO) {
            output::say(format_args!("the kept results of {} have expired", share.name));
        }
        return erase(scratch);
    }
    // Its name is freed for the next instance.
    let name = scratch.file_name().unwrap_or_default().to_string_lossy();
    let node = name.rsplit('+').next().unwrap_or_default();
    let id: String = share.id.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
    let aside = scratch.with_file_name(format!("{}kept+{id}+{node}", names::label_prefix()));
    let aside = if devices::is_device(scratch) { scratch.to_owned() } else { aside };
    let renamed = if aside == scratch { Ok(()) } else { fs::rename(scratch, &aside) };
    // Root keeps track of what its hooks' jobs have left.
    if !share.description().is_ok_and(|it| it.result.is_some()) {
        let dir = if renamed.is_ok() { &aside } else { scratch };
        [dir, &home_of(dir)].into_iter().for_each(links::add);
    }
    renamed.with_context(|| format!("cannot set {} aside", scratch.display()))
}

/// Every change goes through the journal, which lies at the top of the home.
fn newest_stamp(scratch: &Path) -> SystemTime {
    let entries = dirs::entries(scratch);
    let stamps = entries.filter_map(|entry| entry.metadata().ok()?.modified().ok());
    stamps.max().unwrap_or_else(SystemTime::now)
}

/// What a node takes of all its devices.
pub(crate) fn scratch_bytes(scratch: &Path) -> u64 {
    devices::all_of(scratch).iter().map(|dir| bytes_below(dir)).sum()
}

fn bytes_below(dir: &Path) -> u64 {
    let entries = dirs::entries(dir);
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_below(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.blocks() * 512),
    };
    entries.map(bytes).sum()
}
