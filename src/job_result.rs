//! The result file, `mayfly-JOBID.json`: the only way in which an epilog can reach the user.
//!
//! It is written as the user, once at the start and once at the end, and always whole.

use std::fs;
use std::path::{Path, PathBuf};

use mayfly_daemon::staging::{Outcome, printable};
use serde::Serialize;

use crate::delivery::{self, Delivery};
use crate::instance::Instance;
use crate::plan::JobEnd;
use crate::{json, output, program, storage};

/// The field names and states are a promise to users.
#[derive(Serialize)]
struct JobResult<'a> {
    job_id: u32,
    state: State,
    error: Option<String>,
    stage_out: Vec<Copy<'a>>,
    /// The lines that `mayfly run` would print.
    summary: &'a [String],
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Running,
    /// All that was to be staged out has arrived.
    Complete,
    Failed,
}

#[derive(Serialize)]
struct Copy<'a> {
    path: String,
    destination: String,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

/// Where a job's result goes: its working directory, or else the user's home.
pub(crate) fn place(working_directory: &Path, job_id: u32) -> PathBuf {
    let home = std::env::home_dir().filter(|_| !storage::is_writable_folder(working_directory));
    home.as_deref().unwrap_or(working_directory).join(format!("mayfly-{job_id}.json"))
}

pub(crate) fn write_start(job: &JobEnd, failure: Option<&anyhow::Error>) {
    write(job, State::Running, failure.map(|error| format!("{error:#}")), &[], &[]);
}

pub(crate) fn write_end(job: &JobEnd, deliveries: &[Delivery], summary: Vec<String>) {
    let error = delivery::verdict(deliveries).err().map(|error| error.to_string());
    write(job, State::Complete, error, deliveries, &summary);
}

/// For an instance that goes without a stage-out. A node that can still do one writes later.
pub(crate) fn write_loss(instance: &Instance, reason: &str) {
    let is_running = |job: &&JobEnd| {
        let result = fs::read(&job.result_file).unwrap_or_default();
        serde_json::from_slice::<serde_json::Value>(&result)
            .is_ok_and(|it| it["state"] == "running")
    };
    if let Some(job) = instance.plan().job.as_ref().filter(is_running) {
        write(job, State::Failed, Some(reason.to_owned()), &[], &[]);
    }
}

fn write(
    job: &JobEnd,
    state: State,
    error: Option<String>,
    deliveries: &[Delivery],
    summary: &[String],
) {
    let copies = deliveries.iter().map(|Delivery { transfer, outcome, .. }| Copy {
        path: printable(&transfer.path),
        destination: transfer.location.to_string(),
        outcome,
    });
    let state = if error.is_some() { State::Failed } else { state };
    let result =
        JobResult { job_id: job.job_id, state, error, stage_out: copies.collect(), summary };
    let text = json::document(result).map_err(anyhow::Error::from);
    if let Err(error) = text.and_then(|text| output::replace(&job.result_file, text)) {
        program::say(format_args!("{error:#}"));
    }
}
