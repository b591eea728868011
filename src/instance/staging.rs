//! Has an instance carry out its [`Transfers`], and tells the user what has arrived and what has
//! not.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::activity::{TransferKind, TransferState};
use mayfly_daemon::control::{NodeStatus, Request, Transfer, Unsaved, Verb};
use mayfly_staging::{Outcome, Totals, shown};

use super::handle::Instance;
use super::transfers::Transfers;
use super::{handle, transfers};
use crate::host::signals::Interrupted;
use crate::slurm::job_result::CopyResult;
use crate::ui::progress::{CancelCheck, Meter};
use crate::ui::{output, units};

const ABSENT: &str = "there is no such file or folder in the mount";

/// How one copy out has ended.
pub(crate) struct CopyOut {
    verb: Verb,
    pub(crate) transfer: Transfer,
    pub(crate) outcome: Outcome,
    /// There was nothing at its PATH.
    pub(crate) absent: bool,
    /// What a drain has copied over the whole job.
    pub(crate) drained: Option<Totals>,
}

/// How the final stage-out has ended.
#[derive(Default)]
pub(crate) struct StageOutResult {
    pub(crate) copy_outs: Vec<CopyOut>,
    /// What programs have written outside every PATH, if all nodes can tell.
    pub(crate) unsaved: Option<Unsaved>,
}

impl StageOutResult {
    pub(crate) fn verdict(&self) -> Result<()> {
        verdict(&self.copy_outs)
    }

    /// With `excuse_absent`, a PATH that does not exist is only mentioned.
    pub(crate) fn verdict_excusing(&self, excuse_absent: bool) -> Result<()> {
        let (excused, due): (Vec<_>, Vec<_>) =
            self.copy_outs.iter().partition(|it| it.absent && excuse_absent);
        for copy_out in excused {
            let path = shown(&copy_out.transfer.path);
            output::say(format_args!("nothing to stage out: {path} does not exist"));
        }
        verdict(due)
    }

    /// Whether the job has written nothing outside its PATHs.
    pub(crate) fn has_nothing_else(&self) -> bool {
        self.unsaved.as_ref().is_some_and(|unsaved| unsaved.totals.files == 0)
    }

    /// Whether a rescue could add nothing. A PATH that does not exist may be a mistyped one.
    pub(crate) fn is_all_saved(&self) -> bool {
        let is_saved =
            |it: &CopyOut| it.outcome.is_complete() || it.absent && self.has_nothing_else();
        self.copy_outs.iter().all(is_saved)
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.copy_outs.iter().flat_map(|it| warnings(&it.outcome)).collect()
    }

    /// Each copy, as a job's result file shows it.
    pub(crate) fn copy_results(&self) -> Vec<CopyResult<'_>> {
        let results = self.copy_outs.iter().map(|it| CopyResult {
            path: shown(&it.transfer.path),
            destination: it.transfer.location.to_string(),
            drained: it.drained,
            outcome: &it.outcome,
        });
        results.collect()
    }

    pub(crate) fn describe_unsaved(&self) -> String {
        let Some(Unsaved { totals, examples, .. }) = &self.unsaved else {
            return "the job may have written other files".to_owned();
        };
        let amount = amount(*totals);
        format!("the job has written {amount} elsewhere, such as {}", examples.join(", "))
    }
}

/// The final stage-out. It also finds out what the job has written that no copy covers.
pub(crate) fn finish(
    instance: &Instance,
    transfers: &Transfers,
    check: CancelCheck,
) -> Result<StageOutResult> {
    let copy_outs = copy_all_out(instance, transfers, true, check)?;
    let mut staged = StageOutResult { copy_outs, unsaved: count_unsaved(instance, transfers) };
    let (has_nothing_else, elsewhere) = (staged.has_nothing_else(), staged.describe_unsaved());
    for copy_out in &mut staged.copy_outs {
        // A drain's PATH need never appear, unless that leaves the job's output behind.
        copy_out.absent &= copy_out.verb == Verb::StageOut || !has_nothing_else;
        if copy_out.absent && !has_nothing_else {
            copy_out.outcome = Outcome::refused(format!("{ABSENT}, and {elsewhere}"));
        }
    }
    Ok(staged)
}

