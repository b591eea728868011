//! Drains: a write-back that goes on in the background while the job runs.
//!
//! One daemon leads each drain. It sleeps until a change log signals, and then makes an attempt.
//! The drain and its ledger survive a restart of that daemon. Every node knows of every drain,
//! and takes them over together with the first partition.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::Context;
use mayfly_base::{Error, Result};
use mayfly_rpc::{Call, Router, Rpc, Target};
use mayfly_server::ChangeSignal;
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::{Mutex, SetOnce};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::attempt::{AttemptError, BufferTop, Mode, Route, Stats};
use super::leader::{WriteBack, WriteBacks};
use super::mirror::LEADER;
use super::pressure::Pressure;
use crate::job::{REPORT_INTERVAL, beside};
use crate::location::{Location, Options};
use crate::report::{DrainStatus, Outcome, Progress, Totals, shown};
use crate::saved;

/// Between a change and the attempt that takes it, so that related changes come along.
const GATHERING_TIME: Duration = Duration::from_millis(300);
/// Nothing signals that a file has been closed.
const OPEN_FILE_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE_MIN: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE_MAX: Duration = Duration::from_secs(15);
const UNFINISHED_SHOWN_MAX: usize = 16;
/// Buffers keep one part in this many of the pool free, so that a writer seldom has to wait for an
/// attempt to end. One that has found the pool full gets half as much at a time.
const FREE_SHARE: u64 = 4;

struct Drain {
    route: Route,
    write_back: Mutex<WriteBack>,
    stats: Rc<Stats>,
    /// What the latest attempt has left wrong.
    latest: RefCell<Outcome>,
    stopped: Cell<bool>,
    pressure: Pressure,
    /// Set when another node has taken it over.
    deposed: SetOnce<()>,
}

#[derive(Clone, Archive, Serialize, Deserialize)]
pub(crate) struct KnownDrain {
    route: Route,
    drained: Totals,
    stopped: bool,
}

/// From the leader to every node.
impl Call for KnownDrain {
    type Reply = ();
}

#[derive(Archive, Serialize, Deserialize)]
struct StartDrain(Route);

impl Call for StartDrain {
    type Reply = ();
}

#[derive(Archive, Serialize, Deserialize)]
struct WaitForDrains;

impl Call for WaitForDrains {
    type Reply = Outcome;
}

/// Ends a drain's work in the background, and makes its last copy.
#[derive(Archive, Serialize, Deserialize)]
struct FinishDrain {
    route: Route,
    timeout_ms: Option<u64>,
    /// The leader is down, so the node that is asked does it.
    is_stand_in: bool,
}

impl Call for FinishDrain {
    type Reply = Outcome;
}

/// Asks how far a drain's current copy has come.
#[derive(Archive, Serialize, Deserialize)]
struct PollDrain(Route);

impl Call for PollDrain {
    type Reply = Option<Progress>;
}

/// From a node whose writer has found the pool full. The reply says whether to try again.
#[derive(Archive, Serialize, Deserialize)]
struct MakeSpace;

impl Call for MakeSpace {
    type Reply = bool;
}

pub(crate) struct Drains {
    write_backs: WriteBacks,
    changes: ChangeSignal,
    router: Weak<Router>,
    known: RefCell<Vec<KnownDrain>>,
    /// Those that this daemon leads.
    led: RefCell<Vec<Rc<Drain>>>,
}

