//! What Slurm's variables say about this process and its job.

use std::env;

use anyhow::{Context, Result};

use super::host_list;
use crate::host::network;

/// A variable that Slurm sets, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
}

pub(crate) fn number<Number: std::str::FromStr>(name: &str) -> Option<Number> {
    variable(name)?.parse().ok()
}

/// The job that this process belongs to.
pub(crate) fn job_id() -> Option<u32> {
    number("SLURM_JOB_ID")
}

/// Slurm's name for this machine, if slurmd has started this process.
pub(crate) fn node_name() -> Option<String> {
    variable("SLURMD_NODENAME")
}

/// Slurm's name for this machine if that is known, and else its own.
pub(crate) fn this_node() -> String {
    node_name().unwrap_or_else(network::host_name)
}

/// The job's nodes in Slurm's notation. Older versions give hooks only the second name.
pub(crate) fn node_list() -> Option<String> {
    variable("SLURM_JOB_NODELIST").or_else(|| variable("SLURM_NODELIST"))
}

/// The number of nodes of the job that this process is in, if it is in one.
pub(crate) fn allocated_nodes() -> Result<Option<u16>> {
    let Some(list) = job_id().and(node_list()) else { return Ok(None) };
    Ok(Some(host_list::expand(&list)?.len() as u16))
}

/// Which task of its step this process belongs to, if that has several.
pub(crate) fn task_among_several() -> Option<u32> {
    let tasks: u32 = job_id().and(node_list()).and(number("SLURM_STEP_NUM_TASKS"))?;
    (tasks != 1).then(|| number("SLURM_PROCID").unwrap_or(0))
}

/// The job, if this machine is not one of its nodes, as in the shell of `salloc`.
pub(crate) fn job_held_from_outside() -> Option<u32> {
    let nodes = host_list::expand(&node_list()?).ok()?;
    let host = this_node();
    let short = host.split('.').next().unwrap_or(&host);
    job_id().filter(|_| !nodes.iter().any(|node| *node == host || node == short))
}

/// A keeper's rank in the step.
pub(crate) fn rank() -> Result<u16> {
    number("SLURM_NODEID").context("Slurm has not set SLURM_NODEID")
}
