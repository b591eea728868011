//! One daemon's part in each job.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, KeyedLock, Result, assemble};
use mayfly_cluster::ClusterMap;
use mayfly_protocol::{Errno, Rank};
use mayfly_rpc::{Call, Router, Rpc};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::budget::IoBudget;
use crate::external::{Dir, DirAddress, blocking};
use crate::paths::join;
use crate::report::{Outcome, Totals};
use crate::settings::Settings;

pub(crate) const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// Polling slows down with the number of nodes, so that it never loads the coordinator.
const POLL_TIME_PER_NODE: Duration = Duration::from_millis(1);
/// A job is given up after this many deadlines without a poll.
const SILENT_DEADLINES: u32 = 2;

/// What to copy: the directory `top` in the mount corresponds to `address`.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct JobSpec {
    pub id: u64,
    pub coordinator: Rank,
    pub top: Vec<u8>,
    pub address: DirAddress,
    /// If the job is one file, its name at `address`, which need not be its name in the mount.
    pub file: Option<Vec<u8>>,
}

impl JobSpec {
    pub(crate) fn external_name<'a>(&'a self, name: &'a [u8]) -> &'a [u8] {
        self.file.as_deref().unwrap_or(name)
    }
}

/// One daemon's share of the progress.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
pub(crate) struct Counts {
    pub done: Totals,
    pub found: Totals,
    /// The least space that what was found takes up.
    pub needed_bytes: u64,
    pub waits_for_s3: bool,
}

/// The jobs that this daemon is working on.
pub(crate) struct Jobs {
    pub(crate) rpc: Rc<Rpc>,
    settings: Rc<Settings>,
    io: Rc<IoBudget>,
    running: RefCell<FxHashMap<u64, Rc<Job>>>,
}

/// Asks for a daemon's share of the progress, and keeps the job alive there.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct PollJob(pub(crate) u64);

impl Call for PollJob {
    type Reply = Option<Counts>;
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct EndJob(pub(crate) u64);

impl Call for EndJob {
    type Reply = ();
}

impl Jobs {
    pub(crate) fn serve(
        router: &Router,
        rpc: &Rc<Rpc>,
        settings: &Rc<Settings>,
        memory_bytes: u64,
    ) -> Rc<Jobs> {
        let io = Rc::new(IoBudget::new(memory_bytes));
        let jobs = Rc::new(assemble!(Jobs { rpc, settings, io; running }));
        router.add(&jobs, async |this, PollJob(id), _| Ok(this.poll(id)));
        router.add(&jobs, async |this, call, _| this.end(call).await);
        rpc.roster().observe(&jobs, |this, old, new| this.follow(old, new));
        jobs
    }

    /// Finds or starts this daemon's part of a job.
    pub(crate) fn join(self: &Rc<Jobs>, spec: JobSpec) -> Rc<Job> {
        let mut running = self.running.borrow_mut();
        let job = running.entry(spec.id).or_insert_with(|| {
            let Jobs { rpc, io, settings, .. } = &**self;
            let job = Rc::new(
                assemble!(Job { spec, rpc, io, settings; file_locks, top, counts, polled, ended }),
            );
            spawn_local(self.clone().expire(job.clone()));
            job
        });
        job.clone()
    }

    /// Ends the jobs of a lost coordinator, and all if this node has been out.
    fn follow(&self, old: &ClusterMap, new: &ClusterMap) {
        let has_changed = |rank| old.tenure(rank) != new.tenure(rank);
        let is_over = |_: &u64, job: &mut Rc<Job>| {
            has_changed(job.spec.coordinator) || has_changed(self.rpc.rank())
        };
        for (_, job) in self.running.borrow_mut().extract_if(is_over) {
            job.ended.set(true);
            spawn_local(async move { job.end().await });
        }
    }

    /// An ended job is remembered until then too, so that late calls find it ended.
    async fn expire(self: Rc<Jobs>, job: Rc<Job>) {
        let timeout = (self.rpc.deadline() + poll_interval(&self.rpc)) * SILENT_DEADLINES;
        job.polled.set(true);
        while job.polled.take() {
            sleep(timeout).await;
        }
        self.running.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, &job));
        job.end().await;
    }

    fn poll(&self, id: u64) -> Option<Counts> {
        self.running.borrow().get(&id).map(|job| {
            job.polled.set(true);
            let top = job.top.try_lock().ok().and_then(|top| top.clone()?.ok());
            let waits_for_s3 = top.is_some_and(|top| top.outage_reason().is_some());
            Counts { waits_for_s3, ..job.counts.get() }
        })
    }

    async fn end(&self, EndJob(id): EndJob) -> Result<()> {
        let job = self.running.borrow().get(&id).cloned();
        if let Some(job) = job {
            job.end().await;
        }
        Ok(())
    }
}

pub(crate) struct Job {
    pub spec: JobSpec,
    pub rpc: Rc<Rpc>,
    pub io: Rc<IoBudget>,
    /// Held while a file that may have several names is being copied.
    pub file_locks: KeyedLock<u128>,
    settings: Rc<Settings>,
    /// From its first use until the end.
    pub(crate) top: Mutex<Option<Result<Dir>>>,
    counts: Cell<Counts>,
    polled: Cell<bool>,
    pub(crate) ended: Cell<bool>,
}

impl Job {
    async fn end(&self) {
        self.ended.set(true);
        if let Some(Ok(top)) = self.top.lock().await.take() {
            top.outage_reason().inspect(|why| tracing::warn!("a transfer ends without S3: {why}"));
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

    /// Comes before a change of names at a destination, where another node may have taken over.
    pub(crate) async fn check_standing(&self) -> Result<()> {
        self.rpc.confirm_standing().await.map_err(|error| Error::new(Errno::EAGAIN, error))?;
        self.check()
    }

    /// The outcome for a name that did not arrive. Once the job is cancelled, that is the reason.
    pub(crate) fn failure(
        &self,
        dir: &[u8],
        name: &[u8],
        reason: impl std::fmt::Display,
    ) -> Outcome {
        let failure = |()| Outcome::failure(&join(&self.spec.top, &join(dir, name)), reason);
        self.check().map_or_else(Outcome::refused, failure)
    }

    /// The job's top directory at the source or destination. It fails on a node that cannot reach
    /// it.
    pub(crate) async fn top(&self) -> Result<Dir> {
        let mut top = self.top.lock().await;
        self.check()?;
        if let Some(opened) = &*top {
            return opened.clone();
        }
        top.insert(self.spec.address.open(&self.settings.secret).await.map_err(Error::io)).clone()
    }

    /// A directory in scratch for what would otherwise grow in memory.
    pub(crate) fn notes(&self) -> PathBuf {
        self.settings.scratch.join(format!("transfer-{:016x}", self.spec.id))
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
    }

    /// Hands work to a daemon. If that one is down or cannot open the top, the coordinator
    /// does it.
    pub(crate) async fn delegate<C: Call + Clone>(&self, rank: Rank, call: C) -> Result<C::Reply> {
        self.check()?;
        if rank != self.spec.coordinator
            && let Ok(reply) = self.rpc.call(rank, call.clone()).await
        {
            return Ok(reply);
        }
        self.rpc.call(self.spec.coordinator, call).await
    }
}

pub(super) fn poll_interval(rpc: &Rpc) -> Duration {
    REPORT_INTERVAL.max(POLL_TIME_PER_NODE * rpc.map().nodes().into())
}
