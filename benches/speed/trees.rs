//! What the shim costs everyday tools, each timed whole, on a tree outside the mount.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::sched::sched_getcpu;
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::files::Team;
use crate::overhead::{outside_folder, start_together, targets};
use crate::report::{Report, Unit};
use crate::tool::is_installed;
use crate::worker::{Action, Task, scramble};

/// The tree has the shape of a `/usr/include`: 25,000 names, and files of about 3 KB at the median.
const FOLDERS: u64 = 2048;
const FILES_PER_FOLDER: u64 = 11;
const FOLDERS_PER_FOLDER: u64 = 6;
const FILE_BYTES_MIN: usize = 200;
const FILE_SIZE_DOUBLINGS: u64 = 9;

const COPY_TREE: &str = "import shutil, sys; shutil.copytree(*sys.argv[1:])";
/// Each tool's name, and its arguments in which `@` is the folder. They run in this order.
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

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) enum Step {
    Plant { folders: u64 },
    Tool(usize),
}

impl Step {
    pub(crate) fn run(self, folder: &Path) -> Result<()> {
        let (name, words) = match self {
            Step::Plant { folders } => return plant(&folder.join("tree"), 0, folders),
            Step::Tool(index) => TOOLS[index],
        };
        let arguments = words[1..].iter().map(|word| word.replace('@', &folder.to_string_lossy()));
        ensure!(Command::new(words[0]).args(arguments).status()?.success(), "{name} has failed");
        Ok(())
    }
}

/// Makes the folder with this number and all below it, of a tree that has `folders` in all.
fn plant(folder: &Path, number: u64, folders: u64) -> Result<()> {
    fs::create_dir(folder)?;
    for file in (number * FILES_PER_FOLDER..).take(FILES_PER_FOLDER as usize) {
        let bytes = FILE_BYTES_MIN << (scramble(file) % FILE_SIZE_DOUBLINGS);
        fs::write(folder.join(format!("header{file}.h")), vec![b'x'; bytes])?;
    }
    let first = number * FOLDERS_PER_FOLDER + 1;
    (first..folders.min(first + FOLDERS_PER_FOLDER))
        .try_for_each(|child| plant(&folder.join(format!("part{child}")), child, folders))
}

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let targets = targets(options, report)?;
    let mut teams = start_together(&targets, sched_getcpu()?)?;
    let mut tools: Vec<_> = TOOLS.iter().enumerate().collect();
    tools.retain(|(_, (name, words))| {
        let found = is_installed(words[0]);
        if !found {
            report.note(format!("`{name}` is left out: it needs {}", words[0]));
        }
        found
    });
    let top = outside_folder(options)?;
    let folders: Vec<_> = (0..teams.len()).map(|turn| format!("{top}/{turn}")).collect();
    let task = |action, folder: &str| Task::own(action, folder, 1);
    Team::start(&targets[0], 1)?.in_folder(&top, |keeper| {
        let plant = Step::Plant { folders: options.scaled(FOLDERS) };
        keeper.run(&task(Action::Tree(plant), &top), 0)?;
        // The first round leaves the plans in the nodes' caches, and does not count.
        for round in 0..=usize::from(options.rounds) {
            folders
                .iter()
                .try_for_each(|it| keeper.run(&task(Action::MakeFolder, it), 0).map(drop))?;
            for &(index, (name, _)) in &tools {
                // The machine's speed drifts, and whoever goes first finds its caches colder.
                for (turn, folder) in folders.iter().enumerate() {
                    let team = &mut teams[(turn + round) % folders.len()];
                    let sample = team.run(&task(Action::Tree(Step::Tool(index)), folder), 0)?;
                    if round > 0 {
                        let (row, time) =
                            (format!("outside the mount: {name}"), sample.into_time(1, 1e3));
                        report.add(&row, &team.target.name, Unit::Milliseconds, time);
                    }
                }
            }
            folders
                .iter()
                .try_for_each(|it| keeper.run(&task(Action::RemoveFolder, it), 0).map(drop))?;
        }
        Ok(())
    })
}
