//! `mayfly run`: an instance that lives as long as one command.
//!
//! The keepers hold on to this process's pipe, and COMMAND dies with it, so even `SIGKILL` leaves
//! nothing behind but unsaved results.

use mayfly_base::process_table;
use mayfly_protocol::layout::NODE_DIR_VARIABLE;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::attach;
use crate::agent::rescue::survey;
use crate::agent::{Launch, ShutdownRequest, finish, outcome, rescue, start};
use crate::host::dirs;
use crate::host::signals::{Interrupted, Signals};
use crate::instance::Instance;
use crate::slurm::environment::job_id;
use crate::ui::options::{LaunchOptions, parse_name};
use crate::ui::{exit, output};

const TICK: Duration = Duration::from_millis(200);
/// In a Slurm job, a signal means that time is short. COMMAND gets this long to end before what
/// there is so far is staged out beside it.
const SAVE_AFTER: Duration = Duration::from_secs(1);

/// Start a file system, stage in, run COMMAND, stage out, and remove it
#[derive(Args)]
#[command(after_help = "\
The exit status is COMMAND's, or 125 if COMMAND succeeded or never ran and mayfly failed.

Example:
  mayfly run --nodes 4 --mount /tmp/bb --stage-in ./images data --stage-out ckpt ./results -- \\
      python train.py /tmp/bb")]
pub(super) struct Run {
    /// The program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    /// The instance's name, for commands outside it [default: "run-PID", or "run-JOBID-PID"]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,

    #[command(flatten)]
    options: LaunchOptions,
}

impl Run {
    pub(super) fn run(self) -> Result<u8> {
        let job = job_id().map(|job_id| format!("{job_id}-")).unwrap_or_default();
        let name = self.name.unwrap_or_else(|| format!("run-{job}{}", std::process::id()));
        let signals = Signals::take_over()?;
        let launch = match start::for_user(&name, &self.options, &signals) {
            Ok(launch) => launch,
            Err(error) => {
                let Some(&Interrupted(signal)) = error.downcast_ref() else { return Err(error) };
                output::say_error(&error);
                return Ok(exit::of_signal(signal as i32));
            }
        };
        let instance = &launch.instance;
        let exit_status = match attach::spawn(instance, &self.command) {
            Ok(child) => attend(instance, child, &signals)?,
            Err(error) => return launch.end(ShutdownRequest::Discard).and(Err(error)),
        };

        let (ended, reported) = end(launch, exit_status != exit::SUCCESS, &signals);
        match ended.and(reported) {
            Err(error) if exit_status != exit::SUCCESS => output::say_error(&error),
            ended => ended?,
        }
        Ok(exit_status)
    }
}

/// Passes signals on to COMMAND until it ends, and returns its status as a shell would.
fn attend(instance: &Instance, mut child: Child, signals: &Signals) -> Result<u8> {
    let mut warned: Option<Instant> = None;
    let mut saving: Option<JoinHandle<()>> = None;
    loop {
        if let Some(ended) = child.try_wait()? {
            let by_signal = ended.signal().map(exit::of_signal);
            return Ok(by_signal.unwrap_or(ended.code().unwrap_or_default() as u8));
        }
        if let Some(received) = signals.next(TICK).filter(|it| it.signal != Signal::SIGCHLD)
            && !received.from_keyboard
        {
            if job_id().is_none()
                || !received.is_warning()
                || handles(instance, &child, received.signal)
            {
                let _ = kill(Pid::from_raw(child.id() as i32), received.signal);
            }
            warned = warned.or(job_id().map(|_| Instant::now()));
        }
        let is_idle = saving.as_ref().is_none_or(JoinHandle::is_finished);
        if warned.take_if(|warned| is_idle && warned.elapsed() > SAVE_AFTER).is_some() {
            let instance = instance.clone();
            saving = Some(thread::spawn(move || finish::save_meanwhile(&instance)));
        }
    }
}

/// Whether COMMAND would survive a signal. `srun` passes it on, so then one of the tasks has to.
fn handles(instance: &Instance, command: &Child, signal: Signal) -> bool {
    let name_of = |pid| process_table::name_if_catching(pid, signal as i32);
    let is_task = |pid: &i32| {
        let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let has = |start: &[u8]| variables.split(|byte| *byte == 0).any(|it| it.starts_with(start));
        has(b"SLURM_STEP_ID=")
            && has(&[
                NODE_DIR_VARIABLE.as_bytes(),
                b"=",
                instance.spec().dir.as_os_str().as_bytes(),
                b"/",
            ]
            .concat())
    };
    let pids = dirs::entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut tasks = pids.filter(is_task).filter_map(name_of).filter(|name| name != "srun");
    // From a login node, no task can be seen.
    name_of(command.id() as i32).is_some_and(|name| {
        name != "srun" || instance.local_nodes().is_empty() || tasks.next().is_some()
    })
}

/// Stages out and removes the instance. Returns how that went, and how the writing of reports did.
///
/// A COMMAND that `has_failed` may not have got as far as writing a PATH.
fn end(launch: Launch, has_failed: bool, signals: &Signals) -> (Result<()>, Result<()>) {
    let instance = launch.instance.clone();
    // COMMAND may have run `mayfly down` itself.
    if launch.was_discarded() {
        return (launch.end(ShutdownRequest::Discard), Ok(()));
    }
    // What is waiting was meant for COMMAND. From here on, only Ctrl-C stops the stage-out.
    let _ = signals.check(|_| false);
    let check = &mut || signals.check(|received| received.from_keyboard);
    let (saved, reported) = finish::stage_out_attended(&instance, has_failed, &[], check);
    let ended = match saved {
        Ok(()) => launch.end(ShutdownRequest::Discard),
        Err(_) if launch.was_discarded() => launch.end(ShutdownRequest::Discard),
        Err(error) if instance.has_keeper() && !survey::can_revive(&instance) => {
            launch.release().and(Err(outcome::stays_up(&instance, &error)))
        }
        Err(error) => {
            let rescued = rescue::after_kill(&instance, error, has_failed, signals);
            launch.end(ShutdownRequest::Stop).and(rescued)
        }
    };
    (ended, reported)
}
