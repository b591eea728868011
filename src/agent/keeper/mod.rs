//! The keeper: the one process that owns an instance's share of a machine.
//!
//! It claims the resources, supervises the daemons, and removes both at the end, but for unsaved
//! results, whatever has become of its launcher. Until the launcher releases it, the end of its
//! [`Order`]s means that the launcher has died and the instance must end.

mod daemons;
mod events;
mod service;
mod startup;

use std::io::Write;
use std::{fs, io};

use anyhow::{Result, bail};
use mayfly_daemon::control::unsaved_mark;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use self::daemons::Daemons;
use self::events::Events;
use self::service::Service;
use super::protocol::{KeeperReport, Order};
use crate::host::process;
use crate::host::signals::Signals;
use crate::instance::Resources;

/// Runs the keeper that a launcher has started this process for.
pub(crate) fn run() -> Result<()> {
    leave_launcher()?;
    let signals = Signals::take_over()?;
    process::become_background(c"mayfly-keeper");
    let first = io::stdin().lines().next().transpose()?.unwrap_or_default();
    let Ok(Order::Prepare(spec)) = serde_json::from_str(&first) else {
        bail!("this subcommand is for mayfly itself, of the same version; see `mayfly daemon`");
    };
    let mut events = Events::listen(signals);
    let mut resources = match Resources::claim(&spec) {
        Ok(resources) => resources,
        Err(error) => return startup::report_failure(&spec, &error),
    };

    let mut daemons = Daemons::default();
    let started = startup::run(&spec, &mut resources, &mut daemons, &mut events);
    let mut service = Service::new(&daemons, &mut events);
    let served = started.as_ref().map_or(Ok(()), |instance| service.run(instance, &mut resources));
    daemons.stop();
    service.await_stage_in();

    let is_unsaved = resources.record.nodes.iter().any(|it| unsaved_mark(&it.home()).is_some());
    if started.is_ok() && !service.released && !is_unsaved {
        let _ = startup::report(&KeeperReport::Discarded);
    }
    if let Err(error) = served.and(resources.remove()) {
        for mut waiter in &events.waiters {
            let _ = writeln!(waiter, "{error:#}");
        }
    }
    // The kernel closes these, so that nobody who waits for the end goes on before this process
    // has.
    std::mem::forget(events.waiters);
    started.map(drop).or_else(|error| startup::report_failure(&spec, &error))
}

/// Gives up the launcher's process group, working directory and descriptors: a pipe held here would
/// block it.
fn leave_launcher() -> Result<()> {
    // Not its session: Linux schedules those as groups, and a daemon that yields would keep the
    // processor from a program in another one.
    let _ = nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    std::env::set_current_dir("/")?;
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        let _ = nix::unistd::close(descriptor);
    }
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max)?)
}
