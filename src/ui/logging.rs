//! How much a keeper or a daemon logs, and where to.

use std::env;

use anyhow::{Result, anyhow};
use mayfly_daemon::activity::log;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const LEVEL_VARIABLE: &str = "MAYFLY_LOG_LEVEL";

/// How much the user wants logged.
pub(crate) fn level() -> Result<LevelFilter> {
    let text = env::var_os(LEVEL_VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(LevelFilter::INFO),
        text => text.parse().map_err(|_| {
            anyhow!("{LEVEL_VARIABLE} is {text:?}; set it to error, warn, info, debug or trace")
        }),
    }
}

/// Sends this process's log to its standard error.
pub(crate) fn start() {
    let level = level().unwrap_or(LevelFilter::INFO);
    // The details of libraries would bury ours, and could hold the headers of requests to S3.
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("mayfly", level)
        .with_target("openraft", level.min(LevelFilter::ERROR));
    let format = tracing_subscriber::fmt::layer().with_writer(|| log::Writer).with_ansi(false);
    tracing_subscriber::registry().with(format.log_internal_errors(false)).with(filter).init();
}
