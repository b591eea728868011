//! `mayfly rescue`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::agent::rescue;
use crate::agent::rescue::{RescueOptions, survey};
use crate::host::signals::Signals;
use crate::slurm::environment::task_among_several;

/// Stage out what a failed job has left in scratch, and then remove it
///
/// Run it on the job's machine, or in a Slurm allocation of the job's nodes. After `mayfly daemon`,
/// run it on each machine at once. If it fails, everything stays kept.
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly rescue run-4711 --to /lustre/elsewhere
  sbatch --nodelist='gpu[01-04]' --wrap 'mayfly rescue 182736'")]
pub(super) struct Rescue {
    /// The instance's name, its Slurm job, or the id that `mayfly list` shows
    #[arg(value_name = "NAME|JOBID")]
    word: String,

    /// Look in this scratch too
    #[arg(long, value_name = "DIR", env = "MAYFLY_SCRATCH", hide_env_values = true)]
    scratch: Option<PathBuf>,

    /// Remove it without staging out
    #[arg(long, conflicts_with_all = ["to", "stage_out", "overwrite", "partial"])]
    discard: bool,

    #[command(flatten)]
    options: RescueOptions,
}

impl Rescue {
    pub(super) fn run(self) -> Result<()> {
        // Under `srun`, the first task does it for all nodes.
        if task_among_several().is_some_and(|task| task > 0) {
            return Ok(());
        }
        let found = survey::find(&self.word, self.scratch.map(std::path::absolute).transpose()?)?;
        if self.discard {
            return found.discard();
        }
        rescue::rescue(&found, &self.options, &Signals::take_over()?)
    }
}
