//! The daemon that leads a job: it keeps the job alive, sums its progress, and ends it.

use futures::future::{FutureExt, join_all};
use mayfly_base::{Error, Result};
use mayfly_protocol::Rank;
use std::cell::Cell;
use std::rc::Rc;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::registry::{
    Counts, EndJob, Job, JobSpec, Jobs, PollJob, REPORT_INTERVAL, poll_interval,
};
use crate::external::{Dir, DirAddress};
use crate::report::{Progress, Totals};

/// The coordinator's hold on a job. Dropping it ends the job everywhere.
pub(crate) struct Coordinator {
    pub job: Rc<Job>,
    pub surveyed: Cell<bool>,
    by_rank: Vec<Cell<Counts>>,
}

impl Coordinator {
    /// Starts a job that copies between `path` in the mount and `top`, which is open at `address`.
    /// `file` is as in [`JobSpec`].
    pub(crate) fn start(
        jobs: &Rc<Jobs>,
        path: &[u8],
        (address, top): (DirAddress, Dir),
        file: Option<Vec<u8>>,
    ) -> Result<Coordinator> {
        let (id, coordinator) = (getrandom::u64().map_err(Error::io)?, jobs.rpc.rank());
        let job = jobs.join(JobSpec { id, coordinator, top: path.into(), address, file });
        *job.top.try_lock().expect("nobody else knows of the job yet") = Some(Ok(top));
        let by_rank = jobs.rpc.map().ranks().map(|_| Cell::default()).collect();
        Ok(Coordinator { job, surveyed: Cell::new(false), by_rank })
    }

    /// Runs `work`, and meanwhile keeps the job alive and reports on it.
    pub(crate) async fn supervise<T>(
        &self,
        work: impl Future<Output = T>,
        report: impl Fn(&Progress),
    ) -> T {
        let rpc = &self.job.rpc;
        let poll = async |rank: Rank| {
            loop {
                sleep(poll_interval(rpc)).await;
                self.poll(rank).await;
            }
        };
        let tell = async {
            loop {
                sleep(REPORT_INTERVAL).await;
                let Counts { done, found, waits_for_s3, .. } = self.counts();
                let found = Totals {
                    files: found.files.max(done.files),
                    bytes: found.bytes.max(done.bytes),
                };
                report(&Progress { done, found, surveyed: self.surveyed.get(), waits_for_s3 });
            }
        };
        tokio::select! {
            result = work => result,
            _ = join_all(rpc.map().ranks().map(poll)) => unreachable!("polling never ends"),
            () = tell => unreachable!("reporting never ends"),
        }
    }

    async fn poll(&self, rank: Rank) {
        if let Ok(Some(counts)) = self.job.rpc.call(rank, PollJob(self.job.spec.id)).await {
            self.by_rank[rank.index()].set(counts);
        }
    }

    pub(crate) async fn poll_all(&self) {
        join_all(self.job.rpc.map().ranks().map(|rank| self.poll(rank))).await;
    }

    /// The sum of what the daemons last said.
    pub(crate) fn counts(&self) -> Counts {
        self.by_rank.iter().map(Cell::get).fold(Counts::default(), |mut sum, counts| {
            sum.done += counts.done;
            sum.found += counts.found;
            sum.needed_bytes += counts.needed_bytes;
            sum.waits_for_s3 |= counts.waits_for_s3;
            sum
        })
    }

    /// Tells every daemon to stop.
    pub(crate) fn cancel(&self) {
        if self.job.ended.replace(true) {
            return;
        }
        let (rpc, id) = (self.job.rpc.clone(), self.job.spec.id);
        // A daemon that misses this gives up by itself.
        spawn_local(async move { _ = rpc.tell_members(EndJob(id)).await });
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Runs `work` to its end, and `side` for no longer than that.
pub(crate) async fn beside<T>(work: impl Future<Output = T>, side: impl Future) -> T {
    tokio::select! { biased; result = work => result, result = side.then(|_| std::future::pending()) => result,
    }
}
