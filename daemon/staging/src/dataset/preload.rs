//! The background load of a dataset: a walk that ends when a node has no more space.
//!
//! It goes through the same records and locks as the job's own reads, so neither repeats the other.

use std::rc::Rc;

use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};
use mayfly_base::{Error, Result};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use mayfly_rpc::{Call, Router};
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::{ChunkLoader, FetchFromSource, Purpose};
use super::listing::Listings;
use super::source::Dataset;
use crate::external::{DirEntry, EntryKind, FileEntry, Stat};
use crate::job::{Coordinator, Job, JobSpec, Jobs, Visitor, Walker};
use crate::paths::join;
use crate::report::{Outcome, printable};

/// Of one file.
const CHUNKS_AT_ONCE: usize = 32;

/// Loads a directory of a dataset, and all below it.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct PreloadDir {
    spec: JobSpec,
    dataset: Ino,
    path: Vec<u8>,
}

impl Call for PreloadDir {
    type Reply = Outcome;
}

/// Loads some files of one directory.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct PreloadFiles {
    dir: PreloadDir,
    files: Vec<FileEntry>,
}

impl Call for PreloadFiles {
    type Reply = Outcome;
}

pub(super) struct Preloader {
    jobs: Rc<Jobs>,
    listings: Rc<Listings>,
    loader: Rc<ChunkLoader>,
    walker: Walker,
}

impl Preloader {
    pub(crate) fn serve(
        router: &Router,
        jobs: &Rc<Jobs>,
        listings: &Rc<Listings>,
        loader: &Rc<ChunkLoader>,
    ) -> Rc<Preloader> {
        let (jobs, listings, loader) = (jobs.clone(), listings.clone(), loader.clone());
        let walker = Walker::new(loader.catalog.rpc.map().nodes());
        let this = Rc::new(Preloader { jobs, listings, loader, walker });
        router.add(&this, async |this, PreloadDir { spec, dataset, path }, _| {
            let job = this.jobs.join(spec);
            let walked = this.load_dir(&job, dataset, &path).await;
            Ok(walked.unwrap_or_else(|error| job.failure(&path, b"", error)))
        });
        router.add(&this, async |this, call, _| Ok(this.load_files(call).await));
        this
    }

    pub(crate) async fn run(self: Rc<Self>, dataset: Rc<Dataset>, secret: [u8; 32]) {
        let spec = &dataset.spec;
        let loaded = async {
            // Not the dataset's own, whose requests must outlast the job.
            let top = spec.address.open(&secret).await.map_err(Error::io)?;
            let coordinator =
                Coordinator::start(&self.jobs, &spec.path, (spec.address.clone(), top), None)?;
            let job = &*coordinator.job;
            let work = async {
                match spec.file {
                    Some(_) => Ok(conclude(self.load_file(job, spec.id, b"", None).await)),
                    None => self.load_dir(job, spec.id, b"").await,
                }
            };
            coordinator.supervise(work, |_| ()).await
        };
        let end = loaded.await.unwrap_or_else(Outcome::refused).error;
        let (path, end) = (printable(&spec.path), end.as_deref().unwrap_or("all is loaded"));
        tracing::info!("the background load of {path} has ended: {end}");
    }

    async fn load_dir(&self, job: &Job, dataset: Ino, path: &[u8]) -> Result<Outcome> {
        let ChunkLoader { catalog, throttle, .. } = &*self.loader;
        throttle.give_way().await;
        job.check()?;
        if catalog.buffer_at(&join(&job.spec.top, path)).is_some() {
            return Ok(Outcome::default());
        }
        let (ino, item) = catalog.find_item(dataset, path, None).await?;
        let pages = stream::try_unfold(Some(0), async |number| {
            let Some(number) = number else { return Ok(None) };
            let page = self.listings.source_page(ino, &item, number).await?;
            throttle.give_way().await;
            let convert = |(name, mode, stat)| match stat {
                Some(stat) => DirEntry { name, mode, kind: EntryKind::File(Some(stat)) },
                None => DirEntry::new(name, mode),
            };
            let next = (!page.last).then_some(number + 1);
            Ok(Some((page.names.into_iter().map(convert).collect(), next)))
        });
        Ok(self.walker.walk(&PreloadVisit { job, dataset, path }, pages).await)
    }

    async fn load_files(&self, PreloadFiles { dir, files }: PreloadFiles) -> Outcome {
        let job = self.jobs.join(dir.spec);
        let load = async |(name, listed): FileEntry| {
            conclude(self.load_file(&job, dir.dataset, &join(&dir.path, &name), listed).await)
        };
        join_all(files.into_iter().map(load)).await.into_iter().collect()
    }

    async fn load_file(
        &self,
        job: &Job,
        dataset: Ino,
        path: &[u8],
        listed: Option<Stat>,
    ) -> Result<()> {
        let ChunkLoader { catalog, store, throttle, .. } = &*self.loader;
        let _permit = throttle.files.acquire().await;
        throttle.give_way().await;
        job.check()?;
        let (_, item) = catalog.find_item(dataset, path, listed).await?;
        // Which part of a file that cannot fit is worth keeping, only the job's reads can tell.
        let pool_bytes = store.datasets.limit_bytes().saturating_mul(job.rpc.map().nodes().into());
        if item.stat.kind() != Kind::File || item.stat.size > pool_bytes {
            return Ok(());
        }
        let load = async |chunk| {
            let call = FetchFromSource {
                item: item.clone(),
                chunk,
                blocks: 0..0,
                purpose: Purpose::Preload,
            };
            job.rpc.call(catalog.chunk_owner(&item, chunk), call).await?.map(drop)
        };
        let chunks = stream::iter(0..item.stat.size.div_ceil(CHUNK_BYTES)).map(load);
        Box::pin(chunks.buffer_unordered(CHUNKS_AT_ONCE).try_collect()).await
    }
}

struct PreloadVisit<'a> {
    job: &'a Job,
    dataset: Ino,
    path: &'a [u8],
}

impl PreloadVisit<'_> {
    fn call(&self, name: &[u8]) -> PreloadDir {
        PreloadDir {
            spec: self.job.spec.clone(),
            dataset: self.dataset,
            path: join(self.path, name),
        }
    }
}

impl Visitor for PreloadVisit<'_> {
    fn owner(&self, name: &[u8]) -> Rank {
        let map = self.job.rpc.map();
        map.primary(map.placement().dataset_id(self.dataset, &join(self.path, name)).partition())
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
