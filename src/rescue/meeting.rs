//! A rescue after `mayfly daemon`. Nothing can start a process on the other machines, so the user
//! runs the command on each, and their daemons meet at their old addresses.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mayfly_daemon::control::{NodeState, Request};
use sha2::{Digest, Sha256};

use super::survey::Found;
use super::{Choices, check_missing, conclude};
use crate::instance::Instance;
use crate::launch::{Launch, Membership};
use crate::network::{self, Reach};
use crate::plan::{Keeping, Layout, Plan, Route};
use crate::program;
use crate::signals::{Received, Signals};

const TICK: Duration = Duration::from_millis(500);

pub(super) fn rescue(
    found: &Found,
    plan: Plan,
    choices: &Choices,
    signals: &Signals,
) -> Result<()> {
    let description = found.description()?;
    let Route::Daemon { peers, interface, secret_file } = &description.route else {
        bail!("{} was not started by `mayfly daemon`", found.name());
    };
    ensure!(
        peers.len() == usize::from(plan.nodes),
        "the description of {} is damaged",
        found.name()
    );
    let rank = description.rank;
    let interface = choices.interface.as_ref().or(interface.as_ref());
    let reach = Reach::of_peer(&peers[usize::from(rank)].0, interface.map(String::as_str))?;
    let layout = Layout::Member { rank, host: network::host_name(), reach, ports: Vec::new() };
    let keeping = Keeping { route: description.route.clone(), ..plan.keeping };
    let plan = Plan { layout, keeping, ..plan };
    let secret_file = choices.secret_file.as_deref().unwrap_or(Path::new(secret_file));
    let mut membership = Membership::of_peers(peers, secret_file)?;
    // Daemons tell by the secret that a file's writer belonged to an earlier run, and is dead.
    membership.secret =
        Sha256::new().chain_update(membership.secret).chain_update(&plan.name).finalize().into();
    let launch = Launch::start(&plan, membership, signals)?;

    program::say(format_args!(
        "waiting for `mayfly rescue {}` on the other machines",
        found.name()
    ));
    let led = gather(&launch.instance, signals).and_then(|missing| {
        // The leader has finished before this machine has seen everyone.
        let Some(missing) = missing else { return Ok(None) };
        check_missing(description, &missing, choices)?;
        Ok((0..plan.nodes).find(|rank| !missing.contains(rank)))
    });
    let followed = match led {
        Ok(Some(leader)) if leader == rank => return conclude(launch, found, choices, signals),
        Ok(Some(leader)) => follow(&launch.instance, leader, signals),
        other => other.map(drop),
    };
    launch.dismiss();
    followed?;
    let is_left = found.is_left_here();
    ensure!(!is_left, "{} stays kept; the machine with the lowest rank says why", found.name());
    Ok(())
}

/// Waits for every node until the barrier's deadline, and returns those that have not come.
fn gather(instance: &Instance, signals: &Signals) -> Result<Option<Vec<u16>>> {
    let since = Instant::now();
    loop {
        signals.check(Received::asks_to_end)?;
        let nodes = match instance.status() {
            Err(_) if has_ended(instance) => return Ok(None),
            nodes => nodes?,
        };
        let down = nodes.iter().filter(|node| node.state == NodeState::Down);
        let missing: Vec<_> = down.map(|node| node.rank).collect();
        if missing.is_empty() || since.elapsed() > instance.plan().barrier_deadline {
            return Ok(Some(missing));
        }
        sleep(TICK);
    }
}

/// Returns when the leader has ended this machine's daemons, or is lost.
fn follow(instance: &Instance, leader: u16, signals: &Signals) -> Result<()> {
    while instance.ask(&Request::IsAlive { rank: leader }).unwrap_or(false) {
        signals.check(Received::asks_to_end)?;
        sleep(TICK);
    }
    Ok(())
}

fn has_ended(instance: &Instance) -> bool {
    !instance.local_nodes().iter().any(|node| mayfly_daemon::process::is_served(&node.scratch))
}
