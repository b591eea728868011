//! A job: one transfer, as each daemon that works on it knows it.
//!
//! Every call carries the job's plan, so a daemon joins on first contact, and again after a
//! restart. The daemon that was asked is the coordinator. It polls the others for progress, which
//! also tells them that the job is still wanted: without that they stop by themselves.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::outside::{Folder, Place, blocking, join};
use super::{Outcome, Progress, Totals};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::{Call, Numbered};

pub(super) const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// Polling slows down with the number of nodes, so that it never loads the coordinator.
const POLL_TIME_PER_NODE: Duration = Duration::from_millis(1);
/// A job is given up after this many deadlines without a poll.
const SILENT_DEADLINES: u32 = 2;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
    /// The background load of this dataset.
    Load(Ino),
}

/// What to copy: the folder `top` in the mount is the twin of `place`.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Plan {
    pub id: u64,
    pub coordinator: Rank,
    pub direction: Direction,
    pub top: Vec<u8>,
    pub place: Place,
    /// If the job is one file, its name outside, which need not be its name inside.
    pub file: Option<Vec<u8>>,
    /// Each file that goes out is hashed for a manifest.
    pub manifest: bool,
}

impl Plan {
    pub(crate) fn new(
        node: &Node,
        direction: Direction,
        top: &[u8],
        place: Place,
        file: Option<Vec<u8>>,
    ) -> Result<Plan> {
        let id = getrandom::u64().map_err(Error::io)?;
        Ok(Plan {
            id,
            coordinator: node.rank(),
            direction,
            top: top.into(),
            place,
            file,
            manifest: false,
        })
    }

    pub(super) fn outside_name<'a>(&'a self, name: &'a [u8]) -> &'a [u8] {
        self.file.as_deref().unwrap_or(name)
    }

    /// The outcome for a name that did not arrive.
    pub(super) fn failure(
        &self,
        folder: &[u8],
        name: &[u8],
        reason: impl std::fmt::Display,
    ) -> Outcome {
        Outcome::failure(&join(&self.top, &join(folder, name)), reason)
    }
}

/// One daemon's share of the progress.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
pub(crate) struct Tally {
    pub done: Totals,
    pub found: Totals,
    /// The least room that what was found takes up.
    pub needed_bytes: u64,
    pub waits_for_s3: bool,
}

pub(super) type Jobs = RefCell<FxHashMap<u64, Rc<Job>>>;

pub(crate) struct Job {
    pub node: Node,
    pub plan: Plan,
    /// From its first use until the end.
    top: Mutex<Option<Result<Folder>>>,
    tally: Cell<Tally>,
    polled: Cell<bool>,
    ended: Cell<bool>,
}

impl Job {
    /// Finds or starts this daemon's part of a job.
    pub(super) fn join(node: &Node, plan: Plan) -> Rc<Job> {
        let mut jobs = node.staging.jobs.borrow_mut();
        let job = jobs.entry(plan.id).or_insert_with(|| {
            let job = Rc::new(Job {
                node: node.clone(),
                plan,
                top: Mutex::default(),
                tally: Cell::default(),
                polled: Cell::default(),
                ended: Cell::default(),
            });
            spawn_local(job.clone().expire());
            job
        });
        job.clone()
    }

    /// An ended job is remembered until then too, so that late calls find it ended.
    async fn expire(self: Rc<Job>) {
        let patience = (self.node.settings.deadline + poll_interval(&self.node)) * SILENT_DEADLINES;
        self.polled.set(true);
        while self.polled.take() {
            sleep(patience).await;
        }
        self.node.staging.jobs.borrow_mut().remove(&self.plan.id);
        self.end().await;
    }

    async fn end(&self) {
        self.ended.set(true);
        if let Some(Ok(top)) = self.top.lock().await.take() {
            top.trouble().inspect(|why| tracing::warn!("a transfer ends without S3: {why}"));
            top.cancel();
        }
        let notes = self.notes();
        // Most jobs have none.
        _ = blocking(move || std::fs::remove_dir_all(notes)).await;
    }

    /// Fails once the job has been cancelled.
    pub(crate) fn check(&self) -> Result<()> {
        if self.ended.get() { Err(Error::io("the transfer was cancelled")) } else { Ok(()) }
    }

    /// The outcome for a name that did not arrive. Once the job is cancelled, that is the reason.
    pub(super) fn failure(
        &self,
        folder: &[u8],
        name: &[u8],
        reason: impl std::fmt::Display,
    ) -> Outcome {
        self.check().map_or_else(Outcome::refused, |()| self.plan.failure(folder, name, reason))
    }

