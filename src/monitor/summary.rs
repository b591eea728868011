//! The few lines with which a job ends.

use std::time::Duration;

use mayfly_daemon::activity::TransferKind;
use mayfly_staging::{Totals, shown};

use super::benefit;
use super::overview::Overview;
use crate::instance::StageOutResult;
use crate::instance::staging::amount;
use crate::ui::units;

pub(crate) fn lines(overview: &Overview, staged: Option<&StageOutResult>) -> Vec<String> {
    let activity = &overview.activity;
    let age = units::duration(Duration::from_secs_f64(overview.elapsed_seconds));
    let nodes = units::count(overview.nodes.len() as u64, "node");
    let local = activity.local_share().map(|share| units::percent(Some(share)));
    let local = local.map(|share| format!(", {share} served on the same node")).unwrap_or_default();
    let waited = units::latency(Some(activity.waited_seconds));
    let operations = units::count(activity.latency().count, "operation");
    let details = [
        format!("read {}{local}", amount(activity.read)),
        format!("wrote {}", amount(activity.written)),
    ]
    .into_iter()
    .chain(staging(overview))
    .chain((activity.read_of_sources.bytes > 0).then(|| overview.spared.sentence()))
    .chain(benefit::checkpoint_lines(&overview.nodes))
    .chain(staged.into_iter().flat_map(unsaved))
    .chain([format!("programs waited {waited} on Mayfly, in {operations}")])
    .chain(overview.troubles());
    let title = format!("{} ran for {age} on {nodes}", overview.name);
    [title].into_iter().chain(details.map(|detail| format!("  {detail}"))).collect()
}

/// What has been staged, if anything.
pub(super) fn staging(overview: &Overview) -> Option<String> {
    let activity = &overview.activity;
    let (mut staged_out, mut drained) = (activity.staged_out, Totals::default());
    // The daemons count the end of a drain as a stage-out.
    for last in overview.transfers().filter(|it| it.kind == TransferKind::Drain) {
        staged_out.files = staged_out.files.saturating_sub(last.done.files);
        staged_out.bytes = staged_out.bytes.saturating_sub(last.done.bytes);
    }
    for drain in overview.nodes.iter().flat_map(|node| &node.staging.drains) {
        drained += drain.drained;
    }
    let copies =
        [("staged in", activity.staged_in), ("drained", drained), ("staged out", staged_out)];
    let copies = copies.into_iter().filter(|(_, totals)| totals.files > 0);
    let mut parts: Vec<_> = copies.map(|(what, all)| format!("{what} {}", amount(all))).collect();
    if let bytes @ 1.. = overview.sum(|node| node.staging.dataset_source_bytes) {
        parts.push(format!("loaded {} of datasets", units::size(bytes)));
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// What the job has written that has reached no destination.
fn unsaved(staged: &StageOutResult) -> Vec<String> {
    let elsewhere = staged.unsaved.iter().filter(|it| it.totals.files > 0).map(|it| {
        format!("written and not saved: {}, such as {}", amount(it.totals), it.examples.join(", "))
    });
    let failed = staged.copy_outs.iter().filter(|it| !it.outcome.is_complete() && !it.absent);
    let failed = failed.map(|it| format!("not saved in full: {}", shown(&it.transfer.path)));
    elsewhere.chain(failed).collect()
}