fn count_unsaved(instance: &Instance, transfers: &Transfers) -> Option<Unsaved> {
    let nodes: Vec<NodeStatus> = instance.ask(&Request::Status).ok()?;
    let down = handle::down_ranks(&nodes);
    if !down.is_empty() && instance.spec().copies == 1 {
        return None;
    }
    let mut saved: Vec<_> = transfers.at_end().map(|(_, it)| it.path.clone()).collect();
    // What the job itself has had copied in or out since its start is safe too.
    let at_start: Vec<_> =
        instance.spec().transfers.at_start().map(|(_, it)| shown(&it.path)).collect();
    let on_request = nodes.iter().flat_map(|node| &node.transfers).filter(|it| {
        it.state == TransferState::Complete
            && (it.kind == TransferKind::StageOut || !at_start.contains(&it.path))
    });
    saved.extend(
        on_request.map(|it| if it.path == "." { Vec::new() } else { it.path.clone().into() }),
    );
    instance.ask::<Unsaved>(&Request::CountUnsaved { saved, down }).ok().filter(|it| it.is_exact)
}

/// What a drain has copied since it began.
fn drained(instance: &Instance, Transfer { path, location }: &Transfer) -> Totals {
    let nodes: Vec<NodeStatus> = instance.ask(&Request::Status).unwrap_or_default();
    let mut sum = Totals::default();
    for drain in nodes.iter().flat_map(|node| &node.staging.drains) {
        if drain.path == shown(path) && drain.destination == location.to_string() {
            sum += drain.drained;
        }
    }
    sum
}

pub(crate) fn amount(totals: Totals) -> String {
    format!("{} in {}", units::size(totals.bytes), units::count(totals.files, "file"))
}

/// Stages in, attaches datasets and buffers, and starts drains. It stops at the first that fails.
pub(crate) fn copy_in(
    instance: &Instance,
    transfers: &Transfers,
    check: CancelCheck,
) -> Result<()> {
    for (verb, transfer) in transfers.at_start() {
        let outcome = run(instance, transfers, *verb, transfer, check)
            .with_context(|| title(*verb, transfer))?;
        if !outcome.is_complete() {
            bail!(failure(*verb, transfer, &outcome));
        }
    }
    Ok(())
}

/// Stages out and finishes drains. One that fails does not stop the others.
///
/// With `is_final` false the job goes on, and so must its drains.
pub(crate) fn copy_all_out(
    instance: &Instance,
    transfers: &Transfers,
    is_final: bool,
    check: CancelCheck,
) -> Result<Vec<CopyOut>> {
    let mut copy_outs = Vec::new();
    for (verb, transfer) in transfers.at_end() {
        let absent = instance.ask(&Request::IsAbsent { path: transfer.path.clone() });
        // A buffer has no PATH to mistype.
        let absent = absent.unwrap_or(false) && *verb != Verb::AttachBuffer;
        let outcome = match verb {
            Verb::StageOut if absent => Ok(Outcome::refused(ABSENT)),
            Verb::StageOut => run(instance, transfers, Verb::StageOut, transfer, check),
            Verb::AttachBuffer if is_final => {
                run(instance, transfers, Verb::FinishBuffer, transfer, check)
            }
            _ if is_final => run(instance, transfers, Verb::FinishDrain, transfer, check),
            _ => instance.ask(&Request::WaitForDrains),
        };
        let outcome = match outcome {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            outcome => outcome.unwrap_or_else(Outcome::refused),
        };
        let drained = (*verb != Verb::StageOut && is_final).then(|| {
            // In a rescue no drain has run, and there is only this last copy.
            let whole = drained(instance, transfer);
            if whole.files < outcome.copied.files { outcome.copied } else { whole }
        });
        if let Some(drained) = drained.filter(|_| outcome.is_complete()) {
            let whole =
                Outcome { copied: drained, unchanged: Totals::default(), ..outcome.clone() };
            output::say(format_args!("{}: {} in all", title(*verb, transfer), summary(&whole)));
        }
        warnings(&outcome).iter().for_each(output::say);
        // A PATH that the job has drained and then removed is no mistake.
        let absent = absent && (*verb == Verb::StageOut || drained.is_some_and(|it| it.files == 0));
        let (verb, transfer) = (*verb, transfer.clone());
        copy_outs.push(CopyOut { verb, transfer, outcome, absent, drained });
    }
    Ok(copy_outs)
}

