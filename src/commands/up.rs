//! `mayfly up`.

use anyhow::Result;
use clap::Args;

use crate::options::parse_name;
use crate::signals::Signals;
use crate::start::Start;
use crate::{instance, program, units};

/// Start a file system, stage in, and return once every daemon is ready
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly up --name work --nodes 2 --stage-in ./images data --stage-out ckpt ./results
  mayfly exec --name work -- sh -c 'ls $MAYFLY_MOUNT/data'
  mayfly down --name work")]
pub(crate) struct Up {
    /// The instance's name [default: "default", or "job-ID" in a Slurm job]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,

    #[command(flatten)]
    start: Start,
}

impl Up {
    pub(crate) fn run(self) -> Result<()> {
        let name = self.name.unwrap_or_else(instance::default_name);
        let launch = self.start.start(&name, &Signals::take_over()?)?;
        let plan = launch.instance.plan().clone();
        launch.release()?;
        let nodes = units::count(plan.nodes.into(), "node");
        program::say(format_args!("{name} is up on {nodes}, at {}", plan.mount.display()));
        Ok(())
    }
}
