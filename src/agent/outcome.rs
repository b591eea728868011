//! Tells a job how its instance has ended: in the result file, the job's output and the system log.

use anyhow::anyhow;
use mayfly_daemon::control::Note;

use crate::instance::kept::Description;
use crate::instance::{Instance, StageOutResult};
use crate::monitor::overview::Overview;
use crate::monitor::{overview, summary};
use crate::slurm::alarm;
use crate::slurm::job_result::{JobResult, JobState};
use crate::ui::units;

/// Writes the result of a job of the hooks after its final stage-out.
pub(super) fn write_end(instance: &Instance, staged: &StageOutResult) {
    let Some(job) = &instance.spec().job else { return };
    let overview = Overview::of(instance).ok();
    let summary = overview.as_ref().map(|it| summary::lines(it, Some(staged)));
    let error = staged.verdict().err().map(|error| error.to_string());
    let error = error.or_else(|| overview::stray_writes(overview.as_ref()?));
    job.attempt.write(JobResult {
        id: instance.note(Note::Ready),
        state: if error.is_some() { JobState::Failed } else { JobState::Complete },
        error,
        rescue: rescue_command(instance).filter(|_| !staged.is_all_saved()),
        stage_out: staged.copy_results(),
        unsaved: staged.unsaved.as_ref().map(|it| it.totals),
        summary: summary.unwrap_or_default(),
    });
}

/// For an instance that goes without a stage-out. A node that can still do one writes later.
///
/// Returns whether the result said nothing of the job's end before.
pub(crate) fn write_loss(instance: &Instance, reason: &str, is_kept: bool) -> bool {
    let Some(job) = instance.spec().job.as_ref().filter(|job| job.attempt.is_running()) else {
        return false;
    };
    job.attempt.write(JobResult {
        id: instance.note(Note::Ready),
        state: JobState::Failed,
        error: Some(reason.to_owned()),
        rescue: rescue_command(instance).filter(|_| is_kept),
        ..JobResult::default()
    });
    true
}

/// Nothing if results are not kept.
fn rescue_command(instance: &Instance) -> Option<String> {
    let spec = instance.spec();
    let is_kept = !spec.retention.keep_for.is_zero();
    is_kept.then(|| Description::of(spec, 0).rescue_command(&spec.scratch))
}

/// Tells the system log of a Slurm job's failure, which the command that is running prints itself.
pub(super) fn log(instance: &Instance, error: &anyhow::Error) {
    if let Some(job_id) = instance.spec().retention.job_id {
        alarm::raise(job_id, None, &format!("{error:#}"));
    }
}

/// Says what to do if Slurm's `SIGKILL` comes before the end of stage-out. Nobody can afterwards.
pub(super) fn warn_of_kill(instance: &Instance) {
    let is_pending =
        !instance.unsaved_shares().is_empty() && instance.note(Note::Unsaved).is_none();
    if is_pending {
        let advice = instance.advice();
        raise(
            instance,
            &format!("stage-out has not finished, and KillWait is nearly over\n{advice}"),
        );
    }
}

/// Tells the output of the instance's Slurm job, and the system log.
pub(super) fn raise(instance: &Instance, message: &str) {
    let retention = &instance.spec().retention;
    let output = instance.note(Note::Output).map(Into::into).or(retention.output.clone());
    if let Some(job_id) = retention.job_id {
        alarm::raise(job_id, output.as_deref(), message);
    }
}

/// Adds to a failed stage-out what the user can do next.
pub(crate) fn stays_up(instance: &Instance, error: &anyhow::Error) -> anyhow::Error {
    let spec = instance.spec();
    let name = &spec.name;
    log(instance, error);
    let limit = units::duration(spec.retention.keep_for);
    let later =
        rescue_command(instance).map(|it| format!("\nIf they end, it stays for {limit}: {it}"));
    let later = later.unwrap_or_default();
    anyhow!(
        "{error:#}\nThe data is kept, and the daemons still run.\n  \
         To retry:           mayfly down --name {name}\n  \
         To copy elsewhere:  mayfly stage-out --name {name} PATH DEST\n  \
         To discard it:      mayfly down --name {name} --discard{later}"
    )
}
