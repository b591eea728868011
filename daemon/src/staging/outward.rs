//! Stage-out: the copy of part of the mount to a destination.
//!
//! A file gets its final name only after every block has matched its checksum, the copy has been
//! synced, and the file has been seen not to have changed meanwhile. Nothing else at the
//! destination is touched. One file's failure stops no other.

use std::io;
use std::ops::Range;

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use mayfly_protocol::{Attr, Errno, Kind, Rank};
use nix::fcntl::OFlag;
use rkyv::{Archive, Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::inside::{self, Shares, caller, stale};
use super::job::{AddToManifest, Job, Plan};
use super::link_export::{self, Export};
use super::links::LinkKey;
use super::outside::{
    self, Bucket, Directory, Draft, Extent, Folder, Leaf, Stat, blocking, copied_mode, join, split,
};
use super::walk::{Branch, Pass, walk_pages};
use super::{Outcome, Totals, manifest};
use crate::blocks;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;

/// A larger file is written in ranges, by all daemons.
const WHOLE_BYTES_MAX: u64 = 8 << 20;
/// Long enough that nodes rarely contend for a parallel file system's locks.
const RANGE_BYTES: u64 = 64 << 20;
const RANGES_PER_NODE: usize = 4;
/// What one daemon reads ahead of its writes, for each range.
const STEP_BYTES: u64 = 4 << 20;
/// How often a file that keeps changing is tried.
const ATTEMPTS: usize = 3;
const NANOSECONDS: i64 = 1_000_000_000;

/// Does the subdirectory `name` of `parent`.
pub(super) async fn walk(
    job: &Job,
    pass: Pass,
    top: &Folder,
    parent: &Branch,
    name: &[u8],
) -> Result<Outcome> {
    let attr = inside::find_directory(&job.node, parent.ino, name).await?;
    let branch = parent.child(name, attr.ino);
    if pass == Pass::Survey {
        return Ok(walk_pages(job, pass, &branch, Shares::new(&job.node, attr)).await);
    }
    let folder = make_directory(top, &branch.path, attr.mode).await.map_err(Error::io)?;
    let mut outcome = walk_pages(job, pass, &branch, Shares::new(&job.node, attr)).await;
    if let Err(error) = finish_directory(&folder, attr).await {
        outcome.merge(job.plan.failure(&branch.path, b"", error));
    }
    Ok(outcome)
}

/// Makes the directory at `path`, whose parent exists.
pub(super) async fn make_directory(top: &Folder, path: &[u8], mode: u32) -> io::Result<Folder> {
    let Folder::Posix(top) = top else { return top.descend(path).await };
    let make = move |top: &Directory, path: &[u8]| {
        let (parent, name) = split(path);
        top.descend(parent)?.make_directory(name, mode)
    };
    top.with(path, make).await.map(Folder::Posix)
}

pub(super) async fn finish_directory(folder: &Folder, attr: Attr) -> io::Result<()> {
    let Folder::Posix(folder) = folder else { return Ok(()) };
    folder.with(b"", move |folder, _| folder.finish(attr.mode, attr.mtime_ns)).await
}

pub(super) async fn survey(job: &Job, branch: &Branch, leaves: &[Leaf]) -> Outcome {
    for (name, _) in leaves {
        if let Ok(attr) = inside::lookup(&job.node, branch.ino, name).await {
            job.count(|tally| tally.found += Totals::file(attr.size));
        }
    }
    Outcome::default()
}

pub(super) async fn copy(job: &Job, folder: &Folder, branch: &Branch, leaves: &[Leaf]) -> Outcome {
    let copy = async |(name, _): &Leaf| {
        let _turn = job.node.staging.outgoing_files.acquire().await;
        let mut attempts = 1;
        loop {
            match copy_name(job, folder, branch, name).await {
                Err(error) if error.errno == Errno::ESTALE && attempts < ATTEMPTS => attempts += 1,
                Err(error) => return job.failure(&branch.path, name, error),
                Ok(outcome) => return outcome,
            }
        }
    };
    join_all(leaves.iter().map(copy)).await.into_iter().collect()
}

async fn copy_name(job: &Job, folder: &Folder, branch: &Branch, name: &[u8]) -> Result<Outcome> {
    job.check()?;
    let attr = inside::lookup(&job.node, branch.ino, name).await?;
    let name = job.plan.outside_name(name);
    if attr.links > 1 {
        return export(job, &branch.path, name, attr).await;
    }
    Box::pin(Outgoing { job, folder, path: &branch.path, name, attr }.copy()).await
}

/// Has the right daemon copy this very version of a file. `ESTALE` means that it has changed.
pub(super) async fn export(job: &Job, path: &[u8], name: &[u8], attr: Attr) -> Result<Outcome> {
    let rank = if attr.links > 1 { link_key(&attr).keeper(job) } else { attr.ino.home() };
    job.delegate(
        rank,
        ExportFile { plan: job.plan.clone(), path: path.into(), name: name.into(), attr },
    )
    .await?
}

fn link_key(attr: &Attr) -> LinkKey {
    LinkKey::new([attr.ino.0, attr.size, attr.mtime_ns as u64, 0])
}

/// A file or symbolic link on its way out.
struct Outgoing<'a> {
    job: &'a Job,
    folder: &'a Folder,
    /// Of `folder`, from the job's top.
    path: &'a [u8],
    name: &'a [u8],
    attr: Attr,
}

