//! `mayfly run`: an instance that lives as long as one command.
//!
//! The keepers hold on to this process's pipe, and COMMAND dies with it, so even `SIGKILL` leaves
//! nothing behind.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use mayfly_daemon::staging::printable;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{attach, down};
use crate::instance::Instance;
use crate::options::parse_name;
use crate::program::{self, status};
use crate::signals::{Interrupted, Signals};
use crate::slurm::environment::job_id;
use crate::start::Start;
use crate::{delivery, lifecycle, monitor};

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
pub(crate) struct Run {
    /// The program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    /// The instance's name, for commands outside it [default: "run-PID", or "run-JOBID-PID"]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,

    #[command(flatten)]
    start: Start,
}

impl Run {
    pub(crate) fn run(self) -> Result<u8> {
        let job = job_id().map(|job_id| format!("{job_id}-")).unwrap_or_default();
        let name = self.name.unwrap_or_else(|| format!("run-{job}{}", std::process::id()));
        let signals = Signals::take_over()?;
        let launch = match self.start.start(&name, &signals) {
            Ok(launch) => launch,
            Err(error) => {
                let Some(&Interrupted(signal)) = error.downcast_ref() else { return Err(error) };
                program::say(format_args!("{error:#}"));
                return Ok(status::of_signal(signal as i32));
            }
        };
        let instance = &launch.instance;
        let exit_status = match attach::spawn(instance, &self.command) {
            Ok(child) => attend(instance, child, &signals)?,
            Err(error) => return launch.discard().and(Err(error)),
        };

        // COMMAND may have run `mayfly down` itself.
        let (mut saved, mut concluded) = (Ok(()), Ok(()));
        if instance.plan().folder.exists() {
            saved = stage_out(instance, exit_status, &signals);
            let failed = exit_status != status::SUCCESS || saved.is_err();
            concluded = monitor::conclude(instance, failed, &[]);
        }
        let ended = match saved {
            Ok(()) => launch.discard(),
            Err(error) if instance.is_kept() => {
                launch.release().and(Err(down::kept(&name, &error)))
            }
            Err(error) => launch.discard().and(Err(error)),
        };
        match ended.and(concluded) {
            Err(error) if exit_status != status::SUCCESS => program::say(format_args!("{error:#}")),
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
            let by_signal = ended.signal().map(status::of_signal);
            return Ok(by_signal.unwrap_or(ended.code().unwrap_or_default() as u8));
        }
        if let Some(received) = signals.next(TICK).filter(|it| it.signal != Signal::SIGCHLD)
            && !received.from_keyboard
        {
            let _ = kill(Pid::from_raw(child.id() as i32), received.signal);
            warned = warned.or(job_id().map(|_| Instant::now()));
        }
        let is_idle = saving.as_ref().is_none_or(JoinHandle::is_finished);
        if warned.take_if(|warned| is_idle && warned.elapsed() > SAVE_AFTER).is_some() {
            let instance = instance.clone();
            saving = Some(thread::spawn(move || lifecycle::save_meanwhile(&instance)));
        }
    }
}

fn stage_out(instance: &Instance, exit_status: u8, signals: &Signals) -> Result<()> {
    // What is waiting was meant for COMMAND. From here on, only Ctrl-C stops the stage-out.
    signals.check(|_| false)?;
    let check = &mut || signals.check(|received| received.from_keyboard);
    let deliveries = lifecycle::deliver(instance, check)?;
    // A command that has failed may not have got as far as writing anything.
    let (excused, due): (Vec<_>, Vec<_>) =
        deliveries.iter().partition(|it| it.absent && exit_status != status::SUCCESS);
    for delivery in excused {
        let path = printable(&delivery.transfer.path);
        program::say(format_args!("nothing to stage out: {path} does not exist"));
    }
    delivery::verdict(due)
}
