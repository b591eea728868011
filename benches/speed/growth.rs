//! How Mayfly's costs change as the namespace grows tenfold, in one directory and in a tree.
//!
//! Each layout and size has an instance, and the sizes take turns, so that both meet the same
//! machine. The clients add and remove a few more names, and stat their neighbour's at random, so
//! that what has left the caches counts too.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::files::Team;
use crate::report::{Report, Unit};
use crate::target::{Target, folder_name};
use crate::worker::{Action, Task, repeat, scramble};

const SIZES: [u64; 2] = [100_000, 1_000_000];
const PROBES: u64 = 20_000;
const RENAMES: u64 = 200;
const FILES_PER_BRANCH: u64 = 1000;

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Flat,
    Tree,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub(crate) enum Step {
    Create {
        first: u64,
    },
    Remove {
        first: u64,
    },
    StatAny {
        among: u64,
    },
    FirstEntry,
    /// Away and back in turn, so the count must be even.
    Rename,
}

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    for layout in [Layout::Flat, Layout::Tree] {
        let sizes = SIZES.map(|size| options.scaled(size));
        let start = |size| {
            let name = format!("mayfly, {size} files");
            Target::mayfly(options, &name, options.nodes, &["--access", "preload"])
        };
        let targets = sizes.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let fill = |(target, size)| Namespace::fill(options, target, layout, size);
        let mut namespaces = targets.iter().zip(sizes).map(fill).collect::<Result<Vec<_>>>()?;
        for _ in 0..options.rounds {
            namespaces.iter_mut().try_for_each(|namespace| namespace.probe(options, report))?;
        }
        for (namespace, target) in namespaces.iter().zip(&targets) {
            let peak = target.daemon_usage()?.context("no daemons")?.1 as f64 / f64::from(1 << 20);
            let work = namespace.work("a daemon's peak memory");
            report.add(&work, &target.name, Unit::Mib, peak.into());
        }
    }
    Ok(())
}

struct Namespace<'a> {
    layout: Layout,
    folder: String,
    clients: Team<'a>,
    /// For what only one client can do at a time.
    alone: Team<'a>,
    files_each: u64,
}

impl<'a> Namespace<'a> {
    fn fill(options: &Options, target: &'a Target, layout: Layout, files: u64) -> Result<Self> {
        let mut namespace = Namespace {
            layout,
            folder: folder_name("growth"),
            clients: Team::start(target, options.clients())?,
            alone: Team::start(target, 1)?,
            files_each: files.div_ceil(options.clients().into()),
        };
        namespace.clients.keep_house(Action::MakeFolder, &namespace.folder)?;
        let create = namespace.task(Step::Create { first: 0 }, namespace.files_each);
        namespace.clients.run(&create, 0)?;
        Ok(namespace)
    }

    fn work(&self, what: &str) -> String {
        match self.layout {
            Layout::Flat => format!("one directory: {what}"),
            Layout::Tree => format!("directories of {FILES_PER_BRANCH}: {what}"),
        }
    }

    fn task(&self, step: Step, count: u64) -> Task {
        Task::own(Action::Growth(self.layout, step), &self.folder, count)
    }

    fn probe(&mut self, options: &Options, report: &mut Report) -> Result<()> {
        let label = &self.clients.target.name;
        let (first, clients) = (self.files_each, options.clients());
        let count = options.scaled(PROBES).div_ceil(clients.into());
        for (what, step, owner) in [
            ("create", Step::Create { first }, 0),
            ("stat", Step::StatAny { among: first }, 1),
            ("remove", Step::Remove { first }, 1),
        ] {
            let sample = self.clients.run(&Task { owner, ..self.task(step, count) }, 0)?;
            report.add(&self.work(what), label, Unit::Microseconds, sample.into_time(clients, 1e6));
        }
        for (what, step, count) in [
            ("first entry of a listing", Step::FirstEntry, 1),
            ("rename the top directory", Step::Rename, options.scaled(RENAMES) * 2),
        ] {
            let sample = self.alone.run(&self.task(step, count), 0)?;
            report.add(&self.work(what), label, Unit::Microseconds, sample.into_time(1, 1e6));
        }
        Ok(())
    }
}

/// The client's side.
pub(crate) fn perform(layout: Layout, step: Step, task: &Task, folder: &Path) -> Result<Vec<f64>> {
    let Task { owner, count, .. } = *task;
    let parent = |index: u64| match layout {
        Layout::Flat => PathBuf::from(folder),
        Layout::Tree => folder.join(format!("branch.{owner}.{}", index / FILES_PER_BRANCH)),
    };
    let file = |index: u64| parent(index).join(format!("file.{owner}.{index}"));
    match step {
        Step::Create { first } => repeat(count, |index| {
            if layout == Layout::Tree && (first + index).is_multiple_of(FILES_PER_BRANCH) {
                fs::create_dir_all(parent(first + index))?;
            }
            Ok(File::create_new(file(first + index)).map(drop)?)
        }),
        Step::Remove { first } => repeat(count, |index| Ok(fs::remove_file(file(first + index))?)),
        Step::StatAny { among } => {
            // Other files in each round, or the first round would warm them for the rest.
            let seed = getrandom::u32().map_or(0, u64::from);
            let any = |index| file(scramble(seed + index) % among);
            repeat(count, |index| Ok(nix::sys::stat::stat(&any(index)).map(drop)?))
        }
        Step::FirstEntry => repeat(count, |_| {
            Ok(fs::read_dir(folder)?.next().context("the listing is empty")?.map(drop)?)
        }),
        Step::Rename => {
            let names = [folder.to_owned(), folder.with_extension("renamed")];
            repeat(count, |index| {
                let from = (index % 2) as usize;
                Ok(fs::rename(&names[from], &names[1 - from])?)
            })
        }
    }
}
