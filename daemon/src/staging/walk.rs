//! The walk of a source, spread over all daemons.
//!
//! A directory is read by the daemon that holds its name. That one sends each file's name to its
//! own holder, in batches, and each subdirectory likewise; outcomes merge on the way back.
//!
//! A walker can always have one subdirectory and one batch under way, and more only while its
//! daemon has spare turns. So no walker waits for another's turn, and memory depends on the depth
//! of the tree, not on its size.

use std::collections::BTreeMap;
use std::pin::pin;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::Outcome;
use super::job::{Direction, Job, Plan};
use super::outside::{Found, Leaf, Listed, join};
use crate::error::Result;

const BATCH_NAMES: usize = 64;

/// Does the work of [`Direction::Load`].
pub(crate) trait Preloader {
    async fn preload_directory(&self, job: &Job, dataset: Ino, path: &[u8]) -> Result<Outcome>;

    async fn preload_files(
        &self,
        job: &Job,
        dataset: Ino,
        branch: &Branch,
        leaves: &[Leaf],
    ) -> Outcome;
}

/// A directory of the job.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Branch {
    /// From the job's top.
    pub path: Vec<u8>,
    /// In the mount. The survey of a source has none, and uses the top of the mount.
    pub ino: Ino,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// Only counts, to foresee the time and the room that the copy needs.
    Survey,
    Copy,
}

/// Where a walker's names come from.
pub(crate) trait Pages {
    /// More names, or `None` at the end. More may follow an error.
    async fn next_page(&mut self) -> Option<Result<Vec<Listed>>>;
}

/// Walks the subdirectory `name` of `parent`.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Walk {
    pub plan: Plan,
    pub pass: Pass,
    pub parent: Branch,
    pub name: Vec<u8>,
}

/// Copies or counts some names of one directory that are not directories.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Batch {
    pub plan: Plan,
    pub pass: Pass,
    pub branch: Branch,
    pub leaves: Vec<Leaf>,
}

/// Has the holder of their names do a batch.
pub(super) async fn send_batch(
    job: &Job,
    pass: Pass,
    rank: Rank,
    branch: &Branch,
    leaves: Vec<Leaf>,
) -> Outcome {
    let batch =
        Batch { plan: job.plan.clone(), pass, branch: branch.clone(), leaves: leaves.clone() };
    job.delegate(rank, batch)
        .await
        .unwrap_or_else(|error| fail_all(job, pass, branch, &leaves, error))
}

async fn send_walk(job: &Job, pass: Pass, parent: &Branch, name: Vec<u8>) -> Outcome {
    let rank = parent.holder(job, &name);
    let walk = Walk { plan: job.plan.clone(), pass, parent: parent.clone(), name: name.clone() };
    job.delegate(rank, walk)
        .await
        .unwrap_or_else(|error| failure(job, pass, &parent.path, &name, error))
}

/// What a survey cannot reach, the copy will report.
pub(super) fn failure(
    job: &Job,
    pass: Pass,
    folder: &[u8],
    name: &[u8],
    reason: impl std::fmt::Display,
) -> Outcome {
    match pass {
        Pass::Survey => Outcome::default(),
        Pass::Copy => job.failure(folder, name, reason),
    }
}

pub(super) fn fail_all(
    job: &Job,
    pass: Pass,
    branch: &Branch,
    leaves: &[Leaf],
    reason: impl std::fmt::Display,
) -> Outcome {
    leaves.iter().map(|(name, _)| failure(job, pass, &branch.path, name, &reason)).collect()
}

/// Does everything in one directory.
pub(crate) async fn walk_pages(
    job: &Job,
    pass: Pass,
    branch: &Branch,
    mut pages: impl Pages,
) -> Outcome {
    let staging = &job.node.staging;
    let (own_walk, own_batch) = (Semaphore::new(1), Semaphore::new(1));
    let mut crew = Crew::default();
    while crew.outcome.error.is_none()
        && let Some(page) = crew.until(pages.next_page()).await
    {
        let mut batches: BTreeMap<Rank, Vec<Leaf>> = BTreeMap::new();
        let mut directories = Vec::new();
        let page = page.unwrap_or_else(|error| {
            let reason = format!("this folder could not be listed in full: {error}");
            crew.outcome.merge(failure(job, pass, &branch.path, b"", reason));
            Vec::new()
        });
        for Listed { name, found, .. } in page {
            match found {
                Found::Directory => directories.push(name),
                Found::Leaf(stat) => {
                    batches.entry(branch.holder(job, &name)).or_default().push((name, stat));
                }
                Found::Unusable(reason) => {
                    crew.outcome.merge(failure(job, pass, &branch.path, &name, reason))
                }
            }
        }
        for (rank, leaves) in &batches {
            for leaves in leaves.chunks(BATCH_NAMES) {
                let work = Box::pin(send_batch(job, pass, *rank, branch, leaves.to_vec()));
                crew.start(&own_batch, &staging.spare_batches[pass as usize], work).await;
            }
        }
        for name in directories {
            let work = Box::pin(send_walk(job, pass, branch, name));
            crew.start(&own_walk, &staging.spare_walks[pass as usize], work).await;
        }
        if let Err(cancelled) = job.check() {
            crew.outcome.merge(Outcome::refused(cancelled));
        }
    }
    crew.finish().await
}

type Work<'a> = futures::future::LocalBoxFuture<'a, Outcome>;

/// The work that one walker has under way.
#[derive(Default)]
struct Crew<'a> {
    running: FuturesUnordered<Work<'a>>,
    outcome: Outcome,
}

impl<'a> Crew<'a> {
    /// Starts `work` on the walker's own turn or on a spare one, whichever is free first.
    async fn start(&mut self, own: &'a Semaphore, spare: &'a Semaphore, work: Work<'a>) {
        let turn = async {
            tokio::select! {
                biased;
                turn = own.acquire() => turn,
                turn = spare.acquire() => turn,
            }
        };
        let turn = self.until(turn).await;
        if self.outcome.error.is_none() {
            self.running.push(Box::pin(async move {
                let _turn = turn;
                work.await
            }));
        }
    }

    /// Keeps the work going while waiting for something else.
    async fn until<T>(&mut self, event: impl Future<Output = T>) -> T {
        let mut event = pin!(event);
        loop {
            tokio::select! {
                biased;
                Some(outcome) = self.running.next() => self.outcome.merge(outcome),
                result = &mut event => return result,
            }
        }
    }

    async fn finish(mut self) -> Outcome {
        while let Some(outcome) = self.running.next().await {
            self.outcome.merge(outcome);
        }
        self.outcome
    }
}

impl Branch {
    /// The daemon that holds a name in this directory.
    fn holder(&self, job: &Job, name: &[u8]) -> Rank {
        match job.plan.direction {
            Direction::Load(dataset) => {
                job.node.placement.dataset_id(dataset, &join(&self.path, name)).owner()
            }
            Direction::In | Direction::Out => job.node.placement.name(self.ino, name),
        }
    }

    pub(super) fn child(&self, name: &[u8], ino: Ino) -> Branch {
        Branch { path: join(&self.path, name), ino }
    }
}
