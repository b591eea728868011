//! Measures Mayfly beside tmpfs and any other file system, in one run. See docs/performance.md.

mod apart;
mod chart;
mod checkpoint;
mod daemons;
mod dataset;
mod dd;
mod dlio;
mod files;
mod fio;
mod growth;
mod ior;
mod overhead;
mod report;
mod target;
mod tool;
mod trees;
mod worker;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::apart::Setting;
use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Names, small files, streaming, a shared file and random reads
    Files,
    /// Epochs over a --dataset: the shim beside tmpfs, FUSE beside bindfs
    Dataset,
    /// One client's 4 GiB file: on the shim, with two copies, through FUSE and on disk
    Checkpoint,
    /// What the shim costs outside the mount: /bin/true, `import torch`, file work
    Overhead,
    /// What it costs tar, cp, find and the like, on a tree of 25,000 names outside the mount
    Trees,
    /// 64 daemons on this machine: time to start, memory, processor use when idle
    Daemons,
    /// 100,000 and 1,000,000 files: time per operation, memory, listing, renaming
    Growth,
    /// Streaming and random reads, by fio
    Fio,
    /// Streaming, by dd
    Dd,
    /// IOR in the easy and hard shapes of IO500, scaled down
    Ior,
    /// mdtest in the easy and hard shapes of IO500, scaled down
    Mdtest,
    /// DLIO's training and checkpoints in the shapes of MLPerf Storage, scaled down
    Dlio,
    /// Each of the above whose tools are installed
    All,
}

type Measure = fn(&Options, &mut Report) -> Result<()>;

impl Part {
    fn plan(self) -> Option<(Measure, Setting)> {
        Some(match self {
            Part::Files => (files::measure, Setting::Anywhere),
            Part::Dataset => (dataset::measure, Setting::OneMachine),
            Part::Checkpoint => (checkpoint::measure, Setting::OneMachine),
            Part::Overhead => (overhead::measure, Setting::OneMachine),
            Part::Trees => (trees::measure, Setting::OneMachine),
            Part::Daemons => (daemons::measure, Setting::OneMachine),
            Part::Growth => (growth::measure, Setting::Anywhere),
            Part::Fio => (fio::measure, Setting::Anywhere),
            Part::Dd => (dd::measure, Setting::Anywhere),
            Part::Ior => (ior::measure, Setting::Mpi),
            Part::Mdtest => (ior::measure_mdtest, Setting::Mpi),
            Part::Dlio => (dlio::measure, Setting::Mpi),
            Part::All => return None,
        })
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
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
    /// A twentieth of the work, or an Nth, to see that it runs
    #[arg(
        long, value_name = "N", num_args = 0..=1, require_equals = true,
        default_missing_value = "20", value_parser = clap::value_parser!(u64).range(1..)
    )]
    quick: Option<u64>,
    /// Mayfly's scratch, and the folder of the tmpfs baseline
    #[arg(long, default_value = "/dev/shm", value_name = "DIR")]
    scratch: PathBuf,
    /// A folder on a local disk, for the checkpoint with scratch on disk
    #[arg(long, default_value = "/var/tmp", value_name = "DIR")]
    disk: PathBuf,
    /// Another file system, by a folder on it that every node sees
    #[arg(long, value_name = "NAME=DIR", value_parser = pair)]
    baseline: Vec<(String, String)>,
    /// What starts a program for that baseline, such as "env LD_PRELOAD=..."; {node} is its number
    #[arg(long, value_name = "NAME=WORDS", value_parser = pair)]
    prefix: Vec<(String, String)>,
    /// Further options for `mayfly run`, such as "--copies 2"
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
        amount.div_ceil(self.quick.unwrap_or(1))
    }

    /// The nodes that have a client: the Slurm job's, or those on this machine.
    fn clients(&self) -> u16 {
        target::slurm_nodes().unwrap_or(self.nodes)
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
    if let Some(part) = apart::assigned_part() {
        return apart::serve(part, options);
    }
    let is_chosen = |part| options.parts.contains(part) || options.parts.contains(&Part::All);
    let (mut report, mut failed) = (Report::default(), Vec::new());
    for part in Part::value_variants().iter().filter(|part| is_chosen(part)) {
        let Some((measure, setting)) = part.plan() else { continue };
        eprintln!("{}...", part.name());
        let began = Instant::now();
        let measured = match setting.wrapper() {
            Some(wrapper) => apart::measure(*part, &wrapper, &mut report),
            None => measure(&options, &mut report),
        };
        eprintln!("{} took {} s", part.name(), began.elapsed().as_secs());
        // One part's failure should not cost the results of the others.
        if let Err(error) = measured {
            report.note(format!("{} has failed: {error:#}", part.name()));
            failed.push(part.name());
        }
    }
    print!("{}", report.table());
    report.save(&options.out, options.clients(), options.quick.unwrap_or(1))?;
    ensure!(failed.is_empty(), "these parts have failed: {}", failed.join(", "));
    Ok(())
}
