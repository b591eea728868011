//! The copy of a large file, whose ranges all daemons write.

use std::ops::Range;

use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_protocol::{Attr, Kind, Rank};
use nix::fcntl::OFlag;
use rkyv::{Archive, Deserialize, Serialize};

use super::content::{Content, STEP_BYTES, WHOLE_BYTES_MAX};
use crate::blocks;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;
use crate::staging::inside;
use crate::staging::job::{Job, Plan};
use crate::staging::outside::{
    self, Bucket, Directory, Extent, Folder, LargeFile, blocking, failure, join, split,
};

/// Long enough that nodes rarely contend for a parallel file system's locks.
const RANGE_BYTES: u64 = 64 << 20;
const RANGES_PER_NODE: usize = 4;

/// Writes the file at `path`. In S3 that leaves an upload to complete: its id and receipts.
pub(super) async fn write(
    content: &Content<'_>,
    top: &Folder,
    path: &[u8],
) -> Result<Option<(String, Vec<String>)>> {
    let (folder, name) = split(path);
    let folder = top.descend(folder).await.map_err(failure)?;
    let file = LargeFile::begin(&folder, name, content.facts.attr).await.map_err(failure)?;
    let written = async {
        let receipts = match (top, content.facts.attr.size) {
            (Folder::S3(bucket, _), size @ ..=WHOLE_BYTES_MAX) => {
                let _lanes = content.job.node.staging.lanes.take(size).await;
                let body = content.read(0..size).await?.into_iter().map(|(_, bytes)| bytes);
                content.job.count(|tally| tally.done.bytes += size);
                vec![bucket.put_part(path, &file.id, 0, body.collect()).await.map_err(failure)?]
            }
            _ => deal(content, &folder, path, &file.id).await?,
        };
        content.confirm().await.map(|()| receipts)
    };
    match written.await {
        Ok(receipts) => Ok(file.finish().await.map_err(failure)?.map(|upload| (upload, receipts))),
        Err(error) => {
            file.discard().await;
            Err(error)
        }
    }
}

/// Deals the ranges out to all daemons, and returns the receipts of an upload's parts.
async fn deal(
    content: &Content<'_>,
    folder: &Folder,
    path: &[u8],
    draft: &str,
) -> Result<Vec<String>> {
    let (job, attr, (path, name)) = (content.job, &content.facts.attr, split(path));
    let (unit, sparse) = match folder {
        Folder::Posix(_) => (RANGE_BYTES, attr.allocated < attr.size),
        Folder::S3(..) => (Bucket::part_bytes(attr.size), false),
    };
    let nodes = u64::from(job.node.settings.nodes);
    let write = async |range: Range<u64>| {
        if sparse && !inside::has_data(&job.node, attr.ino, &range).await? {
            job.count(|tally| tally.done.bytes += range.end - range.start);
            return Ok(None);
        }
        let index = range.start / unit;
        let rank = Rank(((u64::from(attr.ino.owner().0) + index) % nodes) as u16);
        let (plan, path, name) = (job.plan.clone(), path.into(), name.into());
        let call = WriteRange { plan, path, name, attr: *attr, draft: draft.into(), index, range };
        Ok::<_, Error>(job.delegate(rank, call).await??.map(|receipt| (index, receipt)))
    };
    let mut ranges = blocks::split(0..attr.size, unit).map(write);
    let mut running: FuturesUnordered<_> =
        ranges.by_ref().take(RANGES_PER_NODE * nodes as usize).collect();
    let (mut receipts, mut failed) = (Vec::new(), None);
    // After a failed the rest is still awaited, so that nothing writes to a discarded draft.
    while let Some(written) = running.next().await {
        match written {
            Ok(receipt) => receipts.extend(receipt),
            Err(error) => failed = failed.or(Some(error)),
        }
        if failed.is_none() {
            running.extend(ranges.next());
        }
    }
    receipts.sort_unstable();
    failed.map_or(Ok(receipts.into_iter().map(|(_, receipt)| receipt).collect()), Err)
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

/// Writes one range of a draft, durably. The reply is the receipt of an upload's part.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct WriteRange {
    plan: Plan,
    path: Vec<u8>,
    name: Vec<u8>,
    attr: Attr,
    draft: String,
    index: u64,
    range: Range<u64>,
}

impl Call for WriteRange {
    type Reply = Result<Option<String>>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let job = Job::join(node, self.plan.clone());
        Ok(match job.top().await?.descend(&self.path).await.map_err(failure)? {
            Folder::Posix(folder) => self.write(&job, &folder).await.map(|()| None),
            Folder::S3(bucket, path) => {
                self.upload(&job, &bucket, &join(&path, &self.name)).await.map(Some)
            }
        })
    }
}

impl WriteRange {
    async fn write(&self, job: &Job, folder: &Directory) -> Result<()> {
        let _lanes = job.node.staging.lanes.take(2 * STEP_BYTES).await;
        let open = |folder: &Directory, draft: &[u8]| folder.open_file(draft, OFlag::O_WRONLY);
        let mut file = folder.with(self.draft.as_bytes(), open).await.map_err(failure)?;
        let (attr, mut behind) = (self.attr, Vec::new());
        for step in blocks::split(self.range.clone(), STEP_BYTES) {
            job.check()?;
            let write = blocking(move || {
                outside::write_extents(&file, &without_holes(&attr, behind)).map(|()| file)
            });
            let (written, read) =
                futures::join!(write, inside::read(&job.node, &attr, step.clone()));
            (file, behind) = (written.map_err(failure)?, read?);
            job.count(|tally| tally.done.bytes += step.end - step.start);
        }
        let finish = move || {
            outside::write_extents(&file, &without_holes(&attr, behind))
                .and_then(|()| file.sync_data())
        };
        blocking(finish).await.map_err(failure)
    }

    async fn upload(&self, job: &Job, bucket: &Bucket, path: &[u8]) -> Result<String> {
        let length = self.range.end - self.range.start;
        let _lanes = job.node.staging.lanes.take(length).await;
        job.check()?;
        let extents = inside::read(&job.node, &self.attr, self.range.clone()).await?;
        let body = extents.into_iter().map(|(_, bytes)| bytes).collect();
        let receipt =
            bucket.put_part(path, &self.draft, self.index as usize, body).await.map_err(failure)?;
        job.count(|tally| tally.done.bytes += length);
        Ok(receipt)
    }
}
