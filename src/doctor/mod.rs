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
use crate::instance::Spec;
use crate::monitor::metrics_server;
use crate::ui::options::LaunchOptions;

/// Checks this machine for an instance with these options.
pub(crate) fn examine_node(mut launch: LaunchOptions, site_dir: Option<PathBuf>) -> Vec<Finding> {
    let (of_slurm, site_scratch) = hooks::examine(site_dir);
    if launch.start.scratch.is_empty() {
        launch.start.scratch = site_scratch;
    }
    let mut findings = machine::limits();
    match Spec::for_user(&format!("doctor-{}", std::process::id()), &launch) {
        Ok(spec) => {
            findings.extend(machine::directories(&spec));
            let can_start = findings.iter().all(|finding| finding.level != Level::Problem);
            findings.extend(options(&spec));
            findings.extend(trial::fronts(&spec, can_start));
        }
        Err(error) => findings.push(Level::Problem.of_message("options", error, "correct that")),
    }
    findings.extend(of_slurm);
    findings
}

fn options(spec: &Spec) -> impl Iterator<Item = Finding> {
    let listened = spec.monitoring.metrics.map(metrics_server::listen).transpose().map(drop);
    let checks = [
        ("staging", spec.check_transfers(), "correct the path, or its permissions"),
        ("metrics", listened, "choose a free port, on an address of this machine"),
    ];
    checks.into_iter().filter_map(|(check, result, remedy)| {
        Some(Level::Problem.of_message(check, result.err()?, remedy))
    })
}
