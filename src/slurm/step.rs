//! The route that needs no admin: one long step of the job, with a keeper as each node's task.
//!
//! `srun` copies its input to every task and gathers their output, so it carries the launcher's
//! orders, the secret among them, and the keepers' reports.

use std::ffi::OsString;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_daemon::control::Client;
use nix::sys::signal::SigSet;

use super::config::Config;
use super::environment::job_id;
use crate::{program, shim};

/// What a job's environment may hold that would change our own steps.
const MISLEADING_VARIABLES: [&str; 8] = [
    "SLURM_LABELIO",
    "SLURM_DISTRIBUTION",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
];
/// Steps that share everything, hold up nothing, and outlive a lost node.
const STEP_OPTIONS: [&str; 13] = [
    "--job-name=mayfly",
    "--overlap",
    "--ntasks-per-node=1",
    "--whole",
    "--cpu-bind=none",
    "--mpi=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--export=ALL",
    "--input=all",
    "--chdir=/",
    "--quiet",
];
/// How long Slurm may take to start a step.
const STEP_PATIENCE: Duration = Duration::from_secs(60);

/// How long a keeper lets programs write after `SIGTERM`. The rest of `KillWait` is for stage-out.
pub(crate) fn grace() -> Duration {
    Config::load().unwrap_or_default().kill_wait() / 3
}

/// If Slurm is ending the job: the time after its `SIGTERM` that still leaves a moment to clean up.
///
/// The signal alone does not tell, since `--signal=TERM@N` sends it as a mere warning.
pub(crate) fn last_call() -> Option<Duration> {
    let question = ["--noheader", "--states=all", "--format=%T", &format!("--jobs={}", job_id()?)];
    let answer = Command::new("squeue").args(question).stdin(Stdio::null()).output().ok()?;
    let is_ending = answer.stdout.starts_with(b"COMPLETING");
    is_ending.then(|| Config::load().unwrap_or_default().kill_wait() * 3 / 4)
}

/// The words that run a subcommand of this binary on `nodes` of the job's nodes.
fn srun(job_id: u32, nodes: u16, subcommand: &[&str]) -> Result<Vec<OsString>> {
    let counts =
        [format!("--jobid={job_id}"), format!("--nodes={nodes}"), format!("--ntasks={nodes}")];
    let mut words = vec![OsString::from("srun")];
    words.extend(counts.map(Into::into).into_iter().chain(STEP_OPTIONS.map(Into::into)));
    words.push(std::env::current_exe().context("cannot find mayfly's own file")?.into());
    words.extend(subcommand.iter().map(Into::into));
    Ok(words)
}

/// A command that runs `words` out of reach of the signals that this process's group gets.
///
/// `srun` answers `SIGTERM` by killing its tasks outright, just when they are needed for stage-out.
fn detached(words: Vec<OsString>) -> Command {
    let mut command = program::myself("slurm");
    shim::detach(&mut command).args(["detach", "--"]).args(words);
    for name in MISLEADING_VARIABLES {
        command.env_remove(name);
    }
    command
}

/// Starts `command` as an orphan in a session of its own.
pub(crate) fn detach(command: &[OsString]) -> Result<()> {
    nix::unistd::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let orphan = Command::new(&command[0]).args(&command[1..]).spawn();
    orphan.map(drop).with_context(|| format!("cannot run {}", command[0].display()))
}

/// Starts a keeper on every node. Returns the process that has their input, and their output.
pub(crate) fn start_keepers(nodes: u16) -> Result<(Child, PipeReader)> {
    let job_id = job_id().context("not in a Slurm job")?;
    let (reader, writer) = io::pipe()?;
    let mut command = detached(srun(job_id, nodes, &["keep"])?);
    // A broken pipe would make srun end the step, so it keeps a reader of its own output.
    nix::fcntl::fcntl(&reader, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::empty()))?;
    let process = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
    Ok((process.context("cannot start srun")?, reader.try_clone()?))
}

/// Reaches a daemon from a machine that has none, through a short step.
pub(crate) fn connect_from_afar(job_id: u32, node_folder: &Path) -> Result<Client> {
    let mut words = srun(job_id, 1, &["slurm", "relay"])?;
    words.push(node_folder.into());
    let (ours, theirs) = UnixStream::pair()?;
    let (input, output) = (OwnedFd::from(theirs.try_clone()?), OwnedFd::from(theirs));
    detached(words).stdin(input).stdout(output).status().context("cannot start srun")?;
    Client::greet(ours, STEP_PATIENCE).context("cannot reach the job's nodes through srun")
}

/// Joins standard input and output to the control socket of this machine's daemon.
pub(crate) fn relay(node_folder: &Path) -> Result<()> {
    let mut daemon = Client::dial(node_folder).context("there is no daemon on this node")?;
    let mut requests = daemon.try_clone()?;
    std::thread::spawn(move || {
        let _ = pass_on(&mut io::stdin(), &mut requests);
        requests.shutdown(std::net::Shutdown::Write)
    });
    Ok(pass_on(&mut daemon, &mut io::stdout())?)
}

/// Copies with plain reads and writes: a `splice` would hold the pipe's lock while it waits.
fn pass_on(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(from, to).map(drop)
}
