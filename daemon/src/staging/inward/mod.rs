//! Stage-in: the copy of a source into the mount.
//!
//! A small file is read and stored by the daemon that holds its name, and each chunk of a large one
//! by the daemon that holds that chunk, so no byte crosses between daemons. A large file gets its
//! name only when it is whole. The time is set last, so a file that has the size and the time of
//! its source is complete, and a repeated call leaves it alone.

mod spread;

use std::io;

use futures::future::join_all;
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, Rank, SetTime};
use rkyv::{Archive, Deserialize, Serialize};

pub(crate) use self::spread::FillChunks;
use super::inside::{self, caller};
use super::job::{Job, Plan};
use super::links::LinkKey;
use super::outside::{
    Directory, Extent, Fetched, Folder, Leaf, Listed, Listing, Stat, changed, failure, join,
};
use super::walk::{Branch, Pages, Pass, walk_pages};
use super::{Import, Outcome, Totals, import, is_own_directory, open_origin};
use crate::error::{Error, Result, ensure};
use crate::fs::NewInode;
use crate::node::Node;
use crate::peer::Call;

/// Small files that one thread reads in a row.
const GROUP_FILES_MAX: usize = 8;

/// The error with which a daemon stops a stage-in. The coordinator adds the sizes.
pub(super) const POOL_FULL: &str = "the pool is full";

impl Pages for Listing {
    async fn next_page(&mut self) -> Option<Result<Vec<Listed>>> {
        let page = Listing::next_page(self).await.map_err(failure).transpose()?;
        if page.is_err() {
            *self = Listing::Ended;
        }
        Some(page)
    }
}

/// Does the subdirectory `name` of `parent`.
pub(super) async fn walk(
    job: &Job,
    pass: Pass,
    top: &Folder,
    parent: &Branch,
    name: &[u8],
) -> Result<Outcome> {
    let path = join(&parent.path, name);
    if is_own_directory(&job.node, &job.plan.place, &path).await {
        return Ok(Outcome::default());
    }
    let folder = top.descend(&path).await.map_err(failure)?;
    let stat = match (pass, &folder) {
        (Pass::Copy, Folder::Posix(_)) => folder.stat(b"").await.map_err(failure)?,
        _ => None,
    };
    let ino = match pass {
        Pass::Survey => Ino::ROOT,
        Pass::Copy => inside::make_directory(&job.node, parent.ino, name).await?,
    };
    fill_directory(job, pass, &folder, &parent.child(name, ino), stat).await
}

/// Copies what is in a directory, and then gives it the mode and time of `stat`.
pub(super) async fn fill_directory(
    job: &Job,
    pass: Pass,
    folder: &Folder,
    branch: &Branch,
    stat: Option<Stat>,
) -> Result<Outcome> {
    let mut outcome = walk_pages(job, pass, branch, folder.list().await.map_err(failure)?).await;
    if let Some(stat) = stat.filter(|_| branch.ino != Ino::ROOT)
        && let Err(error) = stamp(&job.node, branch.ino, &stat).await
    {
        outcome.merge(job.plan.failure(&branch.path, b"", format!("its mode and time: {error}")));
    }
    Ok(outcome)
}

pub(super) async fn survey(
    job: &Job,
    folder: &Folder,
    branch: &Branch,
    leaves: &[Leaf],
) -> Outcome {
    let _lane = job.node.staging.lanes.take(0).await;
    let stats = folder.stat_all(outside_names(job, leaves)).await;
    for ((name, _), stat) in leaves.iter().zip(stats) {
        let Ok(Some(mut stat)) = stat else { continue };
        if let (Kind::Symlink, Folder::Posix(directory)) = (stat.kind(), folder)
            && let Ok(target) = directory.with(name, Directory::read_link).await
            && let Ok(Import::File { stat: file, .. }) =
                import(&job.node, (&job.plan.place, folder), &join(&branch.path, name), target)
                    .await
        {
            stat = file;
        }
        job.count(|tally| {
            tally.found += Totals::file(stat.size);
            tally.needed_bytes += stat.size.min(stat.allocated) / u64::from(stat.links.max(1));
        });
    }
    Outcome::default()
}

