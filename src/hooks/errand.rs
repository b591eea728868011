//! What the hooks have done with the rights of the job's user.
//!
//! Root starts this binary again, which becomes the user before it reads a word of the comment or
//! touches a path. Its exit status and its output are all that root takes back.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc::channel;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use mayfly_daemon::control::{NodeState, NodeStatus, Note, Request};
use nix::unistd::{self, Uid};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::start::Start;
use super::user::User;
use crate::folders::remove_tree;
use crate::instance::Instance;
use crate::inventory::{self, Entry};
use crate::kept::search::Search;
use crate::kept::{self, Share};
use crate::orders::Wish;
use crate::plan::Layout;
use crate::program::{self, status};
use crate::slurm::folders::{instance_folder, job_ids, state_folder, user_folder};
use crate::{alarm, job_result, job_watch, lifecycle, units};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ANSWER_BYTES_MAX: u64 = 1 << 20;
/// How long a keeper that would not leave gets to stop.
pub(super) const STOP_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// Starts this node's daemon. Answers with a notice, if any.
    Start(Box<Start>),
    /// Answers with [`OVER`], [`LEFT`], [`ALONE`] or nothing.
    AskIfOver { job_id: u32 },
    /// Has the keeper leave, or with no `patience` stop at once, and empties the user's folder under
    /// `/run`. Answers with what stage-out has missed.
    End { job_id: u32, patience: Option<Duration> },
    /// Empties the user's folder in scratch, but for unsaved results unless `removal` gives a reason.
    /// Answers with the bytes of those that stay, if any do.
    Clear { folder: PathBuf, removal: Option<String> },
    /// Answers with the user's lines of `mayfly list`, as JSON.
    List(Search),
}

/// The job's instance is known to be of no more use.
pub(super) const OVER: &str = "over";
/// Its other nodes have staged out and gone, so this one can add nothing.
pub(super) const LEFT: &str = "left";
/// None of its other nodes answers just now. That is no evidence: they may only be slow.
pub(super) const ALONE: &str = "alone";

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
        Errand::End { job_id, patience } => end(job_id, patience),
        Errand::Clear { folder, removal } => clear(&folder, removal.as_deref()),
        Errand::List(search) => Ok(serde_json::to_string(&inventory::take(&search))?),
    });
    let exit_status = if answer.is_ok() { status::SUCCESS } else { status::FAILURE };
    program::print(answer.unwrap_or_else(|error| format!("{error:#}")))?;
    Ok(exit_status)
}

/// For root: what each other user who has something on this machine would list.
pub(crate) fn others_inventories(search: &Search) -> Vec<Entry> {
    let jobs = job_ids().into_iter().filter_map(Job::load);
    let mut owners: BTreeMap<_, _> = search.owners().into_iter().collect();
    owners.extend(jobs.map(|job| (job.user.uid, job.user.gid)));
    let list = |(uid, gid)| {
        let user = User { uid, gid, name: None }.with_groups();
        let answer = Errand::List(search.clone()).run_as(&user, STOP_PATIENCE);
        let entries = answer.and_then(|answer| Ok(serde_json::from_str::<Vec<Entry>>(&answer)?));
        let entries =
            entries.inspect_err(|error| program::say(format_args!("user {uid}: {error:#}")));
        entries.unwrap_or_default()
    };
    owners.into_iter().filter(|(uid, _)| *uid != 0).flat_map(list).collect()
}

fn ask_if_over(job_id: u32) -> Result<String> {
    let instance = Instance::at(&instance_folder(job_id))?.filter(Instance::is_alive);
    let Some(instance) = instance else { return Ok(OVER.to_owned()) };
    job_watch::announce_if_over(&instance);
    for (note, answer) in [(Note::Left, LEFT), (Note::Over, OVER)] {
        if instance.note(note).is_some() {
            return Ok(answer.to_owned());
        }
    }
    let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
    let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
    Ok(if nodes.len() > 1 && up <= 1 { ALONE } else { "" }.to_owned())
}

fn end(job_id: u32, patience: Option<Duration>) -> Result<String> {
    let mut answer = String::new();
    let folder = user_folder(&state_folder(job_id));
    // The user may have taken their own rights away.
    let _ = fs::set_permissions(&folder, fs::Permissions::from_mode(0o711));
    if let Ok(Some(instance)) = Instance::at(&instance_folder(job_id)) {
        let patience = patience.filter(|_| instance.is_alive());
        if let Some(patience) = patience {
            let left = lifecycle::end_here(&instance, patience);
            answer = left.unwrap_or_else(|error| format!("stage-out was given up: {error:#}"));
        }
        if patience.is_none() || !answer.is_empty() {
            report_loss(&instance, &answer);
        }
        instance.end_here(Wish::Stop, STOP_PATIENCE)?;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        fs::remove_file(entry.path()).or_else(|_| remove_tree(&entry.path()))?;
    }
    Ok(answer)
}

/// Says why the job has had no stage-out, unless its result has a word of its end already.
fn report_loss(instance: &Instance, complaint: &str) {
    let host = match &instance.plan().layout {
        Layout::Member { host, .. } => host.as_str(),
        _ => "a node",
    };
    let reason = match (complaint, instance.is_alive()) {
        ("", true) => format!("the job has had no epilog on {host}"),
        ("", false) => format!("the daemon on {host} was killed before stage-out"),
        _ => complaint.to_owned(),
    };
    let is_kept = !instance.unsaved_shares().is_empty();
    if job_result::write_loss(instance, &reason, is_kept) && is_kept {
        lifecycle::raise(instance, &format!("{reason}\n{}", instance.advice()));
    }
}

fn clear(folder: &Path, removal: Option<&str>) -> Result<String> {
    let _ = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
    let entries = || fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut removed = Vec::new();
    for path in entries().filter(|path| fs::remove_file(path).is_err()) {
        let Some(share) = Share::open(&path).filter(|share| !share.in_use) else {
            kept::settle(&path, None)?;
            continue;
        };
        let has_expired = share.expiry().is_some_and(|expiry| expiry <= SystemTime::now());
        let why = removal.or(has_expired.then_some("they have expired"));
        if job_result::says_saved(&share) {
            share.remove()?;
        } else if let Some(why) = why {
            share.remove()?;
            removed.push((share, why));
        } else {
            kept::settle(&path, None)?;
        }
    }
    // Only now, since the result file's file system may hang.
    for (share, why) in removed {
        let message = format!("its kept results on this node have been removed: {why}");
        alarm::raise(share.job_id.unwrap_or(0), None, &message);
        job_result::write_removal(&share, &format!("on {}, {why}", share.host));
    }
    let bytes = |path: PathBuf| Share::open(&path).map_or(0, |share| share.end().bytes);
    Ok(entries()
        .map(bytes)
        .reduce(u64::saturating_add)
        .map(|it| it.to_string())
        .unwrap_or_default())
}
