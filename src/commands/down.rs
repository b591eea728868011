//! `mayfly down`. Data that has not been staged out goes only with `--discard`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;

use crate::instance::Instance;
use crate::options::{Selection, parse_report};
use crate::{delivery, job_result, lifecycle, monitor, output};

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
        let instance = Instance::find_dead_or_alive(self.selection.name.as_deref())?;
        let plan = instance.plan();
        let place = |file| output::place(&std::path::absolute(file)?, &plan.mount);
        let reports = self.report.iter().map(place).collect::<Result<Vec<_>>>()?;
        let mut saved = Ok(());
        if !self.discard {
            if !instance.is_kept() && plan.transfers.has_way_out() {
                let _ = monitor::logs::keep(&instance, true);
                instance.discard()?;
                return Err(anyhow!("{} was killed before it could stage out", plan.name));
            }
            saved = delivery::verdict(&lifecycle::deliver(&instance, &mut || Ok(()))?);
        }
        // A daemon that hangs must not hold up the way to be rid of it.
        let concluded = match instance.is_kept() && (!self.discard || !reports.is_empty()) {
            true => monitor::conclude(&instance, saved.is_err(), &reports),
            false => Ok(()),
        };
        saved.map_err(|error| kept(&plan.name, &error))?;
        job_result::write_loss(&instance, "the job ran `mayfly down --discard`");
        instance.discard().and(concluded)
    }
}

/// Adds to a failed stage-out what the user can do next.
pub(super) fn kept(name: &str, error: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "{error:#}\nThe data is kept, and the daemons still run.\n  \
         To retry:           mayfly down --name {name}\n  \
         To copy elsewhere:  mayfly stage-out --name {name} PATH DEST\n  \
         To discard it:      mayfly down --name {name} --discard"
    )
}
