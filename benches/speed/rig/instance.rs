//! A running Mayfly, and what its daemons use.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use super::host;
use crate::options::{Options, slurm_nodes};

/// It lasts until it is dropped, or until this process ends in any way.
pub(crate) struct Instance {
    mayfly: String,
    name: String,
    run: Child,
    /// Node 0's.
    pub(crate) mount: String,
    /// Those on this machine.
    pub(crate) daemons: Vec<Daemon>,
}

impl Instance {
    /// `start` are options of `mayfly run`, and `env` is added to the daemons' environment.
    pub(crate) fn start(
        options: &Options,
        nodes: u16,
        start: &[&str],
        env: &[(&str, String)],
    ) -> Result<Instance> {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let name = format!("bench-{}-{number}", std::process::id());
        let mut run = Command::new(&options.mayfly);
        run.args(["run", "--name", &name, "--no-summary"]).envs(env.iter().cloned());
        run.args(start).args(options.start.split_whitespace());
        if !start.contains(&"--scratch") {
            run.args(["--scratch", &options.scratch]);
        }
        if slurm_nodes().is_none() {
            run.args(["--nodes", &nodes.to_string()]);
        }
        run.args(["--", "sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut run = run.spawn().with_context(|| format!("cannot run {}", options.mayfly))?;
        let ready = run.stdout.as_mut().context("no pipe")?.read_exact(&mut [0]);
        let mayfly = options.mayfly.clone();
        let mut instance = Instance { mayfly, name, run, mount: String::new(), daemons: vec![] };
        ensure!(ready.is_ok(), "`mayfly run {}` has not started", start.join(" "));

        let status: serde_json::Value =
            serde_json::from_str(&instance.mayfly("status", &["--json"])?)?;
        instance.mount = status["mount"].as_str().context("no mount")?.to_owned();
        let local = if slurm_nodes().is_some() { 1 } else { usize::MAX };
        instance.daemons = Daemon::all_in(&status).take(local).collect::<Result<_>>()?;
        Ok(instance)
    }

    /// Runs one of Mayfly's commands on this instance.
    pub(crate) fn mayfly(&self, verb: &str, arguments: &[&str]) -> Result<String> {
        host::run(&[&[&self.mayfly, verb, "--name", &self.name], arguments].concat())
    }

    /// The words that go before a program to attach it, with `{node}` for its node's number.
    pub(crate) fn prefix(&self) -> Vec<String> {
        let node: &[&str] = if slurm_nodes().is_some() { &[] } else { &["--node", "{node}"] };
        let words = [&[&self.mayfly, "exec", "--name", &self.name], node, &["--"]].concat();
        words.into_iter().map(String::from).collect()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        _ = self.run.wait();
    }
}

/// A daemon, by its process id.
#[derive(Clone, Copy)]
pub(crate) struct Daemon(u64);

impl Daemon {
    /// Each node's, from what `mayfly status --json` has printed.
    pub(crate) fn all_in(status: &serde_json::Value) -> impl Iterator<Item = Result<Daemon>> {
        let nodes = status["nodes"].as_array().into_iter().flatten();
        nodes.map(|node| Ok(Daemon(node["pid"].as_u64().context("a daemon is down")?)))
    }

    fn cpu_seconds(&self) -> Result<f64> {
        // The process's clock, unlike a sum over its threads, counts those that have ended.
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.0.try_into()?))?;
        Ok(Duration::from(clock.now()?).as_secs_f64())
    }

    /// What its first thread has used, which makes all decisions and polls for clients.
    pub(crate) fn deciding_thread_seconds(&self) -> Result<f64> {
        let figures = fs::read_to_string(format!("/proc/{0}/task/{0}/schedstat", self.0));
        let nanoseconds = figures.ok().and_then(|it| it.split(' ').next()?.parse::<u64>().ok());
        Ok(nanoseconds.context("the kernel keeps no schedstat")? as f64 / 1e9)
    }

    /// One of the sizes in /proc/PID/status.
    fn bytes(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kib = status.lines().find_map(|line| {
            line.strip_prefix(field)?.strip_suffix(" kB")?[1..].trim().parse::<u64>().ok()
        });
        Ok(kib.with_context(|| format!("process {} has no {field}", self.0))? << 10)
    }
}

/// The largest value that a size in /proc/PID/status has for these daemons, in MiB.
pub(crate) fn largest_mib(daemons: &[Daemon], field: &str) -> Result<f64> {
    let bytes = daemons.iter().try_fold(0, |most, it| anyhow::Ok(it.bytes(field)?.max(most)))?;
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// The share of a core that the busiest daemon uses, over the next `time`.
pub(crate) fn busiest_share(daemons: &[Daemon], time: Duration) -> Result<f64> {
    let used = || daemons.iter().map(Daemon::cpu_seconds).collect::<Result<Vec<_>>>();
    let (began, before) = (Instant::now(), used()?);
    std::thread::sleep(time);
    let most = used()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    Ok(most / began.elapsed().as_secs_f64())
}

/// What some daemons have used so far.
#[derive(Default)]
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    /// The largest one's peak resident memory.
    pub(crate) peak_bytes: Option<u64>,
}

impl Usage {
    pub(crate) fn of(daemons: &[Daemon]) -> Result<Usage> {
        daemons.iter().try_fold(Usage::default(), |sum, daemon| {
            Ok(Usage {
                cpu_seconds: sum.cpu_seconds + daemon.cpu_seconds()?,
                peak_bytes: sum.peak_bytes.max(Some(daemon.bytes("VmHWM")?)),
            })
        })
    }

    pub(crate) fn since(self, before: &Usage) -> Usage {
        Usage { cpu_seconds: self.cpu_seconds - before.cpu_seconds, ..self }
    }
}
