//! `mayfly doctor`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::doctor;
use crate::doctor::finding::{Finding, Level};
use crate::doctor::program;
use crate::ui::options::LaunchOptions;
use crate::ui::{exit, json, output};

/// Check this node, or whether the shim can serve PROGRAM, and say how to mend what is wrong
#[derive(Args)]
#[command(after_help = "\
Give it the options that you would give to `mayfly run`. The exit status is 1 if it finds a problem.

Example:
  mayfly doctor --scratch /nvme --capacity 500G
  mayfly doctor python3")]
pub(super) struct Doctor {
    /// A program to check, in place of the node. It is not run
    program: Option<PathBuf>,

    /// The folder of the Slurm hooks [default: that of slurm.conf's Prolog, or /etc/mayfly]
    #[arg(long, value_name = "DIR")]
    site: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    options: LaunchOptions,
}

impl Doctor {
    pub(super) fn run(self) -> Result<u8> {
        let findings = match &self.program {
            Some(program) => program::examine(program)?,
            None => doctor::examine_node(self.options, self.site),
        };
        output::print(match self.json {
            true => json::document(serde_json::json!({ "findings": findings }))?,
            false => findings.iter().map(Finding::lines).collect(),
        })?;
        let is_sound = findings.iter().all(|finding| finding.level != Level::Problem);
        Ok(if is_sound { exit::SUCCESS } else { exit::FAILURE })
    }
}
