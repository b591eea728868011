//! `mayfly up`, and the start that `mayfly run` shares with it.

use anyhow::{Context, Result, ensure};
use clap::Args;
use mayfly_protocol::limits::NODES_MAX;

use crate::launch::{Launch, Membership};
use crate::options::{StartOptions, parse_name};
use crate::plan::{Layout, Places, Plan};
use crate::signals::{Received, Signals};
use crate::{instance, lifecycle, program, slurm, units};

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

#[derive(Args)]
pub(crate) struct Start {
    /// Daemons on this machine [default: 1, or in a Slurm job one on each of its nodes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=NODES_MAX as i64))]
    nodes: Option<u16>,

    /// In a Slurm job, the network interface on which the daemons talk, such as ib0
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,

    #[command(flatten)]
    pub(crate) options: StartOptions,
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

impl Start {
    /// Refuses mistakes, starts the daemons and stages in. A failure leaves nothing behind.
    pub(crate) fn start(&self, name: &str, signals: &Signals) -> Result<Launch> {
        let plan = self.plan(name)?;
        plan.transfers.check()?;

        let launch = Launch::start(&plan, Membership::fresh()?, signals)?;
        launch.fuse_notice().inspect(|notice| program::say(notice));
        match lifecycle::open(&launch.instance, &mut || signals.check(Received::asks_to_end)) {
            Ok(()) => Ok(launch),
            Err(error) => launch.discard().and(Err(error)),
        }
    }

    pub(crate) fn plan(&self, name: &str) -> Result<Plan> {
        let base = std::env::current_dir().context("cannot find the working directory")?;
        let places = Places::of_user(name, &self.options, &base)?;
        Plan::new(name, &self.options, &base, places, self.layout()?)
    }

    fn layout(&self) -> Result<(Layout, u16)> {
        let local = |nodes| {
            ensure!(
                self.interface.is_none(),
                "--interface is for a Slurm job; here all is on loopback"
            );
            Ok((Layout::Local, nodes))
        };
        let Some(allocated) = slurm::step::allocated_nodes()? else {
            return local(self.nodes.unwrap_or(1));
        };
        match self.nodes.filter(|nodes| *nodes != allocated) {
            // A container has the job's variables, but seldom Slurm's commands.
            None if allocated == 1 && !program::is_on_path("srun") => local(1),
            None => Ok((Layout::Step { interface: self.interface.clone() }, allocated)),
            Some(nodes) if allocated == 1 => local(nodes),
            Some(nodes) => anyhow::bail!(
                "--nodes {nodes} does not match this Slurm job, which gets one daemon on each of \
                 its {allocated} nodes; leave --nodes out"
            ),
        }
    }
}
