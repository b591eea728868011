//! A start by the user, with `run` or `up`: on this machine, or on every node of their Slurm job.

use anyhow::{Result, ensure};
use clap::Args;
use mayfly_protocol::limits::NODES_MAX;

use crate::launch::{Launch, Membership};
use crate::options::StartOptions;
use crate::plan::{Layout, Places, Plan, Route};
use crate::signals::{Received, Signals};
use crate::{alarm, lifecycle, program, slurm, storage};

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

impl Start {
    /// Refuses mistakes, starts the daemons and stages in. A failure leaves nothing behind.
    pub(crate) fn start(&self, name: &str, signals: &Signals) -> Result<Launch> {
        let plan = self.plan(name)?;
        plan.check_transfers()?;

        let launch = Launch::start(&plan, Membership::fresh()?, signals)?;
        launch.fuse_notice().inspect(|notice| program::say(notice));
        match lifecycle::open(&launch.instance, &mut || signals.check(Received::asks_to_end)) {
            Ok(()) => Ok(launch),
            Err(error) => launch.discard().and(Err(error)),
        }
    }

    pub(crate) fn plan(&self, name: &str) -> Result<Plan> {
        let base = storage::working_directory()?;
        let places = Places::of_user(name, &self.options, &base)?;
        let mut plan = Plan::new(name, &self.options, &base, places, self.layout()?)?;
        if let Some((job_id, node_list)) =
            slurm::environment::job_id().zip(slurm::environment::node_list())
        {
            plan.keeping.job_id = Some(job_id);
            plan.keeping.route = Route::Slurm { node_list, interface: self.interface.clone() };
            plan.keeping.output = alarm::output_of("self");
        }
        Ok(plan)
    }

    fn layout(&self) -> Result<(Layout, u16)> {
        let local = |nodes| {
            ensure!(
                self.interface.is_none(),
                "--interface is for a Slurm job; here all is on loopback"
            );
            Ok((Layout::Local, nodes))
        };
        ensure!(
            slurm::environment::task_among_several().is_none(),
            "each task would start a file system of its own; turn it round: mayfly run ... -- srun COMMAND"
        );
        let Some(allocated) = slurm::environment::allocated_nodes()? else {
            return local(self.nodes.unwrap_or(1));
        };
        match self.nodes.filter(|nodes| *nodes != allocated) {
            // A container has the job's variables, but seldom Slurm's commands.
            None if allocated == 1 && program::find_on_path("srun").is_none() => local(1),
            None => Ok((Layout::Step { interface: self.interface.clone() }, allocated)),
            Some(nodes) if allocated == 1 => local(nodes),
            Some(nodes) => anyhow::bail!(
                "--nodes {nodes} does not match this Slurm job, which gets one daemon on each of \
                 its {allocated} nodes; leave --nodes out"
            ),
        }
    }
}