impl Outgoing<'_> {
    async fn copy(&self) -> Result<Outcome> {
        let Outgoing { job, attr, .. } = self;
        match attr.kind() {
            Kind::Special => return Ok(Outcome { skipped_count: 1, ..Outcome::default() }),
            Kind::Directory => return Err(stale()),
            Kind::File => {}
            Kind::Symlink => {
                let path = join(&job.plan.top, &join(self.path, self.name));
                match link_export::export(&job.node, &job.plan.top, &path, *attr).await? {
                    Export::File(attr) => return Box::pin(Outgoing { attr, ..*self }.copy()).await,
                    Export::Link(target) if target == job.node.read_link(attr.ino).await? => {}
                    Export::Link(target) => {
                        let attr = Attr { size: target.len() as u64, ..*attr };
                        let put =
                            outside::put(self.folder, self.name, attr, vec![(0, target.into())]);
                        put.await.map_err(Error::io)?;
                        return Ok(Outcome { copied: self.count(attr.size), ..Outcome::default() });
                    }
                }
            }
        }
        // While it is open, the job can delete the file without spoiling the copy.
        let open = job.node.open(&caller(&job.node), attr.ino, libc::O_PATH).await?;
        open.check_intact()?;
        let transfer = async {
            if self.is_present().await? {
                return Ok(Outcome { unchanged: self.count(attr.size), ..Outcome::default() });
            }
            let copied = if attr.size <= WHOLE_BYTES_MAX {
                self.copy_whole().await.map(|()| self.count(attr.size))
            } else {
                self.copy_in_ranges().await.map(|()| self.count(0))
            };
            Ok::<_, Error>(Outcome { copied: copied?, ..Outcome::default() })
        };
        let (outcome, digest) = futures::join!(transfer, self.digest());
        let outcome = outcome?;
        self.record(digest?).await?;
        Ok(outcome)
    }

    fn count(&self, uncounted_bytes: u64) -> Totals {
        self.job.count(|tally| tally.done += Totals::file(uncounted_bytes));
        Totals::file(self.attr.size)
    }

    /// Fails with `ESTALE` if the file is no longer what `attr` says.
    async fn confirm(&self) -> Result<()> {
        // A writer's bytes can arrive before the time that tells of them.
        if self.job.plan.finished_only
            && inside::is_being_written(&self.job.node, &self.attr).await?
        {
            return Err(stale());
        }
        let now = self.job.node.get_attr(self.attr.ino).await?;
        if (now.size, now.mtime_ns) == (self.attr.size, self.attr.mtime_ns) {
            Ok(())
        } else {
            Err(stale())
        }
    }

    /// Whether the destination has this file already.
    async fn is_present(&self) -> Result<bool> {
        let attr = &self.attr;
        let found = match self.folder {
            Folder::Posix(_) => self.folder.stat(self.name).await.map_err(Error::io)?,
            // A policy may allow writing but not looking.
            Folder::S3(bucket, path) => {
                bucket.head(&join(path, self.name)).await.unwrap_or_default()
            }
        };
        let Some(stat) = found.filter(|stat| {
            (stat.mode, stat.size) == (copied_mode(attr.mode, attr.uid, attr.gid), attr.size)
        }) else {
            return Ok(false);
        };
        let whole_second = attr.mtime_ns.div_euclid(NANOSECONDS) * NANOSECONDS;
        let last_changed_by_a_write = attr.ctime_ns == attr.mtime_ns;
        if stat.mtime_ns == attr.mtime_ns
            && (last_changed_by_a_write || stat.ctime_ns >= attr.ctime_ns)
        {
            Ok(true)
        } else if stat.mtime_ns == attr.mtime_ns || stat.mtime_ns == whole_second {
            // The time proves nothing: it was set by hand, or the destination keeps only seconds.
            Box::pin(self.has_same_bytes(&stat)).await
        } else {
            Ok(false)
        }
    }

    async fn has_same_bytes(&self, stat: &Stat) -> Result<bool> {
        let node = &self.job.node;
        if let (Kind::Symlink, Folder::Posix(folder)) = (self.attr.kind(), self.folder) {
            let theirs = folder.with(self.name, Directory::read_link).await;
            return Ok(theirs.ok() == Some(node.read_link(self.attr.ino).await?));
        }
        for step in blocks::split(0..self.attr.size, STEP_BYTES) {
            let _lanes = node.staging.lanes.take(2 * (step.end - step.start)).await;
            self.job.check()?;
            let (ours, theirs) = futures::join!(
                inside::read(node, &self.attr, step.clone()),
                self.folder.read(self.name, stat, step.clone()),
            );
            let (ours, Ok(theirs)) = (ours?, theirs) else { return Ok(false) };
            if !blocking(move || outside::flatten(ours, &step) == outside::flatten(theirs, &step))
                .await
            {
                return Ok(false);
            }
        }
        self.confirm().await.map(|()| true)
    }

    async fn copy_whole(&self) -> Result<()> {
        let node = &self.job.node;
        let _lanes = node.staging.lanes.take(self.attr.size).await;
        let extents = inside::read(node, &self.attr, 0..self.attr.size).await?;
        self.confirm().await?;
        self.job.check()?;
        let extents = if matches!(self.folder, Folder::Posix(_)) {
            without_holes(&self.attr, extents)
        } else {
            extents
        };
        outside::put(self.folder, self.name, self.attr, extents).await.map_err(Error::io)
    }

    async fn copy_in_ranges(&self) -> Result<()> {
        let draft = Draft::begin(self.folder, self.name, self.attr).await.map_err(Error::io)?;
        let written = async {
            let receipts = self.write_ranges(&draft.id).await?;
            self.confirm().await.map(|()| receipts)
        };
        match written.await {
            Ok(receipts) => draft.publish(receipts).await.map_err(Error::io),
            Err(error) => {
                draft.discard().await;
                Err(error)
            }
        }
    }

    /// Deals the ranges out to all daemons, and returns the receipts of an upload's parts.
    async fn write_ranges(&self, draft: &str) -> Result<Vec<String>> {
        let Outgoing { job, attr, .. } = self;
        let (unit, sparse) = match self.folder {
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
            let rank = Rank(((u64::from(attr.ino.home().0) + index) % nodes) as u16);
            let (plan, path, name) = (job.plan.clone(), self.path.into(), self.name.into());
            let call =
                WriteRange { plan, path, name, attr: *attr, draft: draft.into(), index, range };
            Ok::<_, Error>(job.delegate(rank, call).await??.map(|receipt| (index, receipt)))
        };
        let mut ranges = blocks::split(0..attr.size, unit).map(write);
        let mut running: FuturesUnordered<_> =
            ranges.by_ref().take(RANGES_PER_NODE * nodes as usize).collect();
        let (mut receipts, mut failure) = (Vec::new(), None);
        // After a failure the rest is still awaited, so that nothing writes to a discarded draft.
        while let Some(written) = running.next().await {
            match written {
                Ok(receipt) => receipts.extend(receipt),
                Err(error) => failure = failure.or(Some(error)),
            }
            if failure.is_none() {
                running.extend(ranges.next());
            }
        }
        receipts.sort_unstable();
        failure.map_or(Ok(receipts.into_iter().map(|(_, receipt)| receipt).collect()), Err)
    }

    /// The file's SHA-256, if the manifest wants it.
    async fn digest(&self) -> Result<Option<Vec<u8>>> {
        let node = &self.job.node;
        if !self.job.plan.manifest || self.attr.kind() != Kind::File {
            return Ok(None);
        }
        let mut hasher = Sha256::new();
        for step in blocks::split(0..self.attr.size, STEP_BYTES) {
            let _lanes = node.staging.lanes.take(step.end - step.start).await;
            self.job.check()?;
            let extents = inside::read(node, &self.attr, step).await?;
            let update = move || {
                extents.iter().fold(hasher, |hasher, (_, bytes)| hasher.chain_update(bytes))
            };
            hasher = blocking(update).await;
        }
        self.confirm().await?;
        Ok(Some(hasher.finalize().to_vec()))
    }

    async fn record(&self, digest: Option<Vec<u8>>) -> Result<()> {
        let Some(digest) = digest else { return Ok(()) };
        let Job { node, plan, .. } = self.job;
        let lines = manifest::lines(&join(self.path, self.name), self.attr.size, &digest);
        node.call(plan.coordinator, AddToManifest { job: plan.id, lines }).await
    }

    async fn copy_or_link(&self) -> Result<Outcome> {
        let (Folder::Posix(top), Folder::Posix(folder), 2..) =
            (self.job.top().await?, self.folder, self.attr.links)
        else {
            return self.copy().await;
        };
        let claim = link_key(&self.attr).claim(self.job).await?;
        let Some(first) = claim.first.clone() else {
            let outcome = self.copy().await?;
            if outcome.skipped_count == 0 {
                claim.record(join(self.path, self.name)).await?;
            }
            return Ok(outcome);
        };
        let outcome = match folder
            .with(self.name, move |folder, name| link(&top, &first, folder, name))
            .await
        {
            Ok(true) => Outcome { copied: self.count(self.attr.size), ..Outcome::default() },
            Ok(false) => Outcome { unchanged: self.count(self.attr.size), ..Outcome::default() },
            // Not every destination has hard links.
            Err(_) => return self.copy().await,
        };
        self.record(self.digest().await?).await?;
        Ok(outcome)
    }
}

