//! Drains: files are copied out in the background as the job finishes them.
//!
//! One daemon keeps each drain. In rounds, it compares the tree with its ledger of what the
//! destination holds, and has all daemons copy the difference. So the job's own calls do no work
//! for a drain, and no event can be lost. The drain survives a restart; its ledger does not, and is
//! rebuilt from the files that are found to be there already.

mod ledger;
mod order;
mod scan;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use mayfly_protocol::{Errno, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use self::ledger::{Ledger, Round};
pub(crate) use self::order::StartDrain;
use super::outside::Place;
use super::report::printable;
use super::{DrainStatus, Location, Options, Outcome, Progress, inside, saved, stage_out};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;

const KEEPER: Rank = Rank(0);
const SAVED_AS: &str = "drains";
const PAUSE_MIN: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(30);
/// A pause is this many times as long as the scan before it, so a large tree costs the job little.
const PAUSE_PER_SCAN: u32 = 20;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How many rounds a waiter spends on a tree that keeps moving.
const WAITING_ROUNDS_MAX: usize = 8;

pub(super) struct Drain {
    order: StartDrain,
    ledger: Mutex<Ledger>,
    status: RefCell<DrainStatus>,
    stopped: Cell<bool>,
}

/// From now on, copies each finished file below `path`, which need not exist yet.
pub(crate) async fn start_drain(
    node: &Node,
    path: &[u8],
    destination: &Location,
    options: &Options,
) -> anyhow::Result<()> {
    let started = async {
        let place = Place::of(destination, options, &node.settings.secret).await?;
        let order = StartDrain {
            path: path.into(),
            place,
            label: destination.to_string(),
            deletes: options.drain_deletes,
        };
        anyhow::Ok(node.call(KEEPER, order).await?)
    };
    started.await.with_context(|| format!("cannot drain {} to {destination}", printable(path)))
}

/// Returns once every file that was finished before the call is safe, or has failed.
pub(crate) async fn wait_for_drains(node: &Node) -> Outcome {
    node.call(KEEPER, WaitForDrains).await.unwrap_or_else(Outcome::refused)
}

/// Stops a drain, and copies all that is left, finished or not. It can be called again.
pub(crate) async fn finish_drain(
    node: &Node,
    path: &[u8],
    destination: &Location,
    options: &Options,
    progress: impl Fn(&Progress),
) -> Outcome {
    // Without the keeper, only the renames and deletions since its last round are not followed.
    if let Err(error) =
        node.call(KEEPER, StopDrain { path: path.into(), label: destination.to_string() }).await
    {
        tracing::warn!("cannot stop the drain to {destination}: {error}");
    }
    match inside::resolve(node, path).await {
        Err(error) if error.errno == Errno::ENOENT => Outcome::default(),
        _ => stage_out(node, path, destination, options, progress).await,
    }
}

/// Takes up the drains that this daemon kept before it was restarted.
pub(crate) fn resume(node: &Node) -> Result<()> {
    saved::load::<StartDrain>(node, SAVED_AS)?
        .into_iter()
        .for_each(|order| Drain::start(node, order));
    Ok(())
}

fn save(node: &Node) -> Result<()> {
    let orders: Vec<_> =
        node.staging.drains.borrow().iter().map(|drain| drain.order.clone()).collect();
    saved::store(node, SAVED_AS, &orders)
}

fn find(node: &Node, path: &[u8], label: &str) -> Option<Rc<Drain>> {
    let drains = node.staging.drains.borrow();
    drains.iter().find(|drain| drain.order.path == path && drain.order.label == label).cloned()
}

impl Drain {
    fn start(node: &Node, order: StartDrain) {
        let status = DrainStatus {
            path: printable(&order.path),
            destination: order.label.clone(),
            ..DrainStatus::default()
        };
        let drain = Rc::new(Drain {
            order,
            ledger: Mutex::default(),
            status: status.into(),
            stopped: false.into(),
        });
        node.staging.drains.borrow_mut().push(drain.clone());
        let node = node.clone();
        spawn_local(async move {
            let mut pause = PAUSE_MIN;
            loop {
                sleep(pause).await;
                let mut ledger = drain.ledger.lock().await;
                if drain.stopped.get() {
                    return;
                }
                let (round, scan_time) = drain.round(&node, &mut ledger).await;
                let least =
                    if round.outcome.is_complete() { PAUSE_MIN } else { PAUSE_AFTER_FAILURE };
                pause = (scan_time * PAUSE_PER_SCAN).clamp(least, PAUSE_MAX);
            }
        });
    }

    pub(super) fn status(&self) -> DrainStatus {
        self.status.borrow().clone()
    }

    async fn round(&self, node: &Node, ledger: &mut Ledger) -> (Round, Duration) {
        let started = Instant::now();
        let scan = scan::scan(node, &self.order.path).await;
        let scan_time = started.elapsed();
        self.status.borrow_mut().pending = ledger.pending(&scan.tree);
        let round = ledger.catch_up(node, &self.order, &scan, self.stopped.get()).await;
        let mut status = self.status.borrow_mut();
        status.pending = ledger.pending(&scan.tree);
        status.drained += round.outcome.copied;
        let first = round
            .outcome
            .failed
            .first()
            .map(|failure| format!("{}: {}", failure.path, failure.reason));
        status.error = round.outcome.error.clone().or(first);
        (round, scan_time)
    }

    /// Runs rounds until one has seen the tree hold still.
    async fn settle(&self, node: &Node) -> Outcome {
        let mut ledger = self.ledger.lock().await;
        let mut outcome = Outcome::default();
        for _ in 0..WAITING_ROUNDS_MAX {
            let (round, _) = self.round(node, &mut ledger).await;
            outcome.merge(round.outcome);
            if !round.disturbed || !outcome.is_complete() {
                return outcome;
            }
        }
        let path = printable(&self.order.path);
        outcome
            .merge(Outcome::refused(format!("{path} keeps changing under the drain; wait again")));
        outcome
    }
}

impl Call for StartDrain {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        if find(node, &self.path, &self.label).is_none() {
            Drain::start(node, self);
        }
        save(node)
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct WaitForDrains;

impl Call for WaitForDrains {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let drains = node.staging.drains.borrow().clone();
        if drains.is_empty() {
            return Err(Error::io("nothing is being drained: start with --drain PATH DEST"));
        }
        let settled = drains.iter().map(|drain| drain.settle(node));
        Ok(futures::future::join_all(settled).await.into_iter().collect())
    }
}

/// Follows the last renames and deletions, and ends a drain.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct StopDrain {
    path: Vec<u8>,
    label: String,
}

impl Call for StopDrain {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let Some(drain) = find(node, &self.path, &self.label) else { return Ok(()) };
        drain.stopped.set(true);
        // The stage-out that follows reports whatever fails here.
        if drain.settle(node).await.is_complete() {
            node.staging.drains.borrow_mut().retain(|other| !Rc::ptr_eq(other, &drain));
        }
        save(node)
    }
}
