//! Where the hooks keep a job's directories on a node.

use std::path::{Path, PathBuf};

use crate::host::dirs;

/// Not `/tmp` or `/dev/shm`, which `job_container/tmpfs` hides from the job.
const STATE_DIR: &str = "/run/mayfly";
const USER_DIR: &str = "user";
/// How the names of root's directories in scratch begin.
pub(crate) const SCRATCH_PREFIX: &str = "mayfly-job-";

pub(crate) fn top_dir() -> &'static Path {
    Path::new(STATE_DIR)
}

pub(crate) fn state_dir(job_id: u32) -> PathBuf {
    Path::new(STATE_DIR).join(job_id.to_string())
}

/// Holds a symbolic link to each of root's directories in scratch that has kept results.
pub(crate) fn kept_dir() -> PathBuf {
    Path::new(STATE_DIR).join("kept")
}

/// Where a job's daemon asks root for the space that kept results take.
pub(crate) fn reclaim_socket(job_id: u32) -> PathBuf {
    state_dir(job_id).join("reclaim")
}

/// The instance directory of a job that has its file system from the prolog.
pub(crate) fn instance_dir(job_id: u32) -> PathBuf {
    user_dir(&state_dir(job_id)).join("instance")
}

/// The user's part of one of root's directories.
pub(crate) fn user_dir(root_dir: &Path) -> PathBuf {
    root_dir.join(USER_DIR)
}

/// The jobs that have a directory on this node.
pub(crate) fn job_ids() -> Vec<u32> {
    let entries = dirs::entries(STATE_DIR);
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
