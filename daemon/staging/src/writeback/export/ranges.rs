//! The copy of a large file, whose ranges all daemons write, apart from those that one node has.

use std::ops::Range;

use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_base::{Error, Result};
use mayfly_protocol::{Attr, Kind};
use mayfly_rpc::Call;
use mayfly_storage::blocks;
use nix::fcntl::OFlag;
use rkyv::{Archive, Deserialize, Serialize};

use super::content::{Content, STEP_BYTES, WHOLE_BYTES_MAX};
use crate::external::{Bucket, Dir, Extent, PosixDir, blocking, failure, part_bytes};
use crate::job::{Job, JobSpec};
use crate::mount::Mount;
use crate::paths::{join, split};
use crate::writeback::destination::{LargeFile, write_extents};
use crate::writeback::locality;

/// Long enough that nodes rarely contend for a parallel file system's locks.
const RANGE_BYTES: u64 = 64 << 20;
const RANGES_PER_NODE: usize = 4;

/// Writes the file at `path`. In S3 that leaves an upload to complete: its id and ETags.
pub(crate) async fn write(
    content: &Content<'_>,
    top: &Dir,
    path: &[u8],
) -> Result<Option<(String, Vec<String>)>> {
    let (dir, name) = split(path);
    let dir = top.descend(dir).await.map_err(failure)?;
    let file = LargeFile::begin(&dir, name, content.facts.attr).await.map_err(failure)?;
    let written = async {
        let etags = match (top, content.facts.attr.size) {
            (Dir::S3(bucket, _), size @ ..=WHOLE_BYTES_MAX) => {
                let _permit = content.job.io.reserve(size).await;
                let body = content.read(0..size).await?.into_iter().map(|(_, bytes)| bytes);
                content.job.count(|counts| counts.done.bytes += size);
                vec![bucket.put_part(path, &file.id, 0, body.collect()).await.map_err(failure)?]
            }
            _ => distribute(content, &dir, path, &file.id).await?,
        };
        content.confirm().await.map(|()| etags)
    };
    match written.await {
        Ok(etags) => Ok(file.finish().await.map_err(failure)?.map(|upload| (upload, etags))),
        Err(error) => {
            file.discard().await;
            Err(error)
        }
    }
}

/// Distributes the ranges to all daemons, and returns the ETags of an upload's parts.
async fn distribute(
    content: &Content<'_>,
    dir: &Dir,
    path: &[u8],
    draft: &str,
) -> Result<Vec<String>> {
    let (job, attr, (path, name)) = (content.job, &content.facts.attr, split(path));
    let (unit, sparse) = match dir {
        Dir::Posix(_) => (RANGE_BYTES, attr.allocated < attr.size),
        Dir::S3(..) => (part_bytes(attr.size), false),
    };
    let members = job.rpc.map().members();
    let nodes = members.len() as u64;
    let write = async |range: Range<u64>| {
        if sparse && !content.mount.has_data(attr.ino, &range).await? {
            job.count(|counts| counts.done.bytes += range.end - range.start);
            return Ok(None);
        }
        let index = range.start / unit;
        let first = u64::from(job.rpc.map().primary(attr.ino.partition()).0);
        let rank = members[((first + index) % nodes) as usize];
        let middle = range.start.midpoint(range.end);
        let rank = locality::keeper(&job.rpc, &content.facts, middle).unwrap_or(rank);
        let (spec, path, name) = (job.spec.clone(), path.into(), name.into());
        let call = WriteRange { spec, path, name, attr: *attr, draft: draft.into(), index, range };
        Ok::<_, Error>(job.delegate(rank, call).await??.map(|etag| (index, etag)))
    };
    let mut ranges = blocks::split(0..attr.size, unit).map(write);
    let mut running: FuturesUnordered<_> =
        ranges.by_ref().take(RANGES_PER_NODE * nodes as usize).collect();
    let (mut etags, mut failed) = (Vec::new(), None);
    // After a failure the rest is still awaited, so that nothing writes to a discarded draft.
    while let Some(written) = running.next().await {
        match written {
            Ok(etag) => etags.extend(etag),
            Err(error) => failed = failed.or(Some(error)),
        }
        if failed.is_none() {
            running.extend(ranges.next());
        }
    }
    etags.sort_unstable();
    failed.map_or(Ok(etags.into_iter().map(|(_, etag)| etag).collect()), Err)
}

