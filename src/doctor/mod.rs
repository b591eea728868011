//! The doctor: checks of a node, its Slurm [`hooks`] and a [`program`], each with a remedy.
//!
//! A check that fails never stops the others, and none leaves anything behind.

pub(crate) mod finding;
mod hooks;
mod machine;
pub(crate) mod program;
mod trial;

use std::path::PathBuf;

use self::finding::{Finding, Level};
use crate::monitor::metrics;
use crate::plan::Plan;
use crate::start::Start;

/// Checks this machine for an instance with the options of `start`.
pub(crate) fn examine_node(mut start: Start, site_folder: Option<PathBuf>) -> Vec<Finding> {
    let (of_slurm, site_scratch) = hooks::examine(site_folder);
    start.options.scratch = start.options.scratch.or(site_scratch);
    let mut findings = machine::limits();
    match start.plan(&format!("doctor-{}", std::process::id())) {
        Ok(plan) => {
            findings.extend(machine::storage(&plan));
            let can_start = findings.iter().all(|finding| finding.level != Level::Problem);
            findings.extend(options(&plan));
            findings.extend(trial::fronts(&plan, can_start));
        }
        Err(error) => findings.push(Level::Problem.of_message("options", error, "correct that")),
    }
    findings.extend(of_slurm);
    findings
}

fn options(plan: &Plan) -> impl Iterator<Item = Finding> {
    let listened = plan.monitoring.metrics.map(metrics::listen).transpose().map(drop);
    let checks = [
        ("staging", plan.check_transfers(), "correct the path, or its permissions"),
        ("metrics", listened, "choose a free port, on an address of this machine"),
    ];
    checks.into_iter().filter_map(|(check, result, remedy)| {
        Some(Level::Problem.of_message(check, result.err()?, remedy))
    })
}
