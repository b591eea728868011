//! The report on a job: an overview with its history, written as JSON or as a [`page`].

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_daemon::control::{BusyFile, History, Request};
use serde::Serialize;

use super::overview::Overview;
use super::page;
use crate::instance::Instance;
use crate::program;

/// The field names are a promise to users.
#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) overview: Overview,
    pub(super) timeline: Vec<Step>,
    pub(super) busiest_files: Vec<BusyFile>,
}

/// One of the equal parts of the job's time, over all nodes.
#[derive(Serialize)]
pub(super) struct Step {
    pub(super) end_seconds: f64,
    pub(super) read_bytes_per_second: f64,
    pub(super) written_bytes_per_second: f64,
    pub(super) staged_bytes_per_second: f64,
    pub(super) operations_per_second: f64,
    /// How many threads were waiting on Mayfly, on average.
    pub(super) waiting_threads: f64,
    /// At the end of the step.
    pub(super) stored_bytes: u64,
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

pub(crate) fn parse_path(text: &str) -> Result<PathBuf, String> {
    let is_known = ["html", "htm", "json"].iter().any(|it| has_extension(Path::new(text), it));
    is_known
        .then(|| text.into())
        .ok_or("end its name in .html for a page, or .json for data".into())
}

pub(super) fn write(instance: &Instance, overview: Overview, paths: &[&PathBuf]) -> Result<()> {
    let age = instance.plan().monitoring.age();
    let history: History =
        instance.ask(&Request::History { age }).context("cannot make the report")?;
    let timeline = steps(&history);
    let mut report = Report { overview, timeline, busiest_files: history.busiest_files };
    let page = page::render(&report);
    report.overview = report.overview.published();
    let data = serde_json::to_string_pretty(&report)? + "\n";
    let write = |path: &&PathBuf| {
        super::write_file(path, if has_extension(path, "json") { &data } else { &page })?;
        program::say(format_args!("the report is in {}", path.display()));
        Ok(())
    };
    // One that fails must not cost the others.
    paths.iter().map(write).collect::<Vec<_>>().into_iter().collect()
}

fn steps(history: &History) -> Vec<Step> {
    let pairs = history.samples.windows(2);
    let seconds = (history.elapsed_seconds / pairs.len() as f64).max(1e-9);
    let step = |(number, pair): (u32, &[mayfly_daemon::activity::Sample])| {
        let rates = pair[1].zip(pair[0], |end, start| (end - start).max(0.0) / seconds);
        Step {
            end_seconds: f64::from(number) * seconds,
            read_bytes_per_second: rates.read_bytes,
            written_bytes_per_second: rates.written_bytes,
            staged_bytes_per_second: rates.staged_bytes,
            operations_per_second: rates.operations,
            waiting_threads: rates.waited_seconds,
            stored_bytes: pair[1].stored_bytes as u64,
        }
    };
    (1..).zip(pairs).map(step).collect()
}
