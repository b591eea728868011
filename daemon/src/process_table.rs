//! What the kernel says of a process.

/// The fields of `/proc/PID/stat`, from the state on.
fn status(pid: i32) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name may hold anything, so fields are counted from its closing bracket.
    String::from_utf8(status.rsplit(|byte| *byte == b')').next()?.to_vec()).ok()
}

/// Whether the process's first thread has ended, whatever its others do.
pub(crate) fn is_zombie(pid: i32) -> bool {
    status(pid).is_some_and(|status| status.starts_with(" Z"))
}

/// When the process started, in clock ticks since boot; `None` once it has ended.
pub(crate) fn start_time(pid: i32) -> Option<u64> {
    let status = status(pid)?;
    let fields: Vec<&str> = status.split_whitespace().collect();
    let (state, threads, started) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
    // A zombie with other threads is a process whose first thread has left.
    let ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    if ended { None } else { started.parse().ok() }
}

/// Whether the thread is on its way out because a signal has ended its process.
pub(crate) fn is_dying_of_a_signal(thread: i32) -> bool {
    let Some(status) = status(thread) else { return false };
    let field = |index| status.split_whitespace().nth(index)?.parse::<u64>().ok();
    let (flags, exit_code) = (field(6).unwrap_or(0), field(49).unwrap_or(0));
    flags & libc::PF_EXITING as u64 != 0 && exit_code & 0x7f != 0
}

/// Whether a signal that ends the thread is waiting for it. The kernel turns each into `SIGKILL`.
pub(crate) fn is_being_killed(pid: i32) -> bool {
    let pending = || status(pid)?.split_whitespace().nth(28)?.parse::<u64>().ok();
    pending().is_some_and(|signals| signals & 1 << (libc::SIGKILL - 1) != 0)
}
