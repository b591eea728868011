//! `mayfly daemon`: one node in the foreground, for launchers other than Slurm.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mayfly_protocol::limits::NODES_MAX;

use crate::agent::{Launch, Membership, ShutdownRequest, finish, start, stop};
use crate::host::network::{self, ListenScope};
use crate::host::signals::{Received, Signals};
use crate::host::storage;
use crate::instance::{DefaultPaths, Instance, Role, Route, Spec};
use crate::slurm::host_list;
use crate::ui::options::{StartOptions, parse_name};
use crate::ui::{output, units};

const TICK: Duration = Duration::from_millis(500);
/// Nobody else limits this stage-out, and the launcher can always kill it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Run one node in the foreground, to start a cluster from a launcher other than Slurm
///
/// Start it once on each machine, with the same options but for --rank. It prints "ready" when all
/// nodes have met and node 0 has staged in; the other commands then work on any of the machines.
/// It ends after `mayfly down` on any of them, or after SIGTERM to all, which stages out first.
///
/// With --copies 2 and three nodes or more, the others go on when one is lost. To replace it, run its
/// command again on any machine, with that machine in its place in --peers.
#[derive(Args)]
#[command(after_help = "\
Example:
  (umask 077; head -c 32 /dev/urandom > secret)
  mayfly daemon --rank 0 --peers 'gpu[1-2]:7700' --secret-file secret --scratch /nvme   # on gpu1
  mayfly daemon --rank 1 --peers 'gpu[1-2]:7700' --secret-file secret --scratch /nvme   # on gpu2")]
pub(super) struct Daemon {
    /// This node's place in --peers, from 0
    #[arg(long, value_name = "K")]
    rank: u16,

    /// Every node, this one too, in order and with commas between. Ranges work: gpu[01-16]:7700
    #[arg(long, value_name = "HOST:PORT,...")]
    peers: String,

    /// At least 16 random bytes that all nodes share, and that only you can read
    #[arg(long, value_name = "FILE")]
    secret_file: PathBuf,

    /// Listen on this network interface only [default: all, or loopback if that is this node's HOST]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,

    /// How long to wait for the other nodes, at the start and at the end [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    barrier_deadline: Option<Duration>,

    /// The instance's name on this machine
    #[arg(long, value_parser = parse_name, default_value = "default")]
    name: String,

    #[command(flatten)]
    options: StartOptions,
}

impl Daemon {
    pub(super) fn run(self) -> Result<()> {
        let peers = parse_peers(&self.peers).context("cannot read --peers")?;
        let addresses: Vec<_> = peers.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        let spec = self.spec(&peers)?;
        let membership = Membership::of_peers(&peers, &self.secret_file)?;
        let signals = Signals::take_over()?;
        let launch = Launch::start(&spec, membership, &signals)?;
        launch.fuse_notice().inspect(|notice| output::say(notice));
        let served = self.serve(&launch.instance, &addresses, &signals);
        launch.stop_own();
        served
    }

    fn spec(&self, peers: &[(String, u16)]) -> Result<Spec> {
        let Some((host, port)) = peers.get(usize::from(self.rank)) else {
            bail!(
                "--rank {} is not among the {} --peers, which count from 0",
                self.rank,
                peers.len()
            );
        };
        let scope = ListenScope::of_peer(host, self.interface.as_deref())?;
        let role =
            Role::Member { rank: self.rank, host: network::host_name(), scope, ports: vec![*port] };
        let base = storage::working_directory()?;
        let defaults = DefaultPaths::of_user(&self.name, &self.options, &base)?;
        let mut spec =
            Spec::new(&self.name, &self.options, &base, defaults, (role, peers.len() as u16))?;
        spec.barrier_deadline = self.barrier_deadline.unwrap_or(spec.barrier_deadline);
        spec.retention.route = Route::Daemon {
            peers: peers.to_vec(),
            interface: self.interface.clone(),
            secret_file: base.join(&self.secret_file).into(),
        };
        Ok(spec)
    }

    fn serve(&self, instance: &Instance, addresses: &[String], signals: &Signals) -> Result<()> {
        let check = &mut || signals.check(Received::asks_to_end);
        match start::join(instance, None, |rank| addresses[usize::from(rank)].clone(), check)? {
            true => start::open_for_all(instance, check)?,
            false => start::await_opening(instance, check)?,
        }
        output::print("ready\n")?;
        while instance.is_alive() {
            if signals.next(TICK).is_some_and(Received::asks_to_end) {
                let failure = finish::end_here(instance, LEAVE_TIMEOUT)?;
                ensure!(failure.is_empty(), failure.trim_end().to_owned());
            }
        }
        // A keeper takes its record with it, unless it is killed.
        let was_killed = Instance::at(&instance.spec().dir)?.is_some();
        stop::here(instance, ShutdownRequest::Stop, LEAVE_TIMEOUT)?;
        if let Some(share) = instance.unsaved_shares().first() {
            let reason =
                share.end().error.unwrap_or("this node has ended before the others".into());
            ensure!(!was_killed, "the daemon was killed before stage-out\n{}", instance.advice());
            output::say(format_args!("{reason}\n{}", instance.advice()));
        }
        Ok(())
    }
}

fn parse_peers(text: &str) -> Result<Vec<(String, u16)>> {
    let mut peers = Vec::new();
    for item in host_list::items(text) {
        let parts =
            item.rsplit_once(':').and_then(|(hosts, port)| Some((hosts, port.parse().ok()?)));
        let Some((hosts, port @ 1..)) = parts else { bail!("{item:?} is not HOST:PORT") };
        // The brackets of an IPv6 address are no range.
        let hosts =
            if hosts.contains(':') { vec![hosts.to_owned()] } else { host_list::expand(hosts)? };
        peers.extend(hosts.into_iter().map(|host| (host, port)));
        ensure!(peers.len() <= NODES_MAX, "there are more than {NODES_MAX} nodes");
    }
    Ok(peers)
}
