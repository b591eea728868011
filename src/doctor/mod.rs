//! The doctor: checks of a node, its Slurm [`hooks`] and a [`program`], each with a remedy.
//!
//! A check that fails never stops the others, and none leaves anything behind.

mod hooks;
mod machine;
pub(crate) mod program;
mod trial;

use std::fmt::Display;
use std::path::PathBuf;

use mayfly_daemon::staging::printable;
use serde::Serialize;

use crate::commands::up::Start;
use crate::monitor::metrics;
use crate::plan::Plan;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Ok,
    /// Jobs work, but not all of them, or not as well as they could.
    Warning,
    Problem,
}

/// The field names are a promise to users.
#[derive(Serialize)]
pub(crate) struct Finding {
    check: &'static str,
    pub(crate) level: Level,
    text: String,
    remedy: Option<String>,
}

impl Level {
    fn of(self, check: &'static str, text: impl Display, remedy: impl Display) -> Finding {
        Finding { level: self, remedy: Some(remedy.to_string()), ..Finding::ok(check, text) }
    }

    /// A finding from a message of the usual form: what is wrong, a semicolon, and what to do.
    fn of_message(self, check: &'static str, message: impl Display, or_else: &str) -> Finding {
        let message = format!("{message:#}");
        let (text, remedy) = message.split_once("; ").unwrap_or((&message, or_else));
        self.of(check, text, remedy)
    }
}

impl Finding {
    fn ok(check: &'static str, text: impl Display) -> Finding {
        Finding { check, level: Level::Ok, text: text.to_string(), remedy: None }
    }

    pub(crate) fn lines(&self) -> String {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        let line = |level, check, text: &str| {
            format!("{level:9}{check:9}{}\n", printable(text.as_bytes()))
        };
        let remedy =
            self.remedy.iter().map(|remedy| line("", "", &format!("To mend it: {remedy}")));
        line(level, self.check, &self.text) + &remedy.collect::<String>()
    }
}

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
    let listened = plan.monitoring.options.metrics.map(metrics::listen).transpose().map(drop);
    let checks = [
        ("staging", plan.transfers.check(), "correct the path, or its permissions"),
        ("metrics", listened, "choose a free port, on an address of this machine"),
    ];
    checks.into_iter().filter_map(|(check, result, remedy)| {
        Some(Level::Problem.of_message(check, result.err()?, remedy))
    })
}
