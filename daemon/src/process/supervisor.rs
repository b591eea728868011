//! Keeps one daemon running: starts it, and starts it again when it is killed.
//!
//! The supervisor holds the TCP listener, so a restarted daemon has the same port and peers that
//! connect meanwhile merely wait. A daemon whose scratch is gone is never started again: it would
//! rejoin empty.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mayfly_base::process_table;

use super::devices::{first_device, further_devices, home_among, link_back};
use super::lifeline::{Config, Greeting, PULSE_INTERVAL, SCRATCH_MARK};
use crate::fuse::Standby;

const RESTART_PAUSE: Duration = Duration::from_millis(100);
/// How long after its peers have given up on a daemon that serves FUSE it counts as hung.
const HUNG_AFTER_DEADLINE: Duration = Duration::from_secs(10);
/// A daemon that fails this often in a row before it is ready stays down.
const FAILED_STARTS_MAX: u32 = 10;

/// What has become of a daemon.
#[derive(Debug)]
pub enum Change {
    /// It serves, for the first time. `without_fuse` says why an optional mount is missing.
    Ready { without_fuse: Option<String> },
    /// It was told to stop, and has.
    Stopped,
    /// It is down for good, for this reason.
    Lost(String),
}

/// The handle on a supervised daemon.
pub struct Supervisor {
    state: Arc<Mutex<State>>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    stopping: bool,
    running: Option<(Child, UnixStream)>,
}

impl Supervisor {
    /// Starts a daemon. `command` makes a process that calls [`serve`](super::serve).
    pub fn start(
        mut config: Config,
        listener: TcpListener,
        command: fn() -> Command,
        report: impl Fn(Change) + Send + 'static,
    ) -> io::Result<Supervisor> {
        let further = further_devices(&config.scratch);
        for dir in &further {
            _ = fs::write(dir.join(SCRATCH_MARK), []);
            // A scratch is renamed when it is kept.
            if first_device(&config.scratch).is_none() {
                _ = link_back(dir, &config.scratch);
            }
        }
        config.scratch = home_among(&config.scratch, &further);
        fs::write(config.scratch.join(SCRATCH_MARK), [])?;
        let state = Arc::<Mutex<State>>::default();
        let mut watch = Watch { config, further, listener, command, state: state.clone() };
        let thread = thread::Builder::new().spawn(move || {
            let end = watch.keep_running(&report);
            if let Some(fuse) = &watch.config.fuse {
                crate::fuse::withdraw(&fuse.path, &watch.config.node_dir);
            }
            drop(watch);
            report(end.unwrap_or_else(|error| Change::Lost(format!("{error:#}"))));
        })?;
        Ok(Supervisor { state, thread })
    }

    /// Tells the daemon to stop, without waiting.
    pub fn ask_to_stop(&self) {
        let mut state = lock(&self.state);
        state.stopping = true;
        if let Some((_, lifeline)) = &mut state.running {
            let _ = lifeline.write_all(b"\n");
        }
    }

    /// Kills the daemon, and does not start it again.
    pub fn kill(&self) {
        lock(&self.state).stopping = true;
        self.restart();
    }

    /// Kills the daemon, which is then started again like any other that was killed.
    pub fn restart(&self) {
        if let Some((child, _)) = &mut lock(&self.state).running {
            let _ = child.kill();
        }
    }

