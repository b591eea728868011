//! The clients of one file system, one on each node.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};

use anyhow::{Context, Result};

use super::host::dir_name;
use super::instance::Usage;
use super::target::Target;
use crate::client::{self, Action, Done, Task};
use crate::report::Sample;

/// The benchmark's end of a client process.
struct Client {
    file_system: String,
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Client {
    fn start(target: &Target, node: u16) -> Result<Client> {
        let mut command = target.command(node, std::env::current_exe()?);
        command.process_group(0);
        let child =
            command.arg(client::ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot start a client for {}", target.name))?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Client { file_system: target.name.clone(), input: child.stdin.take(), output, child })
    }

    fn begin(&mut self, task: &Task) -> Result<()> {
        let line = serde_json::to_string(task)? + "\n";
        let mut input = self.input.as_ref().context("no pipe")?;
        input.write_all(line.as_bytes()).with_context(|| self.failure())
    }

    fn finish(&mut self) -> Result<Done> {
        // A baseline's preloaded library may print lines of its own.
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| serde_json::from_str(&line).ok()).with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("a client of {} has ended", self.file_system)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.input.take();
        _ = self.child.wait();
    }
}

pub(crate) struct Team<'a> {
    pub(crate) target: &'a Target,
    clients: Vec<Client>,
}

impl Team<'_> {
    pub(crate) fn start(target: &Target, nodes: u16) -> Result<Team<'_>> {
        let clients = (0..nodes).map(|node| Client::start(target, node));
        Ok(Team { target, clients: clients.collect::<Result<_>>()? })
    }

    /// A team for each target.
    pub(crate) fn start_all(targets: &[Target], nodes: u16) -> Result<Vec<Team<'_>>> {
        targets.iter().map(|target| Team::start(target, nodes)).collect()
    }

    /// Does `work` with a new directory, and removes that whatever happens.
    pub(crate) fn in_dir<T>(
        &mut self,
        dir: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.once(Action::MakeDir, dir)?;
        let outcome = work(self);
        let removed = self.once(Action::RemoveDir, dir);
        outcome.and_then(|outcome| removed.map(|()| outcome))
    }

    /// Makes or removes a directory: once, or on each node if they share no file system.
    pub(crate) fn once(&mut self, action: Action, dir: &str) -> Result<()> {
        let count = if self.target.shared { 1 } else { self.clients.len() };
        self.clients.iter_mut().take(count).try_for_each(|client| {
            client.begin(&Task::own(action.clone(), dir, 1))?;
            client.finish().map(drop)
        })
    }

    /// Has every client do `task` at once, on the files of the node `task.owner` places further on.
    /// The rate is in operations, or in MiB if each has `bytes_each`.
    pub(crate) fn run(&mut self, task: &Task, bytes_each: usize) -> Result<Sample> {
        let before = self.target.usage()?;
        let nodes = self.clients.len() as u64;
        let shift = if self.target.shared { task.owner } else { 0 };
        for (node, client) in (0..).zip(&mut self.clients) {
            client.begin(&Task { owner: (node + shift) % nodes, ..task.clone() })?;
        }
        let done = self.clients.iter_mut().map(Client::finish).collect::<Result<Vec<Done>>>()?;
        let Usage { cpu_seconds, peak_bytes } = self.target.usage()?.since(&before);
        let seconds = done.iter().map(|done| done.seconds).fold(0.0, f64::max);
        let each = if bytes_each == 0 { 1.0 } else { bytes_each as f64 / f64::from(1 << 20) };
        Ok(Sample {
            value: (task.count * nodes) as f64 * each / seconds,
            cpu_seconds: Some(done.iter().map(|done| done.cpu_seconds).sum::<f64>() + cpu_seconds),
            daemon_bytes: peak_bytes,
            latencies_us: done.into_iter().flat_map(|done| done.latencies_us).collect(),
        })
    }
}

/// Does `work` with the path of a new directory in `parent`, which goes even after Ctrl-C.
pub(crate) fn with_dir<T>(
    parent: &str,
    purpose: &str,
    work: impl FnOnce(&str) -> Result<T>,
) -> Result<T> {
    let (target, dir) =
        (Target::dir(parent, parent, ""), format!("{parent}/{}", dir_name(purpose)));
    Team::start(&target, 1)?.in_dir(&dir, |_| work(&dir))
}
