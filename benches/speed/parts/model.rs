//! Checkpoints and cold reads on the scale model, where links and disks set the pace and not this
//! machine's cores. A result is then a share of the hardware's rate, and one round is enough.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::client::{Action, STREAM_CALL_BYTES, Task};
use crate::options::Options;
use crate::report::names::{DISK, SHIM, TCP, TMPFS};
use crate::report::{Goal, Report, Sample, Unit, quantile};
use crate::rig::host::{require, touch_memory};
use crate::rig::instance::Daemon;
use crate::rig::model::{self, Cluster, Model, NODES};
use crate::rig::target::Target;
use crate::rig::team::{Team, with_dir};

const SHARD_MIB: u64 = 200;
const TCP_PORT: u16 = 7800;
const NAMES: u64 = 1000;
/// Each batch of `stat` has names that its client has not seen, and so has not cached.
const NAMES_PER_BATCH: u64 = 10;
const STAT_PAUSE: Duration = Duration::from_millis(20);
/// The directory that the shards are written to.
const SHARDS: &str = "ckpt";

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    with_model(options, report, measure_on)
}

pub(super) fn with_model(
    options: &Options,
    report: &mut Report,
    measure: fn(&Model, &Options, &mut Report) -> Result<()>,
) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        report.note("the scale model is left out: it needs root".to_owned());
        return Ok(());
    }
    if !require(&["ip", "tc", "nsenter", "mkfs.ext4"], "the scale model", report) {
        return Ok(());
    }
    with_dir(&options.disk, "model", |images| {
        with_dir("/run", "model", |dir| measure(&Model::build(dir, images)?, options, report))
    })
}

fn measure_on(model: &Model, options: &Options, report: &mut Report) -> Result<()> {
    // A multiple of the nodes, so that a hashed shard divides evenly.
    let mib = options.scaled(SHARD_MIB).next_multiple_of(NODES.into());
    let scratch = format!("{}/{{node}}/scratch", model.dir);
    let mut run = Run { options, model, scratch, mib, report };
    run.below_a_drain()?;
    run.with_two_copies()?;
    run.hashed()?;
    run.deciding_threads()?;
    run.cold_reads()
}

fn with_all_cores_busy<T>(work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let result = work();
        is_done.store(true, Relaxed);
        result
    })
}

struct Run<'a> {
    options: &'a Options,
    model: &'a Model,
    /// Each node's, in memory.
    scratch: String,
    /// The size of each node's shard.
    mib: u64,
    report: &'a mut Report,
}

