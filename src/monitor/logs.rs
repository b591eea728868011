//! The daemons' logs: keeping them when the instance goes.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use mayfly_daemon::activity::log;
use mayfly_daemon::control::Request;

use crate::instance::Instance;
use crate::plan::Layout;
use crate::{output, program};

/// How many logs of failed jobs a user's state folder holds.
const KEPT_MAX: usize = 20;

/// Copies every machine's log out of the instance, if the user has asked for that or it has `failed`.
pub(crate) fn keep(instance: &Instance, failed: bool) -> Result<()> {
    let plan = instance.plan();
    if let Some(path) = &plan.monitoring.log {
        return output::write(path, &gather(instance));
    }
    let beside_result = plan.job.as_ref().map(|job| job.result_file.with_extension("log"));
    let in_state_folder = || Some(state_folder()?.join(format!("{}.log", plan.name)));
    let Some(path) = beside_result.or_else(in_state_folder).filter(|_| failed) else {
        return Ok(());
    };
    match output::write(&path, &gather(instance)) {
        Ok(()) => program::say(format_args!("the daemons' logs are in {}", path.display())),
        Err(error) => program::say(format_args!("{error:#}; to keep the logs, give --log FILE")),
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
