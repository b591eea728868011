//! How an instance begins and ends, whoever has launched it.
//!
//! Where one launcher starts every node, it calls [`open`]. Where each node has its own, they all
//! [`join`]. The end is the launcher's business if it is there to see it; otherwise each keeper
//! must [`leave`]. Nothing is staged out before stage-in is complete, and nothing is discarded
//! before stage-out is.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use mayfly_daemon::control::{Barrier, NodeState, NodeStatus, Note, Passage, Request};
use mayfly_protocol::layout::SESSION_DIR;

use crate::delivery::{self, Delivered, Delivery};
use crate::footprint::LocalNode;
use crate::instance::Instance;
use crate::orders::Wish;
use crate::plan::Layout;
use crate::progress::Check;
use crate::signals::Interrupted;
use crate::{alarm, job_result, job_watch, monitor, program, units};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting node asks whether the leader is alive.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How many leaders may be lost before the others give up.
const ROUNDS_MAX: u16 = 4;

const ENDED_EARLY: &str = "the job ended during stage-in";

struct Checked<'a>(Check<'a>);

impl mayfly_daemon::control::Watcher for Checked<'_> {
    fn check(&mut self) -> Result<()> {
        (self.0)()
    }
}

/// Stages in, and tells every node how that went.
pub(crate) fn open(instance: &Instance, check: Check) -> Result<()> {
    let plan = instance.plan();
    if matches!(plan.layout, Layout::Step { .. } | Layout::Login { .. }) {
        let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
        let silent = nodes.iter().filter(|node| node.state == NodeState::Down);
        let silent: Vec<_> = silent.map(|node| node.rank).collect();
        ensure!(
            silent.is_empty(),
            "the daemons of nodes {silent:?} cannot be reached over TCP; try --interface"
        );
    }
    delivery::bring_in(instance, &plan.transfers, check).inspect_err(|error| {
        let _ = monitor::logs::keep(instance, !error.is::<Interrupted>());
    })?;
    let id = format!("{:012x}", getrandom::u64().map_err(|error| anyhow!("{error}"))? >> 16);
    // A node that misses this would not keep its data after a failure.
    let missed = instance.announce(Note::Ready, id)?;
    ensure!(missed.is_empty(), "nodes {missed:?} were lost during stage-in");
    Ok(())
}

/// Waits until every node has started, bringing along any `trouble` of this one.
///
/// `name_of` gives the name of a rank's machine.
pub(crate) fn join(
    instance: &Instance,
    trouble: Option<String>,
    name_of: impl Fn(u16) -> String,
    check: Check,
) -> Result<()> {
    let patience = instance.plan().barrier_deadline;
    let gather = Request::Gather { barrier: Barrier::Started, patience, trouble };
    let passage: Passage = instance.follow(&gather, &mut Checked(check))?;
    if let Some(trouble) = passage.trouble {
        bail!(trouble);
    }
    let absent: Vec<_> = passage.absent.into_iter().map(name_of).collect();
    ensure!(
        absent.is_empty(),
        "no daemon answered on {} within {}; see the log there, and check that the nodes can \
         reach each other's ports",
        absent.join(", "),
        units::duration(patience)
    );
    Ok(())
}

/// After [`join`], on rank 0: checks the transfers and stages in, until some node begins to leave.
pub(crate) fn open_for_all(instance: &Instance, check: Check) -> Result<()> {
    let opened = instance.plan().check_transfers().and_then(|()| {
        open(instance, &mut || {
            ensure!(instance.note(Note::Ending).is_none(), ENDED_EARLY);
            check()
        })
    });
    opened.map_err(|error| {
        let error =
            if instance.note(Note::Ending).is_some() { anyhow!(ENDED_EARLY) } else { error };
        if let Some(job) = &instance.plan().job {
            job_result::write_failed_start(job, &error);
        }
        let _ = instance.announce(Note::Failed, format!("{error:#}"));
        error
    })
}

