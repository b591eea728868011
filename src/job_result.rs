//! The result file, `mayfly-JOBID.json`, in which a job of the hooks says what has become of its data.
//!
//! It is written as the user, and always whole. When a job is requeued, its earlier attempt's file
//! becomes `mayfly-JOBID.attempt-N.json`.

use std::fs;
use std::path::{Path, PathBuf};

use mayfly_daemon::control::Note;
use mayfly_daemon::staging::{Outcome, Totals, printable};
use serde::Serialize;
use serde_json::{Value, json};

use crate::delivery::{Delivered, Delivery};
use crate::instance::Instance;
use crate::kept::Share;
use crate::kept::description::Description;
use crate::monitor::overview::Overview;
use crate::monitor::{bypass, summary};
use crate::plan::JobEnd;
use crate::{alarm, output, program, storage};

/// The field names and states are a promise to users.
#[derive(Default, Serialize)]
struct JobResult<'a> {
    job_id: u32,
    attempt: u32,
    /// The instance's, as `mayfly list` shows it.
    id: Option<String>,
    state: State,
    error: Option<String>,
    /// The command that stages out what is kept.
    rescue: Option<String>,
    stage_out: Vec<Copy<'a>>,
    unsaved: Option<Totals>,
    /// The lines that `mayfly run` would print.
    summary: &'a [String],
}

#[derive(Default, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    #[default]
    Running,
    /// All that was to be staged out has arrived.
    Complete,
    Failed,
}

#[derive(Serialize)]
struct Copy<'a> {
    path: String,
    destination: String,
    drained: Option<Totals>,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

/// Where a job's result goes: its working directory, or else the user's home.
pub(crate) fn place(working_directory: &Path, job_id: u32) -> PathBuf {
    let home = std::env::home_dir().filter(|_| !storage::is_writable_folder(working_directory));
    home.as_deref().unwrap_or(working_directory).join(format!("mayfly-{job_id}.json"))
}

fn read(path: &Path) -> Value {
    let result = fs::read(path).ok().and_then(|text| serde_json::from_slice(&text).ok());
    result.filter(Value::is_object).unwrap_or_default()
}

fn file_of_earlier(latest: &Path, attempt: u64) -> PathBuf {
    latest.with_extension(format!("attempt-{attempt}.json"))
}

/// Where an attempt's result is now. One whose epilog was missed may end after the next has begun.
fn file_of(latest: &Path, attempt: u32) -> PathBuf {
    match read(latest)["attempt"].as_u64() {
        Some(later) if later > attempt.into() => file_of_earlier(latest, attempt.into()),
        _ => latest.to_owned(),
    }
}

/// Sets the earlier attempt's result and logs aside, and says that this one runs.
pub(crate) fn write_start(job: &JobEnd) {
    let (latest, earlier) = (&job.result_file, read(&job.result_file));
    let attempt = earlier["attempt"].as_u64().or(job.attempt.checked_sub(1).map(u64::from));
    if let Some(attempt) = attempt.filter(|it| earlier.is_object() && *it != u64::from(job.attempt))
    {
        let aside = file_of_earlier(latest, attempt);
        let _ = fs::rename(latest.with_extension("log"), aside.with_extension("log"));
        let _ = fs::rename(latest, aside);
    }
    let result = JobResult { job_id: job.job_id, attempt: job.attempt, ..JobResult::default() };
    store(latest, crate::json::document(result));
}

/// For a job that has got no file system. The task prolog tells the job's output.
pub(crate) fn write_failed_start(job: &JobEnd, error: &anyhow::Error) {
    let error = format!("{error:#}");
    alarm::raise(job.job_id, None, &format!("it has no file system: {error}"));
    write(job, JobResult { state: State::Failed, error: Some(error), ..JobResult::default() });
}

pub(crate) fn write_end(instance: &Instance, delivered: &Delivered) {
    let Some(job) = &instance.plan().job else { return };
    let overview = Overview::of(instance).ok();
    let summary =
        overview.as_ref().map(|it| summary::lines(it, Some(delivered))).unwrap_or_default();
    let error = delivered.verdict().err().map(|error| error.to_string());
    let error = error.or_else(|| bypass::stray_writes(overview.as_ref()?));
    let result = JobResult {
        id: instance.note(Note::Ready),
        state: if error.is_some() { State::Failed } else { State::Complete },
        error,
        rescue: rescue_command(instance).filter(|_| !delivered.is_all_saved()),
        stage_out: copies(&delivered.deliveries),
        unsaved: delivered.unsaved.as_ref().map(|it| it.totals),
        summary: &summary,
        ..JobResult::default()
    };
    write(job, result);
}