    /// Whether the daemon is gone for good, and its mount with it.
    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Watch {
    config: Config,
    /// The links to them may be lost with the home.
    further: Vec<PathBuf>,
    listener: TcpListener,
    command: fn() -> Command,
    state: Arc<Mutex<State>>,
}

impl Watch {
    fn keep_running(&mut self, report: &impl Fn(Change)) -> Result<Change> {
        let mut has_served = false;
        let mut failed_starts = 0;
        loop {
            let fuse = self.config.fuse.as_ref();
            let standby = fuse.map(|fuse| Standby::listen(&fuse.path, &self.config.node_dir));
            let standby = standby.transpose().context("cannot stand by for the FUSE mount")?;
            let Some(lifeline) = self.spawn()? else { return Ok(Change::Stopped) };
            let mut lines = BufReader::new(&lifeline).lines();
            let greeting = lines.next().and_then(|line| serde_json::from_str(&line.ok()?).ok());
            let mut failure = None;
            match greeting {
                Some(Greeting::Ready { without_fuse }) => {
                    failed_starts = 0;
                    if !std::mem::replace(&mut has_served, true) {
                        report(Change::Ready { without_fuse });
                    }
                }
                Some(Greeting::Failed(reason)) => failure = Some(reason),
                None => {}
            }
            self.wait_for_end(&lifeline, standby.as_ref())?;
            let status = self.reap()?;
            standby.inspect(Standby::empty_cache);
            if status.success() || lock(&self.state).stopping {
                return Ok(Change::Stopped);
            }
            failed_starts += u32::from(failure.is_some() || status.code().is_some());
            let reason = failure.unwrap_or_else(|| format!("the daemon ended with {status}"));
            if !has_served || failed_starts >= FAILED_STARTS_MAX {
                bail!(reason);
            }
            thread::sleep(RESTART_PAUSE);
            self.config.scratch = home_among(&self.config.scratch, &self.further);
            if !self.config.scratch.join(SCRATCH_MARK).exists() {
                bail!("{reason}, and its scratch {} is gone", self.config.scratch.display());
            }
            tracing::warn!(rank = self.config.rank, "{reason}; starting it again");
        }
    }

    /// Returns when the daemon's end of the lifeline closes.
    ///
    /// The kernel puts no deadline on a FUSE request, so a daemon that hangs is killed. One that was
    /// killed while it emptied the kernel's cache cannot even die until its mount is aborted: that
    /// thread waits for a page, and the page for the daemon's answer.
    fn wait_for_end(&self, mut lifeline: &UnixStream, standby: Option<&Standby>) -> io::Result<()> {
        lifeline.set_read_timeout(self.config.fuse.as_ref().map(|_| PULSE_INTERVAL))?;
        // Counted and not timed, so that a job that was suspended as a whole does not seem hung.
        let mut silence = Duration::ZERO;
        loop {
            match lifeline.read(&mut [0; 64]).map_err(|error| error.kind()) {
                Ok(1..) | Err(ErrorKind::Interrupted) => silence = Duration::ZERO,
                Err(ErrorKind::WouldBlock) => silence += PULSE_INTERVAL,
                Ok(0) | Err(_) => return Ok(()),
            }
            let mut state = lock(&self.state);
            let (Some((child, _)), Some(fuse)) = (&mut state.running, &self.config.fuse) else {
                continue;
            };
            if silence >= self.config.deadline + HUNG_AFTER_DEADLINE {
                tracing::warn!(rank = self.config.rank, "the daemon is hung; killing it");
                child.kill()?;
            }
            if !silence.is_zero() && process_table::is_zombie(child.id() as i32) {
                standby.inspect(|standby| standby.empty_cache());
                crate::fuse::withdraw(&fuse.path, &self.config.node_dir);
            }
        }
    }

    /// Starts the process and returns its lifeline, unless the daemon is to stop.
    fn spawn(&self) -> Result<Option<UnixStream>> {
        let mut state = lock(&self.state);
        if state.stopping {
            return Ok(None);
        }
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(self.config.deadline))?;
        let child = (self.command)()
            .stdin(OwnedFd::from(self.listener.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .spawn()
            .context("cannot start a daemon")?;
        // If the daemon has died already, its exit status says more than this error would.
        let _ = ours.write_all((serde_json::to_string(&self.config)? + "\n").as_bytes());
        state.running = Some((child, ours.try_clone()?));
        Ok(Some(ours))
    }

    /// Waits for a daemon that has closed its lifeline, without holding up [`Supervisor::kill`].
    fn reap(&self) -> Result<ExitStatus> {
        let closed = Instant::now();
        loop {
            let mut state = lock(&self.state);
            let (child, _) = state.running.as_mut().context("no daemon is running")?;
            if let Some(status) = child.try_wait()? {
                state.running = None;
                return Ok(status);
            }
            if closed.elapsed() > self.config.deadline {
                child.kill()?;
            }
            drop(state);
            thread::sleep(Duration::from_millis(2));
        }
    }
}
