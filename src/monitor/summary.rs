//! The few lines with which a job ends.

use std::time::Duration;

use mayfly_daemon::staging::Totals;

use super::overview::Overview;
use crate::instance::Instance;
use crate::units;

/// Empty if no daemon answers.
pub(crate) fn of(instance: &Instance) -> Vec<String> {
    Overview::of(instance).as_ref().map(lines).unwrap_or_default()
}

pub(super) fn lines(overview: &Overview) -> Vec<String> {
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
    .chain([format!("programs waited {waited} on Mayfly, in {operations}")])
    .chain(overview.troubles());
    let title = format!("{} ran for {age} on {nodes}", overview.name);
    [title].into_iter().chain(details.map(|detail| format!("  {detail}"))).collect()
}

/// What has been staged, if anything.
pub(super) fn staging(overview: &Overview) -> Option<String> {
    let activity = &overview.activity;
    let copies = [("staged in", activity.staged_in), ("staged out", activity.staged_out)];
    let copies = copies.into_iter().filter(|(_, totals)| totals.files > 0);
    let mut parts: Vec<_> = copies.map(|(what, all)| format!("{what} {}", amount(all))).collect();
    if let bytes @ 1.. = overview.sum(|node| node.staging.dataset_source_bytes) {
        parts.push(format!("loaded {} of datasets", units::size(bytes)));
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

fn amount(totals: Totals) -> String {
    format!("{} in {}", units::size(totals.bytes), units::count(totals.files, "file"))
}