fn outside_names(job: &Job, leaves: &[Leaf]) -> Vec<Leaf> {
    leaves.iter().map(|(name, stat)| (job.plan.outside_name(name).to_vec(), stat.clone())).collect()
}

pub(super) async fn copy(job: &Job, folder: &Folder, branch: &Branch, leaves: &[Leaf]) -> Outcome {
    let group_files = match folder {
        Folder::Posix(_) => leaves.len().div_ceil(GROUP_FILES_MAX).max(1),
        Folder::S3(..) => 1,
    };
    let groups = leaves.chunks(group_files).map(|group| copy_group(job, folder, branch, group));
    join_all(groups).await.into_iter().collect()
}

async fn copy_group(job: &Job, folder: &Folder, branch: &Branch, leaves: &[Leaf]) -> Outcome {
    let lane = job.node.staging.lanes.take(CHUNK_BYTES).await;
    if let Err(cancelled) = job.check() {
        return Outcome::refused(cancelled);
    }
    let mut outcome = Outcome::default();
    let mut later = Vec::new();
    for ((name, _), fetched) in
        leaves.iter().zip(folder.fetch(&outside_names(job, leaves), CHUNK_BYTES).await)
    {
        match settle_link(job, folder, &join(&branch.path, name), fetched).await {
            Ok((Fetched { stat, content: Some(content) }, _)) if stat.links <= 1 => {
                let file = Incoming { job, folder, branch, name, origin: None, stat: &stat };
                outcome.merge(file.conclude(file.copy(Some(content)).await));
            }
            Ok((Fetched { stat, .. }, origin)) => later.push((name, stat, origin)),
            Err(error) => outcome.merge(job.plan.failure(&branch.path, name, error)),
        }
    }
    // What is left takes lanes of its own, maybe on other daemons.
    drop(lane);
    for (name, stat, origin) in later {
        let file = Incoming { job, folder, branch, name, origin: origin.as_deref(), stat: &stat };
        let copied = match stat.kind() {
            Kind::Special => Ok(Outcome { skipped_count: 1, ..Outcome::default() }),
            Kind::Directory => Err(Error::io(changed())),
            _ if stat.links <= 1 => Box::pin(file.copy(None)).await,
            _ => {
                let (plan, branch, name) = (job.plan.clone(), branch.clone(), name.clone());
                let call = ImportLinked { plan, branch, name, stat: stat.clone() };
                job.delegate(link_key(&stat).keeper(job), call).await
            }
        };
        outcome.merge(file.conclude(copied));
    }
    outcome
}

/// Puts in place of a link what it is to become. The second value is the origin of a file.
async fn settle_link(
    job: &Job,
    folder: &Folder,
    path: &[u8],
    fetched: io::Result<Fetched>,
) -> io::Result<(Fetched, Option<Vec<u8>>)> {
    let fetched = fetched?;
    let (Kind::Symlink, Some([(_, old)])) = (fetched.stat.kind(), fetched.content.as_deref())
    else {
        return Ok((fetched, None));
    };
    Ok(match import(&job.node, (&job.plan.place, folder), path, old.to_vec()).await? {
        Import::Link(target) if target == *old => (fetched, None),
        Import::Link(target) => {
            let stat = Stat { size: target.len() as u64, links: 1, ..fetched.stat };
            (Fetched { stat, content: Some(vec![(0, target.into())]) }, None)
        }
        Import::File { origin, stat } => (Fetched { stat, content: None }, Some(origin)),
    })
}

