//! What root keeps on a node for one job: a directory under `/run`, and one in scratch.
//!
//! Each of the two belongs to root and holds one directory, `user`, that belongs to the job's user.
//! The user cannot swap that directory, and root never looks inside it: a helper with the user's
//! rights does all that happens there. Root only removes it, once it is empty.
//!
//! ```text
//! /run/mayfly/ID/{job.json, lock, failure, alone, reclaim, user/{instance, mount}}
//! SCRATCH/mayfly-job-ID-RANDOM/{kept, user/}
//! ```

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::job_dirs::{SCRATCH_PREFIX, state_dir, user_dir};
use crate::host::user::User;
use crate::host::{files, random};

const RECORD_FILE: &str = "job.json";
const RECORD_VERSION: u32 = 2;
const FAILURE_FILE: &str = "failure";
const ALONE_FILE: &str = "alone";

/// What the prolog saw. The epilog's own variables may differ, so it goes by this.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    version: u32,
    pub(crate) id: u32,
    pub(crate) user: User,
    /// Root's directory on each device, once the site's settings have been read.
    pub(crate) scratch: Vec<PathBuf>,
    /// How long a task may wait for stage-in, and the epilog for stage-out.
    pub(crate) start_timeout: Duration,
    pub(crate) end_timeout: Duration,
    /// What the job's output should say.
    pub(crate) notices: Vec<String>,
    pub(crate) promise: Option<Promise>,
}

/// A job's capacity on this node, and what all jobs here may have together.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Promise {
    pub(crate) bytes: u64,
    pub(crate) pool_bytes: u64,
}

/// Opens the file whose lock a hook holds while it works on a job. Users cannot open it.
pub(crate) fn lock_file(job_id: u32) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(state_dir(job_id).join("lock"))
}

impl Job {
    /// Creates the job's directory, and returns it with its lock held.
    pub(crate) fn create(id: u32, user: User) -> Result<(Job, File)> {
        let dir = state_dir(id);
        DirBuilder::new().recursive(true).mode(0o755).create(&dir)?;
        let lock = lock_file(id)?;
        lock.try_lock()?;
        // Others may have to pass through to a mount that is opened to them.
        make_user_dir(&dir, &user, 0o711)?;
        let (scratch, start_timeout, end_timeout, notices, promise) = Default::default();
        let job = Job {
            version: RECORD_VERSION,
            id,
            user,
            scratch,
            start_timeout,
            end_timeout,
            notices,
            promise,
        };
        job.save()?;
        Ok((job, lock))
    }

    pub(crate) fn load(id: u32) -> Option<Job> {
        let job: Job =
            serde_json::from_slice(&fs::read(state_dir(id).join(RECORD_FILE)).ok()?).ok()?;
        (job.version == RECORD_VERSION).then_some(job)
    }

    pub(crate) fn save(&self) -> Result<()> {
        files::replace(&state_dir(self.id).join(RECORD_FILE), serde_json::to_vec(self)?)
    }

    /// Creates the job's directory in the site's scratch, and returns the user's part of it.
    pub(crate) fn take_scratch(&mut self, site_scratch: &Path) -> Result<PathBuf> {
        let shown = site_scratch.display();
        let context = || format!("cannot use the site's scratch {shown}");
        // Local disks are often wiped at boot. A missing top directory is more likely a missing
        // disk.
        if site_scratch.parent() != Some(Path::new("/")) {
            let _ = DirBuilder::new().mode(0o755).create(site_scratch);
        }
        let site_scratch = site_scratch.canonicalize().with_context(context)?;
        for dir in site_scratch.ancestors() {
            ensure!(
                is_safe_from_users(dir),
                "users could swap what is in the site's scratch {shown}; {} must belong to root, \
                 and be sticky if others can write to it",
                dir.display()
            );
        }
        // Nobody can take a name first that they cannot guess.
        let random = u64::from_le_bytes(random::bytes()?);
        let dir = site_scratch.join(format!("{SCRATCH_PREFIX}{}-{random:016x}", self.id));
        self.scratch.push(dir.clone());
        self.save()?;
        let made = DirBuilder::new().mode(0o711).create(&dir);
        let made = made.and_then(|()| make_user_dir(&dir, &self.user, 0o700));
        made.inspect_err(|_| _ = self.scratch.pop()).with_context(context)?;
        Ok(user_dir(&dir))
    }

    /// Leaves the reason why the job has no file system where only its user can read it.
    pub(crate) fn fail(&self, reason: &str) -> io::Result<()> {
        let path = state_dir(self.id).join(FAILURE_FILE);
        let mut file = File::options().write(true).create_new(true).mode(0o400).open(path)?;
        fchown(&file, Some(self.user.uid), None)?;
        file.write_all(reason.as_bytes())
    }

    pub(crate) fn failure(&self) -> Option<String> {
        fs::read_to_string(state_dir(self.id).join(FAILURE_FILE)).ok()
    }

    pub(crate) fn age(&self) -> Duration {
        let saved = fs::metadata(state_dir(self.id).join(RECORD_FILE)).and_then(|it| it.modified());
        saved.ok().and_then(|saved| saved.elapsed().ok()).unwrap_or_default()
    }

    /// For how long every hook has found all of the job's other nodes silent.
    pub(crate) fn time_alone(&self, is_alone: bool) -> Duration {
        let path = state_dir(self.id).join(ALONE_FILE);
        let _ = if is_alone { File::create_new(&path).map(drop) } else { fs::remove_file(&path) };
        let since = fs::metadata(path).and_then(|it| it.modified());
        since.ok().and_then(|since| since.elapsed().ok()).unwrap_or_default()
    }

    /// Removes its directory under `/run`, which the user must have emptied. Its scratch is then a
    /// leftover, which the hooks settle.
    pub(crate) fn remove(&self) -> Result<()> {
        remove_root_dir(&state_dir(self.id))
    }
}

fn make_user_dir(root_dir: &Path, user: &User, mode: u32) -> io::Result<()> {
    let dir = user_dir(root_dir);
    DirBuilder::new().recursive(true).mode(mode).create(&dir)?;
    chown(dir, Some(user.uid), Some(user.gid))
}

fn is_safe_from_users(dir: &Path) -> bool {
    let is_safe =
        |metadata: fs::Metadata| metadata.mode() & 0o022 == 0 || metadata.mode() & 0o1000 != 0;
    dir.metadata().ok().filter(|metadata| metadata.uid() == 0).is_some_and(is_safe)
}

/// Removes one of root's directories, whose `user` must be empty.
pub(crate) fn remove_root_dir(dir: &Path) -> Result<()> {
    let absent =
        |error: io::Error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) };
    fs::remove_dir(user_dir(dir))
        .or_else(absent)
        .and_then(|()| fs::remove_dir_all(dir).or_else(absent))
        .with_context(|| format!("cannot remove {}", dir.display()))
}
