//! The file systems under test, and how to start a program on one of their nodes.
//!
//! Inside a Slurm job of several nodes, node K is the job's Kth; otherwise all are this machine.

use std::ffi::OsString;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;

use crate::Options;
use crate::report::Report;
use crate::tool::is_installed;

/// The baseline that the others are given as a share of.
pub(crate) const TMPFS: &str = "tmpfs";
/// The same, for work outside the mount.
pub(crate) const NO_SHIM: &str = "no shim";

pub(crate) fn is_reference(name: &str) -> bool {
    [TMPFS, NO_SHIM].contains(&name)
}

/// A name for a folder to work in, which no other run has.
pub(crate) fn folder_name(purpose: &str) -> String {
    format!("mayfly-bench-{}-{purpose}", std::process::id())
}

/// Whether Mayfly can mount here; if not, the report says so.
pub(crate) fn has_fuse(report: &mut Report) -> bool {
    let device = fs::File::options().read(true).write(true).open("/dev/fuse");
    let usable =
        device.is_ok() && (nix::unistd::geteuid().is_root() || is_installed("fusermount3"));
    if !usable {
        report.note("FUSE is left out: it needs /dev/fuse and fusermount3".to_owned());
    }
    usable
}

pub(crate) struct Target {
    pub(crate) name: String,
    /// Every node sees what the others write.
    pub(crate) shared: bool,
    kind: Kind,
}

enum Kind {
    Mayfly { command: PathBuf, instance: String, run: Child },
    Folder { path: PathBuf, prefix: String },
}

/// The number of nodes in the surrounding Slurm job, if it has several.
pub(crate) fn slurm_nodes() -> Option<u16> {
    std::env::var("SLURM_JOB_NUM_NODES").ok()?.parse().ok().filter(|nodes| *nodes > 1)
}

impl Target {
    /// Mayfly on the shim, tmpfs, and the baselines that the user has named.
    pub(crate) fn all(options: &Options) -> Result<Vec<Target>> {
        if let Some((name, _)) = options
            .prefix
            .iter()
            .find(|(name, _)| !options.baseline.iter().any(|known| known.0 == *name))
        {
            bail!("--prefix names {name}, but no --baseline does");
        }
        let mut tmpfs = Target::folder(TMPFS, &options.scratch, "");
        tmpfs.shared = slurm_nodes().is_none();
        let mut targets = vec![
            tmpfs,
            Target::mayfly(options, "mayfly", options.nodes, &["--access", "preload"])?,
        ];
        targets.extend(Target::baselines(options));
        Ok(targets)
    }

    pub(crate) fn baselines(options: &Options) -> impl Iterator<Item = Target> {
        options.baseline.iter().map(|(name, path)| {
            let prefix = options
                .prefix
                .iter()
                .find(|prefix| prefix.0 == *name)
                .map_or("", |prefix| &prefix.1);
            Target::folder(name, Path::new(path), prefix)
        })
    }

    pub(crate) fn folder(name: &str, path: &Path, prefix: &str) -> Target {
        Target {
            name: name.to_owned(),
            shared: true,
            kind: Kind::Folder { path: path.to_owned(), prefix: prefix.to_owned() },
        }
    }

