//! The launcher's side of a start: it tells the keepers the spec, and where the others listen.

use std::sync::mpsc::TryRecvError;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::keeper_group::{KeeperGroup, START_TIMEOUT};
use super::membership::Membership;
use super::protocol::{KeeperReport, Order, ShutdownRequest};
use super::stop;
use crate::host::signals::Signals;
use crate::instance::{Instance, RESTORE_TIMEOUT, Role, Spec};
use crate::slurm::environment;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A started instance, which ends with this process unless it is released.
pub(crate) struct Launch {
    pub(crate) instance: Instance,
    /// Why `--access auto` has had to do without FUSE.
    without_fuse: Option<String>,
    groups: Vec<KeeperGroup>,
}

impl Launch {
    /// Returns when every daemon that this launcher starts is ready. A failure leaves nothing.
    pub(crate) fn start(spec: &Spec, membership: Membership, signals: &Signals) -> Result<Launch> {
        let mut groups = Vec::new();
        match start_keepers(spec, membership, signals, &mut groups) {
            Ok((instance, without_fuse)) => Ok(Launch { instance, without_fuse, groups }),
            Err(error) => {
                groups.into_iter().for_each(|group| group.end(ShutdownRequest::Stop));
                Err(error)
            }
        }
    }

    /// What the user should be told, once, if `--access auto` has had to do without FUSE.
    pub(crate) fn fuse_notice(&self) -> Option<String> {
        let why = self.without_fuse.as_ref()?;
        Some(format!("using the preload shim alone, since FUSE is not available: {why}"))
    }

    /// Ends the instance everywhere, and returns when this launcher's keepers have gone.
    pub(crate) fn end(self, request: ShutdownRequest) -> Result<()> {
        let ended = stop::everywhere(&self.instance, request);
        self.groups.into_iter().for_each(|group| group.end(request));
        ended
    }

    /// Ends what this launcher has started, and leaves any other nodes alone. Unsaved results stay.
    pub(crate) fn stop_own(self) {
        self.groups.into_iter().for_each(|group| group.end(ShutdownRequest::Stop));
    }

    /// Has the keeper of a job of the hooks wait for the other nodes, and stage in.
    pub(super) fn open(&mut self, order: &Order) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.order(order))
    }

    /// Whether some other command has ended the instance on purpose. A missing directory is no
    /// proof: this waits until a keeper has put it back, or has gone.
    pub(crate) fn was_discarded(&self) -> bool {
        let (instance, since) = (&self.instance, Instant::now());
        loop {
            let line = self.groups[0].lines.try_recv();
            if let Ok(line) = &line {
                match serde_json::from_str(line) {
                    Ok(KeeperReport::Discarded) => return true,
                    _ => continue,
                }
            }
            let is_alive = instance.is_alive();
            let has_settled = match is_alive {
                true => matches!(Instance::at(&instance.spec().dir), Ok(Some(_))),
                false => line == Err(TryRecvError::Disconnected),
            };
            let timeout = if is_alive { START_TIMEOUT } else { RESTORE_TIMEOUT };
            if has_settled || since.elapsed() > timeout {
                return false;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Lets the instance outlive this process.
    pub(crate) fn release(mut self) -> Result<()> {
        self.groups.iter_mut().try_for_each(|group| group.order(&Order::Release))
    }
}

fn start_keepers(
    spec: &Spec,
    membership: Membership,
    signals: &Signals,
    groups: &mut Vec<KeeperGroup>,
) -> Result<(Instance, Option<String>)> {
    match spec.role {
        Role::Step { .. } => {
            groups.push(KeeperGroup::of_step(spec)?);
            // A rescue has no daemon on a node that holds none of the results.
            let here = environment::this_node();
            let is_bystander = spec.is_rescue() && spec.rescued.iter().all(|it| it.host != here);
            let bystander = environment::job_id().filter(|_| is_bystander);
            if let Some(job_id) = environment::job_held_from_outside().or(bystander) {
                let login = Spec { role: Role::Login { job_id }, ..spec.clone() };
                groups.push(KeeperGroup::here(&login)?);
            }
        }
        _ => groups.push(KeeperGroup::here(spec)?),
    }

    let mut peers = membership.peers.unwrap_or_else(|| vec![Vec::new(); spec.nodes.into()]);
    let starts = |rank| !spec.is_rescue() || spec.rescued.iter().any(|it| it.rank == rank);
    while peers.iter().zip(0..).any(|(addresses, rank)| addresses.is_empty() && starts(rank)) {
        if let KeeperReport::Listening { rank, addresses } = groups[0].next_report(signals)? {
            *peers.get_mut(usize::from(rank)).context("Slurm started too many tasks")? = addresses;
        }
    }
    let serve = Order::Serve { secret: membership.secret, peers };
    let mut reason = None;
    for group in groups {
        // If a keeper has failed, its report says more than the broken pipe would.
        let _ = group.order(&serve);
        let mut ready = 0;
        while ready < group.keepers {
            if let KeeperReport::Ready { without_fuse } = group.next_report(signals)? {
                reason = reason.or(without_fuse);
                ready += 1;
            }
        }
    }
    let instance = Instance::at(&spec.dir)?
        .with_context(|| format!("the daemons are up, but {} is not here", spec.dir.display()))?;
    Ok((instance, reason))
}
