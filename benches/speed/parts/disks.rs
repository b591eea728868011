//! One node of the scale model with one, two and four slow disks, and more data than memory.

use anyhow::Result;

use super::model::with_model;
use crate::client::{Action, STREAM_CALL_BYTES, Task};
use crate::options::Options;
use crate::report::names::{ONE_DISK, SHIM};
use crate::report::{Goal, Report, Unit};
use crate::rig::model::{self, Model};
use crate::rig::target::Target;
use crate::rig::team::Team;

const READERS: u16 = 8;
const SHARD_MIB: u64 = 80;
/// For the daemon, the clients and the page cache together.
const MEMORY_BYTES: u64 = 384 << 20;
const SHARDS: &str = "ckpt";

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    with_model(options, report, |model, options, report| {
        model.limit_memory(MEMORY_BYTES)?;
        let disks = model.add_disks("disk")?;
        let on_one = cold_reads(model, options, &disks, 1)?;
        for (count, goal) in [(2, 1.7), (4, 3.2)] {
            let work = format!("model: cold reads by {READERS} programs from {count} disks");
            let rate = cold_reads(model, options, &disks, count)?;
            report
                .add(&work, SHIM, Unit::MibPerSecond, rate)
                .aim_for(Goal::TimesReference(1.0 / goal));
            report.add(&work, ONE_DISK, Unit::MibPerSecond, on_one);
        }
        Ok(())
    })
}

fn cold_reads(model: &Model, options: &Options, disks: &str, count: u16) -> Result<f64> {
    let dirs = Vec::from_iter((0..count).map(|disk| disks.replace("{node}", &disk.to_string())));
    let start = Vec::from_iter(dirs.iter().flat_map(|dir| ["--scratch", dir]));
    let cluster = model.start(options, 1, &start)?;
    let on_first = cluster.target.prefix(0).into_iter().map(|word| word.to_string_lossy().into());
    let target = Target::new(SHIM, on_first.collect(), None);
    let (mut team, mib) = (Team::start(&target, READERS)?, options.scaled(SHARD_MIB));
    team.once(Action::MakeDir, SHARDS)?;
    team.run(&Task::own(Action::WriteStream, SHARDS, mib), STREAM_CALL_BYTES)?;
    model::evict(disks)?;
    Ok(team.run(&Task::own(Action::ReadStream, SHARDS, mib), STREAM_CALL_BYTES)?.value)
}
