//! The end of a job's instance on one node, with the rights of its user.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use mayfly_daemon::control::{NodeState, NodeStatus, Note, Request};
use serde::{Deserialize, Serialize};

use crate::agent::protocol::ShutdownRequest;
use crate::agent::{finish, outcome, stop};
use crate::host::dirs;
use crate::host::dirs::remove_tree;
use crate::instance::kept::{Share, devices, share};
use crate::instance::{Instance, Role};
use crate::slurm::alarm;
use crate::slurm::job_dirs::{instance_dir, state_dir, user_dir};

/// How long a keeper that would not leave gets to stop.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// What is known of a job that has no step on this node.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Liveness {
    #[default]
    MayRun,
    /// Its instance is known to be of no more use.
    Over,
    /// Its other nodes have staged out and gone, so this one can add nothing.
    Left,
    /// None of its other nodes answers just now. That is no evidence: they may only be slow.
    Alone,
}

pub(super) fn liveness(job_id: u32) -> Result<Liveness> {
    let instance = Instance::at(&instance_dir(job_id))?.filter(Instance::is_alive);
    let Some(instance) = instance else { return Ok(Liveness::Over) };
    finish::announce_if_over(&instance);
    for (note, answer) in [(Note::Left, Liveness::Left), (Note::Over, Liveness::Over)] {
        if instance.note(note).is_some() {
            return Ok(answer);
        }
    }
    let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
    let up = nodes.iter().filter(|node| node.state == NodeState::Up).count();
    Ok(if nodes.len() > 1 && up <= 1 { Liveness::Alone } else { Liveness::MayRun })
}

pub(super) fn run(job_id: u32, timeout: Option<Duration>) -> Result<String> {
    let mut answer = String::new();
    let dir = user_dir(&state_dir(job_id));
    // The user may have taken their own rights away.
    let _ = fs::set_permissions(&dir, fs::Permissions::from_mode(0o711));
    if let Ok(Some(instance)) = Instance::at(&instance_dir(job_id)) {
        let timeout = timeout.filter(|_| instance.is_alive());
        if let Some(timeout) = timeout {
            let left = finish::end_here(&instance, timeout);
            answer = left.unwrap_or_else(|error| format!("stage-out was given up: {error:#}"));
        }
        if timeout.is_none() || !answer.is_empty() {
            report_loss(&instance, &answer);
        }
        stop::here(&instance, ShutdownRequest::Stop, STOP_TIMEOUT)?;
    }
    for entry in dirs::entries(dir) {
        fs::remove_file(entry.path()).or_else(|_| remove_tree(&entry.path()))?;
    }
    Ok(answer)
}

/// Says why the job has had no stage-out, unless its result tells of its end already.
fn report_loss(instance: &Instance, failure: &str) {
    let host = match &instance.spec().role {
        Role::Member { host, .. } => host.as_str(),
        _ => "a node",
    };
    let reason = match (failure, instance.is_alive()) {
        ("", true) => format!("the job has had no epilog on {host}"),
        ("", false) => format!("the daemon on {host} was killed before stage-out"),
        _ => failure.to_owned(),
    };
    let is_kept = !instance.unsaved_shares().is_empty();
    if outcome::write_loss(instance, &reason, is_kept) && is_kept {
        outcome::raise(instance, &format!("{reason}\n{}", instance.advice()));
    }
}

pub(super) fn clear(dir: &Path, removal: Option<&str>) -> Result<Option<u64>> {
    let _ = fs::set_permissions(dir, fs::Permissions::from_mode(0o700));
    let entries = || dirs::entries(dir).map(|entry| entry.path());
    let mut removed = Vec::new();
    for path in entries().filter(|path| fs::remove_file(path).is_err()) {
        // What lies on a further device is of no use without the rest, nor that without it.
        let path = Some(&path)
            .filter(|it| devices::is_device(it))
            .and_then(|it| devices::owner(it))
            .unwrap_or(path);
        let Some(share) = Share::open(&path).filter(|share| !share.in_use) else {
            share::settle(&path, None)?;
            continue;
        };
        let has_expired = share.expiry().is_some_and(|expiry| expiry <= SystemTime::now());
        let why = removal.or(has_expired.then_some("they have expired"));
        // The job's other nodes may have staged everything out without this share.
        if share.job_result().is_some_and(|result| result.is_complete()) {
            share.remove()?;
        } else if let Some(why) = why {
            share.remove()?;
            removed.push((share, why));
        } else {
            share::settle(&path, None)?;
        }
    }
    // Only now, since the result file's file system may hang.
    for (share, why) in removed {
        let message = format!("its kept results on this node have been removed: {why}");
        alarm::raise(share.job_id.unwrap_or(0), None, &message);
        share.record_removal(&format!("on {}, {why}", share.host));
    }
    let bytes = |path: PathBuf| {
        let scratch = devices::owner(&path).unwrap_or(path);
        Share::open(&scratch)
            .map_or(0, |share| share.end().bytes / devices::all_of(&scratch).len() as u64)
    };
    Ok(entries().map(bytes).reduce(u64::saturating_add))
}
