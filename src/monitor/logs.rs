//! The daemons' logs: how much goes into them, and keeping them when the instance goes.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, anyhow};
use mayfly_daemon::control::Request;
use mayfly_daemon::process::log;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::instance::Instance;
use crate::plan::Layout;
use crate::program;

const LEVEL_VARIABLE: &str = "MAYFLY_LOG";
/// How many logs of failed jobs a user's state folder holds.
const KEPT_MAX: usize = 20;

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
    let filter =
        Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("mayfly", level);
    let format = tracing_subscriber::fmt::layer().with_writer(|| log::Writer).with_ansi(false);
    tracing_subscriber::registry().with(format.log_internal_errors(false)).with(filter).init();
}

/// Copies every machine's log out of the instance, if the user has asked for that or it has `failed`.
pub(crate) fn keep(instance: &Instance, failed: bool) -> Result<()> {
    let plan = instance.plan();
    if let Some(path) = &plan.monitoring.options.log {
        return super::write_file(path, &gather(instance));
    }
    let beside_result = plan.job.as_ref().map(|job| job.result_file.with_extension("log"));
    let in_state_folder = || Some(state_folder()?.join(format!("{}.log", plan.name)));
    let Some(path) = beside_result.or_else(in_state_folder).filter(|_| failed) else {
        return Ok(());
    };
    match super::write_file(&path, &gather(instance)) {
        Ok(()) => program::say(format_args!("the daemons' logs are in {}", path.display())),
        Err(error) => program::say(format_args!("{error}; to keep the logs, give --log FILE")),
    }
    state_folder().inspect(|folder| prune(folder));
    Ok(())
}

fn state_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let usual = || Some(env::home_dir().filter(|home| home.is_dir())?.join(".local/state"));
    Some(chosen.or_else(usual)?.join("mayfly"))
}

fn prune(folder: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut logs: Vec<_> =
        paths.filter(|it| it.extension().is_some_and(|it| it == "log")).collect();
    logs.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    for path in logs.iter().skip(KEPT_MAX) {
        let _ = fs::remove_file(path);
    }
}

fn gather(instance: &Instance) -> String {
    let plan = instance.plan();
    let logs: Option<Vec<Option<String>>> = match plan.layout {
        Layout::Local => None,
        _ => instance.ask(&Request::Logs).ok(),
    };
    let Some(logs) = logs else { return log::tail(&plan.folder, u64::MAX) };
    let section = |(rank, log): (usize, Option<String>)| match log {
        Some(log) => format!("== node {rank}\n{log}"),
        None => format!("== node {rank} does not answer\n"),
    };
    logs.into_iter().enumerate().map(section).collect()
}
