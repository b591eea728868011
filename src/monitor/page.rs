//! The report as one HTML page. It has no script and loads nothing, and its policy forbids both.

use std::time::Duration;

use mayfly_daemon::activity::TransferState;
use mayfly_daemon::control::NodeStatus;

use super::chart::{Series, Unit};
use super::overview::Overview;
use super::report::{Report, Step};
use super::{benefit, chart, table};
use crate::ui::units;
use crate::ui::units::{count, latency, percent, size};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"#;
const STYLE: &str = include_str!("page.css");

pub(super) fn render(report: &Report) -> String {
    let overview = &report.overview;
    let (name, mount) = (escape(&overview.name), escape(&overview.mount.to_string_lossy()));
    let age = units::duration(Duration::from_secs_f64(overview.elapsed_seconds));
    let nodes = count(overview.nodes.len() as u64, "node");
    let trouble = |text: &String| format!("<p class=\"trouble\">{}</p>\n", escape(text));
    [
        format!("{HEAD}<title>Mayfly: {name}</title>\n<style>\n{STYLE}</style>\n"),
        format!("<h1>Mayfly: {name}</h1>\n<p>{age} on {nodes}, at {mount}</p>\n"),
        overview.troubles().iter().map(trouble).collect(),
        cards(overview),
        benefit(overview),
        timelines(report),
        balance(overview),
        busiest_files(report),
        operations(overview),
        transfers(overview),
    ]
    .concat()
}

fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (letter, entity)| text.replace(*letter, entity))
}

/// Every cell is escaped here.
fn grid<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let head = head.map(|cell| format!("<th>{cell}</th>")).concat();
    let row = |cells: [String; N]| cells.map(|cell| format!("<td>{}</td>", escape(&cell))).concat();
    let rows: String = rows.map(|cells| format!("<tr>{}</tr>\n", row(cells))).collect();
    match rows.is_empty() {
        true => "<p>None.</p>\n".to_owned(),
        false => format!("<div class=\"table\"><table>\n<tr>{head}</tr>\n{rows}</table></div>\n"),
    }
}

fn cards(overview: &Overview) -> String {
    let all = &overview.activity;
    let files = |totals: mayfly_staging::Totals| count(totals.files, "file");
    let loaded_bytes = overview.sum(|node| node.staging.dataset_source_bytes);
    let staged_in_bytes = all.staged_in.bytes.saturating_add(loaded_bytes);
    let cards = [
        (size(all.read.bytes), format!("read, {}", files(all.read))),
        (size(all.written.bytes), format!("written, {}", files(all.written))),
        (percent(all.local_share()), "of reads were local".to_owned()),
        (latency(Some(all.waited_seconds)), "waited on Mayfly".to_owned()),
        (size(staged_in_bytes), "staged in or loaded".to_owned()),
        (size(all.staged_out.bytes), "staged out".to_owned()),
    ];
    let cards = cards.map(|(figure, words)| format!("<div><b>{figure}</b>{words}</div>\n"));
    format!("<div class=\"cards\">\n{}</div>\n", cards.concat())
}

fn benefit(overview: &Overview) -> String {
    let rows = benefit::checkpoints(&overview.nodes).into_iter().map(|(place, it)| {
        let [held, arrived] = [it.held_seconds, it.arrived_seconds].map(Some).map(latency);
        [place, it.saved.files.to_string(), size(it.saved.bytes), held, arrived]
    });
    let spared = match overview.activity.read_of_sources.bytes {
        0 => String::new(),
        _ => format!("<p>Mayfly {}.</p>\n", overview.spared.sentence()),
    };
    let head = ["Checkpoint", "Files", "Bytes", "Held the job", "Took to arrive"];
    format!("{spared}<h2>Checkpoints</h2>\n{}", grid(head, rows))
}