    /// Starts an instance, which lasts until the target is dropped or this process ends in any way.
    pub(crate) fn mayfly(
        options: &Options,
        name: &str,
        nodes: u16,
        start: &[&str],
    ) -> Result<Target> {
        let word: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
        let instance = format!("bench-{}-{word}", std::process::id());
        let mut run = Command::new(&options.mayfly);
        run.args(["run", "--name", &instance, "--no-summary"]);
        run.args(start).args(options.start.split_whitespace());
        if !start.contains(&"--scratch") {
            run.arg("--scratch").arg(&options.scratch);
        }
        if slurm_nodes().is_none() {
            run.args(["--nodes", &nodes.to_string()]);
        }
        run.args(["--", "sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut run =
            run.spawn().with_context(|| format!("cannot run {}", options.mayfly.display()))?;
        let ready = run.stdout.as_mut().context("no pipe")?.read_exact(&mut [0]);
        let kind = Kind::Mayfly { command: options.mayfly.clone(), instance, run };
        let target = Target { name: name.to_owned(), shared: true, kind };
        ready.ok().map(|()| target).with_context(|| format!("'{name}' has not started"))
    }

    pub(crate) fn is_mayfly(&self) -> bool {
        matches!(self.kind, Kind::Mayfly { .. })
    }

    /// The folder in which programs see this file system. With FUSE it is node 0's.
    pub(crate) fn root(&self) -> Result<PathBuf> {
        match &self.kind {
            Kind::Folder { path, .. } => Ok(path.clone()),
            Kind::Mayfly { .. } => Ok(self.status()?["mount"].as_str().context("no mount")?.into()),
        }
    }

    /// The words that go before a program to run it on a node.
    pub(crate) fn launcher(&self, node: u16) -> Vec<OsString> {
        let step = slurm_nodes()
            .map(|_| format!("srun --overlap --unbuffered --nodes 1 --ntasks 1 --relative {node}"));
        let step = step.iter().flat_map(|step| step.split_whitespace().map(OsString::from));
        step.chain(self.prefix(node)).collect()
    }

    /// The words that go before a program which is on that node already.
    pub(crate) fn prefix(&self, node: u16) -> Vec<OsString> {
        let mut words: Vec<OsString> = Vec::new();
        let mut add = |text: &str| words.extend(text.split_whitespace().map(OsString::from));
        match &self.kind {
            Kind::Folder { prefix, .. } => add(&prefix.replace("{node}", &node.to_string())),
            Kind::Mayfly { command, instance, .. } => {
                let choice =
                    if slurm_nodes().is_some() { String::new() } else { format!("--node {node}") };
                words.push(command.into());
                words.extend(
                    format!("exec --name {instance} {choice} --")
                        .split_whitespace()
                        .map(OsString::from),
                );
            }
        }
        words
    }

    /// A command that runs `program` on a node, with `$BENCH_DIR` or `$MAYFLY_MOUNT` to work in.
    pub(crate) fn command(&self, node: u16, program: impl Into<OsString>) -> Command {
        let mut words = self.launcher(node);
        words.push(program.into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_remove("BENCH_DIR");
        if let Kind::Folder { path, .. } = &self.kind {
            command.env("BENCH_DIR", path);
        }
        command
    }

    /// What `mayfly status` says, or null for a baseline.
    fn status(&self) -> Result<serde_json::Value> {
        let Kind::Mayfly { command, instance, .. } = &self.kind else { return Ok(().into()) };
        let output =
            Command::new(command).args(["status", "--json", "--name", instance]).output()?;
        serde_json::from_slice(&output.stdout).context("`mayfly status` has failed")
    }

    /// Mayfly's daemons on this machine. Nothing is known of a baseline's servers.
    pub(crate) fn daemons(&self) -> Result<Vec<Daemon>> {
        let local = if slurm_nodes().is_some() { 1 } else { usize::MAX };
        let status = self.status()?;
        let nodes = status["nodes"].as_array().into_iter().flatten().take(local);
        nodes.map(|node| Ok(Daemon(node["pid"].as_u64().context("a daemon is down")?))).collect()
    }

    /// The processor seconds that this machine's daemons have used, and the largest one's peak
    /// resident bytes.
    pub(crate) fn daemon_usage(&self) -> Result<Option<(f64, u64)>> {
        let (mut seconds, mut bytes) = (0.0, 0);
        for daemon in self.daemons()? {
            seconds += daemon.cpu_seconds()?;
            bytes = bytes.max(daemon.bytes("VmHWM")?);
        }
        Ok(self.is_mayfly().then_some((seconds, bytes)))
    }
}

/// A daemon, by its process id.
pub(crate) struct Daemon(u64);

impl Daemon {
    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        // The process's clock, unlike a sum over its threads, counts those that have ended.
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.0.try_into()?))?;
        Ok(Duration::from(clock.now()?).as_secs_f64())
    }

    /// One of the sizes in /proc/PID/status.
    pub(crate) fn bytes(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kib = status.lines().find_map(|line| {
            line.strip_prefix(field)?.strip_suffix(" kB")?[1..].trim().parse::<u64>().ok()
        });
        Ok(kib.with_context(|| format!("process {} has no {field}", self.0))? << 10)
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Kind::Mayfly { run, .. } = &mut self.kind {
            // Waiting closes its input, which ends it.
            _ = run.wait();
        }
    }
}
