//! Monitoring: all that tells a user what an instance is doing, or has done.
//!
//! The daemons only count. An [`overview`] adds up their answers, and everything here is a view of
//! one: a [`table`], a [`summary`], a [`report`] or [`metrics`]. Text that users chose is escaped
//! on its way to a terminal or a page.

pub(crate) mod bypass;
mod chart;
pub(crate) mod logs;
pub(crate) mod metrics;
pub(crate) mod overview;
mod page;
mod report;
pub(crate) mod summary;
pub(crate) mod table;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use self::overview::Overview;
use self::report::Report;
use crate::delivery::Delivered;
use crate::instance::Instance;
use crate::options::has_extension;
use crate::{json, output, program};

/// Gives the summary, reports and logs of an instance that is about to go, or has `failed`.
///
/// It fails if a file that the user has asked for cannot be written, or if a program has written
/// beneath the mount point.
pub(crate) fn conclude(
    instance: &Instance,
    failed: bool,
    delivered: Option<&Delivered>,
    more_reports: &[PathBuf],
) -> Result<()> {
    let options = &instance.plan().monitoring;
    let overview = Overview::of(instance);
    if let (Ok(overview), false) = (&overview, options.no_summary) {
        summary::lines(overview, delivered).iter().for_each(program::say);
    }
    let is_healthy = overview.as_ref().is_ok_and(Overview::is_healthy);
    let kept = logs::keep(instance, failed || !is_healthy);
    let strays = overview.as_ref().ok().and_then(bypass::stray_writes);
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
        output::write(path, if has_extension(path, "json") { &data } else { &page })?;
        program::say(format_args!("the report is in {}", path.display()));
        Ok(())
    };
    // One that fails must not cost the others.
    paths.iter().map(write).collect::<Vec<_>>().into_iter().collect()
}
