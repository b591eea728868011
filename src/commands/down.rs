//! `mayfly down`. Data that has not been staged out goes only with `--discard`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;

use crate::instance::Instance;
use crate::kept::description::Description;
use crate::options::{Selection, parse_report};
use crate::progress::Check;
use crate::rescue::{self, survey};
use crate::signals::Signals;
use crate::{alarm, job_result, lifecycle, monitor, output, units};

/// Stage out, then remove a file system. If stage-out fails, everything is kept
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly down --name work")]
pub(crate) struct Down {
    #[command(flatten)]
    selection: Selection,

    /// Remove it without staging out
    #[arg(long)]
    discard: bool,

    /// Write a page of charts to FILE.html, or its data to FILE.json. May repeat
    #[arg(long, value_name = "FILE", value_parser = parse_report)]
    report: Vec<PathBuf>,
}

impl Down {
    pub(crate) fn run(self) -> Result<()> {
        let name = self.selection.name.as_deref();
        let instance = match Instance::find_dead_or_alive(name) {
            Ok(instance) => instance,
            // Its daemons have ended since the failure that told the user to run this.
            Err(error) => {
                let found = name.and_then(|name| survey::find(name, None).ok()).ok_or(error)?;
                return match self.discard {
                    true => found.discard(),
                    false => rescue::rescue(&found, &Default::default(), &Signals::take_over()?),
                };
            }
        };
        let plan = instance.plan();
        let place = |file| output::place(&std::path::absolute(file)?, &plan.mount);
        let reports = self.report.iter().map(place).collect::<Result<Vec<_>>>()?;
        if self.discard {
            // A daemon that hangs must not hold up the way to be rid of it.
            let concluded = match instance.is_alive() && !reports.is_empty() {
                true => monitor::conclude(&instance, false, None, &reports),
                false => Ok(()),
            };
            job_result::write_loss(&instance, "the job ran `mayfly down --discard`", false);
            return instance.discard().and(concluded);
        }
        let is_open = instance.is_open() || !instance.is_alive();
        let (saved, concluded) = match is_open {
            true => stage_out(&instance, false, &reports, &mut || Ok(())),
            false => (Ok(()), Ok(())),
        };
        let ended = match saved {
            Ok(()) => instance.discard(),
            Err(error) if instance.is_alive() && !survey::can_revive(&instance) => {
                Err(stays_up(&instance, &error))
            }
            Err(error) => {
                let rescued = rescue::after_kill(&instance, false, &Signals::take_over()?);
                instance.stop().and(rescued.unwrap_or(Err(error)))
            }
        };
        ended.and(concluded)
    }
}

/// The final stage-out, and then the summary, reports and logs. Returns how each of the two went.
///
/// A job that `has_failed` may not have got as far as writing a PATH.
pub(super) fn stage_out(
    instance: &Instance,
    has_failed: bool,
    reports: &[PathBuf],
    check: Check,
) -> (Result<()>, Result<()>) {
    let plan = instance.plan();
    if !instance.is_alive() {
        let concluded = monitor::logs::keep(instance, true);
        let killed = anyhow!("{} was killed before it could stage out", plan.name);
        return (if plan.transfers.has_way_out() { Err(killed) } else { Ok(()) }, concluded);
    }
    let (saved, delivered) = match lifecycle::deliver(instance, check) {
        Ok(delivered) => (delivered.verdict_excusing(has_failed), Some(delivered)),
        Err(error) => (Err(error), None),
    };
    let failed = has_failed || saved.is_err();
    (saved, monitor::conclude(instance, failed, delivered.as_ref(), reports))
}

/// Adds to a failed stage-out what the user can do next.
pub(super) fn stays_up(instance: &Instance, error: &anyhow::Error) -> anyhow::Error {
    let plan = instance.plan();
    let name = &plan.name;
    if let Some(job_id) = plan.keeping.job_id {
        alarm::raise(job_id, None, &format!("{error:#}"));
    }
    let command = Description::of(plan, 0).rescue_command(&plan.scratch);
    let later = match plan.keeping.keep_for {
        Duration::ZERO => String::new(),
        limit => format!("\nIf they end, it stays for {}: {command}", units::duration(limit)),
    };
    anyhow!(
        "{error:#}\nThe data is kept, and the daemons still run.\n  \
         To retry:           mayfly down --name {name}\n  \
         To copy elsewhere:  mayfly stage-out --name {name} PATH DEST\n  \
         To discard it:      mayfly down --name {name} --discard{later}"
    )
}