/// The folder and the name at the source that hold the bytes for `name` in `folder`.
async fn locate<'a>(
    folder: &Folder,
    name: &'a [u8],
    origin: Option<&'a [u8]>,
) -> Result<(Folder, &'a [u8])> {
    match origin {
        Some(origin) => open_origin(folder, origin).await.map_err(failure),
        None => Ok((folder.clone(), name)),
    }
}

fn link_key(stat: &Stat) -> LinkKey {
    LinkKey::new([stat.inode, stat.size, stat.mtime_ns as u64, stat.ctime_ns as u64])
}

/// A file or symbolic link on its way in.
struct Incoming<'a> {
    job: &'a Job,
    folder: &'a Folder,
    branch: &'a Branch,
    name: &'a [u8],
    /// Where the bytes are, if the source has only a link to them.
    origin: Option<&'a [u8]>,
    stat: &'a Stat,
}

impl Incoming<'_> {
    fn conclude(&self, result: Result<Outcome>) -> Outcome {
        result.unwrap_or_else(|error| match error.errno {
            Errno::ENOSPC if self.job.check().is_ok() => Outcome::refused(POOL_FULL),
            _ => self.job.failure(&self.branch.path, self.name, error),
        })
    }

    /// Copies it, given its bytes if they have been read already.
    async fn copy(&self, content: Option<Vec<Extent>>) -> Result<Outcome> {
        let Incoming { job, stat, .. } = self;
        ensure(stat.size <= FILE_BYTES_MAX, Errno::EFBIG)?;
        let copied = match content {
            Some(content) => self.store(content).await?,
            None if stat.size > CHUNK_BYTES && stat.kind() == Kind::File => {
                Box::pin(self.spread()).await?
            }
            None => {
                let _lane = job.node.staging.lanes.take(stat.size).await;
                let name = job.plan.outside_name(self.name);
                let (folder, name) = locate(self.folder, name, self.origin).await?;
                match folder
                    .fetch(&[(name.to_vec(), None)], CHUNK_BYTES)
                    .await
                    .remove(0)
                    .map_err(failure)?
                {
                    Fetched { stat: now, content: Some(content) }
                        if now.version() == stat.version() =>
                    {
                        self.store(content).await?
                    }
                    _ => return Err(Error::io(changed())),
                }
            }
        };
        Ok(self.arrived(copied))
    }

    fn arrived(&self, copied: Arrival) -> Outcome {
        let totals = Totals::file(self.stat.size);
        let uncounted = if copied == Arrival::Spread { Totals::file(0) } else { totals };
        self.job.count(|tally| tally.done += uncounted);
        match copied {
            Arrival::Unchanged => Outcome { unchanged: totals, ..Outcome::default() },
            Arrival::Stored | Arrival::Spread => Outcome { copied: totals, ..Outcome::default() },
        }
    }

    /// Whether the name holds this very copy. If it holds anything else but a directory, that can
    /// be replaced.
    async fn is_present(&self) -> Result<bool> {
        let Some(attr) = inside::find(&self.job.node, self.branch.ino, self.name).await? else {
            return Ok(false);
        };
        ensure(attr.kind() != Kind::Directory, Errno::EISDIR)?;
        Ok(self.matches(&attr))
    }

    fn matches(&self, attr: &Attr) -> bool {
        (attr.mode, attr.size, attr.mtime_ns)
            == (self.stat.mode, self.stat.size, self.stat.mtime_ns)
    }

    async fn unlink(&self) -> Result<()> {
        let node = &self.job.node;
        match node.remove(&caller(node), self.branch.ino, self.name, false).await {
            Err(error) if error.errno == Errno::ENOENT => Ok(()),
            removed => removed,
        }
    }

    async fn store(&self, content: Vec<Extent>) -> Result<Arrival> {
        let node = &self.job.node;
        let target = match (self.stat.kind(), &content[..]) {
            (Kind::Symlink, [(_, target)]) => target.to_vec(),
            _ => Vec::new(),
        };
        let make = async || {
            if self.stat.kind() == Kind::File {
                // Opening makes this node a holder at once, as writing would have to.
                let (caller, flags) = (caller(node), libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL);
                return Ok(node
                    .create(&caller, self.branch.ino, self.name, flags, self.stat.mode)
                    .await?
                    .attr);
            }
            let new = NewInode { mode: self.stat.mode, device: 0, target: target.clone() };
            node.make(&caller(node), self.branch.ino, self.name, new).await
        };
        let attr = match make().await {
            Err(error) if error.errno == Errno::EEXIST => {
                if self.is_present().await? {
                    return Ok(Arrival::Unchanged);
                }
                self.unlink().await?;
                make().await?
            }
            made => made?,
        };
        let filled = async {
            if attr.kind() == Kind::File {
                inside::queue(node, attr.ino, content).await?;
                node.date_queued_writes(attr.ino, self.stat.mtime_ns);
                node.commit(attr.ino).await?;
                let written = node.current(attr.ino).await?.attr();
                if self.matches(&written) {
                    return Ok(written);
                }
            }
            stamp(node, attr.ino, self.stat).await
        };
        match filled.await {
            Ok(_) => Ok(Arrival::Stored),
            // Unless a repetition of this call has taken the name over.
            Err(error) if error.errno == Errno::ENOENT || error.errno == Errno::ESTALE => {
                Err(error)
            }
            Err(error) => self.unlink().await.and(Err(error)),
        }
    }

    /// Gives `ino` this name, in place of whatever has it.
    async fn link(&self, ino: Ino) -> Result<()> {
        let node = &self.job.node;
        let link =
            async || node.link(&caller(node), ino, self.branch.ino, self.name).await.map(drop);
        match link().await {
            Err(error) if error.errno == Errno::EEXIST => {
                self.unlink().await?;
                link().await
            }
            linked => linked,
        }
    }

    async fn copy_or_link(&self) -> Result<Outcome> {
        let Incoming { job, branch, .. } = self;
        let claim = link_key(self.stat).claim(job).await?;
        let Some(first) = &claim.first else {
            let outcome = self.copy(None).await?;
            claim.record(join(&branch.path, self.name)).await?;
            return Ok(outcome);
        };
        let first = inside::resolve(&job.node, &join(&job.plan.top, first)).await?;
        let present = inside::find(&job.node, branch.ino, self.name).await?;
        if present.is_some_and(|present| present.ino == first.ino) {
            return Ok(self.arrived(Arrival::Unchanged));
        }
        self.link(first.ino).await?;
        Ok(self.arrived(Arrival::Stored))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    Unchanged,
    Stored,
    /// Stored by several daemons, which have counted its bytes.
    Spread,
}

