//! An open folder outside, and what can be asked of either kind.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::posix::Names;
use super::{Bucket, Directory, Extent, Fetched, Listed, Stat, blocking, join};

const PAGE_NAMES: usize = 1024;

/// An open directory, or a path below a bucket's prefix.
#[derive(Clone)]
pub(crate) enum Folder {
    Posix(Directory),
    S3(Arc<Bucket>, Vec<u8>),
}

/// A name, with the attributes that its listing gave.
pub(crate) type Leaf = (Vec<u8>, Option<Stat>);

impl Folder {
    pub(crate) async fn descend(&self, path: &[u8]) -> io::Result<Folder> {
        match self {
            _ if path.is_empty() => Ok(self.clone()),
            Folder::Posix(folder) => folder.with(path, Directory::descend).await.map(Folder::Posix),
            Folder::S3(bucket, folder) => Ok(Folder::S3(bucket.clone(), join(folder, path))),
        }
    }

    /// Fails all requests to S3 through this folder and those of its tree, waiting ones too.
    pub(crate) fn cancel(&self) {
        if let Folder::S3(bucket, _) = self {
            bucket.cancel();
        }
    }

    /// Why requests to S3 are failing and being repeated, if they are.
    pub(crate) fn trouble(&self) -> Option<String> {
        match self {
            Folder::Posix(_) => None,
            Folder::S3(bucket, _) => bucket.trouble(),
        }
    }

    /// What is at `name`. The empty name is the folder itself.
    pub(crate) async fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match self {
            Folder::Posix(folder) if name.is_empty() => folder.with(b".", Directory::stat).await,
            Folder::Posix(folder) => folder.with(name, Directory::stat).await,
            Folder::S3(bucket, folder) => bucket.stat(&join(folder, name)).await,
        }
    }

    pub(crate) async fn list(&self) -> io::Result<Listing> {
        Ok(match self {
            Folder::Posix(folder) => {
                let names = folder.with(b"", |folder, _| folder.names()).await?;
                Listing::Posix(Arc::new(Mutex::new(names)))
            }
            Folder::S3(bucket, path) => Listing::S3(bucket.clone(), path.clone(), None),
        })
    }

    /// The attributes of each name, and the bytes of as many as fit in `bytes_max` together.
    /// One thread does them in turn, which is cheaper than a hand-over for each.
    pub(crate) async fn fetch(
        &self,
        leaves: &[Leaf],
        mut bytes_max: u64,
    ) -> Vec<io::Result<Fetched>> {
        let spent = |fetched: &io::Result<Fetched>| match fetched {
            Ok(Fetched { stat, content: Some(_) }) => stat.size,
            _ => 0,
        };
        match self {
            Folder::Posix(folder) => {
                let (folder, leaves) = (folder.clone(), leaves.to_vec());
                let fetch = move |(name, _): Leaf| {
                    let fetched = folder.fetch(&name, bytes_max);
                    bytes_max = bytes_max.saturating_sub(spent(&fetched));
                    fetched
                };
                blocking(move || leaves.into_iter().map(fetch).collect()).await
            }
            Folder::S3(bucket, folder) => {
                let mut all = Vec::new();
                for (name, listed) in leaves {
                    let fetched =
                        bucket.fetch(&join(folder, name), listed.as_ref(), bytes_max).await;
                    bytes_max = bytes_max.saturating_sub(spent(&fetched));
                    all.push(fetched);
                }
                all
            }
        }
    }

    /// The attributes of each name, as cheaply as they can be had.
    pub(crate) async fn stat_all(&self, leaves: Vec<Leaf>) -> Vec<io::Result<Option<Stat>>> {
        let Folder::Posix(folder) = self.clone() else {
            return leaves.into_iter().map(|(_, listed)| Ok(listed)).collect();
        };
        blocking(move || leaves.iter().map(|(name, _)| folder.stat(name)).collect()).await
    }

    /// The data within `range`, provided that the file is still the one that `stat` describes.
    pub(crate) async fn read(
        &self,
        name: &[u8],
        stat: &Stat,
        range: Range<u64>,
    ) -> io::Result<Vec<Extent>> {
        match self {
            Folder::Posix(folder) => {
                let stat = stat.clone();
                folder.with(name, move |folder, name| folder.read(name, &stat, range)).await
            }
            Folder::S3(bucket, folder) => {
                Ok(vec![(range.start, bucket.read(&join(folder, name), stat, range).await?)])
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
            Folder::Posix(folder) if stat.allocated < stat.size => {
                let stat = stat.clone();
                folder.with(name, move |folder, name| folder.next_data(name, &stat, offset)).await
            }
            _ => Ok((offset < stat.size).then_some(offset..stat.size)),
        }
    }
}

impl Directory {
    /// Runs blocking calls about one name on another thread.
    pub(crate) async fn with<T: Send + 'static>(
        &self,
        name: &[u8],
        work: impl FnOnce(&Directory, &[u8]) -> T + Send + 'static,
    ) -> T {
        let (folder, name) = (self.clone(), name.to_vec());
        blocking(move || work(&folder, &name)).await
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
    pub(crate) async fn next_page(&mut self) -> io::Result<Option<Vec<Listed>>> {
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
