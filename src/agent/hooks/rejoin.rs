//! `mayfly slurm rejoin`. Slurm runs no prolog on a node that comes back in the middle of a job.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::host::process;
use crate::slurm::job_state::Job;
use crate::slurm::site::Site;
use crate::slurm::{environment, queue};

/// Each field of `squeue`, and the variable in which a prolog gets it. The user writes the last three.
const FIELDS: [(&str, &str); 10] = [
    ("JobID", "SLURM_JOB_ID"),
    ("UserID", "SLURM_JOB_UID"),
    ("GroupID", "SLURM_JOB_GID"),
    ("UserName", "SLURM_JOB_USER"),
    ("NodeList", "SLURM_JOB_NODELIST"),
    ("RestartCnt", "SLURM_JOB_RESTART_COUNT"),
    ("Cluster", "SLURM_CLUSTER_NAME"),
    ("Feature", "SLURM_JOB_CONSTRAINTS"),
    ("WorkDir", "SLURM_JOB_WORK_DIR"),
    ("Comment", "SLURM_JOB_COMMENT"),
];

/// Runs the prolog for each job that has this node, and nothing on it.
pub(crate) fn run(site_dir: &Path) -> Result<()> {
    let (node, squeue) = (environment::this_node(), Site::load(site_dir)?.squeue);
    for id in queue::running_on(&squeue, &node)?.into_iter().filter(|id| Job::load(*id).is_none()) {
        let mut prolog = process::myself("slurm");
        prolog.arg("prolog").arg(site_dir).env("SLURMD_NODENAME", &node);
        // One at a time, so that nothing that a user has written can pass for another field.
        for (field, variable) in FIELDS {
            prolog.env(variable, OsStr::from_bytes(&queue::field(&squeue, id, field)?));
        }
        ensure!(prolog.status()?.success(), "the prolog of job {id} has failed");
    }
    Ok(())
}
