//! The start of an instance, once its daemons run: the nodes meet, and stage in.
//!
//! Where one launcher starts every node, it calls [`open`]. Where each node has its own, they all
//! [`join`], and rank 0 opens the instance for all. Nothing is staged out of one that is not open.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use mayfly_daemon::control::{Barrier, NodeStatus, Note, Passage, Request};

use super::launcher::Launch;
use super::membership::Membership;
use super::protocol::ShutdownRequest;
use crate::host::random;
use crate::host::signals::{Interrupted, Received, Signals};
use crate::instance::{Instance, Role, Spec, handle, staging};
use crate::monitor::logs;
use crate::ui::options::LaunchOptions;
use crate::ui::progress::CancelCheck;
use crate::ui::{output, units};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting node asks whether rank 0 is alive.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(super) const ENDED_EARLY: &str = "the job ended during stage-in";

const FIRST_LOST: &str = "node 0 was lost during stage-in";

struct CancelWatcher<'a>(CancelCheck<'a>);

impl mayfly_daemon::control::Watcher for CancelWatcher<'_> {
    fn check(&mut self) -> Result<()> {
        (self.0)()
    }
}

/// For `run` and `up`: refuses mistakes, starts the daemons and stages in. A failure leaves
/// nothing.
pub(crate) fn for_user(name: &str, options: &LaunchOptions, signals: &Signals) -> Result<Launch> {
    let spec = Spec::for_user(name, options)?;
    spec.check_transfers()?;

    let launch = Launch::start(&spec, Membership::fresh()?, signals)?;
    launch.fuse_notice().inspect(|notice| output::say(notice));
    match open(&launch.instance, &mut || signals.check(Received::asks_to_end)) {
        Ok(()) => Ok(launch),
        Err(error) => launch.end(ShutdownRequest::Discard).and(Err(error)),
    }
}

/// Stages in, and tells every node how that went.
fn open(instance: &Instance, check: CancelCheck) -> Result<()> {
    let spec = instance.spec();
    if matches!(spec.role, Role::Step { .. } | Role::Login { .. }) {
        let nodes: Vec<NodeStatus> = instance.ask(&Request::Status)?;
        let silent = handle::down_ranks(&nodes);
        ensure!(
            silent.is_empty(),
            "the daemons of nodes {silent:?} cannot be reached over TCP; try --interface"
        );
    }
    staging::copy_in(instance, &spec.transfers, check).inspect_err(|error| {
        let _ = logs::keep(instance, !error.is::<Interrupted>());
    })?;
    let id = format!("{:012x}", u64::from_le_bytes(random::bytes()?) >> 16);
    // A node that misses this would not keep its data after a failure.
    let missed = instance.announce(Note::Ready, id)?;
    ensure!(missed.is_empty(), "nodes {missed:?} were lost during stage-in");
    Ok(())
}

/// Waits until every node has started, bringing along any `start_error` of this one.
///
/// `name_of` gives the name of a rank's machine. Returns whether this node has to stage in, which
/// rank 0 does unless it replaces a lost one.
pub(crate) fn join(
    instance: &Instance,
    start_error: Option<String>,
    name_of: impl Fn(u16) -> String,
    check: CancelCheck,
) -> Result<bool> {
    let timeout = instance.spec().barrier_deadline;
    let gather = Request::Gather { barrier: Barrier::Started, timeout, trouble: start_error };
    let passage: Passage = instance.follow(&gather, &mut CancelWatcher(check))?;
    if let Some(start_error) = passage.trouble {
        bail!(start_error);
    }
    let absent: Vec<_> = passage.absent.into_iter().map(name_of).collect();
    ensure!(
        absent.is_empty(),
        "no daemon answered on {} within {}; see the log there, and check that the nodes can \
         reach each other's ports",
        absent.join(", "),
        units::duration(timeout)
    );
    let is_first = instance.local_nodes().iter().any(|node| node.rank == 0);
    ensure!(!is_first || !passage.is_replacement || instance.is_open(), FIRST_LOST);
    Ok(is_first && !passage.is_replacement)
}

/// After [`join`], on rank 0: checks the transfers and stages in, until some node begins to leave.
pub(crate) fn open_for_all(instance: &Instance, check: CancelCheck) -> Result<()> {
    let opened = instance.spec().check_transfers().and_then(|()| {
        open(instance, &mut || {
            ensure!(instance.note(Note::Ending).is_none(), ENDED_EARLY);
            check()
        })
    });
    opened.map_err(|error| {
        let error =
            if instance.note(Note::Ending).is_some() { anyhow!(ENDED_EARLY) } else { error };
        if let Some(job) = &instance.spec().job {
            job.attempt.write_failed_start(&error);
        }
        let _ = instance.announce(Note::Failed, format!("{error:#}"));
        error
    })
}

/// The keeper's part in the start of a job of the hooks: [`join`], and on rank 0 [`open_for_all`].
///
/// No prolog waits for this. Slurm fails a job whose node registers during a long prolog, but not
/// one whose script waits in the task prolog.
pub(super) fn open_job(
    instance: &Instance,
    hosts: &[String],
    start_error: Option<String>,
    deadline: Duration,
) {
    let ([node], Some(job)) = (instance.local_nodes(), &instance.spec().job) else { return };
    let joined =
        join(instance, start_error, |rank| hosts[usize::from(rank)].clone(), &mut || Ok(()));
    if let Err(error) = &joined {
        if node.rank == 0 {
            job.attempt.write_failed_start(error);
        }
        let _ = Note::Failed.write(&node.dir, &format!("{error:#}"));
    } else if matches!(joined, Ok(true)) {
        let since = Instant::now();
        let _ = open_for_all(instance, &mut || {
            let limit = units::duration(deadline);
            ensure!(since.elapsed() < deadline, "over this site's limit of {limit}; try --dataset");
            Ok(())
        });
    }
}

/// On any rank: waits for the end of [`open_for_all`].
pub(crate) fn await_opening(instance: &Instance, check: CancelCheck) -> Result<()> {
    let (spec, mut asked) = (instance.spec(), Instant::now());
    while instance.note(Note::Ready).is_none() {
        if let Some(reason) = instance.note(Note::Failed) {
            bail!(reason);
        }
        check()?;
        // Under the hooks, node 0 may be still to come.
        let has_joined = spec.job.is_none() || spec.age() > spec.barrier_deadline;
        if has_joined && asked.elapsed() > LEADER_CHECK_INTERVAL {
            let is_alive: bool = instance.ask(&Request::IsAlive { rank: 0 })?;
            ensure!(is_alive, FIRST_LOST);
            asked = Instant::now();
        }
        sleep(POLL_INTERVAL);
    }
    Ok(())
}
