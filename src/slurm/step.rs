//! A job's steps. With no admin, an instance is one long step with a keeper as each node's task.
//!
//! `srun` copies its input to every task and gathers their output, so it carries the launcher's
//! orders, the secret among them, and the keepers' reports.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use mayfly_daemon::control::Client;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use super::config::Config;
use super::environment::job_id;
use crate::host::{dirs, process, shim};

/// What a job's environment may hold that would change our own steps.
const MISLEADING_PREFIXES: [&str; 18] = [
    "SLURM_LABELIO",
    "SLURM_DISTRIBUTION",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU",
    "SLURM_GRES",
    "SLURM_TRES_",
    "SLURM_CPUS_PER_GPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_CONTAINER",
    "_SLURM_SPANK_OPTION_pyxis",
    "SRUN_",
];
/// Steps that share everything, hold up nothing, and outlive a lost node.
const STEP_OPTIONS: [&str; 14] = [
    "--job-name=mayfly",
    "--overlap",
    "--ntasks-per-node=1",
    "--whole",
    "--gres=none",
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
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a keeper lets programs write after `SIGTERM`. The rest of `KillWait` is for stage-out.
pub(crate) fn grace() -> Duration {
    Config::load().unwrap_or_default().kill_wait() / 3
}

/// If Slurm is ending the job: the time from its `SIGTERM` to its `SIGKILL`.
///
/// The signal alone does not tell, since `--signal=TERM@N` sends it as a mere warning.
pub(crate) fn time_to_kill() -> Option<Duration> {
    let question = ["--noheader", "--states=all", "--format=%T", &format!("--jobs={}", job_id()?)];
    let answer = Command::new("squeue").args(question).stdin(Stdio::null()).output().ok()?;
    let is_ending = answer.stdout.starts_with(b"COMPLETING");
    is_ending.then(|| Config::load().unwrap_or_default().kill_wait())
}

/// The words that run a subcommand of this binary on `nodes` of the job's nodes, `hosts` among
/// them.
fn srun(job_id: u32, nodes: u16, hosts: &[&str], subcommand: &[&str]) -> Result<Vec<OsString>> {
    let counts =
        [format!("--jobid={job_id}"), format!("--nodes={nodes}"), format!("--ntasks={nodes}")];
    let mut words = vec![OsString::from("srun")];
    words.extend(counts.map(Into::into).into_iter().chain(STEP_OPTIONS.map(Into::into)));
    words.extend((!hosts.is_empty()).then(|| format!("--nodelist={}", hosts.join(",")).into()));
    words.push(std::env::current_exe().context("cannot find mayfly's own file")?.into());
    words.extend(subcommand.iter().map(Into::into));
    Ok(words)
}

/// A command that runs `words` out of reach of the signals that this process's group gets.
///
/// `srun` answers `SIGTERM` by killing its tasks outright, just when they are needed for stage-out.
fn detached(words: Vec<OsString>) -> Command {
    let mut command = process::myself("slurm");
    shim::detach(&mut command).args(["detach", "--"]).args(words);
    remove_misleading_variables(&mut command);
    command
}

fn remove_misleading_variables(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if MISLEADING_PREFIXES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(name);
        }
    }
}

/// Starts `command` as an orphan in a session of its own.
pub(crate) fn detach(command: &[OsString]) -> Result<()> {
    nix::unistd::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let orphan = Command::new(&command[0]).args(&command[1..]).spawn();
    orphan.map(drop).with_context(|| format!("cannot run {}", command[0].display()))
}

/// Starts a keeper on `nodes` nodes, `hosts` among them. Returns the process that has their input,
/// and their output.
pub(crate) fn start_keepers(nodes: u16, hosts: &[&str]) -> Result<(Child, PipeReader)> {
    let job_id = job_id().context("not in a Slurm job")?;
    let (reader, writer) = io::pipe()?;
    let mut command = detached(srun(job_id, nodes, hosts, &["keep"])?);
    // A broken pipe would make srun end the step, so it keeps a reader of its own output.
    nix::fcntl::fcntl(&reader, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::empty()))?;
    let process = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
    Ok((process.context("cannot start srun")?, reader.try_clone()?))
}

/// Runs a subcommand of this binary on each of the job's `nodes`. Returns the line that each
/// prints, and what `srun` has to say. A node that does not answer in time is left out.
pub(crate) fn ask_every_node(nodes: u16, subcommand: &[&str]) -> Result<(Vec<String>, String)> {
    let mut words = srun(job_id().context("not in a Slurm job")?, nodes, &[], subcommand)?;
    // Without labels, the long lines of different nodes would run into each other.
    words.insert(1, "--label".into());
    let mut command = Command::new(&words[0]);
    remove_misleading_variables(&mut command);
    shim::detach(&mut command).args(&words[1..]).stdin(Stdio::null());
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.context("cannot start srun")?;
    let (pid, (sender, outputs)) = (Pid::from_raw(child.id() as i32), channel());
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    let output = outputs.recv_timeout(STEP_TIMEOUT).or_else(|_| {
        let _ = kill(pid, Signal::SIGKILL);
        outputs.recv()
    })??;
    let mut tasks = BTreeMap::<String, String>::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let (task, text) = line.split_once(": ").unwrap_or_default();
        tasks.entry(task.to_owned()).or_default().push_str(text);
    }
    Ok((tasks.into_values().collect(), String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}

/// Reaches a daemon from a machine that has none, through a short step on any node or on a `host`.
pub(crate) fn connect_through_step(
    job_id: u32,
    host: Option<&str>,
    node_dir: &Path,
) -> Result<Client> {
    let mut words = srun(job_id, 1, host.as_slice(), &["slurm", "relay"])?;
    words.push(node_dir.into());
    let (ours, theirs) = UnixStream::pair()?;
    let (input, output) = (OwnedFd::from(theirs.try_clone()?), OwnedFd::from(theirs));
    detached(words).stdin(input).stdout(output).status().context("cannot start srun")?;
    Client::greet(ours, STEP_TIMEOUT).context("cannot reach the job's nodes through srun")
}

/// Joins standard input and output to the control socket of this machine's daemon.
pub(crate) fn relay(node_dir: &Path) -> Result<()> {
    let mut daemon = Client::dial(node_dir).context("there is no daemon on this node")?;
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

/// Whether any step of the job, its batch script included, runs on this node. Only root sees all.
pub(crate) fn runs_here(job_id: u32) -> bool {
    let title = format!("slurmstepd: [{job_id}.");
    let processes = dirs::entries("/proc");
    let command_lines = processes.map(|entry| entry.path().join("cmdline"));
    command_lines
        .filter_map(|path| fs::read(path).ok())
        .any(|line| line.starts_with(title.as_bytes()))
}