fn timelines(report: &Report) -> String {
    let series =
        |name, value: fn(&Step) -> f64| Series(name, report.timeline.iter().map(value).collect());
    let seconds = report.overview.elapsed_seconds;
    let flows = [
        series("staged", |step| step.staged_bytes_per_second),
        series("read", |step| step.read_bytes_per_second),
        series("written", |step| step.written_bytes_per_second),
    ];
    let operations = [series("operations", |step| step.operations_per_second)];
    let stored = [series("stored", |step| step.stored_bytes as f64)];
    let waiting = [series("waiting", |step| step.waiting_threads)];
    let charts = [
        chart::timeline("Bytes per second", seconds, Unit::Bytes, &flows),
        chart::timeline("Operations per second", seconds, Unit::Number, &operations),
        chart::timeline("Bytes stored", seconds, Unit::Bytes, &stored),
        chart::timeline("Threads waiting on Mayfly", seconds, Unit::Number, &waiting),
    ];
    format!("<h2>Timeline</h2>\n<div class=\"charts\">\n{}</div>\n", charts.concat())
}

fn balance(overview: &Overview) -> String {
    let series = |name, value: fn(&NodeStatus) -> u64| {
        Series(name, overview.nodes.iter().map(|node| value(node) as f64).collect())
    };
    let held = [series("stored", |it| it.stored_bytes), series("cached", |it| it.cached_bytes)];
    let moved = [
        series("read", |node| node.activity.read.bytes),
        series("written", |node| node.activity.written.bytes),
    ];
    let head =
        ["Node", "State", "Entries", "Stored", "Cached", "Read", "Local", "Written", "Waited"];
    let rows = overview.nodes.iter().map(|node| {
        [
            format!("{} {}", node.rank, node.host.as_deref().unwrap_or_default()),
            table::state(node).to_owned(),
            node.entries.to_string(),
            size(node.stored_bytes),
            size(node.cached_bytes),
            size(node.activity.read.bytes),
            percent(node.activity.local_share()),
            size(node.activity.written.bytes),
            latency(Some(node.activity.waited_seconds)),
        ]
    });
    format!(
        "<h2>Balance between nodes</h2>\n<div class=\"charts\">\n{}{}</div>\n\
         <details><summary>Each node's figures</summary>\n{}</details>\n",
        chart::by_node("Held at the end", Unit::Bytes, &held),
        chart::by_node("Moved by programs", Unit::Bytes, &moved),
        grid(head, rows)
    )
}

fn busiest_files(report: &Report) -> String {
    let rows = report.busiest_files.iter().map(|file| {
        let path = file.path.as_deref().unwrap_or("(a deleted file)");
        [path.to_owned(), size(file.read_bytes), size(file.written_bytes)]
    });
    format!("<h2>Busiest files</h2>\n{}", grid(["Path", "Read", "Written"], rows))
}

fn operations(overview: &Overview) -> String {
    let used = overview.activity.operations.iter().filter(|(_, kind)| kind.count > 0);
    let rows = used.map(|(operation, kind)| {
        let [median, tail, all] =
            [kind.p50_seconds, kind.p99_seconds, Some(kind.total_seconds)].map(latency);
        [operation.name(), kind.count.to_string(), median, tail, all]
    });
    let head = ["Kind", "Count", "Median", "99th percentile", "Time in the daemons"];
    format!("<h2>Operations</h2>\n{}", grid(head, rows))
}

fn transfers(overview: &Overview) -> String {
    let rows = overview.transfers().map(|transfer| {
        let state = match transfer.state {
            TransferState::Running => "running",
            TransferState::Complete => "complete",
            TransferState::Failed => "failed",
        };
        let (done, time) = (transfer.done, latency(Some(transfer.elapsed_seconds)));
        [table::title(transfer), state.to_owned(), done.files.to_string(), size(done.bytes), time]
    });
    format!("<h2>Staging</h2>\n{}", grid(["Copy", "State", "Files", "Bytes", "Time"], rows))
}
