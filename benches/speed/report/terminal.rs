//! The results as the table that a run prints.

use std::fmt::Write;

use super::results::{Results, figure};

pub(crate) fn table(results: &Results) -> String {
    let mut lines = vec![
        [
            "Work",
            "File system",
            "Median",
            "Of the reference",
            "p50 µs",
            "p99 µs",
            "CPU s",
            "Daemon MiB",
            "Goal",
        ]
        .map(String::from),
    ];
    let optional = |value: Option<f64>| value.map(figure).unwrap_or_default();
    lines.extend(results.rows.iter().map(|row| {
        [
            row.work.clone(),
            row.file_system.clone(),
            row.amount(),
            row.share_of_reference
                .map(|share| format!("{:.1}%", share * 100.0))
                .unwrap_or_default(),
            optional(row.latency_median_us),
            optional(row.latency_p99_us),
            optional(row.cpu_seconds),
            optional(row.daemon_peak_bytes.map(|bytes| (bytes >> 20) as f64)),
            row.verdict(),
        ]
    }));
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let mut table = String::new();
    for line in &lines {
        for (column, cell) in line.iter().enumerate() {
            _ = if column < 2 {
                write!(table, "{cell:<0$}  ", width(column))
            } else {
                write!(table, "{cell:>0$}  ", width(column))
            };
        }
        table.truncate(table.trim_end().len());
        table.push('\n');
    }
    for note in &results.notes {
        _ = writeln!(table, "\n{note}");
    }
    table
}
