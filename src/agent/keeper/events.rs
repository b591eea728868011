//! All that a keeper waits for, on one channel. A thread listens to each source.

use nix::sys::socket::{getsockopt, sockopt};
use std::io::{BufRead, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};
use mayfly_daemon::control::{Client, Note};
use mayfly_daemon::process::Change;

use crate::agent::protocol::{KEEPER_SOCKET, KeeperRequest, Order, ShutdownRequest};
use crate::host::signals::{Received, Signals};
use crate::instance::Instance;
use crate::slurm::batch_script;

/// How long a command that has connected may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) enum Event {
    Order(Order),
    LauncherGone,
    Signal(Received),
    Daemon(u16, Change),
    Shutdown(ShutdownRequest, UnixStream),
    /// This machine's part in the final stage-out is over.
    Left(Result<()>),
    /// This machine's one daemon has stopped answering.
    Hung,
}

pub(super) struct Events {
    receiver: Receiver<Event>,
    pub(super) sender: Sender<Event>,
    /// The commands that have asked for a shutdown, and wait for the keeper's end.
    pub(super) waiters: Vec<UnixStream>,
}

impl Events {
    /// Listens to the launcher, and to signals.
    pub(super) fn listen(signals: Signals) -> Events {
        let (sender, receiver) = channel();
        let (of_launcher, of_signals) = (sender.clone(), sender.clone());
        thread::spawn(move || {
            let lines = io::stdin().lines().map_while(Result::ok);
            for order in lines.map_while(|line| serde_json::from_str(&line).ok()) {
                let _ = of_launcher.send(Event::Order(order));
            }
            let _ = of_launcher.send(Event::LauncherGone);
        });
        thread::spawn(move || {
            loop {
                if let Some(received) = signals.next(Duration::MAX) {
                    let _ = of_signals.send(Event::Signal(received));
                }
            }
        });
        Events { receiver, sender, waiters: Vec::new() }
    }

    /// Listens to other commands, on the socket in the instance's directory.
    pub(super) fn listen_to_requests(&self, instance_dir: &Path) -> io::Result<()> {
        let listener = UnixListener::bind(instance_dir.join(KEEPER_SOCKET))?;
        let (dir, sender) = (instance_dir.to_owned(), self.sender.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = stream.set_read_timeout(Some(REQUEST_TIMEOUT));
                let line = BufReader::new(&stream).lines().next().and_then(Result::ok);
                match line.and_then(|line| serde_json::from_str(&line).ok()) {
                    Some(KeeperRequest::Shutdown(request)) => {
                        let _ = sender.send(Event::Shutdown(request, stream));
                    }
                    Some(KeeperRequest::BatchScript { pid, is_next }) => {
                        let (dir, peer) =
                            (dir.clone(), getsockopt(&stream, sockopt::PeerCredentials));
                        match peer.ok().and_then(|peer| batch_script::find(peer.pid(), pid)) {
                            Some(pid) if is_next => {
                                _ = thread::spawn(move || announce_output(&dir, pid))
                            }
                            Some(pid) => batch_script::note(&dir, pid),
                            None => {}
                        }
                    }
                    None => {}
                }
            }
        });
        Ok(())
    }

    /// In a Slurm job, a hung daemon would make the users of its FUSE mount unkillable, for which
    /// Slurm drains the node.
    pub(super) fn watch_for_hang(&self, node_dir: PathBuf, timeout: Duration) {
        let sender = self.sender.clone();
        thread::spawn(move || {
            loop {
                thread::sleep(timeout / 8);
                let asked = Instant::now();
                let greeted = Client::dial(&node_dir).map(|stream| Client::greet(stream, timeout));
                if matches!(greeted, Ok(Err(_))) && asked.elapsed() >= timeout {
                    let _ = sender.send(Event::Hung);
                }
            }
        });
    }

    pub(super) fn next(&self, timeout: Duration) -> Option<Event> {
        self.receiver.recv_timeout(timeout).ok()
    }

    /// During the start, waits for the event that `pick` wants. Any order to end ends the start.
    pub(super) fn await_in_start<T>(
        &mut self,
        pick: impl Fn(Event) -> Option<Result<T>>,
    ) -> Result<T> {
        loop {
            match self.receiver.recv()? {
                Event::LauncherGone | Event::Order(Order::End(_)) => {
                    bail!("the start was given up")
                }
                Event::Signal(received) if received.asks_to_end() => {
                    bail!("got {}", received.signal)
                }
                Event::Shutdown(_, waiter) => {
                    self.waiters.push(waiter);
                    bail!("the instance was removed while it started");
                }
                event => {
                    if let Some(picked) = pick(event) {
                        return picked;
                    }
                }
            }
        }
    }
}

/// Tells every node where the job's output goes, so that any of them can add a failure to it.
fn announce_output(instance_dir: &Path, script_pid: i32) {
    let output = batch_script::await_output(script_pid);
    if let (Some(output), Ok(Some(instance))) = (output, Instance::at(instance_dir)) {
        let _ = instance.announce(Note::Output, output.display().to_string());
    }
}