/// Makes `name` a link to `first`, and says whether it was not one already. It blocks.
fn link(top: &Directory, first: &[u8], folder: &Directory, name: &[u8]) -> io::Result<bool> {
    let (first_folder, first_name) = split(first);
    let first_folder = top.descend(first_folder)?;
    let first = first_folder.stat(first_name)?.ok_or(io::ErrorKind::NotFound)?;
    if folder.stat(name)?.is_some_and(|present| present == first) {
        return Ok(false);
    }
    outside::replace(folder, name, |folder, hidden| first_folder.link(first_name, folder, hidden))?;
    Ok(true)
}

/// Leaves out the blocks of a sparse file that hold only zeros.
fn without_holes(attr: &Attr, extents: Vec<Extent>) -> Vec<Extent> {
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

/// Copies one version of one file. The inner error is the file's, not this daemon's.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ExportFile {
    plan: Plan,
    path: Vec<u8>,
    name: Vec<u8>,
    attr: Attr,
}

impl Call for ExportFile {
    type Reply = Result<Outcome>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Result<Outcome>> {
        let ExportFile { plan, path, name, attr } = self;
        let job = Job::join(node, plan);
        let folder = job.top().await?.descend(&path).await.map_err(Error::io)?;
        Ok(Outgoing { job: &job, folder: &folder, path: &path, name: &name, attr }
            .copy_or_link()
            .await)
    }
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
        Ok(match job.top().await?.descend(&self.path).await.map_err(Error::io)? {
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
        let mut file = folder.with(self.draft.as_bytes(), open).await.map_err(Error::io)?;
        let (attr, mut behind) = (self.attr, Vec::new());
        for step in blocks::split(self.range.clone(), STEP_BYTES) {
            job.check()?;
            let write = blocking(move || {
                outside::write_extents(&file, &without_holes(&attr, behind)).map(|()| file)
            });
            let (written, read) =
                futures::join!(write, inside::read(&job.node, &attr, step.clone()));
            (file, behind) = (written.map_err(Error::io)?, read?);
            job.count(|tally| tally.done.bytes += step.end - step.start);
        }
        let finish = move || {
            outside::write_extents(&file, &without_holes(&attr, behind))
                .and_then(|()| file.sync_data())
        };
        blocking(finish).await.map_err(Error::io)
    }

    async fn upload(&self, job: &Job, bucket: &Bucket, path: &[u8]) -> Result<String> {
        let length = self.range.end - self.range.start;
        let _lanes = job.node.staging.lanes.take(length).await;
        job.check()?;
        let extents = inside::read(&job.node, &self.attr, self.range.clone()).await?;
        let body = extents.into_iter().map(|(_, bytes)| bytes).collect();
        let receipt = bucket
            .put_part(path, &self.draft, self.index as usize, body)
            .await
            .map_err(Error::io)?;
        job.count(|tally| tally.done.bytes += length);
        Ok(receipt)
    }
}
