//! Has an instance carry out [`Transfers`], and tells the user what has arrived and what has not.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{Request, Transfer, Verb};
use mayfly_daemon::staging::{Outcome, printable};

use crate::instance::Instance;
use crate::progress::{Check, Meter};
use crate::signals::Interrupted;
use crate::transfers::{self, Transfers};
use crate::{program, units};

/// How one copy out has ended.
pub(crate) struct Delivery {
    verb: Verb,
    pub(crate) transfer: Transfer,
    pub(crate) outcome: Outcome,
    /// There was nothing at its PATH.
    pub(crate) absent: bool,
}

/// Stages in, attaches datasets and starts drains. It stops at the first that fails.
pub(crate) fn bring_in(instance: &Instance, transfers: &Transfers, check: Check) -> Result<()> {
    for (verb, transfer) in transfers.at_start() {
        let outcome = run(instance, transfers, *verb, transfer, check)?;
        if !outcome.is_complete() {
            bail!(complaint(*verb, transfer, &outcome));
        }
    }
    Ok(())
}

/// Stages out and finishes drains. One that fails does not stop the others.
///
/// With `for_good` false the job goes on, and so must its drains.
pub(crate) fn take_out(
    instance: &Instance,
    transfers: &Transfers,
    for_good: bool,
    check: Check,
) -> Result<Vec<Delivery>> {
    let mut deliveries = Vec::new();
    for (verb, transfer) in transfers.at_end() {
        let absent = instance.ask(&Request::IsAbsent { path: transfer.path.clone() });
        let absent = absent.unwrap_or(false) && *verb == Verb::StageOut;
        let outcome = match verb {
            _ if absent => Ok(Outcome::refused("there is no such file or folder in the mount")),
            Verb::StageOut => run(instance, transfers, Verb::StageOut, transfer, check),
            _ if for_good => run(instance, transfers, Verb::FinishDrain, transfer, check),
            _ => instance.ask(&Request::WaitForDrains),
        };
        let outcome = match outcome {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            outcome => outcome.unwrap_or_else(Outcome::refused),
        };
        deliveries.push(Delivery { verb: *verb, transfer: transfer.clone(), outcome, absent });
    }
    Ok(deliveries)
}

fn run(
    instance: &Instance,
    transfers: &Transfers,
    verb: Verb,
    transfer: &Transfer,
    check: Check,
) -> Result<Outcome> {
    let options = transfers.options_for(verb);
    let request = Request::Transfer { verb, transfer: transfer.clone(), options };
    let title = title(verb, transfer);
    let mut meter = Meter::new(&title, check);
    let outcome: Outcome = instance.follow(&request, &mut meter).with_context(|| title.clone())?;
    let elapsed = units::duration(meter.finish());
    if outcome.is_complete() && !matches!(verb, Verb::AttachDataset | Verb::StartDrain) {
        program::say(format_args!("{title}: {} in {elapsed}", summary(&outcome)));
    }
    Ok(outcome)
}

fn title(verb: Verb, Transfer { path, location }: &Transfer) -> String {
    transfers::title(verb, &printable(path), location)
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

fn complaint(verb: Verb, transfer: &Transfer, outcome: &Outcome) -> String {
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
    text
}

/// Fails with all that is missing, unless every delivery is complete.
pub(crate) fn verdict<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> Result<()> {
    let failed = deliveries.into_iter().filter(|delivery| !delivery.outcome.is_complete());
    let complaints: Vec<_> =
        failed.map(|it| complaint(it.verb, &it.transfer, &it.outcome)).collect();
    ensure!(complaints.is_empty(), complaints.join("\n"));
    Ok(())
}
