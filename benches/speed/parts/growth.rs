//! How Mayfly's costs change as the namespace grows tenfold, in one directory and in a tree.
//!
//! Each layout and size has an instance, and the sizes take turns, so that both meet the same
//! machine. The clients add and remove a few more names, and stat their neighbour's at random, so
//! that what has left the caches counts too.

use anyhow::Result;

use crate::client::{Action, FILES_PER_BRANCH, Layout, Step, Task};
use crate::options::Options;
use crate::report::names::SHIM;
use crate::report::{Goal, Report, Unit, with_commas};
use crate::rig::host::dir_name;
use crate::rig::instance::largest_mib;
use crate::rig::target::Target;
use crate::rig::team::Team;

const SIZES: [u64; 2] = [100_000, 1_000_000];
const PROBES: u64 = 20_000;
const RENAMES: u64 = 200;
const FIRST_ENTRY_GOAL: Goal = Goal::AtMost(50_000.0);
const MEMORY_GOAL: Goal = Goal::AtMost(512.0);

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    for layout in [Layout::Flat, Layout::Tree] {
        let sizes = SIZES.map(|size| options.scaled(size));
        let targets = sizes.iter().map(|_| Target::shim(options, options.nodes, &[]));
        let targets = targets.collect::<Result<Vec<_>>>()?;
        let fill = |(target, size)| Namespace::fill(options, target, layout, size);
        let mut namespaces = targets.iter().zip(sizes).map(fill).collect::<Result<Vec<_>>>()?;
        for _ in 0..options.rounds {
            namespaces.iter_mut().try_for_each(|namespace| namespace.probe(options, report))?;
        }
        for (namespace, target) in namespaces.iter().zip(&targets) {
            let (work, peak) =
                (namespace.work("peak memory"), largest_mib(target.daemons(), "VmHWM")?);
            report.add(&work, SHIM, Unit::Mib, peak).aim_for(MEMORY_GOAL);
        }
    }
    Ok(())
}

struct Namespace<'a> {
    layout: Layout,
    dir: String,
    clients: Team<'a>,
    /// For what only one client can do at a time.
    alone: Team<'a>,
    files: u64,
    files_each: u64,
}

impl<'a> Namespace<'a> {
    fn fill(options: &Options, target: &'a Target, layout: Layout, files: u64) -> Result<Self> {
        let mut namespace = Namespace {
            layout,
            dir: dir_name("growth"),
            clients: Team::start(target, options.clients())?,
            alone: Team::start(target, 1)?,
            files,
            files_each: files.div_ceil(options.clients().into()),
        };
        namespace.clients.once(Action::MakeDir, &namespace.dir)?;
        let create = namespace.task(Step::Create { first: 0 }, namespace.files_each);
        namespace.clients.run(&create, 0)?;
        Ok(namespace)
    }

    fn work(&self, what: &str) -> String {
        let files = with_commas(self.files);
        match self.layout {
            Layout::Flat => format!("{files} files in one directory: {what}"),
            Layout::Tree => {
                format!("{files} files, {} a directory: {what}", with_commas(FILES_PER_BRANCH))
            }
        }
    }

    fn task(&self, step: Step, count: u64) -> Task {
        Task::own(Action::Namespace(self.layout, step), &self.dir, count)
    }

    fn probe(&mut self, options: &Options, report: &mut Report) -> Result<()> {
        let (first, clients) = (self.files_each, options.clients());
        let count = options.scaled(PROBES).div_ceil(clients.into());
        for (what, step, owner) in [
            ("create", Step::Create { first }, 0),
            ("stat", Step::StatAny { among: first }, 1),
            ("remove", Step::Remove { first }, 1),
        ] {
            let sample = self.clients.run(&Task { owner, ..self.task(step, count) }, 0)?;
            report.add(&self.work(what), SHIM, Unit::Microseconds, sample.into_time(clients, 1e6));
        }
        for (what, step, count) in [
            ("first entry of a listing", Step::FirstEntry, 1),
            ("rename the top directory", Step::Rename, options.scaled(RENAMES) * 2),
        ] {
            let sample = self.alone.run(&self.task(step, count), 0)?;
            let time = sample.into_time(1, 1e6);
            let series = report.add(&self.work(what), SHIM, Unit::Microseconds, time);
            if matches!(step, Step::FirstEntry) {
                series.aim_for(FIRST_ENTRY_GOAL);
            }
        }
        Ok(())
    }
}
