//! What the shim costs a program that never touches the mount, once its patch plans are cached.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::files::Team;
use crate::report::{Report, Unit};
use crate::target::{NO_SHIM, Target, folder_name, has_fuse};
use crate::worker::{Action, Task};

const STARTS: u64 = 1000;
const NAMES: u64 = 100_000;
const SMALL_FILES: u64 = 5000;

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) enum Program {
    True,
    ImportTorch,
}

impl Program {
    pub(crate) fn run(self) -> Result<()> {
        let (program, arguments): (_, &[&str]) = match self {
            Program::True => ("/bin/true", &[]),
            Program::ImportTorch => ("python3", &["-c", "import torch"]),
        };
        let mut command = Command::new(program);
        if matches!(self, Program::ImportTorch) {
            command.stderr(Stdio::null());
        }
        ensure!(command.args(arguments).status()?.success(), "{program} has failed");
        Ok(())
    }
}

/// No shim, the shim alone, and the shim with FUSE mounted beside it.
pub(crate) fn targets(options: &Options, report: &mut Report) -> Result<Vec<Target>> {
    let mut targets = vec![
        Target::folder(NO_SHIM, &options.scratch, ""),
        Target::mayfly(options, "mayfly", 1, &["--access", "preload"])?,
    ];
    if has_fuse(report) {
        targets.push(Target::mayfly(options, "mayfly, with FUSE", 1, &["--access", "both"])?);
    }
    Ok(targets)
}

/// A folder in scratch, by a path that does not start from the mount.
pub(crate) fn outside_folder(options: &Options) -> Result<String> {
    let folder = std::path::absolute(options.scratch.join(folder_name("outside")))?;
    Ok(folder.to_str().context("--scratch is not UTF-8")?.to_owned())
}

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let targets = targets(options, report)?;
    let processor = sched_getcpu()?;
    let mut teams = start_together(&targets, processor)?;
    let mut programs = vec![("start /bin/true", Program::True, options.scaled(STARTS))];
    match Program::ImportTorch.run() {
        Ok(()) => programs.push(("import torch", Program::ImportTorch, 1)),
        Err(_) => report.note("`import torch` is left out: python3 on PATH cannot do it".into()),
    }
    for (work, program, count) in programs {
        let task = |count| Task::own(Action::Start(program), "", count);
        // This leaves the plans in the nodes' caches.
        teams.iter_mut().try_for_each(|team| team.run(&task(1), 0).map(drop))?;
        for _ in 0..options.rounds {
            for team in &mut teams {
                let sample = team.run(&task(count), 0)?.into_time(1, 1e3);
                report.add(work, &team.target.name, Unit::Milliseconds, sample);
            }
        }
    }
    measure_file_work(options, &targets, processor, report)
}

/// Starts a client for each on `processor`, with nothing else to run between their turns. The cores
/// of a virtual machine can differ in speed by far more than the shim costs.
pub(crate) fn start_together(targets: &[Target], processor: usize) -> Result<Vec<Team<'_>>> {
    let thread = Pid::from_raw(0);
    let (allowed, mut only) = (sched_getaffinity(thread)?, CpuSet::new());
    only.set(processor)?;
    sched_setaffinity(thread, &only)?;
    let teams: Result<Vec<_>> = targets.iter().map(|target| Team::start(target, 1)).collect();
    sched_setaffinity(thread, &allowed)?;
    let mut teams = teams?;
    teams.iter_mut().for_each(|team| team.watches_daemons = false);
    Ok(teams)
}

fn measure_file_work(
    options: &Options,
    targets: &[Target],
    processor: usize,
    report: &mut Report,
) -> Result<()> {
    let folder = &outside_folder(options)?;
    let steps = [
        ("outside the mount: create", Action::Create, NAMES),
        ("outside the mount: stat", Action::Stat, NAMES),
        ("outside the mount: chmod", Action::SetMode, NAMES),
        ("outside the mount: set times", Action::SetTimes, NAMES),
        ("outside the mount: rename", Action::Rename, NAMES),
        ("outside the mount: remove", Action::Remove, NAMES),
        ("outside the mount: stat of a missing name", Action::StatMissing, NAMES),
        ("outside the mount: write 110 KB files", Action::WriteSmall, SMALL_FILES),
        ("outside the mount: read 110 KB files", Action::ReadSmall, SMALL_FILES),
    ];
    for _ in 0..options.rounds {
        // Where a process happens to lie in memory changes its speed by more than the shim does. So
        // each round has new clients, whose first turn does not count.
        let mut teams = start_together(targets, processor)?;
        for counts in [false, true] {
            for team in &mut teams {
                team.in_folder(folder, |team| {
                    steps.iter().try_for_each(|&(work, action, count)| {
                        let task = Task::own(action, folder, options.scaled(count));
                        let sample = team.run(&task, 0)?;
                        if counts {
                            report.add(work, &team.target.name, Unit::PerSecond, sample);
                        }
                        Ok(())
                    })
                })?;
            }
        }
    }
    Ok(())
}
