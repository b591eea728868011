//! The names of instances, and of the files that belong to them.

use std::path::PathBuf;

use crate::host::storage;
use crate::slurm::environment::job_id;

/// The name of an instance whose user has given none.
pub(crate) fn default_name() -> String {
    job_id().map_or("default".to_owned(), name_of_job)
}

pub(crate) fn name_of_job(job_id: u32) -> String {
    format!("job-{job_id}")
}

/// How the names of all that belongs to this user's instances begin.
pub(super) fn label_prefix() -> String {
    format!("mayfly-{}-", nix::unistd::geteuid())
}

pub(super) fn label(name: &str) -> String {
    label_prefix() + name
}

/// The directory of this user's instance of that name.
pub(crate) fn dir_of(name: &str) -> PathBuf {
    storage::runtime_dir().join(label(name))
}
