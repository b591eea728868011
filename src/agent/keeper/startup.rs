//! A keeper's start: it provisions the machine, starts the daemons, and reports to its launcher.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_daemon::activity::log;
use mayfly_daemon::process::{Config, FuseMount, reclaimable_bytes};
use mayfly_protocol::layout::NAMESPACES_FILE;

use super::daemons::Daemons;
use super::events::{Event, Events};
use crate::agent::protocol::{KeeperReport, Order};
use crate::host::network::ListenScope;
use crate::host::{namespaces, network, storage};
use crate::instance::kept::{Search, reclaim};
use crate::instance::{Instance, Resources, Role, Route, Spec, cleanup};
use crate::monitor::metrics_server;
use crate::slurm::{environment, job_dirs};
use crate::ui::options::Encrypt;
use crate::ui::output;

/// `srun` passes on a line in one piece only if it is under a kilobyte.
const REASON_CHARS_MAX: usize = 700;
const RECLAIMER_TIMEOUT: Duration = Duration::from_secs(5);
/// In the instance directory: where daemons ask their keeper for the space of kept results.
const RECLAIM_SOCKET: &str = "reclaim";

/// Provisions this machine and starts its daemons. Returns when they are ready.
pub(super) fn run(
    spec: &Spec,
    resources: &mut Resources,
    daemons: &mut Daemons,
    events: &mut Events,
) -> Result<Instance> {
    let launcher = nix::unistd::getppid();
    nix::unistd::dup2_stderr(
        File::options().create(true).append(true).open(log::path(&spec.dir))?,
    )?;
    events.listen_to_requests(&spec.dir)?;
    let (ranks, scope) = local_ranks(spec)?;
    let rescued = spec.rescued.iter().filter(|share| ranks.contains(&share.rank));
    resources.adopt(rescued.map(|share| (share.rank, share.scratch.clone())).collect())?;
    let scratches = spec.scratches();
    cleanup::sweep(&Search::new(scratches.iter().map(PathBuf::as_path)));
    // Under the hooks root answers, for every user's results.
    let reclaim_socket = match &spec.job {
        Some(job) => job_dirs::reclaim_socket(job.attempt.job_id),
        None => spec.dir.join(RECLAIM_SOCKET),
    };
    if spec.job.is_none() && !spec.is_rescue() {
        serve_reclaims(UnixListener::bind(&reclaim_socket)?, scratches.clone());
    }
    let kept_on = |device| reclaimable_bytes(&reclaim_socket, device, RECLAIMER_TIMEOUT);
    let kept_bytes: Vec<_> = (0..scratches.len()).map(kept_on).collect();

    let fuse = if ranks.is_empty() { Ok(false) } else { spec.use_fuse()? };
    let scrapes = spec.monitoring.metrics.filter(|_| !ranks.is_empty());
    let scrapes = scrapes.map(metrics_server::listen).transpose()?;
    if !spec.is_rescue() {
        resources.provision(&ranks, fuse == Ok(true))?;
    }
    let mut listeners = Vec::new();
    for &rank in &ranks {
        let listener = scope.listen(&ports(spec, rank))?;
        report(&KeeperReport::Listening { rank, addresses: addresses(spec, &listener)? })?;
        listeners.push(listener);
    }
    let (secret, peers) = events.await_in_start(|event| match event {
        Event::Order(Order::Serve { secret, peers }) => Some(Ok((secret, peers))),
        _ => None,
    })?;

    for (node, listener) in resources.record.nodes.iter().zip(listeners) {
        let config = Config {
            rank: node.rank,
            host: host_of(spec),
            peers: peers.clone(),
            secret,
            scratch: node.scratch.clone(),
            node_dir: node.dir.clone(),
            capacity_bytes: match spec.capacity_bytes {
                Some(bytes) => bytes,
                None => storage::default_capacity(&scratches, &kept_bytes)? / ranks.len() as u64,
            },
            memory_bytes: spec.memory_bytes,
            copies: spec.copies,
            threads: spec.threads,
            source_rate_bytes: spec.source_rate_bytes,
            encrypts_data: spec.encrypt == Encrypt::All,
            deadline: spec.deadline,
            fuse: (fuse == Ok(true)).then(|| FuseMount {
                path: node.mount.clone(),
                allow_other: spec.allow_other,
                required: spec.needs_fuse(),
            }),
            paths: spec.instance_paths(),
            // Slurm ends a node's part of a step with its task, which is this process.
            launcher: (!matches!(spec.role, Role::Step { .. }) && !spec.is_rescue())
                .then_some(launcher.as_raw()),
            is_rescue: spec.is_rescue(),
            reclaim_socket: reclaim_socket.clone(),
            reclaimable_bytes: kept_bytes.clone(),
        };
        daemons.start(config, listener, events)?;
    }
    let without_fuse = daemons.await_ready(events)?.or(fuse.clone().err());
    if without_fuse.is_some() {
        resources.seal_mount()?;
    } else if spec.transfers.in_place().next().is_some() && namespaces::are_usable() {
        for node in &resources.record.nodes {
            File::create(node.dir.join(NAMESPACES_FILE))?;
        }
    }
    let in_job = spec.job.is_some() || matches!(spec.role, Role::Step { .. });
    if in_job && fuse == Ok(true) {
        events.watch_for_hang(spec.node_dir(ranks[0]), spec.deadline * 2);
    }
    let instance = Instance::at(&spec.dir)?.context("the instance's record is gone")?;
    scrapes.map(|listener| metrics_server::serve(listener, instance.clone())).transpose()?;
    resources.restore_if_cleared()?;
    report(&KeeperReport::Ready { without_fuse })?;
    Ok(instance)
}

