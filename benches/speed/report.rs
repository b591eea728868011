//! The results: medians over the rounds, as a table and as JSON.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::chart;
use crate::target::is_reference;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    PerSecond,
    MibPerSecond,
    Microseconds,
    Milliseconds,
    Mib,
    Percent,
}

impl Unit {
    pub(crate) fn symbol(self) -> &'static str {
        match self {
            Unit::PerSecond => "/s",
            Unit::MibPerSecond => "MiB/s",
            Unit::Microseconds => "µs",
            Unit::Milliseconds => "ms",
            Unit::Mib => "MiB",
            Unit::Percent => "%",
        }
    }

    /// How fast `value` is, where `reference` is 1.
    fn speed(self, value: f64, reference: f64) -> Option<f64> {
        match self {
            Unit::PerSecond | Unit::MibPerSecond => Some(value / reference),
            Unit::Microseconds | Unit::Milliseconds => Some(reference / value),
            Unit::Mib | Unit::Percent => None,
        }
    }
}

/// One round of one work on one file system.
#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Sample {
    pub(crate) value: f64,
    pub(crate) latencies_us: Vec<f64>,
    /// Of the clients, and of Mayfly's daemons on this machine.
    pub(crate) cpu_seconds: Option<f64>,
    /// The largest daemon's peak resident memory so far, shared memory included.
    pub(crate) daemon_bytes: Option<u64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Sample {
        Sample { value, ..Sample::default() }
    }
}

impl Sample {
    /// Turns the rate of `clients` together into the seconds that an operation takes, by `scale`.
    pub(crate) fn into_time(self, clients: u16, scale: f64) -> Sample {
        Sample { value: f64::from(clients) / self.value * scale, ..self }
    }
}

#[derive(Serialize, Deserialize)]
struct Series {
    work: String,
    target: String,
    unit: Unit,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
pub(crate) struct Row<'a> {
    pub(crate) work: &'a str,
    pub(crate) file_system: &'a str,
    pub(crate) unit: Unit,
    pub(crate) median: f64,
    rounds: Vec<f64>,
    /// Speed, so more is better for times too. Outside the mount it is of the speed with no shim.
    pub(crate) share_of_tmpfs: Option<f64>,
    latency_median_us: Option<f64>,
    latency_p99_us: Option<f64>,
    cpu_seconds: Option<f64>,
    daemon_peak_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Report {
    series: Vec<Series>,
    /// What was left out, and why.
    notes: Vec<String>,
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len().saturating_sub(1) as f64 * share).round() as usize).copied()
}

/// Three significant digits, or all before the point.
pub(crate) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.01).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

impl Series {
    fn median(&self) -> f64 {
        quantile(self.samples.iter().map(|sample| sample.value), 0.5).unwrap_or(f64::NAN)
    }
}

impl Report {
    pub(crate) fn add(&mut self, work: &str, target: &str, unit: Unit, sample: Sample) {
        match self.series.iter_mut().find(|series| series.work == work && series.target == target) {
            Some(series) => series.samples.push(sample),
            None => {
                let place = self
                    .series
                    .iter()
                    .rposition(|series| series.work == work)
                    .map_or(self.series.len(), |last| last + 1);
                self.series.insert(
                    place,
                    Series {
                        work: work.to_owned(),
                        target: target.to_owned(),
                        unit,
                        samples: vec![sample],
                    },
                );
            }
        }
    }

    pub(crate) fn note(&mut self, note: String) {
        eprintln!("{note}");
        self.notes.push(note);
    }

    /// Adds the results of other work.
    pub(crate) fn append(&mut self, other: Report) {
        self.series.extend(other.series);
        self.notes.extend(other.notes);
    }

    fn rows(&self) -> Vec<Row<'_>> {
        self.series.iter().map(|series| self.row(series)).collect()
    }

    fn row<'a>(&self, series: &'a Series) -> Row<'a> {
        let Series { work, target, unit, samples } = series;
        let tmpfs =
            self.series.iter().find(|other| other.work == *work && is_reference(&other.target));
        let latency = |share| {
            quantile(samples.iter().flat_map(|sample| sample.latencies_us.iter().copied()), share)
        };
        Row {
            work,
            file_system: target,
            unit: *unit,
            median: series.median(),
            rounds: samples.iter().map(|sample| sample.value).collect(),
            share_of_tmpfs: tmpfs.and_then(|tmpfs| unit.speed(series.median(), tmpfs.median())),
            latency_median_us: latency(0.5),
            latency_p99_us: latency(0.99),
            cpu_seconds: quantile(samples.iter().filter_map(|sample| sample.cpu_seconds), 0.5),
            daemon_peak_bytes: samples.iter().filter_map(|sample| sample.daemon_bytes).max(),
        }
    }

    pub(crate) fn table(&self) -> String {
        let mut lines = vec![
            [
                "Work",
                "File system",
                "Median",
                "Of tmpfs",
                "p50 µs",
                "p99 µs",
                "CPU s",
                "Daemon MiB",
            ]
            .map(String::from),
        ];
        let optional = |value: Option<f64>| value.map(figure).unwrap_or_default();
        lines.extend(self.rows().into_iter().map(|row| {
            [
                row.work.to_owned(),
                row.file_system.to_owned(),
                format!("{} {}", figure(row.median), row.unit.symbol()),
                row.share_of_tmpfs
                    .map(|share| format!("{:.1}%", share * 100.0))
                    .unwrap_or_default(),
                optional(row.latency_median_us),
                optional(row.latency_p99_us),
                optional(row.cpu_seconds),
                optional(row.daemon_peak_bytes.map(|bytes| (bytes >> 20) as f64)),
            ]
        }));
        let width = |column: usize| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        };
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
        for note in &self.notes {
            _ = writeln!(table, "\n{note}");
        }
        table
    }

    pub(crate) fn save(&self, folder: &Path, nodes: u16, work_divided_by: u64) -> Result<()> {
        let rows = self.rows();
        let json = serde_json::json!({
            "version": FORMAT_VERSION,
            "nodes": nodes,
            "work_divided_by": work_divided_by,
            "results": rows,
            "notes": self.notes,
        });
        let saved = fs::create_dir_all(folder)
            .and_then(|()| fs::write(folder.join("speed.json"), format!("{json:#}\n")))
            .and_then(|()| fs::write(folder.join("speed.svg"), chart::draw(&rows)));
        saved.with_context(|| format!("cannot write to {}", folder.display()))?;
        println!("\nspeed.json and speed.svg are in {}", folder.display());
        Ok(())
    }
}
