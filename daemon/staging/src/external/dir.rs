//! An open directory of a source or destination, and what can be asked of either kind.

use mayfly_server::api::Stat;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::file::{DirEntry, Extent, Fetched, FileEntry};
use super::pace;
use super::posix::{Names, PosixDir};
use super::s3::Bucket;
use super::threads::blocking;
use crate::paths::join;

const PAGE_NAMES: usize = 1024;

/// An open directory, or a path below a bucket's prefix.
#[derive(Clone)]
pub(crate) enum Dir {
    Posix(PosixDir),
    S3(Arc<Bucket>, Vec<u8>),
}

impl Dir {
    pub(crate) async fn descend(&self, path: &[u8]) -> io::Result<Dir> {
        match self {
            _ if path.is_empty() => Ok(self.clone()),
            Dir::Posix(dir) => dir.with(path, PosixDir::descend).await.map(Dir::Posix),
            Dir::S3(bucket, dir) => Ok(Dir::S3(bucket.clone(), join(dir, path))),
        }
    }

    /// Fails all requests to S3 through this directory and those of its tree, waiting ones too.
    pub(crate) fn cancel(&self) {
        if let Dir::S3(bucket, _) = self {
            bucket.cancel();
        }
    }

    /// Why requests to S3 are failing and being repeated, if they are.
    pub(crate) fn outage_reason(&self) -> Option<String> {
        match self {
            Dir::Posix(_) => None,
            Dir::S3(bucket, _) => bucket.outage_reason(),
        }
    }

    /// What is at `name`. The empty name is the directory itself.
    pub(crate) async fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match self {
            Dir::Posix(dir) if name.is_empty() => dir.with(b".", PosixDir::stat).await,
            Dir::Posix(dir) => dir.with(name, PosixDir::stat).await,
            Dir::S3(bucket, dir) => bucket.stat(&join(dir, name)).await,
        }
    }

    /// The target of the link that `stat` describes.
    pub(crate) async fn read_link(&self, name: &[u8], stat: &Stat) -> io::Result<Vec<u8>> {
        match self {
            Dir::Posix(dir) => dir.with(name, PosixDir::read_link).await,
            Dir::S3(bucket, above) => {
                Ok(bucket.read(&join(above, name), stat, 0..stat.size).await?.into())
            }
        }
    }

    pub(crate) async fn list(&self) -> io::Result<Listing> {
        Ok(match self {
            Dir::Posix(dir) => {
                let names = dir.with(b"", |dir, _| dir.names()).await?;
                Listing::Posix(Arc::new(Mutex::new(names)))
            }
            Dir::S3(bucket, path) => Listing::S3(bucket.clone(), path.clone(), None),
        })
    }

    /// The attributes of each name, and the bytes of as many as fit in `bytes_max` together.
    /// One thread does them in turn, which is cheaper than a hand-over for each.
    pub(crate) async fn fetch(
        &self,
        files: &[FileEntry],
        mut bytes_max: u64,
    ) -> Vec<io::Result<Fetched>> {
        let spent = |fetched: &io::Result<Fetched>| match fetched {
            Ok(Fetched { stat, content: Some(_) }) => stat.size,
            _ => 0,
        };
        match self {
            Dir::Posix(dir) => {
                let (dir, files) = (dir.clone(), files.to_vec());
                let fetch = move |(name, _): FileEntry| {
                    let fetched = dir.fetch(&name, bytes_max);
                    bytes_max = bytes_max.saturating_sub(spent(&fetched));
                    fetched
                };
                let all: Vec<_> = blocking(move || files.into_iter().map(fetch).collect()).await;
                pace::pay(all.iter().map(spent)).await;
                all
            }
            Dir::S3(bucket, dir) => {
                let mut all = Vec::new();
                for (name, listed) in files {
                    let fetched = bucket.fetch(&join(dir, name), listed.as_ref(), bytes_max).await;
                    bytes_max = bytes_max.saturating_sub(spent(&fetched));
                    all.push(fetched);
                }
                all
            }
        }
    }

    /// The attributes of each name, as cheaply as they can be had.
    pub(crate) async fn stat_all(&self, files: Vec<FileEntry>) -> Vec<io::Result<Option<Stat>>> {
        let Dir::Posix(dir) = self.clone() else {
            return files.into_iter().map(|(_, listed)| Ok(listed)).collect();
        };
        blocking(move || files.iter().map(|(name, _)| dir.stat(name)).collect()).await
    }

    /// The data within `range`, provided that the file is still the one that `stat` describes.
    pub(crate) async fn read(
        &self,
        name: &[u8],
        stat: &Stat,
        range: Range<u64>,
    ) -> io::Result<Vec<Extent>> {
        match self {
            Dir::Posix(dir) => {
                let stat = stat.clone();
                let extents = dir.with(name, move |dir, name| dir.read(name, &stat, range)).await?;
                pace::pay([extents.iter().map(|(_, bytes)| bytes.len() as u64).sum()]).await;
                Ok(extents)
            }
            Dir::S3(bucket, dir) => {
                Ok(vec![(range.start, bucket.read(&join(dir, name), stat, range).await?)])
            }
        }
    }

    /// The first run of data at or after `offset`.
    pub(crate) async fn next_data(
        &self,
        name: &[u8],
        stat: &Stat,
        offset: u64,
    ) -> io::Result<Option<Range<u64>>> {
        match self {
            Dir::Posix(dir) if stat.allocated < stat.size => {
                let stat = stat.clone();
                dir.with(name, move |dir, name| dir.next_data(name, &stat, offset)).await
            }
            _ => Ok((offset < stat.size).then_some(offset..stat.size)),
        }
    }
}

/// A listing in progress.
pub(crate) enum Listing {
    Posix(Arc<Mutex<Names>>),
    S3(Arc<Bucket>, Vec<u8>, Option<String>),
    Ended,
}

impl Listing {
    /// Some more names, possibly none, or `None` at the end.
    pub(crate) async fn next_page(&mut self) -> io::Result<Option<Vec<DirEntry>>> {
        let (page, ended) = match self {
            Listing::Ended => return Ok(None),
            Listing::Posix(names) => {
                let names = names.clone();
                let read = move || {
                    names.lock().unwrap_or_else(PoisonError::into_inner).next_page(PAGE_NAMES)
                };
                let page = blocking(read).await?;
                let ended = page.len() < PAGE_NAMES;
                (page, ended)
            }
            Listing::S3(bucket, path, token) => {
                let page = bucket.list(path, token.clone()).await?;
                *token = page.next;
                (page.names, token.is_none())
            }
        };
        if ended {
            *self = Listing::Ended;
        }
        Ok(Some(page))
    }
}
