//! Drains: a write-back that goes on in the background while the job runs.
//!
//! One daemon keeps each drain. It sleeps until a change log signals, and then makes an attempt.
//! The drain and its ledger survive a restart of that daemon.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use mayfly_protocol::Rank;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::job::REPORT_INTERVAL;
use super::outside::Place;
use super::report::printable;
use super::writeback::{Gauges, Mode, Route, Setback, WriteBack};
use super::{DrainStatus, Location, Options, Outcome, Progress, Totals, saved};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;

const KEEPER: Rank = Rank(0);
const SAVED_AS: &str = "drains";
/// Between a change and the attempt that takes it, so that its fellows come along.
const GATHERING_TIME: Duration = Duration::from_millis(300);
/// Nothing signals that a file has been closed.
const OPEN_FILE_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE_MIN: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE_MAX: Duration = Duration::from_secs(15);
const UNFINISHED_SHOWN_MAX: usize = 16;

pub(super) struct Drain {
    route: Route,
    write_back: Mutex<WriteBack>,
    gauges: Rc<Gauges>,
    /// What the latest attempt has left wrong.
    trouble: RefCell<Outcome>,
    stopped: Cell<bool>,
}

#[derive(Archive, Serialize, Deserialize)]
struct SavedDrain {
    route: Route,
    drained: Totals,
    stopped: bool,
}

async fn route(
    node: &Node,
    path: &[u8],
    to: &Location,
    options: &Options,
) -> anyhow::Result<Route> {
    let place = Place::of(to, options, &node.settings.secret).await?;
    let deletes = options.drain_deletes;
    Ok(Route { path: path.into(), place, label: to.to_string(), deletes, is_drain: true })
}

/// From now on, copies each finished file below `path`, which need not exist yet.
pub(crate) async fn start_drain(
    node: &Node,
    path: &[u8],
    destination: &Location,
    options: &Options,
) -> anyhow::Result<()> {
    let started = async {
        let route = route(node, path, destination, options).await?;
        anyhow::Ok(node.call(KEEPER, StartDrain(route)).await?)
    };
    started.await.with_context(|| format!("cannot drain {} to {destination}", printable(path)))
}

/// Returns once every file that was finished before the call is safe, or has failed.
pub(crate) async fn wait_for_drains(node: &Node) -> Outcome {
    node.call(KEEPER, WaitForDrains).await.unwrap_or_else(Outcome::refused)
}

/// Stops a drain, and copies all that is left. It can be called again, and needs no running drain.
pub(crate) async fn finish_drain(
    node: &Node,
    path: &[u8],
    destination: &Location,
    options: &Options,
    progress: impl Fn(&Progress),
) -> Outcome {
    let route = match route(node, path, destination, options).await {
        Ok(route) => route,
        Err(error) => {
            return Outcome::refused(error.context(format!("cannot write to {destination}")));
        }
    };
    let patience_ms = options.patience.map(|patience| patience.as_millis() as u64);
    let finish_on = async |rank: Rank| {
        let follow = async {
            loop {
                sleep(REPORT_INTERVAL).await;
                if let Ok(Some(latest)) = node.call(rank, PollDrain(route.clone())).await {
                    progress(&latest);
                }
            }
        };
        tokio::select! {
            outcome = node.call(rank, FinishDrain { route: route.clone(), patience_ms }) => outcome,
            never = follow => never,
        }
    };
    let mut outcome = match finish_on(KEEPER).await {
        Ok(outcome) => outcome,
        // Without the keeper's ledger, only the renames and deletions since its last attempt are
        // not followed.
        Err(error) => {
            tracing::warn!("cannot stop the drain to {destination}: {error}");
            finish_on(node.rank()).await.unwrap_or_else(Outcome::refused)
        }
    };
    outcome.failed.sort();
    outcome
}

/// Takes up the drains that this daemon kept before it was restarted.
pub(crate) fn resume(node: &Node) -> Result<()> {
    for SavedDrain { route, drained, stopped } in saved::load(node, SAVED_AS)? {
        Drain::start(node, route, stopped).gauges.published.set(drained);
    }
    Ok(())
}

fn save(node: &Node) -> Result<()> {
    let describe = |drain: &Rc<Drain>| SavedDrain {
        route: drain.route.clone(),
        drained: drain.gauges.published.get(),
        stopped: drain.stopped.get(),
    };
    saved::store(node, SAVED_AS, &Vec::from_iter(node.staging.drains.borrow().iter().map(describe)))
}

fn find(node: &Node, route: &Route) -> Option<Rc<Drain>> {
    let drains = node.staging.drains.borrow();
    drains.iter().find(|it| it.route.path == route.path && it.route.label == route.label).cloned()
}

