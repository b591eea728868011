//! The system log.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use mayfly_staging::printable;

const SYSTEM_LOG: &str = "/dev/log";
/// The facility `user`, with the severities `err` and `info`.
const ERROR: u8 = 8 + 3;
const INFO: u8 = 8 + 6;
const SYSTEM_LOG_TIMEOUT: Duration = Duration::from_secs(1);

/// Writes one entry to the system log, if this machine has one.
pub(crate) fn write(message: &str) {
    send(ERROR, message);
}

/// As [`write`], for what is no failure.
pub(crate) fn inform(message: &str) {
    send(INFO, message);
}

fn send(priority: u8, message: &str) {
    let line = message.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let entry =
        format!("<{priority}>mayfly[{}]: {}", std::process::id(), printable(line.as_bytes()));
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(SYSTEM_LOG_TIMEOUT))?;
        socket.send_to(entry.as_bytes(), SYSTEM_LOG)
    });
}
