//! Slurm, by two routes: [`hooks`] that an admin installs, and a [`step`] that any user can start.

mod comment;
pub(crate) mod config;
mod errand;
mod hooks;
pub(crate) mod host_list;
pub(crate) mod init;
mod job;
pub(crate) mod result;
pub(crate) mod site;
pub(crate) mod step;
mod watch;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::program::status::SUCCESS;
pub(crate) use job::instance_folder;
pub(crate) use watch::{JobWatch, announce_if_over};

/// Set up Slurm to give jobs a file system from the prolog to the epilog
#[derive(Args)]
#[command(after_help = "\
Example:
  sudo mayfly slurm init /etc/mayfly --scratch /nvme")]
pub(crate) struct Slurm {
    #[command(subcommand)]
    command: SlurmCommand,
}

#[derive(Subcommand)]
enum SlurmCommand {
    Init(init::Init),

    // What the hooks call, and the processes that mayfly starts for itself.
    #[command(hide = true)]
    Prolog {
        site_folder: PathBuf,
    },
    #[command(hide = true)]
    Epilog {
        site_folder: PathBuf,
    },
    #[command(hide = true)]
    TaskProlog,
    #[command(hide = true)]
    Errand,
    #[command(hide = true)]
    Detach {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Relay {
        node_folder: PathBuf,
    },
}

impl Slurm {
    pub(crate) fn run(self) -> Result<u8> {
        match self.command {
            SlurmCommand::Init(init) => init.run()?,
            SlurmCommand::Prolog { site_folder } => hooks::prolog(&site_folder),
            SlurmCommand::Epilog { site_folder } => hooks::epilog(&site_folder),
            SlurmCommand::TaskProlog => return hooks::task_prolog(),
            SlurmCommand::Errand => return errand::serve(),
            SlurmCommand::Detach { command } => step::detach(&command)?,
            SlurmCommand::Relay { node_folder } => step::relay(&node_folder)?,
        }
        Ok(SUCCESS)
    }
}

/// A variable that Slurm sets, unless it is empty.
fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
}

fn number<Number: std::str::FromStr>(name: &str) -> Option<Number> {
    variable(name)?.parse().ok()
}

/// The job that this process belongs to.
pub(crate) fn job_id() -> Option<u32> {
    number("SLURM_JOB_ID")
}

/// Slurm's name for this machine, if slurmd has started this process.
pub(crate) fn node_name() -> Option<String> {
    variable("SLURMD_NODENAME")
}

/// The job's nodes in Slurm's notation. Older versions give hooks only the second name.
fn node_list() -> Option<String> {
    variable("SLURM_JOB_NODELIST").or_else(|| variable("SLURM_NODELIST"))
}

/// Settings for a property test that runs the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