impl<'a> Run<'a> {
    fn start(&self, more: &[&str]) -> Result<Cluster<'a>> {
        self.model.start(self.options, NODES, &[&["--scratch", &self.scratch], more].concat())
    }

    fn start_draining(&self, name: &str, more: &[&str]) -> Result<Cluster<'a>> {
        let destination = format!("{}/{name}", self.model.dir);
        fs::create_dir(&destination)?;
        self.start(&[&["--drain", SHARDS, &destination], more].concat())
    }

    /// Every node writes its shard and syncs it.
    fn write<'t>(&self, target: &'t Target) -> Result<(Team<'t>, Sample)> {
        let mut team = Team::start(target, NODES)?;
        team.once(Action::MakeDir, SHARDS)?;
        touch_memory((2 * self.mib * u64::from(NODES)) << 20)?;
        let sample =
            team.run(&Task::own(Action::WriteStream, SHARDS, self.mib), STREAM_CALL_BYTES)?;
        Ok((team, sample))
    }

    /// The rate at which shards would be written if each node only had to send `mib` to `peers`.
    fn exchange(&self, peers: u16, mib: u64) -> Result<f64> {
        let target = self.model.bare(TCP, &self.scratch);
        let action =
            Action::Exchange { addresses: model::addresses(TCP_PORT), peers: peers.into() };
        let sample =
            Team::start(&target, NODES)?.run(&Task::own(action, "", mib), STREAM_CALL_BYTES)?;
        Ok(sample.value * self.mib as f64 / mib as f64)
    }

    fn compare(&mut self, work: &str, own: Sample, (name, rate): (&str, f64), times: f64) {
        let work = format!("model: {work}");
        self.report.add(&work, SHIM, Unit::MibPerSecond, own).aim_for(Goal::TimesReference(times));
        self.report.add(&work, name, Unit::MibPerSecond, rate);
    }

    fn limit(&mut self, work: &str, unit: Unit, value: f64, limit: f64) {
        self.report.add(&format!("model: {work}"), SHIM, unit, value).aim_for(Goal::AtMost(limit));
    }

    fn below_a_drain(&mut self) -> Result<()> {
        let straight = self.write(&self.model.bare(TMPFS, &self.scratch))?.1.value;
        let cluster = self.start_draining("drained", &[])?;
        let before = self.model.sent_bytes()?;
        let own = self.write(&cluster.target)?.1;
        let sent = (self.model.sent_bytes()? - before) as f64;
        self.compare("shards below a drain", own, (TMPFS, straight), 1.5);
        let share = sent / ((self.mib * u64::from(NODES)) << 20) as f64;
        self.limit("shards below a drain, share on the wire", Unit::Percent, share * 100.0, 5.0);
        Ok(())
    }

    fn with_two_copies(&mut self) -> Result<()> {
        let one_pass = self.exchange(1, self.mib)?;
        let cluster = self.start_draining("drained-copies", &["--copies", "2"])?;
        let own = self.write(&cluster.target)?.1;
        self.compare("shards below a drain, 2 copies", own, (TCP, one_pass), 1.2);
        Ok(())
    }

    fn hashed(&mut self) -> Result<()> {
        let all_to_all = self.exchange(NODES - 1, self.mib / u64::from(NODES))?;
        let cluster = self.start(&[])?;
        let own = self.write(&cluster.target)?.1;
        self.compare("hashed shards", own, (TCP, all_to_all), 1.1);
        Ok(())
    }

    /// A daemon does not poll while other threads want its core, so what is left is its work.
    fn deciding_threads(&mut self) -> Result<()> {
        let cluster = self.start(&[])?;
        let (daemons, mut team) = (cluster.daemons()?, Team::start(&cluster.target, NODES)?);
        team.once(Action::MakeDir, SHARDS)?;
        let used = || daemons.iter().map(Daemon::deciding_thread_seconds).sum::<Result<f64>>();
        let gib = (self.mib * u64::from(NODES)) as f64 / 1024.0;
        let write = Task::own(Action::WriteStream, SHARDS, self.mib);
        let read = Task { owner: 1, ..Task::own(Action::ReadStream, SHARDS, self.mib) };
        for (what, task) in [("written", write), ("read", read)] {
            let before = used()?;
            with_all_cores_busy(|| team.run(&task, STREAM_CALL_BYTES))?;
            let work = format!("the deciding threads' time for a GiB {what}");
            self.limit(&work, Unit::Milliseconds, (used()? - before) * 1e3 / gib, 50.0);
        }
        Ok(())
    }

    /// Every node reads its neighbour's shard from the disks, while other clients call `stat`.
    fn cold_reads(&mut self) -> Result<()> {
        let disk = self.model.add_disks("disk")?;
        let read = Task { owner: 1, ..Task::own(Action::ReadStream, SHARDS, self.mib) };
        let bare = self.model.bare(DISK, &disk);
        let mut team = self.write(&bare)?.0;
        model::evict(&disk)?;
        let straight = team.run(&read, STREAM_CALL_BYTES)?.value;
        drop(team);

        let cluster = self.model.start(self.options, NODES, &["--scratch", &disk])?;
        let mut readers = self.write(&cluster.target)?.0;
        let batches = self.options.scaled(NAMES).div_ceil(NAMES_PER_BATCH);
        let batch = |action, number| Task::own(action, &format!("names{number}"), NAMES_PER_BATCH);
        for number in 0..batches {
            readers.once(Action::MakeDir, &format!("names{number}"))?;
            readers.run(&batch(Action::Create, number), 0)?;
        }
        let (mut others, mut latencies_us) = (Team::start(&cluster.target, NODES)?, Vec::new());
        model::evict(&disk)?;
        let own = thread::scope(|scope| {
            let reading = scope.spawn(|| readers.run(&read, STREAM_CALL_BYTES));
            for number in 0..batches {
                thread::sleep(STAT_PAUSE);
                let task = Task { owner: 1, ..batch(Action::Stat, number) };
                latencies_us.extend(others.run(&task, 0)?.latencies_us);
                if reading.is_finished() {
                    break;
                }
            }
            reading.join().map_err(|_| anyhow!("the readers have panicked"))?
        })?;
        let work = "model: cold reads";
        self.report.add(work, SHIM, Unit::MibPerSecond, own);
        self.report.add(work, DISK, Unit::MibPerSecond, straight);
        let p99_ms = quantile(latencies_us, 0.99).unwrap_or_default() / 1e3;
        self.limit("99th percentile of stat beside cold reads", Unit::Milliseconds, p99_ms, 10.0);
        Ok(())
    }
}
