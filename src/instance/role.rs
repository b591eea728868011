//! Which daemons a keeper runs.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::network::ListenScope;
use crate::host::process;
use crate::slurm::environment;
use crate::ui::options::LaunchOptions;

/// Which daemons a keeper runs, and how it is reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Role {
    /// All of them, on loopback.
    Local,
    /// One, as a task of a Slurm step.
    Step { interface: Option<String> },
    /// None: this machine holds a Slurm allocation without being in it.
    Login { job_id: u32 },
    /// One, whose launcher knows the other nodes.
    Member { rank: u16, host: String, scope: ListenScope, ports: Vec<u16> },
}

impl Role {
    /// Also returns the number of nodes.
    pub(crate) fn for_user(options: &LaunchOptions) -> Result<(Role, u16)> {
        let local = |nodes| {
            ensure!(
                options.interface.is_none(),
                "--interface is for a Slurm job; here all is on loopback"
            );
            Ok((Role::Local, nodes))
        };
        ensure!(
            environment::task_among_several().is_none(),
            "each task would start a file system of its own; turn it round: mayfly run ... -- srun COMMAND"
        );
        ensure!(environment::number("SLURM_HET_SIZE").unwrap_or(0) < 2, environment::HETEROGENEOUS);
        let Some(allocated) = environment::allocated_nodes()? else {
            return local(options.nodes.unwrap_or(1));
        };
        match options.nodes.filter(|nodes| *nodes != allocated) {
            // A container has the job's variables, but seldom Slurm's commands.
            None if allocated == 1 && process::find_on_path("srun").is_none() => local(1),
            None => Ok((Role::Step { interface: options.interface.clone() }, allocated)),
            Some(nodes) if allocated == 1 => local(nodes),
            Some(nodes) => anyhow::bail!(
                "--nodes {nodes} does not match this Slurm job, which gets one daemon on each of \
                 its {allocated} nodes; leave --nodes out"
            ),
        }
    }
}
