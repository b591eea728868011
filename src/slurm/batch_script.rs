//! A job's batch script as a process: whether it has ended, and where its output goes.
//!
//! Slurm tells a hook neither. So the task prolog names the process that is about to become the
//! script, and the keeper watches it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mayfly_base::process_table;

use super::environment::number;
use crate::host::process;

/// In the instance directory: the batch script's process id and start time.
const FILE: &str = "batch-script";
/// How long the rest of a site's task prolog may take.
const EXEC_TIMEOUT: Duration = Duration::from_secs(60);
const EXEC_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// In the task prolog of a batch script: the process that is about to become the script.
pub(crate) fn pid() -> Option<i32> {
    number("SLURM_TASK_PID")
}

/// In the keeper: the ancestor of a task prolog that has the id `inner` in the job's namespace.
pub(crate) fn find(task_prolog: i32, inner: i32) -> Option<i32> {
    let mut ancestors = std::iter::successors(Some(task_prolog), |pid| process_table::parent(*pid));
    ancestors.find(|pid| process_table::innermost_pid(*pid) == Some(inner))
}

/// Notes the script's process, for [`has_ended`].
pub(crate) fn note(instance_dir: &Path, pid: i32) {
    if let Some(started) = process_table::start_time(pid) {
        let _ = fs::write(instance_dir.join(FILE), format!("{pid} {started}\n"));
    }
}

/// Only a process that is certainly gone counts, since this ends the file system.
pub(crate) fn has_ended(instance_dir: &Path) -> bool {
    let noted = || -> Option<(i32, u64)> {
        let text = fs::read_to_string(instance_dir.join(FILE)).ok()?;
        let (pid, started) = text.strip_suffix('\n')?.split_once(' ')?;
        pid.parse().ok().zip(started.parse().ok())
    };
    noted().is_some_and(|(pid, started)| {
        process_table::start_time(pid).map_or_else(|| is_gone(pid), |now| now != started)
    })
}

/// `/proc` may hide a process that `kill` still finds.
fn is_gone(pid: i32) -> bool {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None) == Err(nix::Error::ESRCH)
}

/// The script's output file. Its descriptors cannot be seen until it runs, so this waits for that.
pub(crate) fn await_output(pid: i32) -> Option<PathBuf> {
    let since = Instant::now();
    loop {
        match process::stderr_path(pid) {
            None if since.elapsed() < EXEC_TIMEOUT && !is_gone(pid) => {
                std::thread::sleep(EXEC_CHECK_INTERVAL);
            }
            output => return output,
        }
    }
}
