//! The final stage-out, and the choice of the node that leads it.
//!
//! It is the launcher's business if that is there to see it ([`stage_out_attended`]). Otherwise
//! each keeper must [`leave`]. Nothing is discarded before stage-out is complete.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use mayfly_daemon::control::{Barrier, NodeState, NodeStatus, Note, Passage, Request};
use mayfly_protocol::layout::SESSION_DIR;

use super::protocol::ShutdownRequest;
use super::start::ENDED_EARLY;
use super::{outcome, stop};
use crate::instance::{CopyOut, Instance, LocalNode, Role, StageOutResult, staging};
use crate::monitor::{final_report, logs};
use crate::slurm::batch_script;
use crate::ui::progress::CancelCheck;
use crate::ui::{output, units};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting node asks whether the leader is alive.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How many leaders may be lost before the others give up.
const ROUNDS_MAX: u16 = 4;

/// The final stage-out. For a job of the hooks it also writes the result file.
fn stage_out(instance: &Instance, check: CancelCheck) -> Result<StageOutResult> {
    let staged = staging::finish(instance, &instance.spec().transfers, check);
    let verdict = staged.as_ref().map_err(|it| anyhow!("{it:#}")).and_then(StageOutResult::verdict);
    if let Err(error) = verdict {
        let _ = instance.announce(Note::Unsaved, output::abridged(&format!("{error:#}")));
    }
    if let Ok(staged) = &staged {
        outcome::write_end(instance, staged);
    }
    staged
}

/// Stages out what there is so far, while the job may still run.
pub(crate) fn save_meanwhile(instance: &Instance) {
    if !instance.is_open() {
        return;
    }
    let copy_outs =
        staging::copy_all_out(instance, &instance.spec().transfers, false, &mut || Ok(()));
    let present =
        |copy_outs: Vec<CopyOut>| staging::verdict(copy_outs.iter().filter(|it| !it.absent));
    if let Err(error) = copy_outs.and_then(present) {
        output::say_error(&error);
    }
}

/// Stages out and stops every node, without waiting for a launcher that may never get to it.
pub(super) fn end_everywhere(instance: &Instance) {
    if let Err(error) = lead_out(instance, Vec::new(), Duration::MAX) {
        output::say_error(&error);
    }
}

/// Has this machine [`leave`], with or without its keeper. Returns what stage-out has missed.
pub(crate) fn end_here(instance: &Instance, timeout: Duration) -> Result<String> {
    let failure = match instance.has_keeper() {
        true => stop::here(instance, ShutdownRequest::Leave, timeout)?,
        false if instance.is_alive() => {
            leave(instance, Duration::ZERO).err().map(|it| format!("{it:#}")).unwrap_or_default()
        }
        false => String::new(),
    };
    stop::here(instance, ShutdownRequest::Stop, timeout).and(Ok(failure))
}

/// A keeper's way out: wait for the other nodes, then stage out or wait for the one that does.
///
/// This machine's programs get `grace` to end first.
pub(super) fn leave(instance: &Instance, grace: Duration) -> Result<()> {
    await_programs(instance, grace);
    let spec = instance.spec();
    let stage_out_deadline = spec.job.as_ref().map_or(Duration::MAX, |job| job.stage_out_deadline);
    let rank = match (&spec.role, instance.local_nodes()) {
        (Role::Local, _) => {
            let (is_saved, reported) = stage_out_unattended(instance, &mut || Ok(()));
            if is_saved {
                instance.mark_saved();
            }
            return reported;
        }
        (_, [node]) => node.rank,
        _ => return Ok(()),
    };
    if spec.job.is_some() {
        announce_if_over(instance);
    }
    for round in 0..ROUNDS_MAX {
        let (barrier, timeout) = (Barrier::Ended { round }, spec.barrier_deadline);
        let gathered = instance.ask(&Request::Gather { barrier, timeout, trouble: None });
        let Ok::<Passage, _>(passage) = gathered else { break };
        let since = Instant::now();
        if passage.is_alone && others_go_on_without(instance, rank) {
            save_meanwhile(instance);
            return instance.ask(&Request::Stop { spared: passage.absent, discard: true });
        } else if passage.leader == rank {
            return lead_out(instance, passage.absent, stage_out_deadline);
        }
        // The leader ends this daemon when it has finished, and then the question fails.
        loop {
            match instance.ask(&Request::IsAlive { rank: passage.leader }) {
                Ok(true) if since.elapsed() < stage_out_deadline.saturating_add(timeout) => {
                    sleep(LEADER_CHECK_INTERVAL);
                }
                Ok(false) => break,
                _ => return Ok(()),
            }
        }
    }
    bail!("this node could not take part in stage-out; see the other nodes' logs")
}

