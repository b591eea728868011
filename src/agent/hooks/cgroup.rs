//! The cgroup of a job's daemons, by which root finds and ends them all, whatever they have done.
//!
//! It sets no limit. With cgroup v2 it also takes them out of slurmd's, and so out of its limits.

use crate::host::dirs;
use crate::slurm::job_dirs::state_dir;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Version 2 alone, version 2 beside version 1, and version 1.
const HIERARCHIES: [&str; 3] =
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/freezer"];
const MEMBERS: &str = "cgroup.procs";
const END_TIMEOUT: Duration = Duration::from_secs(10);
const END_PAUSE: Duration = Duration::from_millis(20);

fn dir_of(job_id: u32) -> Option<PathBuf> {
    let top = HIERARCHIES.into_iter().map(Path::new).find(|top| top.join(MEMBERS).exists())?;
    Some(top.join(format!("mayfly/job-{job_id}")))
}

/// Moves a process there. All that it starts stays there too.
pub(super) fn admit(job_id: u32, pid: u32) -> Result<()> {
    let dir = dir_of(job_id).context("no cgroup hierarchy is mounted")?;
    let moved =
        fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join(MEMBERS), pid.to_string()));
    moved.with_context(|| format!("cannot use the cgroup {}", dir.display()))
}

/// Kills whatever is still there, and removes it.
pub(super) fn end(job_id: u32) -> Result<()> {
    let Some(dir) = dir_of(job_id) else { return Ok(()) };
    let since = Instant::now();
    while fs::remove_dir(&dir).is_err() && dir.exists() {
        ensure!(since.elapsed() < END_TIMEOUT, "the processes in {} do not end", dir.display());
        // Before Linux 5.14, and in version 1, there is no such file.
        if fs::write(dir.join("cgroup.kill"), "1").is_err() {
            let members = fs::read_to_string(dir.join(MEMBERS))?;
            // A process in another PID namespace is listed as 0.
            for pid in members.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0) {
                _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
        sleep(END_PAUSE);
    }
    Ok(())
}

/// Removes the empty ones of jobs that this node has forgotten.
pub(super) fn prune() {
    let Some(top) = dir_of(0).and_then(|dir| Some(dir.parent()?.to_owned())) else { return };
    for dir in dirs::entries(top) {
        let job_id =
            dir.file_name().to_str().and_then(|name| name.strip_prefix("job-")?.parse().ok());
        if job_id.is_some_and(|id| !state_dir(id).exists()) {
            _ = fs::remove_dir(dir.path());
        }
    }
}
