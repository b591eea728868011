//! `mayfly slurm`: the admin's set-up, and the entry points of the hooks and of Mayfly's own steps.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::agent::hooks::{helper, reclaimer, rejoin, root, task};
use crate::agent::rescue::Query;
use crate::slurm::{install, step};
use crate::ui::{exit, output};

/// Set up Slurm to give jobs a file system from the prolog to the epilog
#[derive(Args)]
#[command(after_help = "\
Example:
  sudo mayfly slurm init /etc/mayfly --scratch /nvme")]
pub(super) struct Slurm {
    #[command(subcommand)]
    command: SlurmCommand,
}

#[derive(Subcommand)]
enum SlurmCommand {
    Init(Init),
    /// Give a node that has come back empty its place in the jobs that still have it
    ///
    /// Run it as root, once after slurmd has started. It is for jobs with --copies 2.
    #[command(after_help = "\
Example:
  sudo mayfly slurm rejoin /etc/mayfly")]
    Rejoin {
        /// The site's folder
        #[arg(value_name = "DIR")]
        dir: PathBuf,
    },

    // What the hooks call, and the processes that mayfly starts for itself.
    #[command(hide = true)]
    Prolog {
        site_dir: PathBuf,
    },
    #[command(hide = true)]
    Epilog {
        site_dir: PathBuf,
    },
    #[command(hide = true)]
    TaskProlog,
    #[command(hide = true)]
    Helper,
    #[command(hide = true)]
    Detach {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Relay {
        node_dir: PathBuf,
    },
    #[command(hide = true)]
    Survey {
        query: String,
    },
    #[command(hide = true)]
    Reclaim {
        job_id: u32,
        scratch: Vec<PathBuf>,
    },
}

impl Slurm {
    pub(super) fn run(self) -> Result<u8> {
        match self.command {
            SlurmCommand::Init(init) => install::run(&init.dir, &init.scratch)?,
            SlurmCommand::Rejoin { dir } => rejoin::run(&dir)?,
            SlurmCommand::Prolog { site_dir } => root::prolog(&site_dir),
            SlurmCommand::Epilog { site_dir } => root::epilog(&site_dir),
            SlurmCommand::TaskProlog => return task::prolog(),
            SlurmCommand::Helper => helper::serve()?,
            SlurmCommand::Detach { command } => step::detach(&command)?,
            SlurmCommand::Relay { node_dir } => step::relay(&node_dir)?,
            SlurmCommand::Survey { query } => {
                let shares = serde_json::from_str::<Query>(&query)?.answer()?;
                output::print(serde_json::to_string(&shares)? + "\n")?;
            }
            SlurmCommand::Reclaim { job_id, scratch } => reclaimer::serve(job_id, &scratch)?,
        }
        Ok(exit::SUCCESS)
    }
}

/// Write site.toml, a site key and the three hooks into DIR, and print the lines for slurm.conf
///
/// Run it as root, and give every node the same DIR. Run again, it keeps the key and your edits,
/// and points the hooks at the binary that runs it.
#[derive(Args)]
#[command(after_help = "\
Example:
  sudo mayfly slurm init /etc/mayfly --scratch /nvme")]
struct Init {
    /// The site's folder
    #[arg(value_name = "DIR")]
    dir: PathBuf,

    /// The node-local storage that jobs pool. Needed the first time. May repeat, once for each drive
    #[arg(long, value_name = "PATH")]
    scratch: Vec<PathBuf>,
}
