//! The report on a job: an overview with its history.

use anyhow::Result;
use mayfly_daemon::control::{BusyFile, History, Request};
use serde::Serialize;

use super::overview::Overview;
use crate::instance::Instance;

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
    end_seconds: f64,
    pub(super) read_bytes_per_second: f64,
    pub(super) written_bytes_per_second: f64,
    pub(super) staged_bytes_per_second: f64,
    pub(super) operations_per_second: f64,
    /// How many threads were waiting on Mayfly, on average.
    pub(super) waiting_threads: f64,
    /// At the end of the step.
    pub(super) stored_bytes: u64,
}

impl Report {
    pub(super) fn of(instance: &Instance, overview: Overview) -> Result<Report> {
        let history: History = instance.ask(&Request::History { age: instance.spec().age() })?;
        Ok(Report { overview, timeline: steps(&history), busiest_files: history.busiest_files })
    }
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
