//! One client writes a checkpoint, syncs it and reads it back, in each way that Mayfly can run.

use anyhow::{Context, Result};

use crate::Options;
use crate::files::{Team, touch_memory};
use crate::report::{Report, Unit};
use crate::target::{TMPFS, Target, folder_name, has_fuse};
use crate::worker::{Action, STREAM_CALL_BYTES, Task};

const CALLS: u64 = (4 << 30) / STREAM_CALL_BYTES as u64;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let disk = options.disk.to_str().context("--disk is not UTF-8")?;
    let shim = |name, nodes, more: &[&str]| {
        Target::mayfly(options, name, nodes, &[&["--access", "preload"], more].concat())
    };
    let mut targets = vec![
        Target::folder(TMPFS, &options.scratch, ""),
        shim("mayfly", 1, &[])?,
        shim("mayfly, 2 copies", 2, &["--copies", "2"])?,
    ];
    if has_fuse(report) {
        targets.push(Target::mayfly(options, "mayfly, FUSE", 1, &["--access", "fuse"])?);
    }
    targets.push(shim("mayfly, on disk", 1, &["--scratch", disk])?);
    targets.push(Target::folder("disk", &options.disk, ""));
    targets.extend(Target::baselines(options));

    let mut teams =
        targets.iter().map(|target| Team::start(target, 1)).collect::<Result<Vec<_>>>()?;
    let (folder, calls) = (folder_name("checkpoint"), options.scaled(CALLS));
    let steps =
        [("checkpoint: write", Action::WriteStream), ("checkpoint: read", Action::ReadStream)];
    for _ in 0..options.rounds {
        for team in &mut teams {
            touch_memory(2 * calls * STREAM_CALL_BYTES as u64)?;
            team.in_folder(&folder, |team| {
                steps.iter().try_for_each(|&(work, action)| {
                    let sample = team.run(&Task::own(action, &folder, calls), STREAM_CALL_BYTES)?;
                    report.add(work, &team.target.name, Unit::MibPerSecond, sample);
                    Ok(())
                })
            })?;
        }
    }
    Ok(())
}
