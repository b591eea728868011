//! What the shim costs real programs that never touch the mount, once its patch plans are cached.

use std::fs;
use std::path::Path;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::client::{Action, Task, scramble};
use crate::options::Options;
use crate::report::names::{FUSE, NO_SHIM};
use crate::report::{Goal, Report, Unit};
use crate::rig::host::{has_fuse, has_torch, require};
use crate::rig::target::Target;
use crate::rig::team::{Team, with_dir};

const PROGRAM_GOAL: Goal = Goal::TimesReference(1.1);
/// For a program that does nothing but start.
const START_GOAL: Goal = Goal::TimesReference(3.0);
const STARTS: u64 = 300;

/// The tree has the shape of a `/usr/include`: 25,000 names, and files of about 3 KB at the median.
const DIRS: u64 = 2048;
const FILES_PER_DIR: u64 = 11;
const DIRS_PER_DIR: u64 = 6;
const FILE_BYTES_MIN: usize = 200;
const FILE_SIZE_DOUBLINGS: u64 = 9;

const COPY_TREE: &str = "import shutil, sys; shutil.copytree(*sys.argv[1:])";
/// Each tool's name, and its arguments in which `@` is the directory. They run in this order.
const TOOLS: [(&str, &[&str]); 8] = [
    ("tar c", &["tar", "-c", "-f", "@/tree.tar", "-C", "@/..", "tree"]),
    ("tar x", &["tar", "-x", "-f", "@/tree.tar", "-C", "@"]),
    ("cp -a", &["cp", "-a", "@/tree", "@/cp"]),
    ("rsync -a", &["rsync", "-a", "@/tree", "@/rsync"]),
    ("copytree", &["python3", "-c", COPY_TREE, "@/tree", "@/python"]),
    ("find", &["find", "@", "-size", "+1G"]),
    ("chmod -R", &["chmod", "-R", "g+w", "@"]),
    ("rm -r", &["rm", "-r", "@/tree"]),
];

pub(super) fn measure_starts(options: &Options, report: &mut Report) -> Result<()> {
    let mut programs: Vec<Program> = vec![Program {
        name: "start /bin/true",
        words: &["/bin/true"],
        count: options.scaled(STARTS),
        goal: START_GOAL,
    }];
    if has_torch("`import torch`", report) {
        programs.push(Program::real("import torch", &["python3", "-c", "import torch"]));
    }
    with_dir(&options.scratch, "outside", |top| compare(options, top, &programs, report))
}

pub(super) fn measure_trees(options: &Options, report: &mut Report) -> Result<()> {
    let tools = TOOLS.into_iter().filter(|(name, words)| require(&words[..1], name, report));
    let programs: Vec<_> = tools.map(|(name, words)| Program::real(name, words)).collect();
    with_dir(&options.scratch, "outside", |top| {
        make_tree(&Path::new(top).join("tree"), 0, options.scaled(DIRS))?;
        compare(options, top, &programs, report)
    })
}

struct Program {
    name: &'static str,
    words: &'static [&'static str],
    /// Runs in a turn.
    count: u64,
    goal: Goal,
}

impl Program {
    fn real(name: &'static str, words: &'static [&'static str]) -> Program {
        Program { name, words, count: 1, goal: PROGRAM_GOAL }
    }
}

/// Runs the programs with no shim, with the shim alone, and with FUSE mounted beside it.
fn compare(options: &Options, top: &str, programs: &[Program], report: &mut Report) -> Result<()> {
    let mut targets = vec![Target::dir(NO_SHIM, top, ""), Target::shim(options, 1, &[])?];
    if has_fuse(report) {
        targets.push(Target::mayfly(options, FUSE, 1, &["--access", "both"])?);
    }
    let mut teams = start_on_one_core(&targets)?;
    let dirs: Vec<_> = (0..teams.len()).map(|turn| format!("{top}/{turn}")).collect();
    // Whoever goes first finds the caches colder, so each does equally often. The first pass leaves
    // the plans in the nodes' caches, and does not count.
    for pass in 0..=usize::from(options.rounds) * dirs.len() {
        dirs.iter().try_for_each(fs::create_dir)?;
        for program in programs {
            for (turn, dir) in dirs.iter().enumerate() {
                let team = &mut teams[(turn + pass) % dirs.len()];
                let words = program.words.iter().map(|word| word.replace('@', dir)).collect();
                let sample = team.run(&Task::own(Action::Run(words), dir, program.count), 0)?;
                if pass > 0 {
                    let work = format!("outside the mount: {}", program.name);
                    let time = sample.into_time(1, 1e3);
                    let series = report.add(&work, &team.target.name, Unit::Milliseconds, time);
                    series.aim_for(program.goal);
                }
            }
        }
        dirs.iter().try_for_each(fs::remove_dir_all)?;
    }
    Ok(())
}

/// The cores of a virtual machine can differ in speed by far more than the shim costs.
fn start_on_one_core(targets: &[Target]) -> Result<Vec<Team<'_>>> {
    let thread = Pid::from_raw(0);
    let (allowed, mut only) = (sched_getaffinity(thread)?, CpuSet::new());
    only.set(sched_getcpu()?)?;
    sched_setaffinity(thread, &only)?;
    let teams = Team::start_all(targets, 1);
    sched_setaffinity(thread, &allowed)?;
    teams
}

/// Makes the directory with this number and all below it, of a tree that has `dirs` in all.
fn make_tree(dir: &Path, number: u64, dirs: u64) -> Result<()> {
    fs::create_dir(dir)?;
    for file in (number * FILES_PER_DIR..).take(FILES_PER_DIR as usize) {
        let bytes = FILE_BYTES_MIN << (scramble(file) % FILE_SIZE_DOUBLINGS);
        fs::write(dir.join(format!("header{file}.h")), vec![b'x'; bytes])?;
    }
    let first = number * DIRS_PER_DIR + 1;
    (first..dirs.min(first + DIRS_PER_DIR))
        .try_for_each(|child| make_tree(&dir.join(format!("part{child}")), child, dirs))
}
