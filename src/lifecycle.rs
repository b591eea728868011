//! How an instance begins and ends, whoever has launched it.
//!
//! Where one launcher starts every node, it calls [`open`]. Where each node has its own, they all
//! [`join`]. The end is the launcher's business if it is there to see it; otherwise each keeper
//! must [`leave`]. Nothing is staged out before stage-in is complete.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mayfly_daemon::control::{Barrier, NodeState, NodeStatus, Note, Passage, Request};
use mayfly_protocol::layout::SESSION_FOLDER;

use crate::delivery::{self, Delivery};
use crate::footprint::LocalNode;
use crate::instance::Instance;
use crate::plan::Layout;
use crate::progress::Check;
use crate::signals::Interrupted;
use crate::{job_result, job_watch, monitor, program, units};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting node asks whether the leader is alive.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How many leaders may be lost before the others give up.
const ROUNDS_MAX: u16 = 4;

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
    instance.announce(Note::Ready, String::new())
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
            ensure!(instance.note(Note::Ending).is_none(), "the job ended during stage-in");
            check()
        })
    });
    if let Err(error) = &opened {
        let _ = instance.announce(Note::Failed, format!("{error:#}"));
    }
    opened
}

/// After [`join`], on any rank: waits for the end of [`open_for_all`].
pub(crate) fn await_opening(instance: &Instance, check: Check) -> Result<()> {
    let mut asked = Instant::now();
    while instance.note(Note::Ready).is_none() {
        if let Some(reason) = instance.note(Note::Failed) {
            bail!(reason);
        }
        check()?;
        if asked.elapsed() > LEADER_CHECK_INTERVAL {
            let is_alive: bool = instance.ask(&Request::IsAlive { rank: 0 })?;
            ensure!(is_alive, "node 0 was lost during stage-in");
            asked = Instant::now();
        }
        sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// The final stage-out. For a job of the prolog's it also writes the result file.
pub(crate) fn deliver(instance: &Instance, check: Check) -> Result<Vec<Delivery>> {
    let plan = instance.plan();
    if instance.note(Note::Ready).is_none() && !matches!(plan.layout, Layout::Login { .. }) {
        return Ok(Vec::new());
    }
    let deliveries = delivery::take_out(instance, &plan.transfers, true, check)?;
    if let Some(job) = &plan.job {
        job_result::write_end(job, &deliveries, monitor::summary::of(instance));
    }
    Ok(deliveries)
}

/// Stages out what there is so far, while the job may still run.
pub(crate) fn save_meanwhile(instance: &Instance) {
    if instance.note(Note::Ready).is_none() && !instance.local_nodes().is_empty() {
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

/// A keeper's way out: wait for the other nodes, then stage out or wait for the one that does.
///
/// This machine's programs get `grace` to end first.
pub(crate) fn leave(instance: &Instance, grace: Duration) -> Result<()> {
    await_programs(instance, grace);
    let plan = instance.plan();
    let stage_out_deadline = plan.job.as_ref().map_or(Duration::MAX, |job| job.stage_out_deadline);
    let rank = match (&plan.layout, instance.local_nodes()) {
        (Layout::Local, _) => return conclude(instance, deliver(instance, &mut || Ok(()))),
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
    let deliveries = deliver(instance, &mut || {
        ensure!(since.elapsed() < deadline, "not finished after {}", units::duration(deadline));
        Ok(())
    });
    let concluded = conclude(instance, deliveries);
    // A node that has not come may be running the job still, unless that is known to be over.
    let spared = if instance.note(Note::Over).is_some() { Vec::new() } else { absent };
    let _ = instance.ask::<()>(&Request::Stop { spared });
    concluded
}

/// Ends a keeper's stage-out. Its summary goes to the log.
fn conclude(instance: &Instance, deliveries: Result<Vec<Delivery>>) -> Result<()> {
    let saved = deliveries.and_then(|deliveries| delivery::verdict(&deliveries));
    let concluded = monitor::conclude(instance, saved.is_err(), &[]);
    saved.and(concluded)
}

/// Waits until no program on this machine uses the shim.
fn await_programs(instance: &Instance, grace: Duration) {
    let since = Instant::now();
    let in_use = |node: &LocalNode| {
        std::fs::read_dir(node.folder.join(SESSION_FOLDER))
            .is_ok_and(|mut all| all.next().is_some())
    };
    while since.elapsed() < grace && instance.local_nodes().iter().any(in_use) {
        sleep(POLL_INTERVAL);
    }
}
