//! The copy of one file into a draft, which the daemon that is its home makes.
//!
//! A draft is complete only after every block has matched its checksum, the copy has been synced,
//! and the file has been seen not to have changed meanwhile. No final name is touched here.

use std::io;

use mayfly_protocol::{Attr, Errno, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::area::{WAITING, unfinished_name};
use super::content::{Content, WHOLE_BYTES_MAX};
use super::ledger::Mark;
use super::{posix, ranges};
use crate::clock::Stamp;
use crate::error::{Error, Result};
use crate::home::Facts;
use crate::node::Node;
use crate::peer::Call;
use crate::placement::in_dataset;
use crate::staging::inside::{self, caller};
use crate::staging::job::{Job, Plan};
use crate::staging::outside::{self, Folder, Stat, failure, join, split};
use crate::staging::{Totals, printable};

/// How much of a file's name the key of its draft in S3 shows.
const NAME_CHARS_SHOWN: usize = 40;
/// A shorter log is copied whole each time.
const EXTENDED_BYTES_MIN: u64 = 256 << 10;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Whole,
    /// A program has it open for writing.
    Open,
    /// Its writer was killed, or told that an append had failed, after this time.
    Abandoned(Stamp),
    /// It was made or emptied, and then the daemons that could tell of a kill were lost.
    Empty,
    /// A write that had returned was lost.
    Damaged(Errno),
    /// It is whole, but was saved together with a file that is not.
    Accompanying,
}

/// Which version of which file to copy.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Order {
    pub facts: Facts,
    pub state: State,
    /// The file at the destination that even an unfinished one may replace.
    pub replaceable: Option<Mark>,
    /// That file is the start of this log, so it may be appended to.
    pub extends: bool,
    /// An earlier draft of this version.
    pub spare: Option<Draft>,
    /// The destination has this version under the name that it had before a rename.
    pub is_renamed: bool,
    /// Something of this job's own is in the way, and will be removed.
    pub clears: bool,
    /// Its folder is read-only, so a copy of that will be made writable for the time being.
    pub reopens: bool,
}

impl Order {
    pub(super) fn new(facts: Facts, state: State, replaceable: Option<Mark>) -> Order {
        Order {
            facts,
            state,
            replaceable,
            extends: false,
            spare: None,
            is_renamed: false,
            clears: false,
            reopens: false,
        }
    }
}

/// Differs whenever the copy of a file would.
pub(super) fn version_of(Facts { attr, history, .. }: &Facts) -> u64 {
    let Attr { ino, size, mtime_ns, mode, .. } = *attr;
    let numbers =
        [ino.0, size, mtime_ns as u64, mode.into(), history.began, history.rewrites.into()];
    xxh3_64(numbers.map(u64::to_le_bytes).as_flattened())
}

/// A complete copy that does not have its name yet.
#[derive(Archive, Serialize, Deserialize, Clone, PartialEq)]
pub(crate) struct Draft {
    /// What it can be used for again; see [`draft_key`].
    pub key: Vec<u8>,
    /// From the destination's top. For an upload, the final name.
    pub path: Vec<u8>,
    /// A multipart upload that has yet to be completed, and the receipts of its parts.
    pub upload: Option<(String, Vec<String>)>,
    /// The file has several names.
    pub shared: bool,
    /// It holds only what follows this file, and is to be appended to it.
    pub follows: Option<Mark>,
}

/// A draft in S3 serves only the path for which it was made.
pub(super) fn draft_key(version: u64, path_in_s3: Option<&[u8]>) -> Vec<u8> {
    [&version.to_be_bytes(), path_in_s3.unwrap_or_default()].concat()
}

