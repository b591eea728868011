//! The daemons that one keeper supervises.

use std::io;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use mayfly_daemon::process::{Change, Config, Supervisor};

use super::events::{Event, Events};
use crate::host::process;

const STOP_TIMEOUT: Duration = Duration::from_secs(3);
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Daemons(Vec<Supervisor>);

impl Daemons {
    pub(super) fn start(
        &mut self,
        config: Config,
        listener: TcpListener,
        events: &Events,
    ) -> io::Result<()> {
        let (rank, sender) = (config.rank, events.sender.clone());
        let tell = move |change| drop(sender.send(Event::Daemon(rank, change)));
        self.0.push(Supervisor::start(config, listener, || process::myself("serve"), tell)?);
        Ok(())
    }

    /// Waits until every daemon is ready, and returns why one has no FUSE mount, if so.
    pub(super) fn await_ready(&self, events: &mut Events) -> Result<Option<String>> {
        let mut reason = None;
        for _ in &self.0 {
            reason = reason.or(events.await_in_start(|event| match event {
                Event::Daemon(_, Change::Ready { without_fuse }) => Some(Ok(without_fuse)),
                Event::Daemon(rank, Change::Lost(reason)) => {
                    Some(Err(anyhow!("node {rank} did not start: {reason}")))
                }
                _ => None,
            })?);
        }
        Ok(reason)
    }

    pub(super) fn restart(&self) {
        self.0.iter().for_each(Supervisor::restart);
    }

    /// Asks them to end, and kills those that do not.
    pub(super) fn stop(&self) {
        let have_ended = || self.0.iter().all(Supervisor::has_ended);
        self.0.iter().for_each(Supervisor::ask_to_stop);
        wait_until(have_ended, STOP_TIMEOUT);
        self.0.iter().for_each(Supervisor::kill);
        wait_until(have_ended, KILL_TIMEOUT);
    }
}

pub(super) fn wait_until(is_done: impl Fn() -> bool, timeout: Duration) {
    let since = Instant::now();
    while !is_done() && since.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(2));
    }
}
