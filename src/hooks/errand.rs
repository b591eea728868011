//! What the hooks have done with the rights of the job's user.
//!
//! Root starts this binary again, which becomes the user before it reads a word of the comment or
//! touches a path. Its exit status and its output are all that root takes back.

use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{NodeState, NodeStatus, Note, Request};
use nix::unistd::{self, Uid};
use serde::{Deserialize, Serialize};

use super::start::Start;
use super::user::User;
use crate::instance::Instance;
use crate::orders::Wish;
use crate::program::{self, status};
use crate::slurm::folders::instance_folder;
use crate::{footprint, job_result, units};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ANSWER_BYTES_MAX: u64 = 1 << 20;
/// How long a keeper that would not leave gets to drop everything.
pub(super) const DISCARD_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// Starts this node's daemon, and on the first node stages in. Answers with a notice, if any.
    Start(Box<Start>),
    /// Succeeds if the job's instance is known to be of no more use.
    AskIfOver { job_id: u32 },
    /// Has the keeper leave, or with no `patience` discard, and empties the `folders`. Answers with
    /// what stage-out has missed.
    End { job_id: Option<u32>, folders: Vec<PathBuf>, patience: Option<Duration> },
}

impl Errand {
    /// Runs the errand as `user`, and returns its answer. It is killed after `patience`.
    pub(super) fn run_as(&self, user: &User, patience: Duration) -> Result<String> {
        let mut command = program::myself("slurm");
        command.arg("errand").env_clear().env("PATH", PATH).current_dir("/");
        if let Ok(Some(entry)) = unistd::User::from_uid(Uid::from_raw(user.uid)) {
            command.env("HOME", entry.dir);
        }
        let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = pipes.spawn().context("cannot start a process for the user")?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        input.write_all(&serde_json::to_vec(&(user, self))?)?;
        drop(input);

        let (sender, answers) = channel();
        std::thread::spawn(move || {
            let mut answer = Vec::new();
            let _ = output.take(ANSWER_BYTES_MAX).read_to_end(&mut answer);
            sender.send(String::from_utf8_lossy(&answer).trim().to_owned())
        });
        let Ok(answer) = answers.recv_timeout(patience) else {
            // It may be stuck on a file system for good, so it is not waited for.
            child.kill()?;
            bail!("there was no result after {}", units::duration(patience));
        };
        let ended = child.wait()?;
        ensure!(ended.success() || !answer.is_empty(), "the user's process ended with {ended}");
        if ended.success() { Ok(answer) } else { bail!(answer) }
    }
}

/// The other end of [`Errand::run_as`].
pub(crate) fn serve() -> Result<u8> {
    let (user, errand): (User, Errand) = serde_json::from_reader(io::stdin())?;
    let answer = user.assume().and_then(|()| match errand {
        Errand::Start(start) => start.run(&user),
        Errand::AskIfOver { job_id } => ask_if_over(job_id),
        Errand::End { job_id, folders, patience } => end(job_id, &folders, patience),
    });
    let exit_status = if answer.is_ok() { status::SUCCESS } else { status::FAILURE };
    program::print(answer.unwrap_or_else(|error| format!("{error:#}")))?;
    Ok(exit_status)
}

fn ask_if_over(job_id: u32) -> Result<String> {
    let instance = Instance::at(&instance_folder(job_id))?.filter(Instance::is_kept);
    if let Some(instance) = instance.filter(|instance| instance.note(Note::Over).is_none()) {
        let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
        let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
        ensure!(nodes.len() > 1 && up <= 1, "its other nodes are still there");
    }
    Ok(String::new())
}

fn end(job_id: Option<u32>, folders: &[PathBuf], patience: Option<Duration>) -> Result<String> {
    let mut answer = String::new();
    // The user may have taken their own rights away.
    for folder in folders {
        let _ = std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o711));
    }
    let folder = job_id.map(instance_folder);
    if let Some(instance) = folder.and_then(|folder| Instance::at(&folder).ok().flatten()) {
        if !instance.is_kept() {
            job_result::write_loss(&instance, "the daemons were killed before stage-out");
        }
        if let Some(patience) = patience {
            let left = instance.end_here(Wish::Leave, patience);
            answer = left.unwrap_or_else(|error| format!("stage-out was given up: {error:#}"));
        }
        instance.end_here(Wish::Discard, DISCARD_PATIENCE)?;
    }
    for folder in folders {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            std::fs::remove_file(entry.path())
                .or_else(|_| footprint::remove_tree(&entry.path()))?;
        }
    }
    Ok(answer)
}