/// Where a file's draft lies in a POSIX file system. Each daemon fills a folder of its own.
pub(super) fn draft_path(area: &[u8], attr: &Attr, version: u64) -> Vec<u8> {
    join(area, format!("{}/{version:016x}", attr.ino.owner()).as_bytes())
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
pub(crate) struct Exported {
    /// Of the copy, which for a link need not be that of the inode.
    pub size: u64,
    pub mtime_ns: i64,
    /// The destination has something else under the file's name.
    pub replaces: bool,
    /// The file is to get the name for unfinished ones.
    pub beside: bool,
    pub digest: Option<[u8; 32]>,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum Arrival {
    Drafted(Draft, Exported),
    /// The destination has the file already.
    Present(Mark, Exported),
    /// The destination can never hold it, for this reason.
    Refused(String),
}

/// The inner error is the file's, not this daemon's. `ESTALE` means that it has changed.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ExportFile {
    pub(super) plan: Plan,
    /// The folder for drafts, or why there is none.
    pub(super) area: Result<Vec<u8>>,
    /// An earlier transfer has left files in [`WAITING`].
    pub(super) has_waiting: bool,
    /// From the transfer's top, and from the destination's.
    pub(super) path: Vec<u8>,
    pub(super) target: Vec<u8>,
    pub(super) order: Order,
}

impl Call for ExportFile {
    type Reply = Result<Arrival>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Result<Arrival>> {
        let job = Job::join(node, self.plan.clone());
        let top = job.top().await?;
        let _turn = node.staging.outgoing_files.acquire().await;
        Ok(match Box::pin(self.export(&job, &top)).await {
            Err(error) if error.errno == Errno::ENOENT => Err(inside::stale()),
            // What is left of it must hold nothing back.
            Err(error)
                if error.errno == Errno::EIO && matches!(self.order.state, State::Damaged(_)) =>
            {
                Ok(Arrival::Refused(format!("a write to it failed: {error}")))
            }
            arrival => arrival,
        })
    }
}

impl ExportFile {
    async fn export(&self, job: &Job, top: &Folder) -> Result<Arrival> {
        let (node, Order { facts, state, .. }) = (&job.node, &self.order);
        job.check()?;
        if in_dataset(facts.attr.ino) {
            inside::resolve(node, &join(&job.plan.top, &self.path)).await?;
        }
        let content = Content::of(job, &self.path, facts.clone(), *state).await?;
        let there = self.look(top, &content).await;
        // A policy may allow writing but not looking.
        let is_blind = matches!(top, Folder::S3(..))
            && there.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        let there = match there {
            Err(_) if is_blind => None,
            Err(error) if posix::is_refusal(&error) => {
                return Ok(Arrival::Refused(error.to_string()));
            }
            there => there.map_err(failure)?,
        };
        let Attr { size, mtime_ns, .. } = content.facts.attr;
        let exported =
            Exported { size, mtime_ns, replaces: there.is_some(), ..Exported::default() };
        let copy = async {
            if let Some(stat) = &there
                && content.is_copied(top, &self.target, stat).await?
            {
                job.count(|tally| tally.done += Totals::file(size));
                return Ok(Arrival::Present(Mark::of(stat), exported));
            }
            // While it is open, the job can delete the file without spoiling the copy.
            let _open = node.open(&caller(node), facts.attr.ino, libc::O_PATH).await?;
            if let Folder::Posix(top) = top {
                let reopens = self.order.reopens;
                let check = move |top: &_, path: &[u8]| posix::check_writable(top, path, reopens);
                top.with(&self.target, check).await.map_err(failure)?;
            }
            if let Some(draft) = self.draft_tail(job, top, &content, there.as_ref()).await? {
                job.count(|tally| tally.done += Totals::file(size));
                return Ok(Arrival::Drafted(draft, exported));
            }
            let beside = match (state, &there) {
                (State::Whole, _) => false,
                (State::Accompanying, _) | (State::Damaged(_), None) => true,
                (_, None) => is_blind && !facts.history.appended,
                (_, Some(stat)) => {
                    self.order.replaceable != Some(Mark::of(stat))
                        && !content.begins_with(top, &self.target, stat).await?
                }
            };
            let target = if beside { unfinished_name(&self.target) } else { self.target.clone() };
            let (draft, uncounted_bytes) =
                self.draft(job, top, &content, &target, is_blind).await?;
            job.count(|tally| tally.done += Totals::file(uncounted_bytes));
            Ok::<_, Error>(Arrival::Drafted(draft, Exported { beside, ..exported }))
        };
        let (arrival, digest) = futures::join!(copy, content.digest());
        let mut arrival = arrival?;
        if let Arrival::Drafted(_, exported) | Arrival::Present(_, exported) = &mut arrival {
            exported.digest = digest?;
        }
        Ok(arrival)
    }

    /// What the destination has under the file's name.
    async fn look(&self, top: &Folder, content: &Content<'_>) -> io::Result<Option<Stat>> {
        let (is_link, ours) = (content.facts.attr.kind() == Kind::Symlink, self.order.clears);
        match top {
            Folder::Posix(top) => {
                let look = move |top: &_, path: &[u8]| posix::look(top, path, is_link);
                match top.with(&self.target, look).await {
                    Err(error) if ours && posix::is_obstacle(&error) => Ok(None),
                    found => found,
                }
            }
            Folder::S3(bucket, _) => bucket.head(&self.target).await,
        }
    }

    /// Copies only the end of a log, if the destination has the rest.
    async fn draft_tail(
        &self,
        job: &Job,
        top: &Folder,
        content: &Content<'_>,
        there: Option<&Stat>,
    ) -> Result<Option<Draft>> {
        let (Folder::Posix(folder), Some(there), true) = (top, there, self.order.extends) else {
            return Ok(None);
        };
        let (attr, mark) = (content.facts.attr, Mark::of(there));
        let tail = there.size..attr.size;
        if self.order.replaceable != Some(mark)
            || (there.mode, there.links, attr.links) != (attr.mode, 1, 1)
            || attr.mode & libc::S_IWUSR == 0
            || tail.start < EXTENDED_BYTES_MIN
            || tail.is_empty()
            || tail.end - tail.start > WHOLE_BYTES_MAX
        {
            return Ok(None);
        }
        let version = version_of(&content.facts);
        let path = draft_path(&self.area.clone()?, &attr, version ^ tail.start);
        folder.with(&path, posix::prepare_draft).await.map_err(failure)?;
        let _lanes = job.node.staging.lanes.take(tail.end - tail.start).await;
        let extents = content.read(tail.clone()).await?;
        content.confirm().await?;
        let extents = extents.into_iter().map(|(offset, bytes)| (offset - tail.start, bytes));
        let area = top.descend(split(&path).0).await.map_err(failure)?;
        let attr = Attr { size: tail.end - tail.start, ..attr };
        outside::put(&area, split(&path).1, attr, extents.collect()).await.map_err(failure)?;
        let key = draft_key(version, None);
        Ok(Some(Draft { key, path, upload: None, shared: false, follows: Some(mark) }))
    }

    /// Returns the draft, and how many of its bytes the job's tally lacks.
    async fn draft(
        &self,
        job: &Job,
        top: &Folder,
        content: &Content<'_>,
        target: &[u8],
        is_blind: bool,
    ) -> Result<(Draft, u64)> {
        let (area, attr) = (self.area.clone()?, content.facts.attr);
        let in_s3 = matches!(top, Folder::S3(..));
        let key = draft_key(version_of(&self.order.facts), in_s3.then_some(&self.path));
        let mut version = version_of(&content.facts);
        if in_s3 || self.order.facts.attr.kind() == Kind::Symlink {
            version = xxh3_64(&[&version.to_le_bytes(), target].concat());
        }
        let shared = !in_s3 && self.order.facts.attr.kind() == Kind::File && attr.links > 1;
        let mut draft = Draft {
            key,
            path: draft_path(&area, &attr, version),
            upload: None,
            shared,
            follows: None,
        };
        // The server copies only small objects quickly, and only what this user may read.
        if in_s3 && (attr.size > WHOLE_BYTES_MAX || is_blind) {
            if let Some(spare) = self.order.spare.clone().filter(|spare| spare.path == target) {
                return Ok((spare, attr.size));
            }
            let upload = ranges::write(content, top, target).await?;
            return Ok((Draft { path: target.into(), upload, ..draft }, 0));
        }
        if in_s3 {
            let name: String = printable(split(target).1).chars().take(NAME_CHARS_SHOWN).collect();
            draft.path = join(&area, format!("{version:016x}-{name}").as_bytes());
        }
        let _alone = job.node.staging.linked_files.enter((job.plan.id, version.into())).await;
        if self.find_draft(top, content, target, &mut draft).await? {
            return Ok((draft, attr.size));
        }
        if attr.size > WHOLE_BYTES_MAX {
            return ranges::write(content, top, &draft.path).await.map(|_| (draft, 0));
        }
        let _lanes = job.node.staging.lanes.take(attr.size).await;
        let extents = content.read(0..attr.size).await?;
        content.confirm().await?;
        job.check()?;
        let extents = if in_s3 { extents } else { ranges::without_holes(&attr, extents) };
        let (folder, name) = split(&draft.path);
        let folder = top.descend(folder).await.map_err(failure)?;
        outside::put(&folder, name, attr, extents).await.map_err(failure)?;
        Ok((draft, attr.size))
    }

    /// Looks for what an earlier try has copied. If there is nothing, the draft's folder exists.
    async fn find_draft(
        &self,
        top: &Folder,
        content: &Content<'_>,
        target: &[u8],
        draft: &mut Draft,
    ) -> Result<bool> {
        let exists = match top {
            Folder::Posix(top) => {
                top.with(&draft.path, posix::prepare_draft).await.map_err(failure)?
            }
            Folder::S3(..) if self.order.spare.as_ref() == Some(draft) => true,
            Folder::S3(bucket, _) => {
                self.has_waiting && matches!(bucket.head(&draft.path).await, Ok(Some(_)))
            }
        };
        if exists || !self.has_waiting {
            return Ok(exists);
        }
        let waiting = join(WAITING, target);
        let Some(stat) = stat_file(top, &waiting).await.unwrap_or_default() else {
            return Ok(false);
        };
        if !content.is_copied(top, &waiting, &stat).await? {
            return Ok(false);
        }
        let Folder::Posix(top) = top else {
            draft.path = waiting;
            return Ok(true);
        };
        let (path, mark) = (draft.path.clone(), Mark::of(&stat));
        Ok(top.with(&waiting, move |top, from| posix::link_draft(top, from, mark, &path)).await)
    }
}

/// What is at a path from the destination's top, in S3 without regard to prefixes.
pub(super) async fn stat_file(top: &Folder, path: &[u8]) -> io::Result<Option<Stat>> {
    match top {
        Folder::Posix(top) => top.with(path, posix::stat).await,
        Folder::S3(bucket, _) => bucket.head(path).await,
    }
}
