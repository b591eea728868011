//! The daemons' logs: keeping them when the instance goes.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use mayfly_daemon::activity::log;
use mayfly_daemon::control::Request;

use crate::host::{dirs, files};
use crate::instance::{Instance, Role};
use crate::ui::output;

/// How many logs of failed jobs a user's state directory holds.
const KEPT_MAX: usize = 20;

/// Copies every machine's log out of the instance, if the user has asked for that or it has
/// `failed`.
pub(crate) fn keep(instance: &Instance, failed: bool) -> Result<()> {
    let spec = instance.spec();
    if let Some(path) = &spec.monitoring.log {
        return files::write(path, &gather(instance));
    }
    let beside_result = spec.job.as_ref().map(|job| job.attempt.result_file.with_extension("log"));
    let in_state_dir = || Some(state_dir()?.join(format!("{}.log", spec.name)));
    let Some(path) = beside_result.or_else(in_state_dir).filter(|_| failed) else {
        return Ok(());
    };
    match files::write(&path, &gather(instance)) {
        Ok(()) => output::say(format_args!("the daemons' logs are in {}", path.display())),
        Err(error) => output::say(format_args!("{error:#}; to keep the logs, give --log FILE")),
    }
    state_dir().inspect(|dir| prune(dir));
    Ok(())
}

fn state_dir() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let usual = || Some(env::home_dir().filter(|home| home.is_dir())?.join(".local/state"));
    Some(chosen.or_else(usual)?.join("mayfly"))
}

fn prune(dir: &Path) {
    let paths = dirs::entries(dir).map(|entry| entry.path());
    let mut logs: Vec<_> =
        paths.filter(|it| it.extension().is_some_and(|it| it == "log")).collect();
    logs.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    for path in logs.iter().skip(KEPT_MAX) {
        let _ = fs::remove_file(path);
    }
}

fn gather(instance: &Instance) -> String {
    let spec = instance.spec();
    let logs: Option<Vec<Option<String>>> = match spec.role {
        Role::Local => None,
        _ => instance.ask(&Request::Logs).ok(),
    };
    let Some(logs) = logs else { return log::tail(&spec.dir, u64::MAX) };
    let section = |(rank, log): (usize, Option<String>)| match log {
        Some(log) => format!("== node {rank}\n{log}"),
        None => format!("== node {rank} does not answer\n"),
    };
    logs.into_iter().enumerate().map(section).collect()
}
