//! How much of a node's scratch a job is promised. All jobs together never get more than there is.

use nix::unistd::{SysconfVar, sysconf};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::leftovers;
use crate::host::{storage, system_log};
use crate::slurm::config::Config;
use crate::slurm::job_dirs::{self, job_ids};
use crate::slurm::job_state::{Job, Promise};
use crate::slurm::queue::Allocation;
use crate::slurm::site::Site;
use crate::ui::options::CAPACITY_MIN_BYTES;
use crate::ui::units;

/// Promises the site's capacity, or else the job's share by its CPUs, as far as other jobs leave it.
pub(super) fn make(job: &mut Job, site: &Site, scratch: &[PathBuf], node: &str) -> Result<u64> {
    let config = Config::load().unwrap_or_default();
    let is_memory = scratch.iter().any(|dir| storage::is_memory(dir));
    let needs_allocation = config.shares_nodes() && site.capacity_bytes.is_none()
        || is_memory && config.allocates_memory();
    let allocation =
        needs_allocation.then(|| Allocation::of(&site.squeue, job.id)).and_then(|asked| {
            asked.inspect_err(|error| system_log::write(&format!("job {}: {error:#}", job.id))).ok()
        });

    let turn = File::open(job_dirs::top_dir())?;
    turn.lock()?;
    let others = job_ids().into_iter().filter(|id| *id != job.id).filter_map(Job::load);
    let others = Vec::from_iter(others.filter_map(|other| other.promise));
    let free_bytes = storage::default_capacity(
        scratch,
        &Vec::from_iter(scratch.iter().map(|it| kept_bytes(it))),
    )?;
    // What is free now includes what other jobs have yet to write.
    let pool_bytes = others.iter().map(|it| it.pool_bytes).min().unwrap_or(free_bytes);
    let left = pool_bytes.saturating_sub(others.iter().map(|it| it.bytes).sum()).min(free_bytes);

    let cpus = config.cpus_of(node).unwrap_or_else(online_cpus);
    let share = allocation.as_ref().map(|it| pool_bytes / cpus * it.cpus.min(cpus));
    let mut bytes = match site.capacity_bytes {
        Some(capacity) if others.is_empty() => capacity,
        capacity => capacity.or(share).unwrap_or(left).min(left),
    };
    if let Some(memory) =
        allocation.and_then(|it| it.memory_bytes).filter(|_| is_memory && config.allocates_memory())
    {
        bytes = bytes.min(storage::capacity_in_memory(memory));
    }
    ensure!(
        bytes >= CAPACITY_MIN_BYTES || others.is_empty(),
        "other jobs on this node have been promised all but {} of its scratch; ask for --exclusive",
        units::size(left)
    );
    job.promise = Some(Promise { bytes, pool_bytes });
    job.save().map(|()| bytes)
}

/// Kept results give way to a job.
fn kept_bytes(scratch: &Path) -> u64 {
    let here = leftovers::all(&[])
        .into_iter()
        .filter(|it| storage::device(&it.dir) == storage::device(scratch));
    here.filter_map(|it| it.kept()).map(|(_, bytes)| bytes).sum()
}

fn online_cpus() -> u64 {
    sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(1, |count| count as u64)
}
