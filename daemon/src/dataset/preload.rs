//! The background load of a dataset: staging's walk, which ends when a node has no more room.
//!
//! It goes through the same records and gates as the job's own reads, so neither repeats the other.

use std::rc::Rc;

use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Kind};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::{spawn_local, yield_now};

use super::loading::{FetchFromSource, Purpose};
use super::{Dataset, Item};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::staging::Outcome;
use crate::staging::job::{Coordinator, Direction, Job, Plan};
use crate::staging::outside::{Found, Leaf, Listed, Stat, join};
use crate::staging::report::printable;
use crate::staging::walk::{Branch, Pages, Pass, Preloader, walk_pages};

/// Leaves most of the threads that wait on sources to the job.
const FILES_AT_ONCE: usize = 16;
const SOURCE_READS_AT_ONCE: usize = 16;
/// Of one file.
const CHUNKS_AT_ONCE: usize = 32;

/// What keeps the background load out of the job's way on one daemon.
pub(super) struct Turns {
    files: Semaphore,
    pub(super) source_reads: Semaphore,
    turnstile: Mutex<()>,
}

impl Default for Turns {
    fn default() -> Turns {
        Turns {
            files: Semaphore::new(FILES_AT_ONCE),
            source_reads: Semaphore::new(SOURCE_READS_AT_ONCE),
            turnstile: Mutex::default(),
        }
    }
}

impl Turns {
    /// Lets one step through for each round of the daemon's scheduler, so that a call of the job
    /// waits for one step and not for all that are ready.
    pub(super) async fn give_way(&self) {
        let _turn = self.turnstile.lock().await;
        yield_now().await;
    }
}

pub(super) fn start(node: &Node, dataset: Rc<Dataset>) {
    let node = node.clone();
    spawn_local(async move {
        let spec = &dataset.spec;
        let loaded = async {
            let plan =
                Plan::new(&node, Direction::Load(spec.id), &spec.path, spec.place.clone(), None)?;
            // Not the dataset's own, whose requests must outlast the job.
            let top = spec.place.open(&node.settings.secret).await.map_err(Error::io)?;
            let coordinator = Coordinator::new(&node, plan, top);
            let job = &*coordinator.job;
            let work = async {
                match spec.file {
                    Some(_) => Ok(conclude(load_file(job, spec.id, b"", None).await)),
                    None => node.preload_directory(job, spec.id, b"").await,
                }
            };
            coordinator.supervise(work, |_| ()).await
        };
        let end = loaded.await.unwrap_or_else(Outcome::refused).error;
        let path = printable(&spec.path);
        tracing::info!(
            "the background load of {path} has ended: {}",
            end.as_deref().unwrap_or("all is loaded")
        );
    });
}

struct SourcePages<'a> {
    node: &'a Node,
    directory: (Ino, Item),
    next: Option<u64>,
}

impl Pages for SourcePages<'_> {
    async fn next_page(&mut self) -> Option<Result<Vec<Listed>>> {
        let number = self.next.take()?;
        let page = self.node.source_page(self.directory.0, &self.directory.1, number).await;
        self.node.datasets.preloads.give_way().await;
        Some(page.map(|page| {
            self.next = (!page.last).then_some(number + 1);
            let convert = |(name, mode, stat)| match stat {
                Some(stat) => Listed { name, mode, found: Found::Leaf(Some(stat)) },
                None => Listed::new(name, mode),
            };
            page.names.into_iter().map(convert).collect()
        }))
    }
}

impl Preloader for Node {
    async fn preload_directory(&self, job: &Job, dataset: Ino, path: &[u8]) -> Result<Outcome> {
        self.datasets.preloads.give_way().await;
        let directory = self.find_item(dataset, path, None).await?;
        let branch = Branch { path: path.into(), ino: directory.0 };
        Ok(walk_pages(
            job,
            Pass::Copy,
            &branch,
            SourcePages { node: self, directory, next: Some(0) },
        )
        .await)
    }

    async fn preload_files(
        &self,
        job: &Job,
        dataset: Ino,
        branch: &Branch,
        leaves: &[Leaf],
    ) -> Outcome {
        let load = async |(name, listed): Leaf| {
            conclude(load_file(job, dataset, &join(&branch.path, &name), listed).await)
        };
        join_all(leaves.iter().cloned().map(load)).await.into_iter().collect()
    }
}

/// A file that cannot be loaded is the concern of whoever reads it.
fn conclude(loaded: Result<()>) -> Outcome {
    match loaded {
        Err(error) if error.errno == Errno::ENOSPC => Outcome::refused("the pool has no more room"),
        _ => Outcome::default(),
    }
}

async fn load_file(job: &Job, dataset: Ino, path: &[u8], listed: Option<Stat>) -> Result<()> {
    let node = &job.node;
    let _turn = node.datasets.preloads.files.acquire().await;
    node.datasets.preloads.give_way().await;
    job.check()?;
    let (_, item) = node.find_item(dataset, path, listed).await?;
    // Which part of a file that cannot fit is worth keeping, only the job's reads can tell.
    let pool_bytes = node.dataset_limit_bytes().saturating_mul(node.settings.nodes.into());
    if item.stat.kind() != Kind::File || item.stat.size > pool_bytes {
        return Ok(());
    }
    let load = async |chunk| {
        let call =
            FetchFromSource { item: item.clone(), chunk, blocks: 0..0, purpose: Purpose::Preload };
        node.call(node.chunk_owner(&item, chunk), call).await?.map(drop)
    };
    let chunks = stream::iter(0..item.stat.size.div_ceil(CHUNK_BYTES)).map(load);
    Box::pin(chunks.buffer_unordered(CHUNKS_AT_ONCE).try_collect()).await
}
