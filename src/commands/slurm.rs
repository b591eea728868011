//! `mayfly slurm`: the admin's set-up, and the entry points of the hooks and of Mayfly's own steps.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::hooks::{errand, init, leftovers, root, task};
use crate::program::{self, status::SUCCESS};
use crate::rescue::survey::Question;
use crate::slurm::step;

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
    #[command(hide = true)]
    Survey {
        question: String,
    },
    #[command(hide = true)]
    Room {
        job_id: u32,
        scratch: PathBuf,
    },
}

impl Slurm {
    pub(crate) fn run(self) -> Result<u8> {
        match self.command {
            SlurmCommand::Init(init) => init.run()?,
            SlurmCommand::Prolog { site_folder } => root::prolog(&site_folder),
            SlurmCommand::Epilog { site_folder } => root::epilog(&site_folder),
            SlurmCommand::TaskProlog => return task::prolog(),
            SlurmCommand::Errand => return errand::serve(),
            SlurmCommand::Detach { command } => step::detach(&command)?,
            SlurmCommand::Relay { node_folder } => step::relay(&node_folder)?,
            SlurmCommand::Survey { question } => {
                let shares = serde_json::from_str::<Question>(&question)?.answer()?;
                program::print(serde_json::to_string(&shares)? + "\n")?;
            }
            SlurmCommand::Room { job_id, scratch } => leftovers::serve_room(job_id, &scratch)?,
        }
        Ok(SUCCESS)
    }
}
