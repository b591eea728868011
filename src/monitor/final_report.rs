//! What a user gets when an instance ends: the summary, the reports and the logs.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use super::overview::Overview;
use super::report::Report;
use super::{logs, overview, page, summary};
use crate::host::files;
use crate::instance::{Instance, StageOutResult};
use crate::ui::options::has_extension;
use crate::ui::{json, output};

/// Gives the summary, reports and logs of an instance that is about to go, or has `failed`.
///
/// It fails if a file that the user has asked for cannot be written, or if a program has written
/// beneath the mount point.
pub(crate) fn write(
    instance: &Instance,
    failed: bool,
    staged: Option<&StageOutResult>,
    more_reports: &[PathBuf],
) -> Result<()> {
    let options = &instance.spec().monitoring;
    let overview = Overview::of(instance);
    if let (Ok(overview), false) = (&overview, options.no_summary) {
        summary::lines(overview, staged).iter().for_each(output::say);
    }
    let is_healthy = overview.as_ref().is_ok_and(Overview::is_healthy);
    let kept = logs::keep(instance, failed || !is_healthy);
    let strays = overview.as_ref().ok().and_then(overview::stray_writes);
    let paths = [&options.report[..], more_reports].concat();
    if !paths.is_empty() {
        let report = overview.and_then(|overview| Report::of(instance, overview));
        write_reports(report.context("cannot make the report")?, &paths)?;
    }
    strays.map_or(kept, |strays| Err(anyhow!(strays)))
}

fn write_reports(mut report: Report, paths: &[PathBuf]) -> Result<()> {
    let page = page::render(&report);
    report.overview = report.overview.published();
    let data = json::document(&report)?;
    let write = |path: &PathBuf| {
        files::write(path, if has_extension(path, "json") { &data } else { &page })?;
        output::say(format_args!("the report is in {}", path.display()));
        Ok(())
    };
    // One that fails must not cost the others.
    paths.iter().map(write).collect::<Vec<_>>().into_iter().collect()
}