async fn stamp(node: &Node, ino: Ino, stat: &Stat) -> Result<Attr> {
    let change = AttrChange {
        mode: (stat.kind() != Kind::Symlink).then_some(stat.mode & 0o7777),
        mtime: Some(SetTime::Nanoseconds(stat.mtime_ns)),
        ..AttrChange::default()
    };
    let attr = node.set_attr(&caller(node), ino, change).await?;
    if attr.kind() != Kind::File || attr.size == stat.size {
        return Ok(attr);
    }
    // The file ends in a hole.
    let change = AttrChange { size: Some(stat.size), through_descriptor: true, ..change };
    node.set_attr(&caller(node), ino, change).await
}

/// Copies a file that has several names, or links it to the copy of another of them.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ImportLinked {
    plan: Plan,
    branch: Branch,
    name: Vec<u8>,
    stat: Stat,
}

impl Call for ImportLinked {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let ImportLinked { plan, branch, name, stat } = self;
        let job = Job::join(node, plan);
        let folder = job.top().await?.descend(&branch.path).await.map_err(failure)?;
        let file = Incoming {
            job: &job,
            folder: &folder,
            branch: &branch,
            name: &name,
            origin: None,
            stat: &stat,
        };
        Ok(file.conclude(file.copy_or_link().await))
    }
}