/// The ranks that this keeper runs, and where they may listen.
fn local_ranks(spec: &Spec) -> Result<(Vec<u16>, ListenScope)> {
    let here = environment::this_node();
    let ranks = match &spec.role {
        Role::Login { .. } => Vec::new(),
        _ if spec.is_rescue() => {
            spec.rescued.iter().filter(|it| it.host == here).map(|it| it.rank).collect()
        }
        Role::Local => (0..spec.nodes).collect(),
        Role::Step { .. } => vec![environment::rank()?],
        Role::Member { rank, .. } => vec![*rank],
    };
    let scope = match &spec.role {
        Role::Step { interface } if spec.nodes > 1 => ListenScope::through(interface.as_deref())?,
        Role::Member { scope, .. } => scope.clone(),
        _ => ListenScope::Loopback,
    };
    Ok((ranks, scope))
}

/// The ports that a rank may listen on. Port 0 is any.
fn ports(spec: &Spec, rank: u16) -> Vec<u16> {
    match (&spec.retention.route, &spec.role) {
        (Route::Daemon { peers, .. }, _) => vec![peers[usize::from(rank)].1],
        (_, Role::Member { ports, .. }) => ports.clone(),
        _ => vec![0],
    }
}

/// What the other nodes should try in order to reach `listener`.
fn addresses(spec: &Spec, listener: &TcpListener) -> Result<Vec<String>> {
    let address = listener.local_addr()?;
    if !address.ip().is_unspecified() {
        return Ok(vec![address.to_string()]);
    }
    let mut hosts = vec![host_of(spec), network::host_name()];
    hosts.dedup();
    Ok(hosts.iter().map(|host| format!("{host}:{}", address.port())).collect())
}

/// Removes this user's kept results when the daemons need their space in `scratches`.
fn serve_reclaims(listener: UnixListener, scratches: Vec<PathBuf>) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let Some((scratch, wanted_bytes)) = reclaim::read_request(&stream, &scratches) else {
                continue;
            };
            reclaim::grant(
                &stream,
                (scratch, wanted_bytes),
                reclaim::own_results(scratch),
                |share| {
                    share.remove()?;
                    tracing::warn!("removed the kept results of {}, to make room", share.name);
                    share.record_removal("a later job needed the room");
                    Ok(())
                },
            );
        }
    });
}

pub(super) fn report(report: &KeeperReport) -> Result<()> {
    Ok(output::print(serde_json::to_string(report)? + "\n")?)
}

pub(super) fn report_failure(spec: &Spec, error: &anyhow::Error) -> Result<()> {
    let reason: String = format!("{error:#}").chars().take(REASON_CHARS_MAX).collect();
    report(&KeeperReport::Failed(match spec.role {
        Role::Local | Role::Login { .. } => reason,
        _ => format!("on {}: {reason}", host_of(spec)),
    }))
}

fn host_of(spec: &Spec) -> String {
    match &spec.role {
        Role::Member { host, .. } => host.clone(),
        Role::Step { .. } => environment::this_node(),
        Role::Local | Role::Login { .. } => network::host_name(),
    }
}
