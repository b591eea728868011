//! A source or destination as every daemon opens it, and what can be asked of either kind.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, ensure};
use rkyv::{Archive, Deserialize, Serialize};

use super::{Bucket, Directory, Extent, Fetched, Listed, Names, Stat, blocking, join, split};
use crate::staging::credentials::Credentials;
use crate::staging::{Location, Options};

const PAGE_NAMES: usize = 1024;

/// A folder outside, in a form that can be sent to a peer.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum Place {
    Posix { path: Vec<u8>, witness: Option<Witness> },
    S3 { bucket: String, key: String, sealed_credentials: Vec<u8> },
}

/// A name in a folder, by which a node knows that it sees the same folder as the node that was
/// asked. The same path can lead to a disk of its own on each.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Witness {
    pub name: Vec<u8>,
    pub version: (u64, i64, i64),
}

/// A source that exists.
pub(crate) struct Source {
    /// The source itself, or the folder that holds it.
    pub place: Place,
    pub top: Folder,
    /// The source's name in that folder, unless it is a directory.
    pub file: Option<Vec<u8>>,
    pub stat: Stat,
}

impl Source {
    /// Looks for a source. A symbolic link that the user names is followed.
    pub(crate) async fn find(
        location: &Location,
        options: &Options,
        secret: &[u8; 32],
    ) -> anyhow::Result<Source> {
        match location {
            Location::Path(path) => {
                let path = path.clone();
                blocking(move || Source::find_path(Path::new(&path))).await
            }
            Location::S3 { .. } => {
                let place = Place::of(location, options, secret).await?;
                let top = place.open(secret).await?;
                let stat = top.stat(b"").await?.context("no such object or prefix")?;
                if stat.kind() == mayfly_protocol::Kind::Directory {
                    return Ok(Source { place, top, file: None, stat });
                }
                let (place, name) = place.parent()?;
                Ok(Source { top: place.open(secret).await?, place, file: Some(name), stat })
            }
        }
    }

    fn find_path(path: &Path) -> anyhow::Result<Source> {
        let path = path.canonicalize()?;
        let (path, file) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !path.is_dir() => {
                (parent, Some(name.as_bytes().to_vec()))
            }
            _ => (&*path, None),
        };
        let top = Directory::open(path)?;
        let name = file.clone().unwrap_or(b".".into());
        let stat = top.stat(&name)?.context("it has just been removed")?;
        let witness = Some(Witness { name, version: stat.version() });
        let place = Place::Posix { path: path.as_os_str().as_bytes().into(), witness };
        Ok(Source { place, top: Folder::Posix(top), file, stat })
    }
}

impl Place {
    pub(crate) async fn of(
        location: &Location,
        options: &Options,
        secret: &[u8; 32],
    ) -> anyhow::Result<Place> {
        let (bucket, key) = match location {
            Location::Path(path) => {
                return Ok(Place::Posix { path: path.as_bytes().into(), witness: None });
            }
            Location::S3 { bucket, key } => (bucket, key),
        };
        let options = options.clone();
        let credentials = blocking(move || Credentials::gather(&options)).await?;
        let sealed_credentials = credentials.seal(secret)?;
        Ok(Place::S3 { bucket: bucket.into(), key: key.into(), sealed_credentials })
    }

    /// The folder above, and this place's name in it.
    pub(crate) fn parent(&self) -> anyhow::Result<(Place, Vec<u8>)> {
        let mut parent = self.clone();
        let name = match &mut parent {
            Place::Posix { path, .. } => {
                let name = split(path).1.to_vec();
                path.truncate(path.len() - name.len());
                name
            }
            Place::S3 { key, .. } => {
                let (folder, name) = split(key.as_bytes());
                let name = name.to_vec();
                key.truncate(folder.len());
                name
            }
        };
        ensure!(![&b""[..], b".", b".."].contains(&&name[..]), "a file needs a name there");
        Ok((parent, name))
    }

    pub(crate) fn set_witness(&mut self, new: Option<Witness>) {
        if let Place::Posix { witness, .. } = self {
            *witness = new;
        }
    }

    pub(crate) async fn open(&self, secret: &[u8; 32]) -> io::Result<Folder> {
        let (place, secret) = (self.clone(), *secret);
        blocking(move || match place {
            Place::Posix { path, witness } => {
                let top = Directory::open(Path::new(OsStr::from_bytes(&path)))?;
                if let Some(Witness { name, version }) = witness
                    && top.stat(&name)?.is_none_or(|stat| stat.version() != version)
                {
                    return Err(io::Error::other("that path leads to something else on this node"));
                }
                Ok(Folder::Posix(top))
            }
            Place::S3 { bucket, key, sealed_credentials } => {
                let bucket = Credentials::unseal(&sealed_credentials, &secret)
                    .and_then(|credentials| Bucket::open(&bucket, &key, &credentials));
                Ok(Folder::S3(Arc::new(bucket.map_err(io::Error::other)?), Vec::new()))
            }
        })
        .await
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn another_folder_at_the_same_path_is_not_taken_for_the_source() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("data");
        std::fs::create_dir(&path).unwrap();
        std::fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let place = Source::find_path(&path).unwrap().place;
        assert!(place.open(&[0; 32]).await.is_ok());
        std::fs::rename(&path, top.path().join("moved")).unwrap();
        std::fs::create_dir(&path).unwrap();
        assert!(place.open(&[0; 32]).await.is_err());
    }
}
