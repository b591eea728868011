//! What root keeps on a node for one job: a folder under `/run`, and one in scratch.
//!
//! Each of the two belongs to root and holds one folder, `user`, that belongs to the job's user.
//! The user cannot swap that folder, and root never looks inside it: all that happens there is an
//! [`Errand`](super::errand::Errand). Root only removes it, once it is empty.
//!
//! ```text
//! /run/mayfly/ID/{job.json, lock, failure, alone, room, user/{instance, mount}}
//! SCRATCH/mayfly-job-ID-RANDOM/{kept, user/}
//! ```

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::user::User;
use crate::slurm::folders::{SCRATCH_PREFIX, state_folder, user_folder};
use crate::{launch, output};

const RECORD_FILE: &str = "job.json";
const RECORD_VERSION: u32 = 1;
const FAILURE_FILE: &str = "failure";
const ALONE_FILE: &str = "alone";

/// What the prolog saw. The epilog's own variables may differ, so it goes by this.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Job {
    version: u32,
    pub(super) id: u32,
    pub(super) user: User,
    /// Root's folder in scratch, once the site's settings have been read.
    pub(super) scratch: Option<PathBuf>,
    /// How long a task may wait for stage-in, and the epilog for stage-out.
    pub(super) start_patience: Duration,
    pub(super) end_patience: Duration,
    /// What the job's output should say.
    pub(super) notices: Vec<String>,
}

/// Opens the file whose lock a hook holds while it works on a job. Users cannot open it.
pub(super) fn lock_file(job_id: u32) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(state_folder(job_id).join("lock"))
}

impl Job {
    /// Creates the job's folder, and returns it with its lock held.
    pub(super) fn create(id: u32, user: User) -> Result<(Job, File)> {
        let folder = state_folder(id);
        DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
        let lock = lock_file(id)?;
        lock.try_lock()?;
        // Others may have to pass through to a mount that is opened to them.
        make_user_folder(&folder, &user, 0o711)?;
        let (scratch, start_patience, end_patience, notices) = Default::default();
        let job = Job {
            version: RECORD_VERSION,
            id,
            user,
            scratch,
            start_patience,
            end_patience,
            notices,
        };
        job.save()?;
        Ok((job, lock))
    }

    pub(super) fn load(id: u32) -> Option<Job> {
        let job: Job =
            serde_json::from_slice(&fs::read(state_folder(id).join(RECORD_FILE)).ok()?).ok()?;
        (job.version == RECORD_VERSION).then_some(job)
    }

    pub(super) fn save(&self) -> Result<()> {
        output::replace(&state_folder(self.id).join(RECORD_FILE), serde_json::to_vec(self)?)
    }

    /// Creates the job's folder in the site's scratch, and returns the user's part of it.
    pub(super) fn take_scratch(&mut self, site_scratch: &Path) -> Result<PathBuf> {
        let shown = site_scratch.display();
        let context = || format!("cannot use the site's scratch {shown}");
        // Local disks are often wiped at boot. A missing top folder is more likely a missing disk.
        if site_scratch.parent() != Some(Path::new("/")) {
            let _ = DirBuilder::new().mode(0o755).create(site_scratch);
        }
        let site_scratch = site_scratch.canonicalize().with_context(context)?;
        for folder in site_scratch.ancestors() {
            ensure!(
                is_safe_from_users(folder),
                "users could swap what is in the site's scratch {shown}; {} must belong to root, \
                 and be sticky if others can write to it",
                folder.display()
            );
        }
        // Nobody can take a name first that they cannot guess.
        let random = u64::from_le_bytes(launch::random_bytes()?);
        let folder = site_scratch.join(format!("{SCRATCH_PREFIX}{}-{random:016x}", self.id));
        self.scratch = Some(folder.clone());
        self.save()?;
        DirBuilder::new().mode(0o711).create(&folder).with_context(context)?;
        make_user_folder(&folder, &self.user, 0o700).with_context(context)?;
        Ok(user_folder(&folder))
    }

    /// Leaves the reason why the job has no file system where only its user can read it.
    pub(super) fn fail(&self, reason: &str) -> io::Result<()> {
        let path = state_folder(self.id).join(FAILURE_FILE);
        let mut file = File::options().write(true).create_new(true).mode(0o400).open(path)?;
        fchown(&file, Some(self.user.uid), None)?;
        file.write_all(reason.as_bytes())
    }

    pub(super) fn failure(&self) -> Option<String> {
        fs::read_to_string(state_folder(self.id).join(FAILURE_FILE)).ok()
    }

    pub(super) fn age(&self) -> Duration {
        let saved =
            fs::metadata(state_folder(self.id).join(RECORD_FILE)).and_then(|it| it.modified());
        saved.ok().and_then(|saved| saved.elapsed().ok()).unwrap_or_default()
    }

    /// For how long every hook has found all of the job's other nodes silent.
    pub(super) fn time_alone(&self, is_alone: bool) -> Duration {
        let path = state_folder(self.id).join(ALONE_FILE);
        let _ = if is_alone { File::create_new(&path).map(drop) } else { fs::remove_file(&path) };
        let since = fs::metadata(path).and_then(|it| it.modified());
        since.ok().and_then(|since| since.elapsed().ok()).unwrap_or_default()
    }

    /// Removes its folder under `/run`, which the user must have emptied. Its scratch is then a
    /// [leftover](super::leftovers).
    pub(super) fn remove(&self) -> Result<()> {
        remove_roots(&state_folder(self.id))
    }
}

fn make_user_folder(roots: &Path, user: &User, mode: u32) -> io::Result<()> {
    let folder = user_folder(roots);
    DirBuilder::new().recursive(true).mode(mode).create(&folder)?;
    chown(folder, Some(user.uid), Some(user.gid))
}

fn is_safe_from_users(folder: &Path) -> bool {
    let is_safe = |facts: fs::Metadata| facts.mode() & 0o022 == 0 || facts.mode() & 0o1000 != 0;
    folder.metadata().ok().filter(|facts| facts.uid() == 0).is_some_and(is_safe)
}

/// Removes one of root's folders, whose `user` must be empty.
pub(super) fn remove_roots(folder: &Path) -> Result<()> {
    let absent =
        |error: io::Error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) };
    fs::remove_dir(user_folder(folder))
        .or_else(absent)
        .and_then(|()| fs::remove_dir_all(folder).or_else(absent))
        .with_context(|| format!("cannot remove {}", folder.display()))
}
