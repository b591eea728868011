//! Tells of a failure that happens when nobody is listening: in the job's output and the system log.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mayfly_daemon::staging::printable;

use crate::program;

const SYSTEM_LOG: &str = "/dev/log";
/// The facility `user` and the severity `err`.
const PRIORITY: u8 = 8 + 3;
const SYSTEM_LOG_PATIENCE: Duration = Duration::from_secs(1);
/// A stage-out can miss thousands of files. The result file and the daemons' logs list them.
const LINES_MAX: usize = 12;

/// Where a process's standard error goes, if that has a path. `process` is a name in `/proc`.
pub(crate) fn output_of(process: &str) -> Option<PathBuf> {
    let path = std::fs::read_link(format!("/proc/{process}/fd/2")).ok()?;
    (path.is_absolute() && path.to_str().is_some()).then_some(path)
}

pub(crate) fn raise(job_id: u32, output: Option<&Path>, message: &str) {
    let message = abridged(message);
    // It is not created: a path on the first node's own disk leads nowhere on another.
    let file = output.filter(|it| it.is_file()).map(|it| File::options().append(true).open(it));
    if let Some(Ok(mut file)) = file {
        let _ = file.write_all(program::plain(&message).as_bytes());
    }
    log(&format!("job {job_id} of user {}: {message}", nix::unistd::getuid()));
}

/// Writes one entry to the system log, if this machine has one.
pub(crate) fn log(message: &str) {
    let line = message.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let entry =
        format!("<{PRIORITY}>mayfly[{}]: {}", std::process::id(), printable(line.as_bytes()));
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(SYSTEM_LOG_PATIENCE))?;
        socket.send_to(entry.as_bytes(), SYSTEM_LOG)
    });
}

/// Keeps the first lines, which have the reason, and the last, which say what to do.
pub(crate) fn abridged(message: &str) -> String {
    let mut lines: Vec<_> = message.lines().collect();
    if lines.len() > LINES_MAX {
        lines.splice(LINES_MAX - 4..lines.len() - 3, ["  ..."]);
    }
    lines.join("\n")
}
