//! Ends the processes of an instance, and removes its files. Nothing here stages out.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use mayfly_daemon::control::{Client, Request};
use mayfly_daemon::process::is_served;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use super::protocol;
use super::protocol::{KeeperRequest, ShutdownRequest};
use crate::instance::{Instance, Role, cleanup};

/// How long a keeper may take to empty a full scratch.
pub(super) const REMOVAL_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a daemon that has no keeper gets to answer, and then to end.
const ORPHAN_ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const ORPHAN_EXIT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Ends the instance on every machine.
pub(crate) fn everywhere(instance: &Instance, request: ShutdownRequest) -> Result<()> {
    if instance.is_alive() && !matches!(instance.spec().role, Role::Local) {
        // A keeper that this does not reach ends with its job.
        let discard = request == ShutdownRequest::Discard;
        let _ = instance.ask::<()>(&Request::Stop { spared: Vec::new(), discard });
    }
    here(instance, request, REMOVAL_TIMEOUT).map(drop)
}

/// Ends the instance on this machine, and returns what its keeper had to say.
pub(crate) fn here(
    instance: &Instance,
    request: ShutdownRequest,
    timeout: Duration,
) -> Result<String> {
    let (dir, since) = (&instance.spec().dir, Instant::now());
    if request == ShutdownRequest::Discard {
        instance.mark_saved();
    }
    let mut answer = None;
    loop {
        // A keeper that is putting its directory back cannot be reached at the first try.
        if answer.is_none() {
            answer = protocol::send(dir, &KeeperRequest::Shutdown(request), timeout)?;
        }
        if !instance.has_keeper() {
            stop_orphans(instance);
        }
        if !instance.is_alive() && cleanup::remove_if_dead(dir)? {
            return Ok(answer.unwrap_or_default());
        }
        if since.elapsed() > timeout {
            bail!("{} is still there after {} s", dir.display(), timeout.as_secs());
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// Ends the daemons that have outlived their keeper, by force if they do not listen.
fn stop_orphans(instance: &Instance) {
    let alone = Request::Stop { spared: (0..instance.spec().nodes).collect(), discard: false };
    for node in instance.local_nodes().iter().filter(|node| is_served(&node.home())) {
        let Ok(stream) = Client::dial(&node.dir) else { continue };
        let pid = getsockopt(&stream, sockopt::PeerCredentials).map_or(0, |it| it.pid());
        let _ = Client::greet(stream, ORPHAN_ANSWER_TIMEOUT)
            .and_then(|client| client.request::<()>(&alone, ORPHAN_ANSWER_TIMEOUT, &mut ()));
        let asked = Instant::now();
        while is_served(&node.home()) && asked.elapsed() < ORPHAN_EXIT_TIMEOUT {
            std::thread::sleep(RETRY_PAUSE);
        }
        if pid > 0 && is_served(&node.home()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}