/// Whether the job goes on elsewhere, and loses nothing with this node.
fn others_go_on_without(instance: &Instance, rank: u16) -> bool {
    let is_sound = |node: &NodeStatus| {
        node.lost
            || node.state == NodeState::Up
                && node.single_copies.single_copy_bytes + node.single_copies.single_copy_entries
                    == 0
    };
    let can_spare = |nodes: Vec<NodeStatus>| {
        nodes.iter().all(is_sound)
            && nodes.iter().filter(|it| !it.lost && it.rank != rank).count() > 1
    };
    instance.note(Note::Over).is_none() && instance.status().is_ok_and(can_spare)
}

fn lead_out(instance: &Instance, absent: Vec<u16>, deadline: Duration) -> Result<()> {
    let since = Instant::now();
    let (is_saved, reported) = stage_out_unattended(instance, &mut || {
        ensure!(since.elapsed() < deadline, "not finished after {}", units::duration(deadline));
        Ok(())
    });
    // A node that has not come may be running the job still, unless that is known to be over.
    // What it writes from now on can only be saved together with the data of these nodes.
    let spared = if instance.note(Note::Over).is_some() { Vec::new() } else { absent };
    let goes_on = |node: &NodeStatus| node.state == NodeState::Up && spared.contains(&node.rank);
    let others_go_on =
        !spared.is_empty() && instance.status().is_ok_and(|it| it.iter().any(goes_on));
    if others_go_on {
        let _ = instance.announce(Note::Left, String::new());
    }
    let discard = is_saved && !others_go_on;
    let _ = instance.ask::<()>(&Request::Stop { spared, discard });
    if discard {
        instance.mark_saved();
    }
    reported
}

/// A stage-out that nobody watches. Its summary goes to the log, and a failure to the job's output.
///
/// Also returns whether the data can go.
fn stage_out_unattended(instance: &Instance, check: CancelCheck) -> (bool, Result<()>) {
    let staged = if instance.is_open() {
        stage_out(instance, check)
    } else {
        outcome::write_loss(instance, ENDED_EARLY, false);
        Ok(StageOutResult::default())
    };
    let is_saved = staged.as_ref().is_ok_and(StageOutResult::is_all_saved);
    let verdict = staged.as_ref().map_err(|it| anyhow!("{it:#}")).and_then(StageOutResult::verdict);
    let verdict = verdict.map_err(|error| match is_saved {
        true => error,
        false => anyhow!("{error:#}\n{}", instance.advice()),
    });
    let warnings = staged.as_ref().map(StageOutResult::warnings).unwrap_or_default();
    if !warnings.is_empty() {
        outcome::raise(instance, &warnings.join("\n"));
    }
    let announce = |error: &anyhow::Error| outcome::raise(instance, &format!("{error:#}"));
    let verdict = verdict.inspect_err(announce);
    let reported = final_report::write(instance, verdict.is_err(), staged.as_ref().ok(), &[]);
    (is_saved, verdict.and(reported.inspect_err(announce)))
}

/// Tells every node that the job is over, if its batch script has ended here and they may not know.
pub(super) fn announce_if_over(instance: &Instance) {
    if batch_script::has_ended(&instance.spec().dir) && instance.note(Note::Over).is_none() {
        let _ = instance.announce(Note::Over, String::new());
    }
}

/// Waits until no program on this machine uses the shim.
fn await_programs(instance: &Instance, grace: Duration) {
    let since = Instant::now();
    let in_use = |node: &LocalNode| {
        std::fs::read_dir(node.dir.join(SESSION_DIR)).is_ok_and(|mut all| all.next().is_some())
    };
    while since.elapsed() < grace && instance.local_nodes().iter().any(in_use) {
        sleep(POLL_INTERVAL);
    }
}

/// The final stage-out, and then the summary, reports and logs. Returns how each of the two went.
///
/// A job that `has_failed` may not have got as far as writing a PATH.
pub(crate) fn stage_out_attended(
    instance: &Instance,
    has_failed: bool,
    reports: &[PathBuf],
    check: CancelCheck,
) -> (Result<()>, Result<()>) {
    let spec = instance.spec();
    if !instance.is_alive() {
        let reported = logs::keep(instance, true);
        let killed = anyhow!("{} was killed before it could stage out", spec.name);
        return (if spec.transfers.has_copy_out() { Err(killed) } else { Ok(()) }, reported);
    }
    let (saved, staged) = match stage_out(instance, check) {
        Ok(staged) => (staged.verdict_excusing(has_failed), Some(staged)),
        Err(error) => (Err(error), None),
    };
    let failed = has_failed || saved.is_err();
    (saved, final_report::write(instance, failed, staged.as_ref(), reports))
}