/// What any daemon can be asked.
impl Drains {
    pub(crate) fn serve(
        router: &Rc<Router>,
        write_backs: &WriteBacks,
        changes: ChangeSignal,
    ) -> Result<Rc<Drains>> {
        let (known, router_ref) =
            (saved::load(&write_backs.metadata, saved::List::Drains)?, Rc::downgrade(router));
        let this = Rc::new(Drains {
            write_backs: write_backs.clone(),
            changes,
            router: router_ref,
            known: RefCell::default(),
            led: RefCell::default(),
        });
        router.add(&this, async |this, call, _| this.as_leader(this.serve_start(call)).await);
        router.add(&this, async |this, call, _| this.as_leader(this.serve_wait(call)).await);
        router.add(&this, async |this, call: FinishDrain, _| match call.is_stand_in {
            true => this.serve_finish(call).await,
            false => this.as_leader(this.serve_finish(call)).await,
        });
        router.add(&this, async |this, call, _| this.serve_poll(call).await);
        router.add(&this, async |this, MakeSpace, _| Ok(this.serve_make_space().await));
        router.add(&this, async |this, drain, _| this.catch_up(vec![drain]));
        this.rpc().roster().observe(&this, |this, old, new| {
            if old.copies_of(LEADER).primary != new.copies_of(LEADER).primary {
                this.led.take().iter().for_each(|drain| _ = drain.deposed.set(()));
                this.lead_all();
            }
        });
        known.into_iter().for_each(|drain| this.note(drain));
        this.lead_all();
        Ok(this)
    }

    pub(crate) fn known(&self) -> Vec<KnownDrain> {
        self.known.borrow().clone()
    }

    /// Takes in drains that another node knows of.
    pub(crate) fn catch_up(self: &Rc<Self>, drains: Vec<KnownDrain>) -> Result<()> {
        drains.into_iter().for_each(|drain| self.note(drain));
        self.lead_all();
        self.save()
    }

    fn note(&self, drain: KnownDrain) {
        self.write_backs.mount.vfs.names.local_paths.add(drain.route.path.clone());
        let mut known = self.known.borrow_mut();
        match known.iter_mut().find(|it| it.route.is_same(&drain.route)) {
            Some(known) => known.stopped |= drain.stopped,
            None => known.push(drain),
        }
    }

    fn rpc(&self) -> &Rpc {
        &self.write_backs.mount.rpc
    }

    pub(crate) async fn start(
        &self,
        path: &[u8],
        destination: &Location,
        options: &Options,
        buffer: Option<BufferTop>,
    ) -> anyhow::Result<()> {
        let route = self.write_backs.route(path, destination, options, true, buffer).await?;
        Ok(self.rpc().call(LEADER, StartDrain(route)).await?)
    }

    pub(crate) async fn make_space(&self) -> bool {
        self.rpc().call(LEADER, MakeSpace).await.unwrap_or(false)
    }

    pub(crate) async fn wait(&self) -> Outcome {
        self.rpc().call(LEADER, WaitForDrains).await.unwrap_or_else(Outcome::refused)
    }

    pub(crate) async fn finish(
        &self,
        path: &[u8],
        destination: &Location,
        options: &Options,
        buffer: Option<BufferTop>,
        progress: impl Fn(&Progress),
    ) -> anyhow::Result<Outcome> {
        let route = (self.write_backs.route(path, destination, options, true, buffer).await)
            .with_context(|| format!("cannot write to {destination}"))?;
        let (rpc, timeout_ms) = (self.rpc(), options.timeout.map(|it| it.as_millis() as u64));
        let finish_on = async |target: Target| {
            let follow = async {
                loop {
                    sleep(REPORT_INTERVAL).await;
                    if let Ok(Some(latest)) = rpc.call(target, PollDrain(route.clone())).await {
                        progress(&latest);
                    }
                }
            };
            let call = FinishDrain {
                route: route.clone(),
                timeout_ms,
                is_stand_in: target != LEADER.into(),
            };
            beside(rpc.call(target, call), follow).await
        };
        match finish_on(LEADER.into()).await {
            Ok(outcome) => Ok(outcome),
            // With one copy, renames and deletions since the leader's last attempt are not followed.
            Err(error) => {
                tracing::warn!("cannot stop the drain to {destination}: {error}");
                Ok(finish_on(rpc.rank().into()).await?)
            }
        }
    }

    pub(crate) fn status(&self) -> Vec<DrainStatus> {
        self.led.borrow().iter().map(|drain| drain.status()).collect()
    }
}

/// The leader's side.
impl Drains {
    fn is_leader(&self) -> bool {
        self.rpc().is_local(LEADER) && self.rpc().roster().has_own_rank() != Some(false)
    }

