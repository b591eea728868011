//! What a keeper is told and what it answers, in lines of JSON.
//!
//! Its launcher sends [`Order`]s to its standard input, and reads [`KeeperReport`]s from its
//! standard output. Any other command can [`send`] a [`KeeperRequest`] to its socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::instance::Spec;

/// In the instance directory: where the keeper takes a [`KeeperRequest`].
pub(super) const KEEPER_SOCKET: &str = "keeper";

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Prepare(Box<Spec>),
    Serve {
        secret: [u8; 32],
        peers: Vec<Vec<String>>,
    },
    /// Outlive the launcher.
    Release,
    /// Wait for the other nodes, bringing them any `start_error` of this one. On rank 0, then stage
    /// in.
    Open {
        hosts: Vec<String>,
        start_error: Option<String>,
        stage_in_deadline: Duration,
    },
    End(ShutdownRequest),
}

#[derive(Serialize, Deserialize)]
pub(super) enum KeeperReport {
    Listening {
        rank: u16,
        addresses: Vec<String>,
    },
    Ready {
        without_fuse: Option<String>,
    },
    Failed(String),
    /// A command has ended the instance on purpose, and nothing in it is needed.
    Discarded,
}

#[derive(Serialize, Deserialize)]
pub(super) enum KeeperRequest {
    Shutdown(ShutdownRequest),
    /// From the task prolog: the process that is about to become the job's script.
    BatchScript {
        pid: i32,
        /// The wait for stage-in is over.
        is_next: bool,
    },
}

/// How a command on this machine wants the keeper to end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ShutdownRequest {
    /// Wait for the other nodes, and stage out first.
    Leave,
    /// At once. Unsaved results are kept.
    Stop,
    Discard,
}

/// Returns all that the keeper says until it hangs up, or nothing if it does not listen.
pub(super) fn send(
    instance_dir: &Path,
    request: &KeeperRequest,
    timeout: Duration,
) -> Result<Option<String>> {
    let Ok(mut keeper) = UnixStream::connect(instance_dir.join(KEEPER_SOCKET)) else {
        return Ok(None);
    };
    // If it has been stopped, it would hear nothing.
    let pid = getsockopt(&keeper, sockopt::PeerCredentials)?.pid();
    if pid > 0 {
        let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
    }
    keeper.set_read_timeout(Some(timeout))?;
    let _ = keeper.write_all((serde_json::to_string(request)? + "\n").as_bytes());
    Ok(Some(BufReader::new(keeper).lines().map_while(Result::ok).map(|it| it + "\n").collect()))
}
