//! `mayfly up`.

use anyhow::Result;
use clap::Args;

use crate::agent::start;
use crate::host::signals::Signals;
use crate::instance::names;
use crate::ui::options::{LaunchOptions, parse_name};
use crate::ui::{output, units};

/// Start a file system, stage in, and return once every daemon is ready
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly up --name work --nodes 2 --stage-in ./images data --stage-out ckpt ./results
  mayfly exec --name work -- sh -c 'ls $MAYFLY_MOUNT/data'
  mayfly down --name work")]
pub(super) struct Up {
    /// The instance's name [default: "default", or "job-ID" in a Slurm job]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,

    #[command(flatten)]
    options: LaunchOptions,
}

impl Up {
    pub(super) fn run(self) -> Result<()> {
        let name = self.name.unwrap_or_else(names::default_name);
        let launch = start::for_user(&name, &self.options, &Signals::take_over()?)?;
        let spec = launch.instance.spec().clone();
        launch.release()?;
        let nodes = units::count(spec.nodes.into(), "node");
        output::say(format_args!("{name} is up on {nodes}, at {}", spec.mount.display()));
        Ok(())
    }
}