    /// The job's top folder outside. It fails on a node that cannot reach it.
    pub(super) async fn top(&self) -> Result<Folder> {
        let mut top = self.top.lock().await;
        self.check()?;
        if let Some(opened) = &*top {
            return opened.clone();
        }
        top.insert(self.plan.place.open(&self.node.settings.secret).await.map_err(Error::io))
            .clone()
    }

    /// A folder in scratch for what would otherwise grow in memory.
    pub(super) fn notes(&self) -> PathBuf {
        self.node.settings.scratch.join(format!("transfer-{:016x}", self.plan.id))
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Tally)) {
        let mut tally = self.tally.get();
        change(&mut tally);
        self.tally.set(tally);
    }

    /// Hands work to a daemon. If that one is down or cannot reach the outside, the coordinator
    /// does it.
    pub(super) async fn delegate<C: Numbered + Clone>(
        &self,
        rank: Rank,
        call: C,
    ) -> Result<C::Reply> {
        self.check()?;
        if rank != self.plan.coordinator
            && let Ok(reply) = self.node.call(rank, call.clone()).await
        {
            return Ok(reply);
        }
        self.node.call(self.plan.coordinator, call).await
    }
}

fn poll_interval(node: &Node) -> Duration {
    REPORT_INTERVAL.max(POLL_TIME_PER_NODE * node.settings.nodes.into())
}

/// The coordinator's hold on a job. Dropping it ends the job everywhere.
pub(crate) struct Coordinator {
    pub job: Rc<Job>,
    pub surveyed: Cell<bool>,
    tallies: Vec<Cell<Tally>>,
}

impl Coordinator {
    pub(crate) fn new(node: &Node, plan: Plan, top: Folder) -> Coordinator {
        let job = Job::join(node, plan);
        *job.top.try_lock().expect("nobody else knows of the job yet") = Some(Ok(top));
        let tallies = node.placement.ranks().map(|_| Cell::default()).collect();
        Coordinator { job, surveyed: Cell::new(false), tallies }
    }

    /// Runs `work`, and meanwhile keeps the job alive and reports on it.
    pub(crate) async fn supervise<T>(
        &self,
        work: impl Future<Output = T>,
        report: impl Fn(&Progress),
    ) -> T {
        let node = &self.job.node;
        let poll = async |rank: Rank| {
            loop {
                sleep(poll_interval(node)).await;
                self.poll(rank).await;
            }
        };
        let tell = async {
            loop {
                sleep(REPORT_INTERVAL).await;
                let Tally { done, found, waits_for_s3, .. } = self.tally();
                let found = Totals {
                    files: found.files.max(done.files),
                    bytes: found.bytes.max(done.bytes),
                };
                report(&Progress { done, found, surveyed: self.surveyed.get(), waits_for_s3 });
            }
        };
        tokio::select! {
            result = work => result,
            _ = join_all(node.placement.ranks().map(poll)) => unreachable!("polling never ends"),
            () = tell => unreachable!("reporting never ends"),
        }
    }

    async fn poll(&self, rank: Rank) {
        if let Ok(Some(tally)) = self.job.node.call(rank, PollJob(self.job.plan.id)).await {
            self.tallies[rank.index()].set(tally);
        }
    }

    pub(super) async fn poll_all(&self) {
        join_all(self.job.node.placement.ranks().map(|rank| self.poll(rank))).await;
    }

    /// The sum of what the daemons last said.
    pub(super) fn tally(&self) -> Tally {
        self.tallies.iter().map(Cell::get).fold(Tally::default(), |mut sum, tally| {
            sum.done += tally.done;
            sum.found += tally.found;
            sum.needed_bytes += tally.needed_bytes;
            sum.waits_for_s3 |= tally.waits_for_s3;
            sum
        })
    }

    /// Tells every daemon to stop.
    pub(super) fn cancel(&self) {
        if self.job.ended.replace(true) {
            return;
        }
        let (node, id) = (self.job.node.clone(), self.job.plan.id);
        // A daemon that misses this gives up by itself.
        spawn_local(async move { _ = node.call_each(node.placement.ranks(), EndJob(id)).await });
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn find(node: &Node, id: u64) -> Option<Rc<Job>> {
    node.staging.jobs.borrow().get(&id).cloned()
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct PollJob(u64);

impl Call for PollJob {
    type Reply = Option<Tally>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<Tally>> {
        Ok(find(node, self.0).map(|job| {
            job.polled.set(true);
            let top = job.top.try_lock().ok().and_then(|top| top.clone()?.ok());
            let waits_for_s3 = top.is_some_and(|top| top.trouble().is_some());
            Tally { waits_for_s3, ..job.tally.get() }
        }))
    }
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct EndJob(u64);

impl Call for EndJob {
    type Reply = ();

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        if let Some(job) = find(node, self.0) {
            job.end().await;
        }
        Ok(())
    }
}
