//! The file systems under test, and how to start a program on one of their nodes.
//!
//! Inside a Slurm job of several nodes, node K is the job's Kth; otherwise all are this machine.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::Options;

/// The baseline that the others are given as a share of.
pub(crate) const TMPFS: &str = "tmpfs";

pub(crate) struct Target {
    pub(crate) name: String,
    /// Every node sees what the others write.
    pub(crate) shared: bool,
    kind: Kind,
}

enum Kind {
    Mayfly { command: PathBuf, instance: String },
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
        for (name, path) in &options.baseline {
            let prefix = options
                .prefix
                .iter()
                .find(|prefix| prefix.0 == *name)
                .map_or("", |prefix| &prefix.1);
            targets.push(Target::folder(name, Path::new(path), prefix));
        }
        Ok(targets)
    }

    pub(crate) fn folder(name: &str, path: &Path, prefix: &str) -> Target {
        Target {
            name: name.to_owned(),
            shared: true,
            kind: Kind::Folder { path: path.to_owned(), prefix: prefix.to_owned() },
        }
    }

    /// Starts an instance, which lasts until the target is dropped.
    pub(crate) fn mayfly(
        options: &Options,
        name: &str,
        nodes: u16,
        start: &[&str],
    ) -> Result<Target> {
        let word: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
        let instance = format!("bench-{}-{word}", std::process::id());
        let mut up = Command::new(&options.mayfly);
        up.args(["up", "--name", &instance]).args(start).args(options.start.split_whitespace());
        if !start.contains(&"--scratch") {
            up.arg("--scratch").arg(&options.scratch);
        }
        if slurm_nodes().is_none() {
            up.args(["--nodes", &nodes.to_string()]);
        }
        let status = up
            .stdout(Stdio::null())
            .status()
            .with_context(|| format!("cannot run {}", options.mayfly.display()))?;
        ensure!(status.success(), "`mayfly up` has failed");
        Ok(Target {
            name: name.to_owned(),
            shared: true,
            kind: Kind::Mayfly { command: options.mayfly.clone(), instance },
        })
    }

    /// A command that runs `program` on a node, with `$BENCH_DIR` or `$MAYFLY_MOUNT` to work in.
    pub(crate) fn command(&self, node: u16, program: impl Into<OsString>) -> Command {
        let mut words: Vec<OsString> = Vec::new();
        let mut add = |text: &str| words.extend(text.split_whitespace().map(OsString::from));
        if slurm_nodes().is_some() {
            add(&format!("srun --overlap --unbuffered --nodes 1 --ntasks 1 --relative {node}"));
        }
        match &self.kind {
            Kind::Folder { prefix, .. } => add(&prefix.replace("{node}", &node.to_string())),
            Kind::Mayfly { command, instance } => {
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
        words.push(program.into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_remove("BENCH_DIR");
        if let Kind::Folder { path, .. } = &self.kind {
            command.env("BENCH_DIR", path);
        }
        command
    }

    /// The processor seconds that this machine's daemons have used, and the largest one's peak
    /// resident bytes. Nothing is known of a baseline's servers.
    pub(crate) fn daemon_usage(&self) -> Result<Option<(f64, u64)>> {
        let Kind::Mayfly { command, instance } = &self.kind else { return Ok(None) };
        let output =
            Command::new(command).args(["status", "--json", "--name", instance]).output()?;
        let status: serde_json::Value =
            serde_json::from_slice(&output.stdout).context("`mayfly status` has failed")?;
        let local = if slurm_nodes().is_some() { 1 } else { usize::MAX };
        let (mut seconds, mut bytes) = (0.0, 0);
        for node in status["nodes"].as_array().into_iter().flatten().take(local) {
            let process = PathBuf::from(format!("/proc/{}", node["pid"]));
            for thread in fs::read_dir(process.join("task"))? {
                let times =
                    fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
                seconds +=
                    times.split(' ').next().and_then(|ns| ns.parse().ok()).unwrap_or(0.0) / 1e9;
            }
            let memory = fs::read_to_string(process.join("status"))?;
            let peak = memory.lines().find_map(|line| {
                line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
            });
            bytes = bytes.max(peak.unwrap_or(0) << 10);
        }
        Ok(Some((seconds, bytes)))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Kind::Mayfly { command, instance } = &self.kind {
            _ = Command::new(command)
                .args(["down", "--discard", "--name", instance])
                .stdout(Stdio::null())
                .status();
        }
    }
}
