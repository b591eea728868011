//! The background load of a dataset: staging's walk, which ends when a node has no more room.
//!
//! It goes through the same records and gates as the job's own reads, so neither repeats the other.

use std::rc::Rc;

use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use tokio::sync::{Mutex, Semaphore};
use tokio::task::{spawn_local, yield_now};

use super::Dataset;
use super::loading::{FetchFromSource, Purpose};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;
use crate::staging::external::{DirEntry, EntryKind, FileEntry, Stat};
use crate::staging::job::{Coordinator, Job, JobSpec, Visitor, Walker};
use crate::staging::paths::join;
use crate::staging::{Outcome, printable};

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
    walker: std::cell::OnceCell<Walker>,
}

impl Default for Turns {
    fn default() -> Turns {
        Turns {
            files: Semaphore::new(FILES_AT_ONCE),
            source_reads: Semaphore::new(SOURCE_READS_AT_ONCE),
            turnstile: Mutex::default(),
            walker: Default::default(),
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
            let jobs = crate::staging::of(&node).jobs.clone();
            // Not the dataset's own, whose requests must outlast the job.
            let top = spec.place.open(&node.settings.secret).await.map_err(Error::io)?;
            let coordinator =
                Coordinator::start(&jobs, &spec.path, (spec.place.clone(), top), None)?;
            let job = &*coordinator.job;
            let work = async {
                match spec.file {
                    Some(_) => Ok(conclude(load_file(job, spec.id, b"", None).await)),
                    None => preload_dir(job, spec.id, b"").await,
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

/// Loads a directory of a dataset, and all below it.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct PreloadDir {
    spec: JobSpec,
    dataset: Ino,
    path: Vec<u8>,
}

/// Loads some files of one directory.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct PreloadFiles {
    dir: PreloadDir,
    files: Vec<FileEntry>,
}

impl Call for PreloadDir {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let job = crate::staging::of(node).jobs.join(self.spec);
        let walked = preload_dir(&job, self.dataset, &self.path).await;
        Ok(walked.unwrap_or_else(|error| job.failure(&self.path, b"", error)))
    }
}

impl Call for PreloadFiles {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let PreloadDir { spec, dataset, path } = self.dir;
        let job = crate::staging::of(node).jobs.join(spec);
        let load = async |(name, listed): FileEntry| {
            conclude(load_file(&job, dataset, &join(&path, &name), listed).await)
        };
        Ok(join_all(self.files.into_iter().map(load)).await.into_iter().collect())
    }
}

async fn preload_dir(job: &Job, dataset: Ino, path: &[u8]) -> Result<Outcome> {
    let (node, turns) = (&job.rpc, &job.rpc.datasets.preloads);
    turns.give_way().await;
    job.check()?;
    let (ino, item) = node.find_item(dataset, path, None).await?;
    let pages = stream::try_unfold(Some(0), async |number| {
        let Some(number) = number else { return Ok(None) };
        let page = node.source_page(ino, &item, number).await?;
        turns.give_way().await;
        let convert = |(name, mode, stat)| match stat {
            Some(stat) => DirEntry { name, mode, kind: EntryKind::File(Some(stat)) },
            None => DirEntry::new(name, mode),
        };
        let next = (!page.last).then_some(number + 1);
        Ok(Some((page.names.into_iter().map(convert).collect(), next)))
    });
    let walker = turns.walker.get_or_init(|| Walker::new(node.settings.nodes));
    Ok(walker.walk(&DirVisit { job, dataset, path }, pages).await)
}

struct DirVisit<'a> {
    job: &'a Job,
    dataset: Ino,
    path: &'a [u8],
}

impl DirVisit<'_> {
    fn call(&self, name: &[u8]) -> PreloadDir {
        PreloadDir {
            spec: self.job.spec.clone(),
            dataset: self.dataset,
            path: join(self.path, name),
        }
    }
}

impl Visitor for DirVisit<'_> {
    fn owner(&self, name: &[u8]) -> Rank {
        self.job.rpc.placement.dataset_id(self.dataset, &join(self.path, name)).owner()
    }

    async fn visit_files(&self, owner: Rank, files: Vec<FileEntry>) -> Outcome {
        let loaded = self.job.delegate(owner, PreloadFiles { dir: self.call(b""), files }).await;
        loaded.unwrap_or_else(|error| self.failure(b"", &error.to_string()))
    }

    async fn visit_dir(&self, owner: Rank, name: Vec<u8>) -> Outcome {
        let loaded = self.job.delegate(owner, self.call(&name)).await;
        loaded.unwrap_or_else(|error| self.failure(&name, &error.to_string()))
    }

    fn failure(&self, name: &[u8], reason: &str) -> Outcome {
        self.job.failure(self.path, name, reason)
    }

    fn check(&self) -> Result<()> {
        self.job.check()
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
    let node = &job.rpc;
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
