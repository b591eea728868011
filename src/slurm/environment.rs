//! What Slurm's variables say about this process and its job.

use mayfly_base::process_table;
use std::env;

use anyhow::{Context, Result};

use super::host_list;
use crate::host::network;

pub(crate) const HETEROGENEOUS: &str =
    "a heterogeneous job cannot have one file system; ask for one kind of node";
/// How Slurm writes the step id of a batch script, from 26.05 on.
const BATCH_STEP_IDS: [&str; 2] = ["-5", "4294967291"];

/// Whether this process belongs to a batch script, and not to a task of one of its steps.
///
/// A job that was submitted from a step has that step's variables, but its `slurmstepd` tells.
pub(crate) fn is_in_batch_script() -> bool {
    let is_batch = |pid: i32| {
        std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|title| {
            String::from_utf8_lossy(&title)
                .starts_with(&format!("slurmstepd: [{}.batch", job_id().unwrap_or(0)))
        })
    };
    variable("SLURM_STEP_ID").is_none_or(|id| BATCH_STEP_IDS.contains(&&*id))
        || number("SLURM_TASK_PID").and_then(process_table::parent).is_some_and(is_batch)
}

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
    let tasks: u32 = job_id()
        .and(node_list())
        .and(number("SLURM_STEP_NUM_TASKS"))
        .filter(|_| !is_in_batch_script())?;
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
