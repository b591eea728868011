//! What the kernel says of a client process.

/// When the process started, in clock ticks since boot; `None` once it has ended.
pub(crate) fn start_time(pid: i32) -> Option<u64> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name may hold anything, so fields are counted from its closing bracket.
    let after_name = status.rsplit(|byte| *byte == b')').next()?;
    let fields: Vec<&str> = std::str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let (state, threads, started) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
    // A zombie with other threads is a process whose first thread has left.
    let ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
    if ended { None } else { started.parse().ok() }
}
