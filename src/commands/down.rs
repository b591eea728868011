//! `mayfly down`. Data that has not been staged out goes only with `--discard`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::agent::rescue::survey;
use crate::agent::{ShutdownRequest, finish, outcome, rescue, stop};
use crate::host::signals::Signals;
use crate::host::{files, shim};
use crate::instance::Instance;
use crate::monitor::final_report;
use crate::ui::options::{Selection, parse_report};

/// Stage out, then remove a file system. If stage-out fails, everything is kept
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly down --name work")]
pub(super) struct Down {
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
    pub(super) fn run(self) -> Result<()> {
        // Reports and logs are written after a buffer's last write-back.
        shim::leave_views()?;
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
        let spec = instance.spec();
        let place = |file| files::place(&std::path::absolute(file)?, &spec.mount);
        let reports = self.report.iter().map(place).collect::<Result<Vec<_>>>()?;
        if self.discard {
            // A daemon that hangs must not hold up the way to be rid of it.
            let reported = match instance.is_alive() && !reports.is_empty() {
                true => final_report::write(&instance, false, None, &reports),
                false => Ok(()),
            };
            outcome::write_loss(&instance, "the job ran `mayfly down --discard`", false);
            return stop::everywhere(&instance, ShutdownRequest::Discard).and(reported);
        }
        let is_open = instance.is_open() || !instance.is_alive();
        let (saved, reported) = match is_open {
            true => finish::stage_out_attended(&instance, false, &reports, &mut || Ok(())),
            false => (Ok(()), Ok(())),
        };
        let ended = match saved {
            Ok(()) => stop::everywhere(&instance, ShutdownRequest::Discard),
            Err(error) if instance.is_alive() && !survey::can_revive(&instance) => {
                Err(outcome::stays_up(&instance, &error))
            }
            Err(error) => {
                let rescued = rescue::after_kill(&instance, error, false, &Signals::take_over()?);
                stop::everywhere(&instance, ShutdownRequest::Stop).and(rescued)
            }
        };
        ended.and(reported)
    }
}
