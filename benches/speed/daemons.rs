//! Many daemons on one machine: how soon they are ready, and what the worst one costs when idle.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Options;
use crate::files::Team;
use crate::report::{Report, Unit};
use crate::target::{Daemon, Target, folder_name};
use crate::worker::{Action, Task};

const DAEMONS: u64 = 64;
/// Enough that every daemon has had work, and so holds connections and leases.
const NAMES: u64 = 2000;
const SETTLE_MS: u64 = 3000;
const IDLE_MS: u64 = 10_000;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let count = options.scaled(DAEMONS).max(2);
    let mut add = |what: &str, unit, value: f64| {
        report.add(&format!("{count} daemons: {what}"), "mayfly", unit, value.into());
    };
    for _ in 0..options.rounds {
        let began = Instant::now();
        let target = Target::mayfly(options, "mayfly", count.try_into()?, &[])?;
        add("time until ready", Unit::Milliseconds, began.elapsed().as_secs_f64() * 1e3);

        let (mut team, folder) = (Team::start(&target, 1)?, folder_name("daemons"));
        team.keep_house(Action::MakeFolder, &folder)?;
        team.run(&Task::own(Action::Create, &folder, options.scaled(NAMES)), 0)?;
        drop(team);

        let daemons = target.daemons()?;
        sleep(Duration::from_millis(options.scaled(SETTLE_MS)));
        let busiest = busiest_share(&daemons, Duration::from_millis(options.scaled(IDLE_MS)))?;
        add("idle, the busiest's share of a core", Unit::Percent, busiest * 100.0);
        let sizes = daemons.iter().map(|daemon| daemon.bytes("VmRSS"));
        let largest = sizes.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
        add("the largest's resident memory", Unit::Mib, largest as f64 / f64::from(1 << 20));
    }
    Ok(())
}

fn busiest_share(daemons: &[Daemon], time: Duration) -> Result<f64> {
    let used = || daemons.iter().map(Daemon::cpu_seconds).collect::<Result<Vec<_>>>();
    let (began, before) = (Instant::now(), used()?);
    sleep(time);
    let most = used()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    Ok(most / began.elapsed().as_secs_f64())
}
