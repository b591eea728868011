//! `mayfly check`.

use std::fmt::Write;

use anyhow::{Result, bail};
use clap::Args;
use mayfly_daemon::control::{Finding, Report, Request};

use crate::instance::Instance;
use crate::ui::options::Selection;
use crate::ui::{json, output, units};

/// Verify every stored block and the namespace, and repair what another copy allows
#[derive(Args)]
#[command(after_help = "\
Example:
  mayfly check --name work --json | jq -r '.damaged[].path'")]
pub(super) struct Check {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(super) fn run(self) -> Result<()> {
        let report: Report =
            Instance::find(self.selection.name.as_deref())?.ask(&Request::Check)?;
        output::print(match self.json {
            true => json::document(&report)?,
            false => describe(&report),
        })?;
        if report.damaged_count > 0 {
            bail!("some files are damaged; write them again, or remove them");
        } else if !report.is_sound() {
            bail!("not everything could be checked; `mayfly status` shows the nodes");
        }
        Ok(())
    }
}

fn describe(report: &Report) -> String {
    let mut text = String::new();
    for (verdict, findings, count) in [
        ("repaired", &report.repaired, report.repaired_count),
        ("damaged", &report.damaged, report.damaged_count),
    ] {
        for Finding { path, rank, reason } in findings {
            let _ = writeln!(text, "{verdict}: {path:?} on node {rank}: {reason}");
        }
        if count > findings.len() as u64 {
            let _ = writeln!(text, "{verdict}: {} more, in the log", count - findings.len() as u64);
        }
    }
    text.extend(report.unchecked.iter().map(|reason| format!("not checked: {reason}\n")));
    let (names, bytes) = (units::count(report.entries, "name"), units::size(report.bytes));
    let (damaged, repaired) = (report.damaged_count, report.repaired_count);
    text + &format!("checked {names} and {bytes}: {damaged} damaged, {repaired} repaired\n")
}