fn run(
    instance: &Instance,
    transfers: &Transfers,
    verb: Verb,
    transfer: &Transfer,
    check: CancelCheck,
) -> Result<Outcome> {
    let options = transfers.options_for(verb);
    let request = Request::Transfer { verb, transfer: transfer.clone(), options };
    let title = title(verb, transfer);
    let mut meter = Meter::new(&title, check);
    let outcome: Outcome = instance.follow(&request, &mut meter)?;
    let elapsed = units::duration(meter.finish());
    if outcome.is_complete() && matches!(verb, Verb::StageIn | Verb::Unpack | Verb::StageOut) {
        output::say(format_args!("{title}: {} in {elapsed}", summary(&outcome)));
    }
    Ok(outcome)
}

fn title(verb: Verb, Transfer { path, location }: &Transfer) -> String {
    transfers::title(verb, &shown(path), location)
}

fn summary(outcome: &Outcome) -> String {
    let copied = outcome.copied;
    let mut text = format!("{}, {}", units::count(copied.files, "file"), units::size(copied.bytes));
    if outcome.unchanged.files > 0 {
        let _ = write!(text, " ({} there already)", outcome.unchanged.files);
    }
    if outcome.skipped_count > 0 {
        let _ = write!(text, " (left out: {} sockets, FIFOs or devices)", outcome.skipped_count);
    }
    text
}

/// A line for each file that is unfinished or in conflict, up to a few.
pub(crate) fn warnings(outcome: &Outcome) -> Vec<String> {
    const SHOWN_MAX: usize = 5;
    let mut lines = Vec::new();
    for (word, plural, files) in [
        ("unfinished", "unfinished files", &outcome.unfinished),
        ("conflict", "conflicts", &outcome.conflicts),
    ] {
        let first = files.iter().take(SHOWN_MAX);
        lines.extend(first.map(|file| format!("{word}: {}: {}", file.path, file.reason)));
        if let more @ 1.. = files.len().saturating_sub(SHOWN_MAX) {
            lines.push(format!("and {more} more {plural}"));
        }
    }
    lines
}

fn failure(verb: Verb, transfer: &Transfer, outcome: &Outcome) -> String {
    format!("{} failed: {}", title(verb, transfer), shortfall(outcome))
}

/// Says what an incomplete transfer lacks, one path a line.
pub(crate) fn shortfall(outcome: &Outcome) -> String {
    let missing = (outcome.failed_count > 0).then(|| format!("{} missing:", outcome.failed_count));
    let mut text = outcome.error.iter().cloned().chain(missing).collect::<Vec<_>>().join("; ");
    for failure in &outcome.failed {
        let _ = write!(text, "\n  {}: {}", failure.path, failure.reason);
    }
    if let more @ 1.. = outcome.failed_count.saturating_sub(outcome.failed.len() as u64) {
        let _ = write!(text, "\n  and {more} more, which the log lists");
    }
    if let Some(waiting) = &outcome.waiting {
        let _ = write!(text, "\n  what has arrived waits for a retry in {waiting}");
    }
    text
}

/// Fails with all that is missing, unless every copy is complete.
pub(crate) fn verdict<'a>(copy_outs: impl IntoIterator<Item = &'a CopyOut>) -> Result<()> {
    let failed = copy_outs.into_iter().filter(|copy_out| !copy_out.outcome.is_complete());
    let failures: Vec<_> = failed.map(|it| failure(it.verb, &it.transfer, &it.outcome)).collect();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
