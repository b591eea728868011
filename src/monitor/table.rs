//! The table of nodes on a terminal: sums since the start for `status`, and rates for `top`.

use std::cmp::Reverse;
use std::time::Duration;

use mayfly_daemon::activity::{Activity, TransferKind, TransferState, TransferStatus};
use mayfly_daemon::control::{DeviceStatus, NodeState, NodeStatus, Verb};
use mayfly_staging::{DrainStatus, printable};

use super::overview::Overview;
use super::summary;
use crate::instance::transfers;
use crate::ui::units;

const SUMS: [&str; 3] = ["READ", "WRITTEN", "OPS"];
const RATES: [&str; 3] = ["READ/s", "WRITTEN/s", "OPS/s"];
const LEVELS: [&str; 7] = ["P50", "P99", "LOCAL", "ENTRIES", "STORED", "CACHED", "CAPACITY"];
const DEVICES: [&str; 9] =
    ["NODE", "STATE", "DEVICE", "READ", "WRITTEN", "QUEUED", "ERRORS", "FREE", "SIZE"];
/// The columns before these hold words, and are set flush left.
const FIRST_FIGURE: usize = 3;
/// Keeps most columns of `top` from moving as their figures change.
const FIGURE_WIDTH_MIN: usize = 5;

/// The lines of `mayfly status`.
pub(crate) fn sums(overview: &Overview) -> Vec<String> {
    let activities = overview.nodes.iter().map(|node| node.activity.clone()).collect();
    let mut lines = lines(overview, activities, (SUMS, 1.0), usize::MAX);
    if overview.nodes.iter().any(|node| node.devices.len() > 1) {
        lines.push(String::new());
        lines.extend(devices(overview));
    }
    lines
}

fn devices(overview: &Overview) -> impl Iterator<Item = String> {
    let row = |rank: u16, device: &DeviceStatus| {
        let size = |bytes: Option<u64>| bytes.map_or("-".into(), units::short_size);
        vec![
            rank.to_string(),
            if device.errors == 0 { "ok" } else { "failing" }.into(),
            device.path.parent().unwrap_or(&device.path).display().to_string(),
            units::short_size(device.read_bytes),
            units::short_size(device.written_bytes),
            units::short_number(device.queued),
            units::short_number(device.errors),
            size(device.free_bytes),
            size(device.total_bytes),
        ]
    };
    let mut rows = vec![DEVICES.map(String::from).into()];
    for node in &overview.nodes {
        rows.extend(node.devices.iter().map(|device| row(node.rank, device)));
    }
    align(&rows).into_iter().map(|line| printable(line.as_bytes()))
}

/// The lines of `mayfly top`: no more than `height`, if a few nodes still fit.
pub(crate) fn rates(earlier: &Overview, now: &Overview, height: usize) -> Vec<String> {
    let added = |(before, node): (&NodeStatus, &NodeStatus)| match before.state {
        NodeState::Up => node.activity.since(&before.activity),
        NodeState::Down => Activity::default(),
    };
    let seconds = (now.elapsed_seconds - earlier.elapsed_seconds).max(1e-3);
    lines(now, earlier.nodes.iter().zip(&now.nodes).map(added).collect(), (RATES, seconds), height)
}

fn lines(
    overview: &Overview,
    activities: Vec<Activity>,
    (flows, seconds): ([&str; 3], f64),
    height: usize,
) -> Vec<String> {
    let head = ["NODE", "STATE", "HOST"].into_iter().chain(flows).chain(LEVELS);
    let mut rows = vec![head.map(String::from).collect()];
    let mut notes = notes(overview);
    let mut nodes: Vec<_> = overview.nodes.iter().zip(&activities).collect();
    // The title, the head and the total take a line each.
    let rows_max = height.saturating_sub(notes.len() + 3).max(2);
    if nodes.len() > rows_max {
        nodes.sort_by_key(|(node, activity)| {
            let bytes = activity.read.bytes.saturating_add(activity.written.bytes);
            (node.state == NodeState::Up, !node.slow, Reverse(bytes))
        });
        notes.insert(0, format!("and {} quieter nodes", nodes.drain(rows_max - 1..).count()));
    }
    rows.extend(nodes.iter().map(|(node, activity)| row(node, activity, seconds)));
    if overview.nodes.len() > 1 {
        let all = NodeStatus {
            entries: overview.sum(|node| node.entries),
            stored_bytes: overview.sum(|node| node.stored_bytes),
            cached_bytes: overview.sum(|node| node.cached_bytes),
            capacity_bytes: overview.sum(|node| node.capacity_bytes),
            ..NodeStatus::default()
        };
        let activity = activities.iter().fold(Activity::default(), |sum, one| sum.plus(one));
        let words = ["all", "", ""].map(String::from);
        rows.push(words.into_iter().chain(figures(&all, &activity, seconds)).collect());
    }
    let age = units::duration(Duration::from_secs_f64(overview.elapsed_seconds));
    let title = format!("{} at {}, up for {age}", overview.name, overview.mount.display());
    let lines = [title].into_iter().chain(align(&rows)).chain(notes);
    lines.map(|line| printable(line.trim_end().as_bytes())).collect()
}

