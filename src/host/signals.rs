//! The signals that ask a process to end or warn it, received as data.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use mayfly_base::process_table;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

const ENDING: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
/// What `sbatch --signal` usually sends before the time limit.
const WARNING: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

pub(crate) struct Signals(SignalFd);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Received {
    pub(crate) signal: Signal,
    /// A key was pressed, so the whole foreground process group has this signal already.
    pub(crate) from_keyboard: bool,
}

impl Received {
    pub(crate) fn asks_to_end(self) -> bool {
        ENDING.contains(&self.signal)
    }

    pub(crate) fn is_warning(self) -> bool {
        WARNING.contains(&self.signal)
    }
}

/// The error of work that a signal has cut short.
#[derive(Debug)]
pub(crate) struct Interrupted(pub(crate) Signal);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "interrupted by {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

impl Signals {
    /// Takes over these signals and `SIGCHLD`. Call it before starting any thread.
    ///
    /// A signal that is ignored, as `nohup` ignores `SIGHUP`, stays so.
    pub(crate) fn take_over() -> Result<Signals> {
        let wanted = ENDING.into_iter().chain(WARNING).chain([Signal::SIGCHLD]);
        let set: SigSet =
            wanted.filter(|signal| !process_table::is_ignored(*signal as i32)).collect();
        set.thread_block()?;
        Ok(Signals(SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// The next signal, if one comes within `timeout`.
    pub(crate) fn next(&self, timeout: Duration) -> Option<Received> {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout).ok()?;
        let info = self.0.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        let from_keyboard = info.ssi_code == nix::libc::SI_KERNEL && signal != Signal::SIGHUP;
        Some(Received { signal, from_keyboard })
    }

    /// Takes the signals that are waiting, and fails if one of them `stops` the work in hand.
    pub(crate) fn check(&self, stops: impl Fn(Received) -> bool) -> Result<()> {
        while let Some(received) = self.next(Duration::ZERO) {
            if stops(received) {
                return Err(Interrupted(received.signal).into());
            }
        }
        Ok(())
    }
}
