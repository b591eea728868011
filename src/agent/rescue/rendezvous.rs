//! A rescue after `mayfly daemon`. Nothing can start a process on the other machines, so the user
//! runs the command on each, and their daemons meet at their old addresses.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mayfly_daemon::control::Request;

use super::attempt::{check_missing, stage_out_and_stop};
use super::options::RescueOptions;
use super::survey::KeptResults;
use crate::agent::launcher::Launch;
use crate::agent::membership::Membership;
use crate::host::network;
use crate::host::network::ListenScope;
use crate::host::signals::{Received, Signals};
use crate::instance::{Instance, Retention, Role, Route, Spec, handle};
use crate::ui::output;

const TICK: Duration = Duration::from_millis(500);

pub(super) fn rescue(
    found: &KeptResults,
    spec: Spec,
    options: &RescueOptions,
    signals: &Signals,
) -> Result<()> {
    let description = found.description()?;
    let Route::Daemon { peers, interface, secret_file } = &description.route else {
        bail!("{} was not started by `mayfly daemon`", found.name());
    };
    ensure!(
        peers.len() == usize::from(spec.nodes),
        "the description of {} is damaged",
        found.name()
    );
    let rank = description.rank;
    let interface = options.interface.as_ref().or(interface.as_ref());
    let scope = ListenScope::of_peer(&peers[usize::from(rank)].0, interface.map(String::as_str))?;
    let role = Role::Member { rank, host: network::host_name(), scope, ports: Vec::new() };
    let retention = Retention { route: description.route.clone(), ..spec.retention };
    let spec = Spec { role, retention, ..spec };
    let secret_file = options.secret_file.as_deref().unwrap_or(Path::new(secret_file));

    // Daemons tell by the secret that a file's writer belonged to an earlier run, and is dead.
    let membership = Membership::of_peers(peers, secret_file)?.derive(&spec.name);
    let launch = Launch::start(&spec, membership, signals)?;

    output::say(format_args!("waiting for `mayfly rescue {}` on the other machines", found.name()));
    let led = gather(&launch.instance, signals).and_then(|missing| {
        // The leader has finished before this machine has seen everyone.
        let Some(missing) = missing else { return Ok(None) };
        check_missing(&launch.instance, description, &missing, options)?;
        Ok((0..spec.nodes).find(|rank| !missing.contains(rank)))
    });
    let followed = match led {
        Ok(Some(leader)) if leader == rank => {
            return stage_out_and_stop(launch, found, options, signals);
        }
        Ok(Some(leader)) => follow(&launch.instance, leader, signals),
        other => other.map(drop),
    };
    launch.stop_own();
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
        let missing = handle::down_ranks(&nodes);
        if missing.is_empty() || since.elapsed() > instance.spec().barrier_deadline {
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
    !instance.local_nodes().iter().any(|node| mayfly_daemon::process::is_served(&node.home()))
}