impl Drain {
    fn start(node: &Node, route: Route, stopped: bool) -> Rc<Drain> {
        let gauges = Rc::<Gauges>::default();
        let write_back = Mutex::new(WriteBack::new(node, route.clone(), gauges.clone()));
        let drain = Rc::new(Drain {
            route,
            write_back,
            gauges,
            trouble: RefCell::default(),
            stopped: stopped.into(),
        });
        node.staging.drains.borrow_mut().push(drain.clone());
        spawn_local(drain.clone().run(node.clone()));
        drain
    }

    async fn run(self: Rc<Drain>, node: Node) {
        node.recovered().await;
        let (mut signal, mut pause) = (node.change_signal(), PAUSE_AFTER_FAILURE_MIN);
        let mut reconsidered = Instant::now();
        loop {
            let mut write_back = self.write_back.lock().await;
            if self.stopped.get() {
                return;
            }
            signal.mark_unchanged();
            if reconsidered.elapsed() >= PAUSE_AFTER_FAILURE_MAX
                && !self.trouble.borrow().is_complete()
            {
                // If the ledger cannot be read, the attempt says so.
                _ = write_back.reconsider_refusals().await;
                reconsidered = Instant::now();
            }
            let attempt = Box::pin(write_back.attempt(Mode::Background)).await;
            let mut outcome = write_back.report(Mode::Background).await;
            drop(write_back);
            let (mut has_failed, mut look_again) = (false, Some(OPEN_FILE_INTERVAL));
            match attempt {
                Ok(true) | Err(Setback::Held) => {}
                Ok(false) => {
                    look_again = (!outcome.is_complete()).then_some(PAUSE_AFTER_FAILURE_MAX)
                }
                Err(Setback::Changed(_)) => look_again = Some(Duration::ZERO),
                Err(Setback::Failed { outcome: failure, .. }) => {
                    outcome.merge(*failure);
                    has_failed = true;
                }
            }
            self.conclude(&node, &outcome);
            if has_failed {
                sleep(pause).await;
                pause = PAUSE_AFTER_FAILURE_MAX.min(2 * pause);
                continue;
            }
            pause = PAUSE_AFTER_FAILURE_MIN;
            match look_again {
                Some(Duration::ZERO) => sleep(GATHERING_TIME / 10).await,
                Some(time) if timeout(time, signal.changed()).await.is_err() => {}
                Some(_) => sleep(GATHERING_TIME).await,
                None => {
                    _ = signal.changed().await;
                    sleep(GATHERING_TIME).await;
                }
            }
        }
    }

    fn conclude(&self, node: &Node, outcome: &Outcome) {
        self.trouble.replace(outcome.clone());
        if outcome.copied.files > 0
            && let Err(error) = save(node)
        {
            tracing::warn!("cannot note how much has been drained: {error}");
        }
    }

    async fn settle(&self, node: &Node, mode: Mode, patience: Option<Duration>) -> Outcome {
        let outcome = Box::pin(self.write_back.lock().await.settle(mode, patience)).await;
        self.conclude(node, &outcome);
        // This has taken the signals for what it has left to the background.
        node.signal_changes();
        outcome
    }

    pub(super) fn status(&self) -> DrainStatus {
        let trouble = self.trouble.borrow();
        let first = trouble.failed.first().map(|it| format!("{}: {}", it.path, it.reason));
        let outage = self.gauges.top.borrow().as_ref().and_then(|top| top.trouble());
        DrainStatus {
            path: printable(&self.route.path),
            destination: self.route.label.clone(),
            drained: self.gauges.published.get(),
            pending: self.gauges.pending.get(),
            error: outage.or(trouble.error.clone()).or(first),
            unfinished: trouble.unfinished.iter().take(UNFINISHED_SHOWN_MAX).cloned().collect(),
        }
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct StartDrain(Route);

impl Call for StartDrain {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        if find(node, &self.0).is_none() {
            Drain::start(node, self.0, false);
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
        let settled = drains.iter().map(|drain| drain.settle(node, Mode::Awaited, None));
        Ok(futures::future::join_all(settled).await.into_iter().collect())
    }
}

/// Ends a drain's work in the background, and makes its last copy.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct FinishDrain {
    route: Route,
    patience_ms: Option<u64>,
}

impl Call for FinishDrain {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let drain =
            find(node, &self.route).unwrap_or_else(|| Drain::start(node, self.route.clone(), true));
        drain.stopped.set(true);
        // With scratch full the results must still get out.
        _ = save(node);
        // It may have newer keys.
        drain.write_back.lock().await.route = self.route;
        Ok(drain.settle(node, Mode::Last, self.patience_ms.map(Duration::from_millis)).await)
    }
}

/// Asks how far a drain's current copy has come.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct PollDrain(Route);

impl Call for PollDrain {
    type Reply = Option<Progress>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<Progress>> {
        Ok(find(node, &self.0).map(|drain| drain.gauges.progress.get()))
    }
}