/// For an instance that goes without a stage-out. A node that can still do one writes later.
///
/// Returns whether this is the first word of the job's end.
pub(crate) fn write_loss(instance: &Instance, reason: &str, is_kept: bool) -> bool {
    let is_running =
        |job: &&JobEnd| read(&file_of(&job.result_file, job.attempt))["state"] == "running";
    let Some(job) = instance.plan().job.as_ref().filter(is_running) else { return false };
    let result = JobResult {
        id: instance.note(Note::Ready),
        state: State::Failed,
        error: Some(reason.to_owned()),
        rescue: rescue_command(instance).filter(|_| is_kept),
        ..JobResult::default()
    };
    write(job, result);
    true
}

/// Why the attempt before this one has not saved everything, if so. Slurm has emptied its output.
pub(crate) fn earlier_failure(job: &JobEnd) -> Option<String> {
    let file = file_of_earlier(&job.result_file, job.attempt.checked_sub(1)?.into());
    let result = read(&file);
    let error = match result["state"].as_str()? {
        "complete" => return None,
        _ => result["error"].as_str().unwrap_or("it ended without a stage-out"),
    };
    let (file, error) = (file.display(), alarm::abridged(error));
    Some(format!("the attempt before this one has failed (see {file}): {error}"))
}

/// The result of the attempt that has left `share`, and its file.
fn result_of(share: &Share) -> Option<(PathBuf, Value)> {
    let (latest, attempt) = share.description().ok()?.result.as_ref()?;
    let file = file_of(latest, *attempt);
    let result = read(&file);
    let is_its =
        result["id"] == share.id || result["id"].is_null() && result["attempt"] == *attempt;
    is_its.then_some((file, result))
}

/// Whether the job's other nodes have staged everything out without this share's.
pub(crate) fn says_saved(share: &Share) -> bool {
    result_of(share).is_some_and(|(_, result)| result["state"] == "complete")
}

pub(crate) fn write_rescue(share: &Share, delivered: &Delivered) {
    let stage_out = copies(&delivered.deliveries);
    amend(share, |_| json!({ "state": "complete", "error": null, "stage_out": stage_out }));
}

/// Says that kept results are gone unsaved, and why.
pub(crate) fn write_removal(share: &Share, why: &str) {
    amend(share, |result| {
        let mut error = result["error"].as_str().unwrap_or_default().to_owned();
        let removal = format!("the kept results have been removed: {why}");
        if !error.contains(&removal) {
            error = format!("{error}\n{removal}").trim().to_owned();
        }
        json!({ "state": "failed", "error": error })
    });
}

fn amend(share: &Share, changes: impl Fn(&Value) -> Value) {
    let Some((file, mut result)) = result_of(share) else { return };
    if result["state"] != "complete" {
        for (field, value) in changes(&result).as_object().into_iter().flatten() {
            result[field] = value.clone();
        }
        (result["id"], result["rescue"]) = (share.id.clone().into(), Value::Null);
        store(&file, serde_json::to_string_pretty(&result).map(|text| text + "\n"));
    }
}

fn rescue_command(instance: &Instance) -> Option<String> {
    let plan = instance.plan();
    let is_kept = !plan.keeping.keep_for.is_zero();
    is_kept.then(|| Description::of(plan, 0).rescue_command(&plan.scratch))
}

fn copies(deliveries: &[Delivery]) -> Vec<Copy<'_>> {
    let copies = deliveries.iter().map(|Delivery { transfer, outcome, drained, .. }| Copy {
        path: printable(&transfer.path),
        destination: transfer.location.to_string(),
        drained: *drained,
        outcome,
    });
    copies.collect()
}

fn write(job: &JobEnd, result: JobResult) {
    let result = JobResult { job_id: job.job_id, attempt: job.attempt, ..result };
    store(&file_of(&job.result_file, job.attempt), crate::json::document(result));
}

fn store(file: &Path, text: serde_json::Result<String>) {
    if let Err(error) = text.map_err(Into::into).and_then(|text| output::replace(file, text)) {
        program::say(format_args!("{error:#}"));
    }
}
