//! The options that the parts share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// Daemons, each with one client process
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) nodes: u16,
    /// Turns that each file system gets; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) rounds: u16,
    /// A twentieth of the work, or an Nth, to see that it runs
    #[arg(
        long, value_name = "N", num_args = 0..=1, require_equals = true,
        default_missing_value = "20", value_parser = clap::value_parser!(u64).range(1..)
    )]
    pub(crate) quick: Option<u64>,
    /// Mayfly's scratch, and the folder of the tmpfs reference
    #[arg(long, default_value = "/dev/shm", value_name = "DIR", value_parser = directory)]
    pub(crate) scratch: String,
    /// A folder on a local disk, for the parts that have scratch or a source on disk
    #[arg(long, default_value = "/var/tmp", value_name = "DIR", value_parser = directory)]
    pub(crate) disk: String,
    /// Another file system, by a folder on it that every node sees; {node} is the node's number
    #[arg(long, value_name = "NAME=DIR", value_parser = pair)]
    pub(crate) baseline: Vec<(String, String)>,
    /// What starts a program for that baseline, such as "env LD_PRELOAD=..."; {node} is its number
    #[arg(long, value_name = "NAME=WORDS", value_parser = pair)]
    pub(crate) prefix: Vec<(String, String)>,
    /// Further options for `mayfly run`, such as "--copies 2"
    #[arg(long, value_name = "WORDS", default_value = "", allow_hyphen_values = true)]
    pub(crate) start: String,
    /// The command to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_mayfly"))]
    pub(crate) mayfly: String,
    /// Where speed.json and speed.svg go
    #[arg(long, value_name = "DIR", default_value = env!("CARGO_TARGET_TMPDIR"))]
    pub(crate) out: PathBuf,
}

impl Options {
    /// An amount of work, less of it with `--quick`.
    pub(crate) fn scaled(&self, amount: u64) -> u64 {
        amount.div_ceil(self.quick.unwrap_or(1))
    }

    /// The nodes that have a client: the Slurm job's, or those on this machine.
    pub(crate) fn clients(&self) -> u16 {
        slurm_nodes().unwrap_or(self.nodes)
    }
}

/// The number of nodes in the surrounding Slurm job, if it has several.
pub(crate) fn slurm_nodes() -> Option<u16> {
    std::env::var("SLURM_JOB_NUM_NODES").ok()?.parse().ok().filter(|nodes| *nodes > 1)
}

/// The absolute path, without symbolic links, of a directory that exists.
fn directory(text: &str) -> Result<String> {
    let path = std::fs::canonicalize(text)?;
    anyhow::ensure!(path.is_dir(), "it is not a folder");
    Ok(path.to_str().context("its path is not UTF-8")?.to_owned())
}

fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
