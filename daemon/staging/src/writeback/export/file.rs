//! The copy of one file into a draft.
//!
//! A draft is complete only after every block has matched its checksum, the copy has been synced,
//! and the file has been seen not to have changed meanwhile. No final name is touched here.

use std::io;

use mayfly_base::{Error, Result};
use mayfly_cluster::in_dataset;
use mayfly_protocol::{Attr, Kind};
use mayfly_rpc::Call;
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::content::{Content, WHOLE_BYTES_MAX};
use super::ranges;
use crate::external::{Dir, Stat, failure};
use crate::job::{Job, JobSpec};
use crate::mount::Mount;
use crate::paths::{join, split};
use crate::report::{Totals, printable};
use crate::writeback::destination::{posix, put_file, stat_file};
use crate::writeback::names::{WAITING, draft_path, unfinished_name};
use crate::writeback::task::{CopyInfo, CopyResult, CopyTask, Draft, FileId, FileState, draft_key};

/// How much of a file's name the key of its draft in S3 shows.
const NAME_CHARS_SHOWN: usize = 40;
/// A shorter log is copied whole each time.
const EXTENDED_BYTES_MIN: u64 = 256 << 10;

/// The inner error is the file's, not this daemon's. `ESTALE` means that it has changed.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ExportFile {
    pub(crate) spec: JobSpec,
    /// The directory for drafts, or why there is none.
    pub(crate) area: Result<Vec<u8>>,
    /// An earlier transfer has left files in [`WAITING`].
    pub(crate) has_waiting: bool,
    /// From the transfer's top, and from the destination's.
    pub(crate) path: Vec<u8>,
    pub(crate) target: Vec<u8>,
    pub(crate) task: CopyTask,
    /// The file is hashed for a manifest.
    pub(crate) wants_digest: bool,
}

impl Call for ExportFile {
    type Reply = Result<CopyResult>;
}

impl ExportFile {
    pub(crate) async fn run(&self, mount: &Mount, job: &Job, top: &Dir) -> Result<CopyResult> {
        let CopyTask { facts, state, .. } = &self.task;
        job.check()?;
        if in_dataset(facts.attr.ino) {
            mount.resolve(&join(&job.spec.top, &self.path)).await?;
        }
        let content = Content::of(mount, job, &self.path, facts.clone(), *state).await?;
        let there = self.look(top, &content).await;
        // A policy may allow writing but not looking.
        let is_write_only = matches!(top, Dir::S3(..))
            && there.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        let there = match there {
            Err(_) if is_write_only => None,
            Err(error) if posix::is_refusal(&error) => {
                return Ok(CopyResult::Refused(error.to_string()));
            }
            there => there.map_err(failure)?,
        };
        let Attr { size, mtime_ns, .. } = content.facts.attr;
        let info = CopyInfo { size, mtime_ns, replaces: there.is_some(), ..CopyInfo::default() };
        let copy = async {
            if let Some(stat) = &there
                && content.is_copied(top, &self.target, stat).await?
            {
                job.count(|counts| counts.done += Totals::file(size));
                return Ok(CopyResult::Present(FileId::of(stat), info));
            }
            // While it is open, the job can delete the file without spoiling the copy.
            let _open = mount.pin(facts.attr.ino).await?;
            if let Dir::Posix(top) = top {
                let reopens = self.task.reopens;
                let check = move |top: &_, path: &[u8]| posix::check_writable(top, path, reopens);
                top.with(&self.target, check).await.map_err(failure)?;
            }
            if let Some(draft) = self.draft_tail(job, top, &content, there.as_ref()).await? {
                job.count(|counts| counts.done += Totals::file(size));
                return Ok(CopyResult::Drafted(draft, info));
            }
            let beside = match (state, &there) {
                (FileState::Whole, _) => false,
                (FileState::Accompanying, _) | (FileState::Damaged(_), None) => true,
                (_, None) => is_write_only && !facts.history.appended,
                (_, Some(stat)) => {
                    self.task.replaceable != Some(FileId::of(stat))
                        && !content.begins_with(top, &self.target, stat).await?
                }
            };
            let target = if beside { unfinished_name(&self.target) } else { self.target.clone() };
            let (draft, uncounted_bytes) =
                self.draft(job, top, &content, &target, is_write_only).await?;
            job.count(|counts| counts.done += Totals::file(uncounted_bytes));
            Ok::<_, Error>(CopyResult::Drafted(draft, CopyInfo { beside, ..info }))
        };
        let (result, digest) = futures::join!(copy, async {
            if self.wants_digest { content.digest().await } else { Ok(None) }
        });
        let mut result = result?;
        if let CopyResult::Drafted(_, info) | CopyResult::Present(_, info) = &mut result {
            info.digest = digest?;
        }
        Ok(result)
    }

    /// What the destination has under the file's name.
    async fn look(&self, top: &Dir, content: &Content<'_>) -> io::Result<Option<Stat>> {
        let (is_link, ours) = (content.facts.attr.kind() == Kind::Symlink, self.task.clears);
        match top {
            Dir::Posix(top) => {
                let look = move |top: &_, path: &[u8]| posix::look(top, path, is_link);
                match top.with(&self.target, look).await {
                    Err(error) if ours && posix::is_obstacle(&error) => Ok(None),
                    found => found,
                }
            }
            Dir::S3(bucket, _) => bucket.head(&self.target).await,
        }
    }

