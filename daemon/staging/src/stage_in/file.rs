//! The stage-in of one file or symbolic link.

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::limits::{CHUNK_BYTES, FILE_BYTES_MAX};
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind, SetTime};
use mayfly_vfs::NewInode;
use rkyv::{Archive, Deserialize, Serialize};

use super::hard_links::LinkKey;
use super::large::FillChunks;
use crate::external::{Dir, Extent, Fetched, Stat, changed, failure, locate};
use crate::job::Job;
use crate::mount::Mount;
use crate::paths::join;
use crate::report::{Outcome, Totals};

/// The error with which a daemon stops a stage-in. The coordinator adds the sizes.
pub(super) const POOL_FULL: &str = "the pool is full";

/// A directory of the job.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(super) struct MountDir {
    /// From the job's top.
    pub path: Vec<u8>,
    /// A survey makes no directories, and uses the top of the mount.
    pub ino: Ino,
}

/// A directory of the source, and its copy.
#[derive(Clone, Copy)]
pub(super) struct DirPair<'a> {
    pub mount: &'a Mount,
    pub job: &'a Job,
    pub source: &'a Dir,
    pub copy: &'a MountDir,
}

/// A file or symbolic link on its way in.
pub(super) struct Incoming<'a> {
    pub parent: DirPair<'a>,
    pub name: &'a [u8],
    /// Where the bytes are, if the source has only a link to them.
    pub origin: Option<&'a [u8]>,
    pub stat: &'a Stat,
}

