//! Root's directories in scratch whose jobs have ended: how long they stay, and which gives way
//! first.
//!
//! Root goes by a file of its own in each, `kept`, which holds the bytes that the results take and
//! dates from the job's end. So no user can make their results stay longer than the site allows.

use std::fs;
use std::fs::DirBuilder;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::helper::HelperRequest;
use crate::host::dirs;
use crate::host::user::User;
use crate::slurm::job_dirs::{SCRATCH_PREFIX, kept_dir, state_dir, user_dir};
use crate::slurm::job_state::{Job, remove_root_dir};
use crate::slurm::site::Site;
use crate::ui::units;

const KEPT_FILE: &str = "kept";

#[derive(PartialEq, Eq)]
pub(super) struct Leftover {
    pub(super) dir: PathBuf,
    job_id: u32,
}

/// Those in the site's scratch, and any in an earlier one that have kept results.
pub(super) fn all(site_scratch: &[PathBuf]) -> Vec<Leftover> {
    let list = |dir: &Path| dirs::entries(dir);
    let scratch = site_scratch.iter().filter_map(|scratch| scratch.canonicalize().ok());
    let mut dirs: Vec<_> = scratch.flat_map(|it| list(&it)).map(|it| it.path()).collect();
    dirs.extend(list(&kept_dir()).filter_map(|link| fs::read_link(link.path()).ok()));
    dirs.sort();
    dirs.dedup();
    dirs.into_iter().filter_map(Leftover::at).collect()
}

impl Leftover {
    pub(super) fn at(dir: PathBuf) -> Option<Leftover> {
        let name = dir.file_name()?.to_str()?;
        let job_id = name.strip_prefix(SCRATCH_PREFIX)?.split_once('-')?.0.parse().ok()?;
        let metadata = dir.symlink_metadata().ok()?;
        let is_roots = metadata.is_dir() && metadata.uid() == 0 && metadata.mode() & 0o777 == 0o711;
        // A requeued job has a new directory, beside that of its earlier attempt.
        let is_current = state_dir(job_id).exists()
            && Job::load(job_id).is_none_or(|job| job.scratch.contains(&dir));
        (is_roots && !is_current).then_some(Leftover { dir, job_id })
    }

    fn user(&self) -> Option<User> {
        let metadata = user_dir(&self.dir).symlink_metadata().ok()?;
        Some(User { uid: metadata.uid(), gid: metadata.gid(), name: None }.with_groups())
    }

    /// Since when it has been kept, and its bytes.
    pub(super) fn kept(&self) -> Option<(SystemTime, u64)> {
        let file = self.dir.join(KEPT_FILE);
        let bytes = fs::read_to_string(&file).ok()?.parse().unwrap_or(0);
        Some((file.metadata().ok()?.modified().ok()?, bytes))
    }

    /// Removes it, but for results that are unsaved and have not expired.
    pub(super) fn settle(&self, site: Option<&Site>, timeout: Duration) -> Result<()> {
        let age = self.kept().and_then(|(since, _)| since.elapsed().ok()).unwrap_or_default();
        let expired = site.map(|site| site.keep_for).filter(|limit| age >= *limit);
        let why = |limit| format!("this site keeps them for {}", units::duration(limit));
        self.clear(expired.map(why), timeout)
    }

    /// With `removal`, which is the reason, unsaved results go too.
    pub(super) fn clear(&self, removal: Option<String>, timeout: Duration) -> Result<()> {
        let request = HelperRequest::Clear { dir: user_dir(&self.dir), removal };
        let answer =
            self.user().map(|user| request.run_as::<Option<u64>>(&user, timeout)).transpose();
        let answer = answer.with_context(|| format!("what job {} has left", self.job_id))?;
        let Some(bytes) = answer.flatten() else {
            return remove_root_dir(&self.dir).inspect(|()| prune_links());
        };
        if self.kept().is_none() {
            fs::write(self.dir.join(KEPT_FILE), bytes.to_string())?;
        }
        DirBuilder::new().recursive(true).create(kept_dir())?;
        let _ = symlink(&self.dir, kept_dir().join(self.dir.file_name().unwrap_or_default()));
        Ok(())
    }
}

/// Removes the links to directories that have gone, as when an admin has emptied the scratch.
pub(super) fn prune_links() {
    for link in dirs::entries(kept_dir()) {
        if matches!(link.path().try_exists(), Ok(false)) {
            let _ = fs::remove_file(link.path());
        }
    }
    let _ = fs::remove_dir(kept_dir());
}