/// Leaves out the blocks of a sparse file that hold only zeros.
pub(super) fn without_holes(attr: &Attr, extents: Vec<Extent>) -> Vec<Extent> {
    if attr.kind() != Kind::File || attr.allocated >= attr.size {
        return extents;
    }
    let mut data = Vec::new();
    for (offset, bytes) in extents {
        let is_data = |(_, block): &(usize, &[u8])| **block != [0; blocks::BLOCK][..block.len()];
        let found: blocks::BlockSet = bytes
            .chunks(blocks::BLOCK)
            .enumerate()
            .filter(is_data)
            .map(|(index, _)| index)
            .collect();
        for run in found.runs() {
            let (start, end) =
                (run.start * blocks::BLOCK, bytes.len().min(run.end * blocks::BLOCK));
            data.push((offset + start as u64, bytes.slice(start..end)));
        }
    }
    data
}

/// Writes one range of a draft, durably. The reply is the ETag of an upload's part.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct WriteRange {
    pub(crate) spec: JobSpec,
    path: Vec<u8>,
    name: Vec<u8>,
    attr: Attr,
    draft: String,
    index: u64,
    range: Range<u64>,
}

impl Call for WriteRange {
    type Reply = Result<Option<String>>;
}

impl WriteRange {
    pub(crate) async fn run(&self, mount: &Mount, job: &Job) -> Result<Result<Option<String>>> {
        Ok(match job.top().await?.descend(&self.path).await.map_err(failure)? {
            Dir::Posix(dir) => self.write(mount, job, &dir).await.map(|()| None),
            Dir::S3(bucket, path) => {
                self.upload(mount, job, &bucket, &join(&path, &self.name)).await.map(Some)
            }
        })
    }

    async fn write(&self, mount: &Mount, job: &Job, dir: &PosixDir) -> Result<()> {
        let _permit = job.io.reserve(2 * STEP_BYTES).await;
        let open = |dir: &PosixDir, draft: &[u8]| dir.open_file(draft, OFlag::O_WRONLY);
        let mut file = dir.with(self.draft.as_bytes(), open).await.map_err(failure)?;
        let (attr, mut behind) = (self.attr, Vec::new());
        for step in blocks::split(self.range.clone(), STEP_BYTES) {
            job.check()?;
            let write = blocking(move || {
                write_extents(&file, &without_holes(&attr, behind)).map(|()| file)
            });
            let (written, read) = futures::join!(write, mount.read(&attr, step.clone()));
            (file, behind) = (written.map_err(failure)?, read?);
            job.count(|counts| counts.done.bytes += step.end - step.start);
        }
        job.check()?;
        let finish = move || {
            write_extents(&file, &without_holes(&attr, behind)).and_then(|()| file.sync_data())
        };
        blocking(finish).await.map_err(failure)
    }

    async fn upload(
        &self,
        mount: &Mount,
        job: &Job,
        bucket: &Bucket,
        path: &[u8],
    ) -> Result<String> {
        let length = self.range.end - self.range.start;
        let _permit = job.io.reserve(length).await;
        job.check()?;
        let extents = mount.read(&self.attr, self.range.clone()).await?;
        let body = extents.into_iter().map(|(_, bytes)| bytes).collect();
        let etag =
            bucket.put_part(path, &self.draft, self.index as usize, body).await.map_err(failure)?;
        job.count(|counts| counts.done.bytes += length);
        Ok(etag)
    }
}
