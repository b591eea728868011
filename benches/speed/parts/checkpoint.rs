//! One client writes a checkpoint, syncs it and reads it back, in each way that Mayfly can run.

use anyhow::Result;

use crate::client::{Action, STREAM_CALL_BYTES, Task};
use crate::options::Options;
use crate::report::names::{DISK, SHIM};
use crate::report::{Goal, Report, Unit};
use crate::rig::host::{dir_name, has_fuse, touch_memory};
use crate::rig::target::Target;
use crate::rig::team::Team;

const CALLS: u64 = (4 << 30) / STREAM_CALL_BYTES as u64;
const SHIM_GOAL: Goal = Goal::TimesReference(1.25);

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mut plain = vec![Target::tmpfs(options), Target::shim(options, 1, &[])?];
    if has_fuse(report) {
        plain.push(Target::fuse(options, 1, &[])?);
    }
    plain.extend(Target::baselines(options)?);
    compare(options, "checkpoint", &plain, Some(SHIM_GOAL), report)?;
    drop(plain);

    let copied = Target::shim(options, 2, &["--copies", "2"])?;
    compare(options, "checkpoint, 2 copies", &[copied], None, report)?;
    let on_disk = Target::shim(options, 1, &["--scratch", &options.disk])?;
    let disk = Target::dir(DISK, &options.disk, "");
    compare(options, "checkpoint, on disk", &[disk, on_disk], None, report)
}

fn compare(
    options: &Options,
    title: &str,
    targets: &[Target],
    shim_goal: Option<Goal>,
    report: &mut Report,
) -> Result<()> {
    let mut teams = Team::start_all(targets, 1)?;
    let (dir, calls) = (dir_name("checkpoint"), options.scaled(CALLS));
    for _ in 0..options.rounds {
        for team in &mut teams {
            touch_memory(2 * calls * STREAM_CALL_BYTES as u64)?;
            team.in_dir(&dir, |team| {
                for (step, action) in [("write", Action::WriteStream), ("read", Action::ReadStream)]
                {
                    let sample = team.run(&Task::own(action, &dir, calls), STREAM_CALL_BYTES)?;
                    let (work, name) = (format!("{title}: {step}"), &team.target.name);
                    let series = report.add(&work, name, Unit::MibPerSecond, sample);
                    if let Some(goal) = shim_goal.filter(|_| name == SHIM) {
                        series.aim_for(goal);
                    }
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}
