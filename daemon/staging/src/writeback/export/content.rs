//! The bytes of one version of a file: reading them, and comparing them with a copy.

use std::ops::Range;

use mayfly_base::Result;
use mayfly_protocol::{Attr, Kind};
use mayfly_server::api::{Facts, FindWriters, GetFacts, Writer};
use mayfly_storage::blocks;
use mayfly_vfs::OpenFile;
use ring::digest::{Context, SHA256};

use crate::external::{Dir, Extent, PosixDir, Stat, blocking, copied_mode, flatten};
use crate::job::Job;
use crate::mount::{Export, Mount, export_symlink, stale};
use crate::paths::{join, split};
use crate::writeback::task::FileState;

/// A larger file is written in ranges, by all daemons.
pub(super) const WHOLE_BYTES_MAX: u64 = 8 << 20;
/// What one daemon reads ahead of its writes, for each range.
pub(crate) const STEP_BYTES: u64 = 4 << 20;
const NANOSECONDS: i64 = 1_000_000_000;

pub(crate) struct Content<'a> {
    pub mount: &'a Mount,
    pub job: &'a Job,
    pub facts: Facts,
    state: FileState,
    link_target: Option<Vec<u8>>,
    /// The file that is copied in place of a link.
    _linked: Option<OpenFile>,
}

impl Content<'_> {
    pub(crate) async fn of<'a>(
        mount: &'a Mount,
        job: &'a Job,
        path: &[u8],
        facts: Facts,
        state: FileState,
    ) -> Result<Content<'a>> {
        let mut content = Content { mount, job, facts, state, link_target: None, _linked: None };
        let (top, attr) = (&job.spec.top, content.facts.attr);
        if attr.kind() != Kind::Symlink {
            return Ok(content);
        }
        match export_symlink(mount, top, &join(top, path), attr).await? {
            Export::Link(target) => {
                content.facts.attr.size = target.len() as u64;
                content.link_target = Some(target);
            }
            Export::File(attr) => {
                content._linked = Some(mount.pin(attr.ino).await?);
                content.facts = Facts::unwritten(attr);
                if !attr.immutable {
                    content.facts = content.current_facts().await?;
                }
            }
        }
        Ok(content)
    }

    pub(crate) async fn read(&self, range: Range<u64>) -> Result<Vec<Extent>> {
        match &self.link_target {
            Some(target) => Ok(vec![(0, target.clone().into())]),
            None => self.mount.read(&self.facts.attr, range).await,
        }
    }

    async fn current_facts(&self) -> Result<Facts> {
        let ino = self.facts.attr.ino;
        self.job
            .rpc
            .call(ino.partition(), GetFacts(vec![ino]))
            .await?
            .pop()
            .flatten()
            .ok_or_else(stale)
    }

    /// Fails with `ESTALE` if what has been read may not be this version's.
    pub(super) async fn confirm(&self) -> Result<()> {
        let Facts { attr, history, .. } = &self.facts;
        if attr.immutable || attr.kind() != Kind::File {
            return Ok(());
        }
        let is_settled = self.state != FileState::Open && !history.appended;
        if is_settled && !matches!(self.state, FileState::Damaged(_)) {
            // A writer's bytes can arrive before the commit that tells of them.
            let writers =
                self.job.rpc.call(attr.ino.partition(), FindWriters(vec![attr.ino])).await;
            if writers.is_ok_and(|writers| writers[0] > Some(Writer::None)) {
                return Err(stale());
            }
        }
        let now = self.current_facts().await?.history;
        let is_same = match self.state {
            FileState::Open => now.began == history.began,
            _ => (now.began, now.rewrites) == (history.began, history.rewrites),
        };
        if is_same { Ok(()) } else { Err(stale()) }
    }

    /// Whether the file at `path`, which `stat` describes, is a copy of this version.
    pub(super) async fn is_copied(&self, top: &Dir, path: &[u8], stat: &Stat) -> Result<bool> {
        let Attr { mode, uid, gid, size, mtime_ns, ctime_ns, .. } = self.facts.attr;
        if (stat.mode, stat.size) != (copied_mode(mode, uid, gid), size) {
            return Ok(false);
        }
        let whole_second = mtime_ns.div_euclid(NANOSECONDS) * NANOSECONDS;
        let last_changed_by_a_write = ctime_ns == mtime_ns;
        let is_dated = last_changed_by_a_write || stat.ctime_ns >= ctime_ns;
        if stat.mtime_ns == mtime_ns && is_dated && self.link_target.is_none() {
            Ok(true)
        } else if stat.mtime_ns == mtime_ns || stat.mtime_ns == whole_second {
            // The time proves nothing: it was set by hand, or the destination keeps only seconds.
            Box::pin(self.begins_with(top, path, stat)).await
        } else {
            Ok(false)
        }
    }

    /// Whether all of the file at `path` is the start of this one.
    pub(super) async fn begins_with(&self, top: &Dir, path: &[u8], stat: &Stat) -> Result<bool> {
        let (dir, name) = split(path);
        if stat.size > self.facts.attr.size || stat.kind() != self.facts.attr.kind() {
            return Ok(false);
        }
        let Ok(dir) = top.descend(dir).await else { return Ok(false) };
        if let (Some(target), Dir::Posix(dir)) = (&self.link_target, &dir) {
            return Ok(dir.with(name, PosixDir::read_link).await.is_ok_and(|it| it == *target));
        }
        for step in blocks::split(0..stat.size, STEP_BYTES) {
            let _permit = self.job.io.reserve(2 * (step.end - step.start)).await;
            self.job.check()?;
            let (ours, theirs) =
                futures::join!(self.read(step.clone()), dir.read(name, stat, step.clone()));
            let (ours, Ok(theirs)) = (ours?, theirs) else { return Ok(false) };
            let compare = move || flatten(ours, &step) == flatten(theirs, &step);
            if !blocking(compare).await {
                return Ok(false);
            }
        }
        self.confirm().await.map(|()| true)
    }

    /// The SHA-256 of a regular file.
    pub(crate) async fn digest(&self) -> Result<Option<[u8; 32]>> {
        if self.facts.attr.kind() != Kind::File {
            return Ok(None);
        }
        let mut hasher = Context::new(&SHA256);
        for step in blocks::split(0..self.facts.attr.size, STEP_BYTES) {
            let _permit = self.job.io.reserve(step.end - step.start).await;
            self.job.check()?;
            let extents = self.read(step).await?;
            let update = move || {
                extents.iter().for_each(|(_, bytes)| hasher.update(bytes));
                hasher
            };
            hasher = blocking(update).await;
        }
        self.confirm().await?;
        Ok(Some(hasher.finish().as_ref().try_into().expect("a SHA-256 has 32 bytes")))
    }
}
