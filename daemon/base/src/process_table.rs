//! What the kernel says of a process or thread, in `/proc/PID/stat`.

use std::fmt::Display;

use procfs_core::FromRead;
use procfs_core::process::{Stat, Status};

fn stat(pid: impl Display) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

fn has_signal(mask: u64, signal: i32) -> bool {
    mask & 1 << (signal - 1) != 0
}

/// Whether the process's first thread has ended, whatever its others do.
pub fn is_zombie(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| stat.state == 'Z')
}

/// Whether the process's first thread is in an uninterruptible sleep, as for a disk.
pub(crate) fn is_blocked_in_kernel(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| stat.state == 'D')
}

/// When the process started, in clock ticks since boot; `None` once it has ended.
pub fn start_time(pid: i32) -> Option<u64> {
    let stat = stat(pid)?;
    // A zombie with other threads is a process whose first thread has left.
    let ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    (!ended).then_some(stat.starttime)
}

/// Whether the thread is on its way out because a signal has ended its process.
pub fn is_dying_of_a_signal(thread: i32) -> bool {
    stat(thread).is_some_and(|stat| {
        stat.flags & libc::PF_EXITING as u32 != 0 && stat.exit_code.unwrap_or(0) & 0x7f != 0
    })
}

/// Whether a signal that ends the thread is waiting for it. The kernel turns each into `SIGKILL`.
pub fn is_being_killed(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| has_signal(stat.signal, libc::SIGKILL))
}

pub fn parent(pid: i32) -> Option<i32> {
    stat(pid).map(|stat| stat.ppid)
}

/// The id that a process has for itself, which is another if it has a namespace of its own.
pub fn innermost_pid(pid: i32) -> Option<i32> {
    let status = Status::from_file(format!("/proc/{pid}/status")).ok()?;
    Some(status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(pid))
}

/// The process's name, if it has a handler for a signal.
pub fn name_if_catching(pid: i32, signal: i32) -> Option<String> {
    stat(pid).filter(|stat| has_signal(stat.sigcatch, signal)).map(|stat| stat.comm)
}

/// Whether this process ignores a signal. Real-time signals are not shown.
pub fn is_ignored(signal: i32) -> bool {
    stat("self").is_some_and(|stat| has_signal(stat.sigignore, signal))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_with_an_awkward_name_is_followed_to_its_end() {
        let script = r"printf 'a) Z (\377' > /proc/$$/comm; echo; read line";
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let pid = child.id() as i32;
        assert!(start_time(pid) >= start_time(std::process::id() as i32));
        assert!(start_time(pid).is_some() && !is_zombie(pid) && !is_being_killed(pid));

        child.kill().unwrap();
        let flags = nix::sys::wait::WaitPidFlag::WEXITED | nix::sys::wait::WaitPidFlag::WNOWAIT;
        nix::sys::wait::waitid(nix::sys::wait::Id::Pid(nix::unistd::Pid::from_raw(pid)), flags)
            .unwrap();
        assert!(is_zombie(pid) && is_dying_of_a_signal(pid) && start_time(pid).is_none());
        child.wait().unwrap();
    }

    #[test]
    fn rust_ignores_a_broken_pipe_and_nobody_can_ignore_a_kill() {
        assert!(is_ignored(libc::SIGPIPE) && !is_ignored(libc::SIGKILL));
    }
}
