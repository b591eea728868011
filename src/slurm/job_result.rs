//! The result file, `mayfly-JOBID.json`, in which a job of the hooks says what has become of its
//! data.
//!
//! It is written as the user, and always whole. When a job is requeued, its earlier attempt's file
//! becomes `mayfly-JOBID.attempt-N.json`.

use std::fs;
use std::path::{Path, PathBuf};

use mayfly_staging::{Outcome, Totals};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::alarm;
use crate::host::{files, storage};
use crate::ui::output;

/// The field names and states are a promise to users.
#[derive(Default, Serialize)]
pub(crate) struct JobResult<'a> {
    /// The instance's, as `mayfly list` shows it.
    pub(crate) id: Option<String>,
    pub(crate) state: JobState,
    pub(crate) error: Option<String>,
    /// The command that stages out what is kept.
    pub(crate) rescue: Option<String>,
    pub(crate) stage_out: Vec<CopyResult<'a>>,
    pub(crate) unsaved: Option<Totals>,
    /// The lines that `mayfly run` would print.
    pub(crate) summary: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum JobState {
    #[default]
    Running,
    /// All that was to be staged out has arrived.
    Complete,
    Failed,
}

#[derive(Serialize)]
pub(crate) struct CopyResult<'a> {
    pub(crate) path: String,
    pub(crate) destination: String,
    pub(crate) drained: Option<Totals>,
    #[serde(flatten)]
    pub(crate) outcome: &'a Outcome,
}

#[derive(Serialize)]
struct Document<'a> {
    job_id: u32,
    attempt: u32,
    #[serde(flatten)]
    result: JobResult<'a>,
}

/// One run of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) job_id: u32,
    /// How often the job has been requeued.
    pub(crate) number: u32,
    /// The file of the job's latest attempt.
    pub(crate) result_file: PathBuf,
}

impl Attempt {
    /// Its result goes to the job's working directory, or else to the user's home.
    pub(crate) fn new(job_id: u32, number: u32, working_directory: &Path) -> Attempt {
        let home = std::env::home_dir().filter(|_| !storage::is_writable_dir(working_directory));
        let dir = home.as_deref().unwrap_or(working_directory);
        Attempt { job_id, number, result_file: dir.join(format!("mayfly-{job_id}.json")) }
    }

    /// Sets the earlier attempt's result and logs aside, and says that this one runs.
    pub(crate) fn write_start(&self) {
        let (latest, earlier) = (&self.result_file, read(&self.result_file));
        let number = earlier["attempt"].as_u64().or(self.number.checked_sub(1).map(u64::from));
        if let Some(number) =
            number.filter(|it| earlier.is_object() && *it != u64::from(self.number))
        {
            let aside = file_of_earlier(latest, number);
            let _ = fs::rename(latest.with_extension("log"), aside.with_extension("log"));
            let _ = fs::rename(latest, aside);
        }
        self.write_to(latest, JobResult::default());
    }

    /// For a job that has got no file system. The task prolog tells the job's output.
    pub(crate) fn write_failed_start(&self, error: &anyhow::Error) {
        let error = format!("{error:#}");
        alarm::raise(self.job_id, None, &format!("it has no file system: {error}"));
        self.write(JobResult {
            state: JobState::Failed,
            error: Some(error),
            ..JobResult::default()
        });
    }

    pub(crate) fn write(&self, result: JobResult) {
        self.write_to(&file_of(&self.result_file, self.number), result);
    }

    fn write_to(&self, file: &Path, result: JobResult) {
        store(
            file,
            crate::ui::json::document(Document {
                job_id: self.job_id,
                attempt: self.number,
                result,
            }),
        );
    }

    /// Whether its result says nothing of its end yet.
    pub(crate) fn is_running(&self) -> bool {
        read(&file_of(&self.result_file, self.number))["state"] == "running"
    }

    /// Why the attempt before this one has not saved everything, if so. Slurm has emptied its
    /// output.
    pub(crate) fn earlier_failure(&self) -> Option<String> {
        let file = file_of_earlier(&self.result_file, self.number.checked_sub(1)?.into());
        let result = read(&file);
        let error = match result["state"].as_str()? {
            "complete" => return None,
            _ => result["error"].as_str().unwrap_or("it ended without a stage-out"),
        };
        let (file, error) = (file.display(), output::abridged(error));
        Some(format!("the attempt before this one has failed (see {file}): {error}"))
    }
}

/// The result of an attempt that has left kept results, to be amended when those are saved or go.
pub(crate) struct StoredResult {
    file: PathBuf,
    result: Value,
    id: String,
}

impl StoredResult {
    /// Nothing if the file is gone, or belongs to an instance other than `id`.
    pub(crate) fn find(latest: &Path, attempt: u32, id: &str) -> Option<StoredResult> {
        let file = file_of(latest, attempt);
        let result = read(&file);
        let is_its = result["id"] == id || result["id"].is_null() && result["attempt"] == attempt;
        is_its.then(|| StoredResult { file, result, id: id.to_owned() })
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.result["state"] == "complete"
    }

    pub(crate) fn write_rescue(self, stage_out: &[CopyResult]) {
        self.amend(json!({ "state": "complete", "error": null, "stage_out": stage_out }));
    }

    /// Says that the kept results are gone unsaved, and why.
    pub(crate) fn write_removal(self, why: &str) {
        let mut error = self.result["error"].as_str().unwrap_or_default().to_owned();
        let removal = format!("the kept results have been removed: {why}");
        if !error.contains(&removal) {
            error = format!("{error}\n{removal}").trim().to_owned();
        }
        self.amend(json!({ "state": "failed", "error": error }));
    }

    fn amend(mut self, changes: Value) {
        if self.is_complete() {
            return;
        }
        for (field, value) in changes.as_object().into_iter().flatten() {
            self.result[field] = value.clone();
        }
        (self.result["id"], self.result["rescue"]) = (self.id.into(), Value::Null);
        store(&self.file, serde_json::to_string_pretty(&self.result).map(|text| text + "\n"));
    }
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

fn store(file: &Path, text: serde_json::Result<String>) {
    if let Err(error) = text.map_err(Into::into).and_then(|text| files::replace(file, text)) {
        output::say_error(&error);
    }
}