/// The keeper's part in the start of a job of the hooks: [`join`], and on rank 0 [`open_for_all`].
///
/// No prolog waits for this. Slurm fails a job whose node registers during a long prolog, but not
/// one whose script waits in the task prolog.
pub(crate) fn open_job(
    instance: &Instance,
    hosts: &[String],
    trouble: Option<String>,
    deadline: Duration,
) {
    let ([node], Some(job)) = (instance.local_nodes(), &instance.plan().job) else { return };
    let joined = join(instance, trouble, |rank| hosts[usize::from(rank)].clone(), &mut || Ok(()));
    if let Err(error) = joined {
        if node.rank == 0 {
            job_result::write_failed_start(job, &error);
        }
        let _ = Note::Failed.write(&node.folder, &format!("{error:#}"));
    } else if node.rank == 0 {
        let since = Instant::now();
        let _ = open_for_all(instance, &mut || {
            let limit = units::duration(deadline);
            ensure!(since.elapsed() < deadline, "over this site's limit of {limit}; try --dataset");
            Ok(())
        });
    }
}

/// On any rank: waits for the end of [`open_for_all`].
pub(crate) fn await_opening(instance: &Instance, check: Check) -> Result<()> {
    let (plan, mut asked) = (instance.plan(), Instant::now());
    while instance.note(Note::Ready).is_none() {
        if let Some(reason) = instance.note(Note::Failed) {
            bail!(reason);
        }
        check()?;
        // Under the hooks, node 0 may be still to come.
        let has_joined = plan.job.is_none() || plan.age() > plan.barrier_deadline;
        if has_joined && asked.elapsed() > LEADER_CHECK_INTERVAL {
            let is_alive: bool = instance.ask(&Request::IsAlive { rank: 0 })?;
            ensure!(is_alive, "node 0 was lost during stage-in");
            asked = Instant::now();
        }
        sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// The final stage-out. For a job of the prolog's it also writes the result file.
pub(crate) fn deliver(instance: &Instance, check: Check) -> Result<Delivered> {
    let delivered = delivery::finish(instance, &instance.plan().transfers, check);
    let verdict = delivered.as_ref().map_err(|it| anyhow!("{it:#}")).and_then(Delivered::verdict);
    if let Err(error) = verdict {
        let _ = instance.announce(Note::Unsaved, alarm::abridged(&format!("{error:#}")));
    }
    if let Ok(delivered) = &delivered {
        job_result::write_end(instance, delivered);
    }
    delivered
}

/// Stages out what there is so far, while the job may still run.
pub(crate) fn save_meanwhile(instance: &Instance) {
    if !instance.is_open() {
        return;
    }
    let deliveries =
        delivery::take_out(instance, &instance.plan().transfers, false, &mut || Ok(()));
    let present =
        |deliveries: Vec<Delivery>| delivery::verdict(deliveries.iter().filter(|it| !it.absent));
    if let Err(error) = deliveries.and_then(present) {
        program::say(format_args!("{error:#}"));
    }
}

/// Stages out and stops every node, without waiting for a launcher that may never get to it.
pub(crate) fn end_everywhere(instance: &Instance) {
    if let Err(error) = lead_out(instance, Vec::new(), Duration::MAX) {
        program::say(format_args!("{error:#}"));
    }
}

/// Says what to do if Slurm's `SIGKILL` comes before the end of stage-out. Nobody can afterwards.
pub(crate) fn warn_of_kill(instance: &Instance) {
    let is_pending =
        !instance.unsaved_shares().is_empty() && instance.note(Note::Unsaved).is_none();
    if is_pending {
        let advice = instance.advice();
        raise(
            instance,
            &format!("stage-out has not finished, and KillWait is nearly over\n{advice}"),
        );
    }
}

/// Tells the output of the instance's Slurm job, and the system log.
pub(crate) fn raise(instance: &Instance, message: &str) {
    let keeping = &instance.plan().keeping;
    let output = instance.note(Note::Output).map(Into::into).or(keeping.output.clone());
    if let Some(job_id) = keeping.job_id {
        alarm::raise(job_id, output.as_deref(), message);
    }
}

/// Has this machine [`leave`], with or without its keeper. Returns what stage-out has missed.
pub(crate) fn end_here(instance: &Instance, patience: Duration) -> Result<String> {
    let complaint = match instance.has_keeper() {
        true => instance.end_here(Wish::Leave, patience)?,
        false if instance.is_alive() => {
            leave(instance, Duration::ZERO).err().map(|it| format!("{it:#}")).unwrap_or_default()
        }
        false => String::new(),
    };
    instance.end_here(Wish::Stop, patience).and(Ok(complaint))
}

/// A keeper's way out: wait for the other nodes, then stage out or wait for the one that does.
///
/// This machine's programs get `grace` to end first.
pub(crate) fn leave(instance: &Instance, grace: Duration) -> Result<()> {
    await_programs(instance, grace);
    let plan = instance.plan();
    let stage_out_deadline = plan.job.as_ref().map_or(Duration::MAX, |job| job.stage_out_deadline);
    let rank = match (&plan.layout, instance.local_nodes()) {
        (Layout::Local, _) => {
            let (is_saved, concluded) = conclude(instance, &mut || Ok(()));
            if is_saved {
                instance.mark_saved();
            }
            return concluded;
        }
        (_, [node]) => node.rank,
        _ => return Ok(()),
    };
    if plan.job.is_some() {
        job_watch::announce_if_over(instance);
    }
    for round in 0..ROUNDS_MAX {
        let (barrier, patience) = (Barrier::Ended { round }, plan.barrier_deadline);
        let gathered = instance.ask(&Request::Gather { barrier, patience, trouble: None });
        let Ok::<Passage, _>(passage) = gathered else { break };
        let since = Instant::now();
        if passage.leader == rank {
            return lead_out(instance, passage.absent, stage_out_deadline);
        }
        // The leader ends this daemon when it has finished, and then the question fails.
        loop {
            match instance.ask(&Request::IsAlive { rank: passage.leader }) {
                Ok(true) if since.elapsed() < stage_out_deadline.saturating_add(patience) => {
                    sleep(LEADER_CHECK_INTERVAL);
                }
                Ok(false) => break,
                _ => return Ok(()),
            }
        }
    }
    bail!("this node could not take part in stage-out; see the other nodes' logs")
}

fn lead_out(instance: &Instance, absent: Vec<u16>, deadline: Duration) -> Result<()> {
    let since = Instant::now();
    let (is_saved, concluded) = conclude(instance, &mut || {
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
    concluded
}

/// A stage-out that nobody watches. Its summary goes to the log, and a failure to the job's output.
///
/// Also returns whether the data can go.
fn conclude(instance: &Instance, check: Check) -> (bool, Result<()>) {
    let delivered = if instance.is_open() {
        deliver(instance, check)
    } else {
        job_result::write_loss(instance, ENDED_EARLY, false);
        Ok(Delivered::default())
    };
    let is_saved = delivered.as_ref().is_ok_and(Delivered::is_all_saved);
    let verdict = delivered.as_ref().map_err(|it| anyhow!("{it:#}")).and_then(Delivered::verdict);
    let verdict = verdict.map_err(|error| match is_saved {
        true => error,
        false => anyhow!("{error:#}\n{}", instance.advice()),
    });
    let unfinished = delivered.as_ref().map(Delivered::unfinished).unwrap_or_default();
    if !unfinished.is_empty() {
        raise(instance, &unfinished.join("\n"));
    }
    let announce = |error: &anyhow::Error| raise(instance, &format!("{error:#}"));
    let verdict = verdict.inspect_err(announce);
    let concluded = monitor::conclude(instance, verdict.is_err(), delivered.as_ref().ok(), &[]);
    (is_saved, verdict.and(concluded.inspect_err(announce)))
}

/// Waits until no program on this machine uses the shim.
fn await_programs(instance: &Instance, grace: Duration) {
    let since = Instant::now();
    let in_use = |node: &LocalNode| {
        std::fs::read_dir(node.folder.join(SESSION_DIR)).is_ok_and(|mut all| all.next().is_some())
    };
    while since.elapsed() < grace && instance.local_nodes().iter().any(in_use) {
        sleep(POLL_INTERVAL);
    }
}
