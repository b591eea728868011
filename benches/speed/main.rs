//! Measures Mayfly beside tmpfs and any other file system, in one run. See docs/performance.md.

mod chart;
mod files;
mod report;
mod target;
mod worker;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Names, small files, streaming, a shared file and random reads
    Files,
}

#[derive(Parser)]
#[command(
    name = "cargo bench --bench speed --",
    about = "Measures Mayfly beside tmpfs and any other file system",
    after_help = "Example:\n  cargo bench --bench speed -- files --baseline lustre=/lustre/me --out results"
)]
struct Options {
    /// What to measure
    #[arg(value_enum, default_value = "files")]
    parts: Vec<Part>,
    /// Daemons, each with one client process
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    nodes: u16,
    /// Turns that each file system gets; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// A twentieth of the work, to see that it runs
    #[arg(long)]
    quick: bool,
    /// Mayfly's scratch, and the folder of the tmpfs baseline
    #[arg(long, default_value = "/dev/shm", value_name = "DIR")]
    scratch: PathBuf,
    /// Another file system, by a folder on it that every node sees
    #[arg(long, value_name = "NAME=DIR", value_parser = pair)]
    baseline: Vec<(String, String)>,
    /// What starts a program for that baseline, such as "env LD_PRELOAD=..."; {node} is its number
    #[arg(long, value_name = "NAME=WORDS", value_parser = pair)]
    prefix: Vec<(String, String)>,
    /// Further options for `mayfly up`, such as "--copies 2"
    #[arg(long, value_name = "WORDS", default_value = "", allow_hyphen_values = true)]
    start: String,
    /// The command to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_mayfly"))]
    mayfly: PathBuf,
    /// Where speed.json and speed.svg go
    #[arg(long, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    out: PathBuf,
    /// Cargo adds this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    /// An amount of work, less of it with `--quick`.
    fn scaled(&self, amount: u64) -> u64 {
        if self.quick { amount.div_ceil(20) } else { amount }
    }
}

fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some(worker::ARGUMENT) {
        return worker::serve();
    }
    let options = Options::parse();
    let mut report = Report::default();
    for part in &options.parts {
        match part {
            Part::Files => files::measure(&options, &mut report)?,
        }
    }
    print!("{}", report.table());
    report.save(&options.out)
}
