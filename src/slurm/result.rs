//! The result file, `mayfly-JOBID.json`: the only way in which an epilog can reach the user.
//!
//! It is written as the user, once at the start and once at the end, and always whole.

use std::fs;
use std::path::{Path, PathBuf};

use mayfly_daemon::staging::Outcome;
use serde::Serialize;

use crate::instance::Instance;
use crate::plan::JobEnd;
use crate::transfers::{self, Delivery};
use crate::{program, storage};

const VERSION: u32 = 1;

/// The field names and states are a promise to users.
#[derive(Serialize)]
struct JobResult<'a> {
    version: u32,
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
pub(super) fn place(working_directory: &Path, job_id: u32) -> PathBuf {
    let home = std::env::home_dir().filter(|_| !storage::is_writable_folder(working_directory));
    home.as_deref().unwrap_or(working_directory).join(format!("mayfly-{job_id}.json"))
}

pub(super) fn write_start(job: &JobEnd, failure: Option<&anyhow::Error>) {
    write(job, State::Running, failure.map(|error| format!("{error:#}")), &[], &[]);
}

pub(crate) fn write_end(job: &JobEnd, deliveries: &[Delivery], summary: Vec<String>) {
    let error = transfers::verdict(deliveries).err().map(|error| error.to_string());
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
        path: transfers::shown(&transfer.path),
        destination: transfer.location.to_string(),
        outcome,
    });
    let state = if error.is_some() { State::Failed } else { state };
    let result = JobResult {
        version: VERSION,
        job_id: job.job_id,
        state,
        error,
        stage_out: copies.collect(),
        summary,
    };
    let draft = job.result_file.with_extension(format!("{}.draft", crate::network::host_name()));
    let written = serde_json::to_string_pretty(&result)
        .map_err(std::io::Error::from)
        .and_then(|text| fs::write(&draft, text + "\n"))
        .and_then(|()| fs::rename(&draft, &job.result_file));
    if let Err(error) = written {
        let _ = fs::remove_file(draft);
        program::say(format_args!("cannot write {}: {error}", job.result_file.display()));
    }
}
