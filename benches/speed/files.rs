//! The main comparison: one client per node, each reading what its neighbour wrote.
//!
//! The file systems take turns within each round, so that all meet the same machine.

use anyhow::Result;
use memmap2::{Advice, MmapMut};

use crate::Options;
use crate::report::{Report, Sample, Unit};
use crate::target::{Target, folder_name, slurm_nodes};
use crate::worker::{Action, Done, STREAM_CALL_BYTES, STRIDE_BYTES, Task, Worker};

/// Each client's part of the work.
const NAMES: u64 = 20_000;
const SMALL_FILES: u64 = 3000;
const STREAM_CALLS: u64 = 512;
const STRIDES: u64 = 8000;
const RANDOM_READS: u64 = 40_000;

/// The work's name, the action, whose files, how many operations, and the bytes of each.
type Step = (&'static str, Action, u64, u64, usize);

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let nodes = options.clients();
    let targets = Target::all(options)?;
    let mut teams =
        targets.iter().map(|target| Team::start(target, nodes)).collect::<Result<Vec<_>>>()?;
    let (names, small_files, calls) =
        (options.scaled(NAMES), options.scaled(SMALL_FILES), options.scaled(STREAM_CALLS));
    let file_bytes = calls * STREAM_CALL_BYTES as u64;
    let (own, neighbours) = (0, 1);
    // Work with no name only prepares the next.
    let groups: [&[Step]; 6] = [
        &[
            ("create", Action::Create, own, names, 0),
            ("stat", Action::Stat, neighbours, names, 0),
            ("remove", Action::Remove, neighbours, names, 0),
        ],
        &[
            ("110 KB files: write", Action::WriteSmall, own, small_files, 0),
            ("110 KB files: first read", Action::ReadSmall, neighbours, small_files, 0),
            ("110 KB files: read again", Action::ReadSmall, neighbours, small_files, 0),
        ],
        &[
            ("", Action::WriteSmall, own, small_files, 0),
            (
                "110 KB files: first read, shuffled",
                Action::ReadShuffled,
                neighbours,
                small_files,
                0,
            ),
        ],
        &[
            ("1 MiB calls: write", Action::WriteStream, own, calls, STREAM_CALL_BYTES),
            ("1 MiB calls: read", Action::ReadStream, neighbours, calls, STREAM_CALL_BYTES),
        ],
        &[(
            "shared file: strided write",
            Action::WriteStrided { writers: nodes.into() },
            own,
            options.scaled(STRIDES),
            STRIDE_BYTES,
        )],
        &[
            ("", Action::WriteStream, own, calls, 0),
            (
                "4 KiB random reads, cold",
                Action::ReadRandom { file_bytes },
                neighbours,
                options.scaled(RANDOM_READS),
                0,
            ),
        ],
    ];
    for round in 0..options.rounds {
        for (index, group) in groups.iter().enumerate() {
            for team in &mut teams {
                let folder = folder_name(&format!("{round}-{index}"));
                touch_memory(2 * file_bytes * u64::from(nodes))?;
                team.in_folder(&folder, |team| {
                    group.iter().try_for_each(|&(work, action, shift, count, bytes_each)| {
                        let sample = team.run(
                            &Task { action, folder: folder.clone(), owner: shift, count },
                            bytes_each,
                        )?;
                        if !work.is_empty() {
                            report.add(
                                work,
                                &team.target.name,
                                if bytes_each == 0 { Unit::PerSecond } else { Unit::MibPerSecond },
                                sample,
                            );
                        }
                        anyhow::Ok(())
                    })
                })?;
            }
        }
    }
    Ok(())
}

/// Uses and frees this much memory, in small pages and then in huge ones, which the kernel takes
/// from other lists. A virtual machine hands idle pages back to its host, and the first file system
/// to need them again would pay several times its own cost for them.
pub(crate) fn touch_memory(bytes: u64) -> Result<()> {
    if slurm_nodes().is_none() {
        for advice in [Advice::NoHugePage, Advice::HugePage] {
            let mut memory = MmapMut::map_anon(bytes as usize)?;
            // A kernel without huge pages takes neither advice.
            _ = memory.advise(advice);
            memory.chunks_mut(4096).for_each(|page| page[0] = 1);
        }
    }
    Ok(())
}

/// One client on each node of a file system.
pub(crate) struct Team<'a> {
    pub(crate) target: &'a Target,
    workers: Vec<Worker>,
    /// Asking for the daemons' usage starts a program, after which the clients' caches are cold.
    pub(crate) watches_daemons: bool,
}

impl Team<'_> {
    pub(crate) fn start(target: &Target, nodes: u16) -> Result<Team<'_>> {
        Ok(Team {
            target,
            workers: (0..nodes).map(|node| Worker::start(target, node)).collect::<Result<_>>()?,
            watches_daemons: true,
        })
    }

    fn daemon_usage(&self) -> Result<Option<(f64, u64)>> {
        if self.watches_daemons { self.target.daemon_usage() } else { Ok(None) }
    }

    /// Does `work` with a new folder, and removes that whatever happens.
    pub(crate) fn in_folder<T>(
        &mut self,
        folder: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.keep_house(Action::MakeFolder, folder)?;
        let outcome = work(self);
        let removed = self.keep_house(Action::RemoveFolder, folder);
        outcome.and_then(|outcome| removed.map(|()| outcome))
    }

    /// Makes or removes a folder: once, or on each node if they share no file system.
    pub(crate) fn keep_house(&mut self, action: Action, folder: &str) -> Result<()> {
        let keepers = if self.target.shared { 1 } else { self.workers.len() };
        self.workers.iter_mut().take(keepers).try_for_each(|worker| {
            worker.begin(&Task { action, folder: folder.to_owned(), owner: 0, count: 1 })?;
            worker.finish().map(drop)
        })
    }

    /// Has every client do `task` at once, on the files of the node `task.owner` places further on.
    /// The rate is in operations, or in MiB if each has `bytes_each`.
    pub(crate) fn run(&mut self, task: &Task, bytes_each: usize) -> Result<Sample> {
        let daemons_before = self.daemon_usage()?;
        let nodes = self.workers.len() as u64;
        let shift = if self.target.shared { task.owner } else { 0 };
        for (node, worker) in (0..).zip(&mut self.workers) {
            worker.begin(&Task { owner: (node + shift) % nodes, ..task.clone() })?;
        }
        let done = self.workers.iter_mut().map(Worker::finish).collect::<Result<Vec<Done>>>()?;
        let daemons = self.daemon_usage()?;
        let seconds = done.iter().map(|done| done.seconds).fold(0.0, f64::max);
        let each = if bytes_each == 0 { 1.0 } else { bytes_each as f64 / f64::from(1 << 20) };
        let daemon_seconds =
            daemons.zip(daemons_before).map_or(0.0, |(after, before)| after.0 - before.0);
        Ok(Sample {
            value: (task.count * nodes) as f64 * each / seconds,
            cpu_seconds: Some(
                done.iter().map(|done| done.cpu_seconds).sum::<f64>() + daemon_seconds,
            ),
            daemon_bytes: daemons.map(|(_, bytes)| bytes),
            latencies_us: done.into_iter().flat_map(|done| done.latencies_us).collect(),
        })
    }
}
