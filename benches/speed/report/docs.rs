//! Puts a run's results into the docs, below the working directory.

use std::fmt::Write;
use std::fs;

use anyhow::{Context, Result};

use super::chart;
use super::names::{FUSE, SHIM, UNENCRYPTED, is_mayfly, is_reference};
use super::results::{Results, Row, times};

const BEGIN: &str = "<!-- Begin of what the benchmark's --publish writes. -->\n";
const END: &str = "<!-- End of what the benchmark's --publish writes. -->\n";
/// The works that the README and the chart show.
const HEADLINES: [&str; 7] = [
    "create",
    "stat",
    "110 KB files: write",
    "110 KB files: first read, shuffled",
    "1 MiB calls: write",
    "1 MiB calls: read",
    "dataset: warm epoch",
];

pub(crate) fn publish(results: &Results) -> Result<()> {
    let files = [
        with_block("docs/performance.md", &table(results))?,
        with_block("README.md", &summary(results))?,
        ("docs/performance.json", results.to_json()?),
        ("docs/performance.svg", chart::draw(headlines(results))),
    ];
    for (path, text) in files {
        fs::write(path, text).with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path}");
    }
    Ok(())
}

/// The page at `path`, with `block` in place of what stands between its marks.
fn with_block<'a>(path: &'a str, block: &str) -> Result<(&'a str, String)> {
    let page = fs::read_to_string(path)
        .with_context(|| format!("cannot read {path}; run this at the top of the repository"))?;
    let around = page.split_once(BEGIN).zip(page.split_once(END));
    let ((before, _), (_, after)) = around.with_context(|| format!("{path} has lost its marks"))?;
    Ok((path, format!("{before}{BEGIN}{block}{END}{after}")))
}

fn headlines(results: &Results) -> impl Iterator<Item = &[Row]> {
    results.works().filter(|work| HEADLINES.contains(&work[0].work.as_str()))
}

/// One work's rows, by their role.
struct Work<'a> {
    shim: Option<&'a Row>,
    fuse: Option<&'a Row>,
    reference: Option<&'a Row>,
    baselines: Vec<&'a Row>,
}

impl<'a> Work<'a> {
    fn of(rows: &'a [Row]) -> Work<'a> {
        let is_baseline = |name| !is_mayfly(name) && !is_reference(name);
        Work {
            shim: rows.iter().find(|row| row.file_system == SHIM),
            fuse: rows.iter().find(|row| row.file_system == FUSE),
            reference: rows.iter().find(|row| is_reference(&row.file_system)),
            baselines: rows.iter().filter(|row| is_baseline(&row.file_system)).collect(),
        }
    }

    /// The shim's speed as a multiple of `other`'s, and then FUSE's.
    fn speeds_beside(&self, other: &Row) -> String {
        let rows = [self.shim, self.fuse].into_iter().flatten();
        join(rows.filter_map(|row| row.speed_beside(other)).map(times), "; ")
    }

    fn goal(&self) -> String {
        let verdict = self.shim.map(Row::verdict).unwrap_or_default();
        let with_fuse = self.fuse.is_some_and(Row::misses_goal);
        match self.fuse.and_then(|fuse| fuse.goal).and(self.shim).map(Row::misses_goal) {
            Some(true) if !with_fuse => verdict + " without FUSE",
            Some(false) if with_fuse => verdict + ", missed with FUSE",
            _ => verdict,
        }
    }
}

fn join(texts: impl Iterator<Item = String>, between: &str) -> String {
    texts.collect::<Vec<_>>().join(between)
}

fn named_amount(row: &Row) -> String {
    format!("{} {}", row.file_system, row.amount())
}

fn table(results: &Results) -> String {
    let Results { machine, nodes, rounds, .. } = results;
    let mut text = format!(
        "Machine: {machine}.\n\n\
         Run: `{} --nodes {nodes} --rounds {rounds}`. [performance.json](performance.json) has each \
         round, and the latencies.\n\n\
         ![The main rows of the table, as bars](performance.svg)\n\n\
         | Work | Mayfly | With FUSE | Reference | Speed over it | Goal | Baseline | Speed over it |\n\
         |---|--:|--:|--:|--:|--:|--:|--:|\n",
        results.parts.join(" ")
    );
    for rows in results.works() {
        let work = Work::of(rows);
        let cells = [
            rows[0].work.clone(),
            work.shim.map(Row::amount).unwrap_or_default(),
            work.fuse.map(Row::amount).unwrap_or_default(),
            work.reference.map(named_amount).unwrap_or_default(),
            work.reference.map(|row| work.speeds_beside(row)).unwrap_or_default(),
            work.goal(),
            join(work.baselines.iter().map(|row| named_amount(row)), "<br>"),
            join(work.baselines.iter().map(|row| work.speeds_beside(row)), "<br>"),
        ];
        _ = writeln!(text, "| {} |", cells.join(" | "));
    }
    for note in &results.notes {
        _ = writeln!(text, "\n{note}");
    }
    text
}

fn summary(results: &Results) -> String {
    let mut text = format!("{} daemons and the shim, on {}:\n\n", results.nodes, results.machine);
    for rows in headlines(results) {
        let work = Work::of(rows);
        let Some(shim) = work.shim else { continue };
        let others = work.reference.iter().chain(&work.baselines);
        let others = others.filter(|other| other.file_system != UNENCRYPTED).filter_map(|other| {
            Some(format!(", {} {}", times(shim.speed_beside(other)?), other.file_system))
        });
        _ = writeln!(text, "- {}: {}{}", shim.work, shim.amount(), join(others, ""));
    }
    text
}
