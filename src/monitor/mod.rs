//! Monitoring: all that tells a user what an instance is doing, or has done.
//!
//! The daemons only count. An [`overview`] adds up their answers, and everything here is a view of
//! one: a [`table`], a [`summary`], a [`report`] or [`metrics`]. Text that users chose is escaped
//! on its way to a terminal or a page.

mod chart;
pub(crate) mod logs;
pub(crate) mod metrics;
pub(crate) mod overview;
mod page;
pub(crate) mod report;
pub(crate) mod summary;
pub(crate) mod table;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use self::overview::Overview;
use crate::instance::Instance;
use crate::{program, storage};

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Monitoring")]
pub(crate) struct MonitoringOptions {
    /// At the end, write a page of charts to FILE.html, or its data to FILE.json. May repeat
    #[arg(long, value_name = "FILE", value_parser = report::parse_path)]
    pub(crate) report: Vec<PathBuf>,

    /// Serve Prometheus metrics on each machine. A bare PORT is on loopback
    #[arg(long, value_name = "[HOST:]PORT", value_parser = metrics::parse_address)]
    pub(crate) metrics: Option<SocketAddr>,

    /// At the end, write the daemons' logs to FILE [default: after a failure, in ~/.local/state]
    #[arg(long, value_name = "FILE")]
    pub(crate) log: Option<PathBuf>,

    /// Leave out the summary at the end
    #[arg(long)]
    pub(crate) no_summary: bool,
}

/// Monitoring's part of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Monitoring {
    /// With absolute paths.
    pub(crate) options: MonitoringOptions,
    began: SystemTime,
}

impl Monitoring {
    /// Relative paths start at `base`.
    pub(crate) fn new(
        options: &MonitoringOptions,
        base: &Path,
        mount: &Path,
    ) -> Result<Monitoring> {
        logs::level()?;
        let mut options = options.clone();
        for file in options.report.iter_mut().chain(&mut options.log) {
            *file = place_file(&base.join(&file), mount)?;
        }
        Ok(Monitoring { options, began: SystemTime::now() })
    }

    fn age(&self) -> Duration {
        self.began.elapsed().unwrap_or_default()
    }
}

/// Takes the absolute path of a file to be written at the end, unless that is bound to fail.
pub(crate) fn place_file(path: &Path, mount: &Path) -> Result<PathBuf> {
    let (real, shown) = (storage::resolve(path), path.display());
    ensure!(!real.starts_with(mount), "{shown} would go with the mount; choose a place outside it");
    ensure!(!real.is_dir(), "{shown} is a folder; name a file");
    let nearest = storage::nearest_existing(&real);
    ensure!(
        storage::is_writable_folder(nearest) || nearest == real && storage::is_writable(nearest),
        "cannot write {shown}: {} is no place that you can write to",
        nearest.display()
    );
    Ok(path.to_owned())
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    let made = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    let written = made.and_then(|()| std::fs::write(path, text));
    written.map_err(|error| anyhow::anyhow!("cannot write {}: {error}", path.display()))
}

/// Gives the summary, reports and logs of an instance that is about to go, or has `failed`.
///
/// It fails if a file that the user has asked for cannot be written.
pub(crate) fn conclude(instance: &Instance, failed: bool, more_reports: &[PathBuf]) -> Result<()> {
    let options = &instance.plan().monitoring.options;
    let overview = Overview::of(instance);
    if let (Ok(overview), false) = (&overview, options.no_summary) {
        summary::lines(overview).iter().for_each(program::say);
    }
    let is_healthy = overview.as_ref().is_ok_and(Overview::is_healthy);
    let kept = logs::keep(instance, failed || !is_healthy);
    let reports: Vec<_> = options.report.iter().chain(more_reports).collect();
    if !reports.is_empty() {
        let overview = overview.map_err(|error| error.context("cannot make the report"))?;
        report::write(instance, overview, &reports)?;
    }
    kept
}
