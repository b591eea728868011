//! Many daemons on one machine: how soon they are ready, and what the worst one costs when idle.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::client::{Action, Task};
use crate::options::Options;
use crate::report::names::SHIM;
use crate::report::{Report, Unit};
use crate::rig::host::{dir_name, timed};
use crate::rig::instance::{busiest_share, largest_mib};
use crate::rig::target::Target;
use crate::rig::team::Team;

const DAEMONS: u64 = 64;
/// Enough that every daemon has had work, and so holds connections and leases.
const NAMES: u64 = 2000;
const SETTLE_MS: u64 = 3000;
const IDLE_MS: u64 = 10_000;

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let count = options.scaled(DAEMONS).max(2).try_into()?;
    let mut add = |what: &str, unit, value: f64| {
        report.add(&format!("{count} daemons: {what}"), SHIM, unit, value);
    };
    for round in 1..=options.rounds {
        let (seconds, target) = timed(|| Target::mayfly(options, SHIM, count, &[]))?;
        add("time until ready", Unit::Milliseconds, seconds * 1e3);
        if round < options.rounds {
            continue;
        }
        let (mut team, dir) = (Team::start(&target, 1)?, dir_name("daemons"));
        team.once(Action::MakeDir, &dir)?;
        team.run(&Task::own(Action::Create, &dir, options.scaled(NAMES)), 0)?;
        drop(team);

        sleep(Duration::from_millis(options.scaled(SETTLE_MS)));
        let idle = Duration::from_millis(options.scaled(IDLE_MS));
        let busiest = busiest_share(target.daemons(), idle)?;
        add("idle, the busiest's share of a core", Unit::Percent, busiest * 100.0);
        add("the largest's resident memory", Unit::Mib, largest_mib(target.daemons(), "VmRSS")?);
    }
    Ok(())
}