    /// Copies only the end of a log, if the destination has the rest.
    async fn draft_tail(
        &self,
        job: &Job,
        top: &Dir,
        content: &Content<'_>,
        there: Option<&Stat>,
    ) -> Result<Option<Draft>> {
        let (Dir::Posix(dir), Some(there), true) = (top, there, self.task.extends) else {
            return Ok(None);
        };
        let (attr, file_id) = (content.facts.attr, FileId::of(there));
        let tail = there.size..attr.size;
        if self.task.replaceable != Some(file_id)
            || (there.mode, there.links, attr.links) != (attr.mode, 1, 1)
            || attr.mode & libc::S_IWUSR == 0
            || tail.start < EXTENDED_BYTES_MIN
            || tail.is_empty()
            || tail.end - tail.start > WHOLE_BYTES_MAX
        {
            return Ok(None);
        }
        let version = content.facts.version();
        let path = draft_path(&self.area.clone()?, &attr, version ^ tail.start);
        dir.with(&path, posix::prepare_draft).await.map_err(failure)?;
        let _permit = job.io.reserve(tail.end - tail.start).await;
        let extents = content.read(tail.clone()).await?;
        content.confirm().await?;
        let extents = extents.into_iter().map(|(offset, bytes)| (offset - tail.start, bytes));
        let area = top.descend(split(&path).0).await.map_err(failure)?;
        let attr = Attr { size: tail.end - tail.start, ..attr };
        put_file(&area, split(&path).1, attr, extents.collect()).await.map_err(failure)?;
        let key = draft_key(version, None);
        Ok(Some(Draft { key, path, upload: None, shared: false, follows: Some(file_id) }))
    }

    /// Returns the draft, and how many of its bytes the job's progress lacks.
    async fn draft(
        &self,
        job: &Job,
        top: &Dir,
        content: &Content<'_>,
        target: &[u8],
        is_write_only: bool,
    ) -> Result<(Draft, u64)> {
        let (area, attr) = (self.area.clone()?, content.facts.attr);
        let in_s3 = matches!(top, Dir::S3(..));
        let key = draft_key(self.task.facts.version(), in_s3.then_some(&self.path));
        let mut version = content.facts.version();
        if in_s3 || self.task.facts.attr.kind() == Kind::Symlink {
            version = xxh3_64(&[&version.to_le_bytes(), target].concat());
        }
        let shared = !in_s3 && self.task.facts.attr.kind() == Kind::File && attr.links > 1;
        let mut draft = Draft {
            key,
            path: draft_path(&area, &attr, version),
            upload: None,
            shared,
            follows: None,
        };
        // The server copies only small objects quickly, and only what this user may read.
        if in_s3 && (attr.size > WHOLE_BYTES_MAX || is_write_only) {
            if let Some(spare) = self.task.spare.clone().filter(|spare| spare.path == target) {
                return Ok((spare, attr.size));
            }
            let upload = ranges::write(content, top, target).await?;
            return Ok((Draft { path: target.into(), upload, ..draft }, 0));
        }
        if in_s3 {
            let name: String = printable(split(target).1).chars().take(NAME_CHARS_SHOWN).collect();
            draft.path = join(&area, format!("{version:016x}-{name}").as_bytes());
        }
        let _alone = job.file_locks.lock(version.into()).await;
        if self.find_draft(top, content, target, &mut draft).await? {
            return Ok((draft, attr.size));
        }
        if attr.size > WHOLE_BYTES_MAX {
            return ranges::write(content, top, &draft.path).await.map(|_| (draft, 0));
        }
        let _permit = job.io.reserve(attr.size).await;
        let extents = content.read(0..attr.size).await?;
        content.confirm().await?;
        job.check()?;
        let extents = if in_s3 { extents } else { ranges::without_holes(&attr, extents) };
        let (dir, name) = split(&draft.path);
        let dir = top.descend(dir).await.map_err(failure)?;
        put_file(&dir, name, attr, extents).await.map_err(failure)?;
        Ok((draft, attr.size))
    }

    /// Looks for what an earlier try has copied. If there is nothing, the draft's directory exists.
    async fn find_draft(
        &self,
        top: &Dir,
        content: &Content<'_>,
        target: &[u8],
        draft: &mut Draft,
    ) -> Result<bool> {
        let exists = match top {
            Dir::Posix(top) => {
                top.with(&draft.path, posix::prepare_draft).await.map_err(failure)?
            }
            Dir::S3(..) if self.task.spare.as_ref() == Some(draft) => true,
            Dir::S3(bucket, _) => {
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
        let Dir::Posix(top) = top else {
            draft.path = waiting;
            return Ok(true);
        };
        let (path, file_id) = (draft.path.clone(), FileId::of(&stat));
        Ok(top.with(&waiting, move |top, from| posix::link_draft(top, from, file_id, &path)).await)
    }
}