impl Incoming<'_> {
    pub(crate) fn conclude(&self, result: Result<Outcome>) -> Outcome {
        result.unwrap_or_else(|error| match error.errno {
            Errno::ENOSPC if self.parent.job.check().is_ok() => Outcome::refused(POOL_FULL),
            _ => self.parent.job.failure(&self.parent.copy.path, self.name, error),
        })
    }

    /// Copies it, given its bytes if they have been read already.
    pub(crate) async fn copy(&self, content: Option<Vec<Extent>>) -> Result<Outcome> {
        let (job, stat) = (self.parent.job, self.stat);
        ensure(stat.size <= FILE_BYTES_MAX, Errno::EFBIG)?;
        let copied = match content {
            Some(content) => self.store(content).await?,
            None if stat.size > CHUNK_BYTES && stat.kind() == Kind::File => {
                Box::pin(self.spread()).await?
            }
            None => {
                let _permit = job.io.reserve(stat.size).await;
                let name = job.spec.external_name(self.name);
                let (dir, name) =
                    locate(self.parent.source, name, self.origin).await.map_err(failure)?;
                match dir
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
        Ok(self.count(copied))
    }

    fn count(&self, copied: Staged) -> Outcome {
        let totals = Totals::file(self.stat.size);
        let uncounted = if copied == Staged::Spread { Totals::file(0) } else { totals };
        self.parent.job.count(|counts| counts.done += uncounted);
        match copied {
            Staged::Unchanged => Outcome { unchanged: totals, ..Outcome::default() },
            Staged::Stored | Staged::Spread => Outcome { copied: totals, ..Outcome::default() },
        }
    }

    /// Whether the name holds this very copy. If it holds anything else but a directory, that can
    /// be replaced.
    async fn is_present(&self) -> Result<bool> {
        let Some(attr) = self.parent.mount.find(self.parent.copy.ino, self.name).await? else {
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
        let mount = self.parent.mount;
        match mount.vfs.names.remove(&mount.caller(), self.parent.copy.ino, self.name, false).await
        {
            Err(error) if error.errno == Errno::ENOENT => Ok(()),
            removed => removed,
        }
    }

    async fn store(&self, content: Vec<Extent>) -> Result<Staged> {
        let mount = self.parent.mount;
        let target = match (self.stat.kind(), &content[..]) {
            (Kind::Symlink, [(_, target)]) => target.to_vec(),
            _ => Vec::new(),
        };
        let make = async || {
            if self.stat.kind() == Kind::File {
                // Opening makes this node a holder at once, as writing would have to.
                let (caller, flags) =
                    (mount.caller(), libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL);
                return Ok(mount
                    .vfs
                    .files
                    .create(&caller, self.parent.copy.ino, self.name, flags, self.stat.mode)
                    .await?
                    .attr);
            }
            let new = NewInode { mode: self.stat.mode, device: 0, target: target.clone() };
            mount.vfs.names.make(&mount.caller(), self.parent.copy.ino, self.name, new).await
        };
        let attr = match make().await {
            Err(error) if error.errno == Errno::EEXIST => {
                if self.is_present().await? {
                    return Ok(Staged::Unchanged);
                }
                self.unlink().await?;
                make().await?
            }
            made => made?,
        };
        let filled = async {
            if attr.kind() == Kind::File {
                mount.queue(attr.ino, content).await?;
                mount.vfs.writer.date_queued(attr.ino, self.stat.mtime_ns);
                mount.vfs.writer.commit(attr.ino).await?;
                let written = mount.vfs.attributes.cached(attr.ino).await?;
                if self.matches(&written) {
                    return Ok(written);
                }
            }
            set_mode_and_time(mount, attr.ino, self.stat).await
        };
        match filled.await {
            Ok(_) => Ok(Staged::Stored),
            // Unless a repetition of this call has taken the name over.
            Err(error) if error.errno == Errno::ENOENT || error.errno == Errno::ESTALE => {
                Err(error)
            }
            Err(error) => self.unlink().await.and(Err(error)),
        }
    }

    /// Fills a file without a name from all daemons, and then names it.
    async fn spread(&self) -> Result<Staged> {
        let DirPair { mount, job, source, copy } = self.parent;
        if self.is_present().await? {
            return Ok(Staged::Unchanged);
        }
        let file = mount.vfs.files.create_unnamed(&mount.caller(), copy.ino, 0o600).await?;
        let (ino, size) = (file.attr.ino, Some(self.stat.size));
        let resize = AttrChange { size, through_descriptor: true, ..AttrChange::default() };
        mount.vfs.attributes.set(&mount.caller(), ino, resize).await?;
        let fill = FillChunks {
            spec: job.spec.clone(),
            dir: copy.path.clone(),
            name: job.spec.external_name(self.name).into(),
            origin: self.origin.map(<[u8]>::to_vec),
            stat: self.stat.clone(),
            ino,
            chunks: Vec::new(),
        };
        let owners = mount.vfs.attributes.inode(ino).await?.chunks(job.rpc.placement());
        fill.distribute(job, source, owners).await?;
        set_mode_and_time(mount, ino, self.stat).await?;
        self.link(ino).await?;
        Ok(Staged::Spread)
    }

    /// Gives `ino` this name, in place of whatever has it.
    async fn link(&self, ino: Ino) -> Result<()> {
        let mount = self.parent.mount;
        let link = async || {
            mount
                .vfs
                .names
                .link(&mount.caller(), ino, self.parent.copy.ino, self.name)
                .await
                .map(drop)
        };
        match link().await {
            Err(error) if error.errno == Errno::EEXIST => {
                self.unlink().await?;
                link().await
            }
            linked => linked,
        }
    }

    pub(super) async fn copy_or_link(&self) -> Result<Outcome> {
        let DirPair { mount, job, copy, .. } = self.parent;
        let claim = LinkKey::of(self.stat).claim(job).await?;
        let Some(first) = &claim.first else {
            let outcome = self.copy(None).await?;
            claim.record(join(&copy.path, self.name)).await?;
            return Ok(outcome);
        };
        let first = mount.resolve(&join(&job.spec.top, first)).await?;
        let present = mount.find(copy.ino, self.name).await?;
        if present.is_some_and(|present| present.ino == first.ino) {
            return Ok(self.count(Staged::Unchanged));
        }
        self.link(first.ino).await?;
        Ok(self.count(Staged::Stored))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Staged {
    Unchanged,
    Stored,
    /// Stored by several daemons, which have counted its bytes.
    Spread,
}

pub(crate) async fn set_mode_and_time(mount: &Mount, ino: Ino, stat: &Stat) -> Result<Attr> {
    let change = AttrChange {
        mode: (stat.kind() != Kind::Symlink).then_some(stat.mode & 0o7777),
        mtime: Some(SetTime::Nanoseconds(stat.mtime_ns)),
        ..AttrChange::default()
    };
    let attr = mount.vfs.attributes.set(&mount.caller(), ino, change).await?;
    if attr.kind() != Kind::File || attr.size == stat.size {
        return Ok(attr);
    }
    // The file ends in a hole.
    let change = AttrChange { size: Some(stat.size), through_descriptor: true, ..change };
    mount.vfs.attributes.set(&mount.caller(), ino, change).await
}
