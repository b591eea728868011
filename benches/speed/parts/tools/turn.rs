//! Running the field's own tools on each file system in turn.
//!
//! A tool that is not installed is left out, and so is a baseline on which it fails: the report
//! says so. A failure on Mayfly fails the part.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::UsageWho;

use crate::client::cpu_seconds;
use crate::options::{Options, slurm_nodes};
use crate::report::{Report, Sample};
use crate::rig::host::{dir_name, require, touch_memory};
use crate::rig::target::Target;
use crate::rig::team::Team;

/// For one run of a tool, at full size.
const DEADLINE_S: u64 = 900;
const DEADLINE_MIN_S: u64 = 180;
/// Twice what a turn stores for each node, at full size.
const TURN_BYTES: u64 = 2 << 30;
/// Open MPI adds a dozen of its own after those that name the cause.
const FAILURE_LINES: usize = 24;
const MPI_LAUNCHER: &str = "mpiexec";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Launch {
    /// A process on each node, all at once.
    EachNode,
    /// One MPI job with a rank on each node.
    Mpi,
}

/// One file system's turn with a tool, in a new directory.
pub(super) struct Turn<'a> {
    pub(super) target: &'a Target,
    pub(super) nodes: u16,
    dir_name: &'a str,
    program: &'a str,
    launch: Launch,
    deadline_s: u64,
}

pub(super) fn take_turns(
    options: &Options,
    (program, launch): (&str, Launch),
    rounds: u16,
    report: &mut Report,
    mut work: impl FnMut(&Turn, &mut Report) -> Result<()>,
) -> Result<()> {
    let needs: &[&str] = if launch == Launch::Mpi { &[program, MPI_LAUNCHER] } else { &[program] };
    if !require(needs, program, report) {
        return Ok(());
    }
    let mut targets = Target::all(options)?;
    targets.retain(|target| target.shared || launch == Launch::EachNode);
    let (nodes, deadline_s) = (options.clients(), options.scaled(DEADLINE_S).max(DEADLINE_MIN_S));
    let mut failed = Vec::new();
    for round in 0..rounds {
        let name = dir_name(&format!("{program}-{round}"));
        for target in &targets {
            if failed.contains(&&target.name) {
                continue;
            }
            let turn = Turn { target, nodes, dir_name: &name, program, launch, deadline_s };
            let makers = if target.shared { 1 } else { nodes };
            touch_memory(options.scaled(TURN_BYTES) * u64::from(nodes))?;
            let outcome = Team::start(target, makers)?.in_dir(&name, |_| work(&turn, report));
            match outcome.with_context(|| format!("{program} has failed on {}", target.name)) {
                Err(error) if !target.is_mayfly() => {
                    report.note(format!("{error:#}"));
                    failed.push(&target.name);
                }
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

impl Turn<'_> {
    /// The turn's directory, as a node sees it.
    pub(super) fn dir(&self, node: u16) -> String {
        format!("{}/{}", self.target.root(node), self.dir_name)
    }

    /// The file that a node has written, or with a shift of 1 its neighbour.
    pub(super) fn file(&self, node: u16, shift: u16) -> String {
        let owner = if self.target.shared { (node + shift) % self.nodes } else { node };
        format!("{}/file.{owner}", self.dir(node))
    }

    /// Runs the tool with each node's arguments. Returns what each process or the MPI job has
    /// printed, on both outputs, and a sample that lacks only its value.
    pub(super) fn run(
        &self,
        arguments: impl Fn(u16) -> Vec<String>,
    ) -> Result<(Vec<String>, Sample)> {
        let after = |mut words: Vec<OsString>, node| {
            words.push(self.program.into());
            words.extend(arguments(node).into_iter().map(OsString::from));
            words
        };
        let commands: Vec<Vec<OsString>> = match self.launch {
            Launch::EachNode => {
                (0..self.nodes).map(|node| after(self.target.launcher(node), node)).collect()
            }
            Launch::Mpi => {
                let ranks = (0..self.nodes).map(|node| {
                    [vec!["-n".into(), "1".into()], after(self.target.prefix(node), node)].concat()
                });
                let ranks = ranks.collect::<Vec<_>>().join(&OsString::from(":"));
                vec![[mpi_launcher()?, ranks].concat()]
            }
        };
        let daemons_before = self.target.usage()?;
        let clients_before = cpu_seconds(UsageWho::RUSAGE_CHILDREN)?;
        let printed = self.run_together(&commands)?;
        let client_seconds = cpu_seconds(UsageWho::RUSAGE_CHILDREN)? - clients_before;
        let daemons = self.target.usage()?.since(&daemons_before);
        let sample = Sample {
            // Slurm's tasks are not this process's children.
            cpu_seconds: slurm_nodes().is_none().then_some(client_seconds + daemons.cpu_seconds),
            daemon_bytes: daemons.peak_bytes,
            ..Sample::default()
        };
        Ok((printed, sample))
    }

    fn run_together(&self, commands: &[Vec<OsString>]) -> Result<Vec<String>> {
        let start = |words| {
            Command::new("timeout")
                .args([
                    "--foreground",
                    "--verbose",
                    "--kill-after=10",
                    &self.deadline_s.to_string(),
                ])
                .args(words)
                .env("LC_ALL", "C")
                // IOR and mdtest read another node's files only if they count the nodes as we do.
                .env("IOR_FAKE_NODES", self.nodes.to_string())
                .env("IOR_FAKE_TASK_PER_NODES", "1")
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
        };
        let children = commands.iter().map(start).collect::<Result<Vec<_>, _>>()?;
        let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output()).collect();
        let printed = outputs.into_iter().map(|output| {
            let output = output?;
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let lines: Vec<&str> = text.trim().lines().collect();
            let last = lines[lines.len().saturating_sub(FAILURE_LINES)..].join("\n");
            ensure!(output.status.success(), "{}\n{last}", output.status);
            Ok(text)
        });
        printed.collect()
    }
}

/// The launcher, told to put one rank on each node and to leave the choice of cores to the kernel.
fn mpi_launcher() -> Result<Vec<OsString>> {
    let version = Command::new(MPI_LAUNCHER).arg("--version").output()?.stdout;
    let options = match (String::from_utf8_lossy(&version).contains("Open"), slurm_nodes()) {
        (true, _) => "--map-by node --bind-to none --oversubscribe --allow-run-as-root",
        (false, Some(_)) => "-ppn 1",
        (false, None) => "-hosts 127.0.0.1",
    };
    Ok([MPI_LAUNCHER].into_iter().chain(options.split(' ')).map(OsString::from).collect())
}

/// Splits options at spaces, and adds words that may hold some.
pub(super) fn words<const N: usize>(options: &str, more: [String; N]) -> Vec<String> {
    options.split_whitespace().map(String::from).chain(more).collect()
}

/// The first number after `label`, on the last line that starts with it.
pub(super) fn number_after(label: &str, printed: &str) -> Result<f64> {
    let number = printed.lines().rev().find_map(|line| {
        line.trim().strip_prefix(label)?.split_whitespace().find_map(|word| word.parse().ok())
    });
    number.with_context(|| format!("no figure for '{label}' in:\n{printed}"))
}
