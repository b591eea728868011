//! Whether Mayfly has helped: what the sources were spared, and how long checkpoints held the job.

use mayfly_daemon::activity::Activity;
use mayfly_daemon::control::NodeStatus;
use mayfly_staging::{Checkpoint, Totals};
use serde::Serialize;

use crate::instance::staging::amount;
use crate::ui::units;

/// What programs have read of datasets and buffers, less what the daemons have read at the sources.
/// The field names are a promise to users.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Spared {
    pub(super) files: u64,
    pub(super) bytes: u64,
    /// What the bytes would have taken at the speed that the sources have shown, all nodes at once.
    pub(super) seconds: f64,
}

impl Spared {
    pub(super) fn of(activity: &Activity, nodes: &[NodeStatus]) -> Spared {
        let Totals { mut files, mut bytes } = activity.read_of_sources;
        let mut bytes_per_second = 0.0;
        for staging in nodes.iter().map(|node| &node.staging) {
            files = files.saturating_sub(staging.dataset_source_files);
            bytes = bytes.saturating_sub(staging.dataset_source_bytes);
            if staging.dataset_source_seconds > 0.0 {
                bytes_per_second +=
                    staging.dataset_source_bytes as f64 / staging.dataset_source_seconds;
            }
        }
        let seconds = if bytes_per_second > 0.0 { bytes as f64 / bytes_per_second } else { 0.0 };
        Spared { files, bytes, seconds }
    }

    pub(super) fn sentence(&self) -> String {
        let reads = units::count(self.files, "file read");
        let (bytes, time) = (units::size(self.bytes), units::latency(Some(self.seconds)));
        match self.bytes {
            0 => "spared the sources nothing: no more was read than was loaded".to_owned(),
            _ => {
                format!("spared the sources {reads} and {bytes}, or {time} at their measured speed")
            }
        }
    }
}

/// The latest checkpoints of each drain and buffer, with their paths at the destination.
pub(super) fn checkpoints(nodes: &[NodeStatus]) -> Vec<(String, &Checkpoint)> {
    let mut all = Vec::new();
    for drain in nodes.iter().flat_map(|node| &node.staging.drains) {
        let place = |it: &Checkpoint| match it.path.as_str() {
            "" | "." => drain.destination.clone(),
            path => format!("{}/{path}", drain.destination.trim_end_matches('/')),
        };
        all.extend(drain.checkpoints.iter().map(|it| (place(it), it)));
    }
    all
}

pub(super) fn checkpoint_lines(nodes: &[NodeStatus]) -> Vec<String> {
    const SHOWN_MAX: usize = 5;
    let all = checkpoints(nodes);
    let (earlier, latest) = all.split_at(all.len().saturating_sub(SHOWN_MAX));
    let times = |held, arrived| {
        let [held, arrived] = [held, arrived].map(|seconds| units::latency(Some(seconds)));
        format!("held the job {held}, and took {arrived} to arrive")
    };
    let sum = |seconds: fn(&Checkpoint) -> f64| earlier.iter().map(|(_, it)| seconds(it)).sum();
    let earlier = (!earlier.is_empty()).then(|| {
        let count = units::count(earlier.len() as u64, "earlier checkpoint");
        format!("{count} {}", times(sum(|it| it.held_seconds), sum(|it| it.arrived_seconds)))
    });
    let latest = latest.iter().map(|(place, it)| {
        format!(
            "checkpoint {place} ({}) {}",
            amount(it.saved),
            times(it.held_seconds, it.arrived_seconds)
        )
    });
    earlier.into_iter().chain(latest).collect()
}
