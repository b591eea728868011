//! What is measured. Each part starts the file systems that it needs, and adds to a report.

mod checkpoint;
mod daemons;
mod dataset;
mod disks;
mod drain;
mod files;
mod growth;
mod loss;
mod model;
mod outside;
mod staging;
mod tools;
mod training;

use std::num::NonZeroU64;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use self::tools::{dd, dlio, fio, ior};
use crate::options::Options;
use crate::report::Report;
use crate::rig::isolation::Setting::{self, Anywhere, Mpi, OneMachine, Private};

type Measure = fn(&Options, &mut Report) -> Result<()>;

pub(crate) struct Part {
    pub(crate) name: &'static str,
    pub(crate) measure: Measure,
    pub(crate) setting: Setting,
    about: &'static str,
}

const fn part(name: &'static str, measure: Measure, setting: Setting, about: &'static str) -> Part {
    Part { name, measure, setting, about }
}

const ALL: &str = "all";
static PARTS: [Part; 19] = [
    part("files", files::measure, Anywhere, "Names, small files, streams, random reads"),
    part("checkpoint", checkpoint::measure, OneMachine, "One client's 4 GiB file"),
    part("dataset", dataset::measure, OneMachine, "Epochs over a --dataset"),
    part("staging", staging::measure, OneMachine, "Stage-in; a dataset's first sample"),
    part("training", training::measure, OneMachine, "The example job on a slow source"),
    part("import", training::measure_import, OneMachine, "`import torch` from a --dataset"),
    part(
        "drain",
        drain::measure,
        OneMachine,
        "A --buffer and a --drain beside a million old files",
    ),
    part("overhead", outside::measure_starts, OneMachine, "Starting programs under the shim"),
    part("trees", outside::measure_trees, OneMachine, "tar, cp and others outside the mount"),
    part("daemons", daemons::measure, OneMachine, "64 daemons: start, memory, idle time"),
    part("growth", growth::measure, Anywhere, "From 100,000 files to 1,000,000"),
    part("model", model::measure, Private, "Four nodes with slow links and disks; needs root"),
    part("loss", loss::measure, Private, "One of those nodes is lost; needs root"),
    part("disks", disks::measure, Private, "One node with several slow disks; needs root"),
    part("fio", fio::measure, Anywhere, "Streams and random reads, by fio"),
    part("dd", dd::measure, Anywhere, "Streams, by dd"),
    part("ior", ior::measure, Mpi, "IOR in the shapes of IO500, scaled down"),
    part("mdtest", ior::measure_mdtest, Mpi, "mdtest in the shapes of IO500, scaled down"),
    part("dlio", dlio::measure, Mpi, "DLIO in the shapes of MLPerf Storage, scaled down"),
];

impl Part {
    /// The `Choice` of just this part, at the size that `options` have.
    pub(crate) fn label(&self, options: &Options) -> String {
        match options.quick {
            None => self.name.to_owned(),
            Some(divisor) => format!("{}/{divisor}", self.name),
        }
    }
}

pub(crate) fn help() -> String {
    let parts = PARTS.iter().map(|part| (part.name, part.about));
    let parts = parts.chain([(ALL, "Each of the above whose tools are installed")]);
    let lines: String = parts.map(|(name, about)| format!("  {name:12}{about}\n")).collect();
    let example = "cargo bench --bench speed -- files --baseline lustre=/lustre/me --out results";
    format!("Parts:\n{lines}\nExample:\n  {example}")
}

/// `PART` or `PART/N` on the command line.
#[derive(Clone)]
pub(crate) struct Choice {
    name: String,
    divisor: Option<NonZeroU64>,
}

impl Choice {
    pub(crate) fn parts(&self) -> impl Iterator<Item = &'static Part> {
        PARTS.iter().filter(|part| self.name == part.name || self.name == ALL)
    }

    pub(crate) fn options(&self, shared: &Options) -> Options {
        Options { quick: self.divisor.map(u64::from).or(shared.quick), ..shared.clone() }
    }
}

impl FromStr for Choice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Choice> {
        let (name, divisor) = text.split_once('/').map_or((text, None), |it| (it.0, Some(it.1)));
        let divisor = divisor.map(str::parse).transpose().context("N must be 1 or more")?;
        let choice = Choice { name: name.to_owned(), divisor };
        ensure!(choice.parts().next().is_some(), "there is no such part; --help lists them");
        Ok(choice)
    }
}
