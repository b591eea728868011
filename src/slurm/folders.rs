//! Where the hooks keep a job's folders on a node.

use std::fs;
use std::path::{Path, PathBuf};

/// Not `/tmp` or `/dev/shm`, which `job_container/tmpfs` hides from the job.
const STATE_FOLDER: &str = "/run/mayfly";
const USER_FOLDER: &str = "user";
/// How the names of root's folders in scratch begin.
pub(crate) const SCRATCH_PREFIX: &str = "mayfly-job-";

pub(crate) fn state_folder(job_id: u32) -> PathBuf {
    Path::new(STATE_FOLDER).join(job_id.to_string())
}

/// Holds a symbolic link to each of root's folders in scratch that has kept results.
pub(crate) fn kept_folder() -> PathBuf {
    Path::new(STATE_FOLDER).join("kept")
}

/// Where a job's daemon asks root for the room that kept results take.
pub(crate) fn room_socket(job_id: u32) -> PathBuf {
    state_folder(job_id).join("room")
}

/// The instance folder of a job that has its file system from the prolog.
pub(crate) fn instance_folder(job_id: u32) -> PathBuf {
    user_folder(&state_folder(job_id)).join("instance")
}

/// The user's part of one of root's folders.
pub(crate) fn user_folder(roots: &Path) -> PathBuf {
    roots.join(USER_FOLDER)
}

/// The jobs that have a folder on this node.
pub(crate) fn job_ids() -> Vec<u32> {
    let entries = fs::read_dir(STATE_FOLDER).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
