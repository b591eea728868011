//! A run's results, as speed.json holds them: a row for each work on each file system.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::names::{is_mayfly, is_reference};
use super::samples::{Goal, Report, Series, Unit};

const FORMAT_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub(crate) struct Results {
    version: u32,
    pub(super) machine: Machine,
    pub(super) nodes: u16,
    pub(super) rounds: u16,
    /// As on the command line, such as `files/4`.
    pub(super) parts: Vec<String>,
    #[serde(rename = "results")]
    pub(super) rows: Vec<Row>,
    pub(super) notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) work: String,
    pub(super) file_system: String,
    pub(super) unit: Unit,
    pub(super) median: f64,
    rounds: Vec<f64>,
    /// Of its speed, so more is better for times too.
    pub(super) share_of_reference: Option<f64>,
    /// Only Mayfly has goals.
    pub(super) goal: Option<Goal>,
    pub(super) latency_median_us: Option<f64>,
    pub(super) latency_p99_us: Option<f64>,
    pub(super) cpu_seconds: Option<f64>,
    pub(super) daemon_peak_bytes: Option<u64>,
}

pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len().saturating_sub(1) as f64 * share).round() as usize).copied()
}

/// Three significant digits, with commas between thousands.
pub(super) fn figure(value: f64) -> String {
    let magnitude = value.max(0.01).log10().floor() as i32;
    if magnitude < 2 {
        return format!("{value:.0$}", (2 - magnitude) as usize);
    }
    let step = 10_f64.powi(magnitude - 2);
    with_commas(((value / step).round() * step) as u64)
}

pub(crate) fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

pub(super) fn times(ratio: f64) -> String {
    let decimals = match ratio {
        ..0.1 => 3,
        ..2.0 => 2,
        ..10.0 => 1,
        _ => 0,
    };
    format!("{ratio:.decimals$}x")
}

impl Results {
    pub(crate) fn new(machine: Machine, nodes: u16, rounds: u16) -> Results {
        let (parts, rows, notes) = Default::default();
        Results { version: FORMAT_VERSION, machine, nodes, rounds, parts, rows, notes }
    }

    pub(crate) fn load(file: &Path) -> Result<Results> {
        let read = || {
            let json: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?)?;
            ensure!(json["version"] == FORMAT_VERSION, "its version is not {FORMAT_VERSION}");
            Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| format!("cannot read results from {}", file.display()))
    }

    pub(super) fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub(crate) fn add(&mut self, part: String, report: Report) {
        self.parts.push(part);
        self.notes.extend(report.notes);
        let mut rows: Vec<Row> = report.series.iter().map(Row::of).collect();
        for work in rows.chunk_by_mut(|a, b| a.work == b.work) {
            let Some(reference) = work.iter().position(|row| is_reference(&row.file_system)) else {
                continue;
            };
            for index in 0..work.len() {
                work[index].share_of_reference = work[index].speed_beside(&work[reference]);
            }
        }
        self.rows.extend(rows);
    }

    /// The rows of each work.
    pub(super) fn works(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.work == b.work)
    }
}

impl Row {
    fn of(series: &Series) -> Row {
        let samples = || series.samples.iter();
        let latency = |share| quantile(samples().flat_map(|it| &it.latencies_us).copied(), share);
        let rounds: Vec<f64> = samples().map(|sample| sample.value).collect();
        Row {
            work: series.work.clone(),
            file_system: series.file_system.clone(),
            unit: series.unit,
            median: quantile(rounds.iter().copied(), 0.5).unwrap_or_default(),
            rounds,
            share_of_reference: None,
            goal: series.goal.filter(|_| is_mayfly(&series.file_system)),
            latency_median_us: latency(0.5),
            latency_p99_us: latency(0.99),
            cpu_seconds: quantile(samples().filter_map(|sample| sample.cpu_seconds), 0.5),
            daemon_peak_bytes: samples().filter_map(|sample| sample.daemon_bytes).max(),
        }
    }

    /// How fast this is, where `other` is 1. A machine's speed drifts, so it is the median of the
    /// rounds' own ratios. If `other` has had fewer rounds, they are used again.
    pub(super) fn speed_beside(&self, other: &Row) -> Option<f64> {
        let pairs = self.rounds.iter().zip(other.rounds.iter().cycle());
        quantile(pairs.filter_map(|(own, other)| self.unit.speed(*own, *other)), 0.5)
    }

    pub(super) fn amount(&self) -> String {
        self.unit.amount(&figure(self.median))
    }

    pub(super) fn misses_goal(&self) -> bool {
        match self.goal {
            Some(Goal::TimesReference(most)) => {
                self.share_of_reference.is_none_or(|share| share * most < 1.0)
            }
            Some(Goal::AtMost(limit)) => self.median > limit,
            None => false,
        }
    }

    /// The goal, as a speed or an amount, and whether it is missed.
    pub(super) fn verdict(&self) -> String {
        let goal = match self.goal {
            Some(Goal::TimesReference(most)) => format!("≥ {}", times(1.0 / most)),
            Some(Goal::AtMost(limit)) if limit.fract() == 0.0 => {
                format!("≤ {}", self.unit.amount(&with_commas(limit as u64)))
            }
            Some(Goal::AtMost(limit)) => format!("≤ {}", self.unit.amount(&limit.to_string())),
            None => return String::new(),
        };
        if self.misses_goal() { goal + ", missed" } else { goal }
    }
}
