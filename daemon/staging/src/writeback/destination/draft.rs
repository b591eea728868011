//! Writing a file at a destination, so that its final name never shows a part of it.
//!
//! In a POSIX file system a draft is a hidden file that is synced and then renamed; in S3 it is a
//! multipart upload. Every attempt has its own draft, so two that overlap cannot harm each other.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use mayfly_protocol::{Attr, Kind};

use crate::external::{Dir, Extent, PosixDir, copied_mode, detach, hidden_name};
use crate::paths::join;

/// Writes a whole file, or a symbolic link whose target is the one extent.
pub(crate) async fn put_file(
    dir: &Dir,
    name: &[u8],
    attr: Attr,
    extents: Vec<Extent>,
) -> io::Result<()> {
    let dir = match dir {
        Dir::Posix(dir) => dir,
        Dir::S3(bucket, path) => {
            let body: Vec<Bytes> = extents.into_iter().map(|(_, bytes)| bytes).collect();
            return bucket.put(&join(path, name), body, attr.mode, attr.mtime_ns).await;
        }
    };
    let write = move |dir: &PosixDir, hidden: &[u8]| match (attr.kind(), &extents[..]) {
        (Kind::Symlink, [(_, target)]) => dir.symlink(hidden, target, attr.mtime_ns),
        _ => {
            let file = dir.create(hidden)?;
            write_extents(&file, &extents)?;
            if extents.last().map_or(0, |(offset, bytes)| offset + bytes.len() as u64) < attr.size {
                file.set_len(attr.size)?;
            }
            seal(&file, &attr)
        }
    };
    dir.with(name, move |dir, name| replace(dir, name, write)).await
}

/// Has `make` fill a hidden name, and moves that over `name`. It blocks.
pub(crate) fn replace(
    dir: &PosixDir,
    name: &[u8],
    make: impl FnOnce(&PosixDir, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let hidden = hidden_name()?.into_bytes();
    make(dir, &hidden).and_then(|()| dir.rename(&hidden, dir, name)).inspect_err(|_| {
        let _ = dir.remove(&hidden, false);
    })
}

pub(crate) fn write_extents(file: &File, extents: &[Extent]) -> io::Result<()> {
    extents.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))
}

fn seal(file: &File, attr: &Attr) -> io::Result<()> {
    // A network file system moves the time when it flushes, unless the time is set, which flushes.
    PosixDir::set_mode_and_time(file, copied_mode(attr.mode, attr.uid, attr.gid), attr.mtime_ns)?;
    file.sync_all()?;
    match file.metadata()?.len() {
        length if length == attr.size => Ok(()),
        length => Err(io::Error::other(format!("the copy has {length} of {} bytes", attr.size))),
    }
}

/// A large file that several nodes are writing. Unless it is finished, it is removed.
pub(crate) struct LargeFile {
    dir: Dir,
    name: Vec<u8>,
    attr: Attr,
    /// The hidden name, or the upload's id.
    pub id: String,
    settled: bool,
}

impl LargeFile {
    pub(crate) async fn begin(dir: &Dir, name: &[u8], attr: Attr) -> io::Result<LargeFile> {
        let draft =
            |id| LargeFile { dir: dir.clone(), name: name.into(), attr, id, settled: false };
        match dir {
            Dir::Posix(dir) => {
                let draft = draft(hidden_name()?);
                let create =
                    move |dir: &PosixDir, hidden: &[u8]| dir.create(hidden)?.set_len(attr.size);
                match dir.with(draft.id.as_bytes(), create).await {
                    Ok(()) => Ok(draft),
                    Err(error) => {
                        draft.discard().await;
                        Err(error)
                    }
                }
            }
            Dir::S3(bucket, path) => {
                Ok(draft(bucket.begin(&join(path, name), attr.mode, attr.mtime_ns).await?))
            }
        }
    }

    /// Gives the file its name. In S3 that is left to the caller, who gets the upload's id.
    pub(crate) async fn finish(mut self) -> io::Result<Option<String>> {
        let Dir::Posix(dir) = &self.dir else {
            self.settled = true;
            return Ok(Some(self.id.clone()));
        };
        let (attr, name) = (self.attr, self.name.clone());
        let finish = move |dir: &PosixDir, hidden: &[u8]| {
            seal(&dir.open_file(hidden, nix::fcntl::OFlag::O_WRONLY)?, &attr)?;
            dir.rename(hidden, dir, &name)
        };
        let finished = dir.with(self.id.as_bytes(), finish).await;
        match finished {
            Ok(()) => self.settled = true,
            Err(_) => self.discard().await,
        }
        finished.map(|()| None)
    }

    pub(crate) async fn discard(mut self) {
        self.removal().await;
        self.settled = true;
    }

    fn removal(&self) -> impl Future<Output = ()> + Send + use<> {
        let (dir, name, id) = (self.dir.clone(), self.name.clone(), self.id.clone());
        async move {
            let removed = match dir {
                Dir::Posix(dir) => dir.with(id.as_bytes(), |dir, id| dir.remove(id, false)).await,
                Dir::S3(bucket, path) => bucket.abort(&join(&path, &name), &id).await,
            };
            if let Err(error) = removed {
                tracing::warn!(draft = id, %error, "cannot remove an unfinished copy");
            }
        }
    }
}

impl Drop for LargeFile {
    fn drop(&mut self) {
        if !self.settled {
            detach(self.removal());
        }
    }
}