fn row(node: &NodeStatus, activity: &Activity, seconds: f64) -> Vec<String> {
    let mut cells = vec![node.rank.to_string(), state(node).to_owned()];
    if node.state == NodeState::Up {
        cells.push(node.host.clone().unwrap_or_default());
        cells.extend(figures(node, activity, seconds));
    }
    cells
}

pub(super) fn state(node: &NodeStatus) -> &'static str {
    match node.state {
        NodeState::Down => "down",
        NodeState::Up if node.slow => "slow",
        NodeState::Up => "up",
    }
}

fn figures(node: &NodeStatus, activity: &Activity, seconds: f64) -> [String; 10] {
    let (latency, rate) = (activity.latency(), |count: u64| (count as f64 / seconds) as u64);
    [
        units::short_size(rate(activity.read.bytes)),
        units::short_size(rate(activity.written.bytes)),
        units::short_number(rate(latency.count)),
        units::latency(latency.p50_seconds).replace(' ', ""),
        units::latency(latency.p99_seconds).replace(' ', ""),
        units::percent(activity.local_share()),
        units::short_number(node.entries),
        units::short_size(node.stored_bytes),
        units::short_size(node.cached_bytes),
        units::short_size(node.capacity_bytes),
    ]
}

fn align(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        let widths = rows.iter().filter_map(|row| Some(row.get(column)?.chars().count()));
        widths.max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let cell = |(column, text): (usize, &String)| match column {
        ..FIRST_FIGURE => format!("{text:0$} ", widths[column]),
        _ => format!(" {text:>0$}", widths[column].max(FIGURE_WIDTH_MIN)),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect()).collect()
}

/// What goes beneath the nodes: their troubles, and how staging is getting on.
fn notes(overview: &Overview) -> Vec<String> {
    let mut notes = overview.troubles();
    let running = overview.transfers().filter(|it| it.state == TransferState::Running);
    notes.extend(running.map(|transfer| {
        let TransferStatus { done, found, .. } = transfer;
        let rate = (done.bytes as f64 / transfer.elapsed_seconds.max(1e-3)) as u64;
        let [bytes, all_bytes, rate] = [done.bytes, found.bytes, rate].map(units::size);
        let files = format!("{}/{} files", done.files, found.files);
        format!("{}: {bytes}/{all_bytes}, {rate}/s, {files}", title(transfer))
    }));
    notes.extend(overview.nodes.iter().flat_map(|node| &node.staging.drains).map(drain_line));
    notes.extend(summary::staging(overview));
    notes
}

pub(crate) fn drain_line(drain: &DrainStatus) -> String {
    let DrainStatus { path, destination, drained, pending, error, unfinished, .. } = drain;
    let [drained, pending] = [drained, pending]
        .map(|it| format!("{}, {}", units::count(it.files, "file"), units::size(it.bytes)));
    let error = error.as_ref().map(|error| format!("; failing: {error}")).unwrap_or_default();
    let title = transfers::title(Verb::StartDrain, path, destination);
    let unfinished =
        unfinished.first().map(|it| format!("; unfinished {}: {}", it.path, it.reason));
    format!("{title}: {drained} copied; {pending} to go{error}{}", unfinished.unwrap_or_default())
}

pub(super) fn title(TransferStatus { kind, path, location, .. }: &TransferStatus) -> String {
    let verb = match kind {
        TransferKind::StageIn => Verb::StageIn,
        TransferKind::StageOut => Verb::StageOut,
        TransferKind::Drain => Verb::FinishDrain,
    };
    transfers::title(verb, path, location)
}
