//! The command's end of the control socket. It blocks, but never for longer than its timeout.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use mayfly_staging::Progress;
use serde::de::DeserializeOwned;

use super::messages::{Event, HEARTBEAT, Request, SOCKET, VERSION};

/// How often a [`Watcher`] is asked whether to go on.
const TICK: Duration = Duration::from_millis(100);

/// Follows a request while it runs.
pub trait Watcher {
    fn progress(&mut self, _: &Progress) {}

    /// Called several times a second. An error cancels the request.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Watcher for () {}

/// A connection to a daemon that has just shown that it is alive. It serves one request.
pub struct Client {
    stream: BufReader<UnixStream>,
    timeout: Duration,
}

impl Client {
    /// Connects to the daemon that uses `node_dir`, without waiting for it to answer.
    pub fn dial(node_dir: &Path) -> io::Result<UnixStream> {
        UnixStream::connect(node_dir.join(SOCKET))
    }

    /// Waits up to `timeout` for the daemon at the other end of `stream` to answer.
    pub fn greet(stream: impl Into<OwnedFd>, timeout: Duration) -> Result<Client> {
        let stream = UnixStream::from(stream.into());
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(timeout))?;
        let mut client = Client { stream: BufReader::new(stream), timeout };
        match client.next_event(&mut ())? {
            Event::Hello { version } if version == VERSION => Ok(client),
            _ => bail!("the daemon belongs to another version of mayfly; use that one"),
        }
    }

    /// Sends `request` and waits for its reply, as long as the daemon is never silent for `timeout`.
    pub fn request<Reply: DeserializeOwned>(
        mut self,
        request: &Request,
        timeout: Duration,
        watcher: &mut dyn Watcher,
    ) -> Result<Reply> {
        self.timeout = timeout.max(HEARTBEAT * 3);
        let line = serde_json::to_string(request)? + "\n";
        self.stream.get_mut().write_all(line.as_bytes()).context("the daemon has gone")?;
        loop {
            match self.next_event(watcher)? {
                Event::Hello { .. } | Event::Alive => {}
                Event::Progress(progress) => watcher.progress(&progress),
                Event::Done(reply) => return Ok(serde_json::from_value(reply)?),
                Event::Failed(reason) => return Err(anyhow!(reason)),
            }
        }
    }

    fn next_event(&mut self, watcher: &mut dyn Watcher) -> Result<Event> {
        let since = Instant::now();
        let mut line = Vec::new();
        loop {
            watcher.check()?;
            match self.stream.by_ref().read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => return Ok(serde_json::from_slice(&line)?),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(_) | Err(_) => bail!("the daemon ended before it had answered"),
            }
            if since.elapsed() > self.timeout {
                bail!("the daemon has not answered for {} s", self.timeout.as_secs());
            }
        }
    }
}