    /// Does `work` for as long as this node is the leader.
    async fn as_leader<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
        biased;
        () = self.rpc().roster().wait_until(|_| !self.is_leader()) => Err(Error::moved()),
        result = Box::pin(work) => result,
        }
    }

    /// Nothing reaches a destination in a rescue that has not been asked for again.
    fn lead_all(self: &Rc<Self>) {
        let drains = self
            .known()
            .into_iter()
            .filter(|_| self.is_leader() && !self.write_backs.settings.is_rescue);
        for KnownDrain { route, drained, stopped } in
            drains.filter(|it| self.find(&it.route).is_none())
        {
            self.lead(route, stopped).stats.published.set(drained);
        }
    }

    async fn serve_start(self: &Rc<Self>, StartDrain(route): StartDrain) -> Result<()> {
        let drain = KnownDrain { route, drained: Totals::default(), stopped: false };
        self.catch_up(vec![drain.clone()])?;
        if let Err(error) = self.rpc().tell_members(drain).await {
            tracing::warn!(
                "a node has not heard of the drain, and spreads the files that it writes: {error}"
            );
        }
        Ok(())
    }

    async fn serve_wait(&self, _: WaitForDrains) -> Result<Outcome> {
        let drains = self.led.borrow().clone();
        if drains.is_empty() {
            return Err(Error::io(
                "nothing is being drained: start with --drain PATH DEST or --buffer SOURCE",
            ));
        }
        let settled = drains.iter().map(|drain| self.settle(drain, Mode::Awaited, None));
        Ok(futures::future::join_all(settled).await.into_iter().collect())
    }

    async fn serve_finish(self: &Rc<Self>, call: FinishDrain) -> Result<Outcome> {
        let drain = self.find(&call.route).unwrap_or_else(|| self.lead(call.route.clone(), true));
        drain.stopped.set(true);
        let stopped =
            KnownDrain { route: call.route.clone(), drained: Totals::default(), stopped: true };
        // With scratch full the results must still get out.
        _ = self.catch_up(vec![stopped.clone()]);
        if self.rpc().roster().has_failover() {
            let rpc = self.write_backs.mount.rpc.clone();
            spawn_local(async move { _ = rpc.tell_members(stopped).await });
        }
        // It may have newer keys.
        drain.write_back.lock().await.route = call.route;
        Ok(self.settle(&drain, Mode::Last, call.timeout_ms.map(Duration::from_millis)).await)
    }

    async fn serve_poll(&self, PollDrain(route): PollDrain) -> Result<Option<Progress>> {
        Ok(self.find(&route).map(|drain| drain.stats.progress.get()))
    }

    async fn serve_make_space(&self) -> bool {
        let (drains, mount) = (self.led.borrow().clone(), &self.write_backs.mount);
        let bytes = mount.pool_bytes() / FREE_SHARE / 2;
        let buffers = drains.iter().filter(|it| it.route.buffer.is_some());
        let reliefs = buffers.map(|it| it.pressure.relieve(&it.write_back, &it.stats, bytes));
        futures::future::join_all(reliefs).await.contains(&true)
    }

    async fn keep_space_free(&self, write_back: &mut WriteBack) {
        let Ok(space) = self.write_backs.mount.vfs.files.space().await else { return };
        if let lack @ 1.. = (space.total_bytes / FREE_SHARE).saturating_sub(space.free_bytes) {
            write_back.evict(lack).await;
        }
    }

    fn find(&self, route: &Route) -> Option<Rc<Drain>> {
        self.led.borrow().iter().find(|it| it.route.is_same(route)).cloned()
    }

    fn save(&self) -> Result<()> {
        let mut known = self.known();
        for known in &mut known {
            known.drained =
                self.find(&known.route).map(|it| it.stats.published.get()).unwrap_or_default();
        }
        saved::store(&self.write_backs.metadata, saved::List::Drains, &known)
    }

    fn lead(self: &Rc<Self>, route: Route, stopped: bool) -> Rc<Drain> {
        let write_back = self.write_backs.open(route.clone());
        let drain = Rc::new(Drain {
            route,
            stats: write_back.stats.clone(),
            write_back: Mutex::new(write_back),
            latest: RefCell::default(),
            stopped: stopped.into(),
            pressure: Pressure::default(),
            deposed: SetOnce::new(),
        });
        self.led.borrow_mut().push(drain.clone());
        let (this, led) = (self.clone(), drain.clone());
        spawn_local(async move {
            beside(led.deposed.wait(), this.run(led.clone())).await;
            led.write_back.lock().await.close().await;
        });
        drain
    }

    async fn run(self: Rc<Self>, drain: Rc<Drain>) {
        if let Some(router) = self.router.upgrade() {
            // A restarted daemon has to recover first.
            router.opened().await;
        }
        let (mut signal, mut pause) = (self.changes.subscribe(), PAUSE_AFTER_FAILURE_MIN);
        let mut reconsidered = Instant::now();
        loop {
            let mut write_back = drain.write_back.lock().await;
            if drain.stopped.get() {
                return;
            }
            signal.mark_unchanged();
            if reconsidered.elapsed() >= PAUSE_AFTER_FAILURE_MAX
                && !drain.latest.borrow().is_complete()
            {
                // If the ledger cannot be read, the attempt says so.
                _ = write_back.ledger.reconsider_refusals().await;
                reconsidered = Instant::now();
            }
            let attempt = Box::pin(write_back.attempt(Mode::Background)).await;
            let mut outcome = write_back.ledger.report(Mode::Background).await;
            drain.pressure.note_attempt(&attempt, write_back.default_timeout);
            if drain.route.buffer.is_some()
                && (outcome.copied.files > 0 || matches!(attempt, Err(AttemptError::Failed { .. })))
            {
                self.keep_space_free(&mut write_back).await;
            }
            drop(write_back);
            let (mut has_failed, mut look_again) = (false, Some(OPEN_FILE_INTERVAL));
            match attempt {
                Ok(true) | Err(AttemptError::Held) => {}
                Ok(false) => {
                    look_again = (!outcome.is_complete()).then_some(PAUSE_AFTER_FAILURE_MAX)
                }
                Err(AttemptError::Changed(_)) => look_again = Some(Duration::ZERO),
                Err(AttemptError::Failed { outcome: failure, .. }) => {
                    outcome.merge(*failure);
                    has_failed = true;
                }
            }
            self.conclude(&drain, &outcome);
            if has_failed {
                sleep(pause).await;
                pause = PAUSE_AFTER_FAILURE_MAX.min(2 * pause);
                continue;
            }
            pause = PAUSE_AFTER_FAILURE_MIN;
            match look_again {
                Some(Duration::ZERO) => sleep(GATHERING_TIME / 10).await,
                Some(time) if tokio::time::timeout(time, signal.changed()).await.is_err() => {}
                Some(_) => sleep(GATHERING_TIME).await,
                None => {
                    _ = signal.changed().await;
                    sleep(GATHERING_TIME).await;
                }
            }
        }
    }

    fn conclude(&self, drain: &Drain, outcome: &Outcome) {
        drain.latest.replace(outcome.clone());
        if outcome.copied.files > 0
            && let Err(error) = self.save()
        {
            tracing::warn!("cannot note how much has been drained: {error}");
        }
    }

    async fn settle(&self, drain: &Drain, mode: Mode, timeout: Option<Duration>) -> Outcome {
        let outcome = Box::pin(drain.write_back.lock().await.settle(mode, timeout)).await;
        self.conclude(drain, &outcome);
        // This has taken the signals for what it has left to the background.
        self.changes.send_replace(());
        outcome
    }
}

impl Drain {
    fn status(&self) -> DrainStatus {
        let latest = self.latest.borrow();
        let first = latest.failed.first().map(|it| format!("{}: {}", it.path, it.reason));
        let outage = self.stats.top.borrow().as_ref().and_then(|top| top.outage_reason());
        DrainStatus {
            path: shown(&self.route.path),
            checkpoints: self.stats.checkpoints.borrow().latest(),
            destination: self.route.label.clone(),
            drained: self.stats.published.get(),
            pending: self.stats.pending.get(),
            error: outage.or(latest.error.clone()).or(first),
            unfinished: latest.unfinished.iter().take(UNFINISHED_SHOWN_MAX).cloned().collect(),
        }
    }
}
