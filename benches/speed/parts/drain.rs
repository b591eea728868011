//! Write-back beside many old files, as when a job resumes: its cost must follow the changes, and
//! not the tree. A buffer leaves them where they are. For a drain they are staged in.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::client::{Action, Task};
use crate::options::Options;
use crate::report::names::SHIM;
use crate::report::{Goal, Report, Unit, with_commas};
use crate::rig::host::timed;
use crate::rig::instance::{Instance, Usage, busiest_share, largest_mib};
use crate::rig::source::make_files;
use crate::rig::target::Target;
use crate::rig::team::{Team, with_dir};

const OLD_FILES: u64 = 1_000_000;
const FILES_PER_DIR: u64 = 1000;
const NEW_DIRS: u64 = 8000;
const MEMORY_MIB: u32 = 256;
const SETTLE_MS: u64 = 5000;
const IDLE_MS: u64 = 30_000;
const START_GOAL: Goal = Goal::AtMost(2.0);
const ARRIVAL_GOAL: Goal = Goal::AtMost(2.0);
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(900);
/// In percent of a core.
const IDLE_GOAL: Goal = Goal::AtMost(0.1);
const POLL_PERIOD: Duration = Duration::from_millis(5);
const MEMORY_POLL_PERIOD: Duration = Duration::from_millis(100);

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let files = options.scaled(OLD_FILES);
    with_dir(&options.scratch, "drain", |destination| {
        make_files(destination, files, 0, FILES_PER_DIR)?;
        let buffer = ["--buffer", destination, "out"];
        let drain = ["--stage-in", destination, "out", "--drain", "out", destination];
        for (kind, staging) in [("buffer", &buffer[..]), ("drain", &drain)] {
            let title = format!("{kind} beside {} old files", with_commas(files));
            measure_one(options, (kind, staging), destination, &title, report)?;
        }
        Ok(())
    })
}

fn measure_one(
    options: &Options,
    (kind, staging): (&str, &[&str]),
    destination: &str,
    title: &str,
    report: &mut Report,
) -> Result<()> {
    let memory = format!("{MEMORY_MIB}M");
    let start = [&["--access", "preload", "--memory", &memory], staging].concat();
    let (seconds, instance) = timed(|| Instance::start(options, options.nodes, &start, &[]))?;
    let start = report.add(&format!("{title}: the start"), SHIM, Unit::Seconds, seconds);
    if kind == "buffer" {
        start.aim_for(START_GOAL);
    }
    let mut peak = 0.0_f64;
    thread::scope(|scope| {
        let work =
            scope.spawn(|| change_and_rest(options, &instance, (kind, destination), title, report));
        while !work.is_finished() {
            // Without the files and the clients' memory that a daemon maps.
            peak = peak.max(largest_mib(&instance.daemons, "RssAnon")?);
            thread::sleep(MEMORY_POLL_PERIOD);
        }
        work.join().map_err(|_| anyhow!("the measurement has panicked"))?
    })?;
    let work = format!("{title}: a daemon's own memory, with --memory {memory}");
    report.add(&work, SHIM, Unit::Mib, peak).aim_for(Goal::AtMost(MEMORY_MIB.into()));
    Ok(())
}

fn change_and_rest(
    options: &Options,
    instance: &Instance,
    (kind, destination): (&str, &str),
    title: &str,
    report: &mut Report,
) -> Result<()> {
    let wait = || instance.mayfly("drain", &["--wait"]);
    let began = Instant::now();
    // A client on the last node, so that the changes are not all made where the drain was started.
    let last = (options.nodes - 1).to_string();
    let prefix = instance.prefix().iter().map(|word| word.replace("{node}", &last)).collect();
    let target = Target::new(SHIM, prefix, None);
    let mut team = Team::start(&target, 1)?;
    for round in 0..=options.rounds {
        let dir = format!("0/{kind}-{round}");
        team.once(Action::MakeDir, &format!("out/{dir}"))?;
        team.once(Action::Create, &format!("out/{dir}"))?;
        let seconds = arrival(Path::new(&format!("{destination}/{dir}/file.0.0")))?;
        let what = if round == 0 { "the job's first file arrives" } else { "a later file arrives" };
        report.add(&format!("{title}: {what}"), SHIM, Unit::Seconds, seconds).aim_for(ARRIVAL_GOAL);
        wait()?;
        if round == 0 && kind == "drain" {
            let work = format!("{title}: the first pass over them");
            report.add(&work, SHIM, Unit::Seconds, began.elapsed().as_secs_f64());
        }
    }

    let many = format!("out/{kind}");
    team.once(Action::MakeDir, &many)?;
    let (before, dirs) = (Usage::of(&instance.daemons)?, options.scaled(NEW_DIRS));
    team.run(&Task::own(Action::MakeDirs, &many, dirs), 0)?;
    wait()?;
    let work = format!("{title}: processor time for {} new directories", with_commas(dirs));
    report.add(
        &work,
        SHIM,
        Unit::Seconds,
        Usage::of(&instance.daemons)?.since(&before).cpu_seconds,
    );
    drop(team);

    thread::sleep(Duration::from_millis(options.scaled(SETTLE_MS)));
    let share = busiest_share(&instance.daemons, Duration::from_millis(options.scaled(IDLE_MS)))?;
    let work = format!("{title}: idle, the busiest daemon's share of a core");
    report.add(&work, SHIM, Unit::Percent, share * 100.0).aim_for(IDLE_GOAL);
    Ok(())
}

/// The seconds from now until `path` exists.
fn arrival(path: &Path) -> Result<f64> {
    let began = Instant::now();
    while !path.exists() {
        ensure!(began.elapsed() < ARRIVAL_TIMEOUT, "{} has not arrived", path.display());
        thread::sleep(POLL_PERIOD);
    }
    Ok(began.elapsed().as_secs_f64())
}
