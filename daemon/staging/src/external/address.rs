//! A source or destination in the form that is sent to every daemon, and how each opens it.

use mayfly_protocol::Kind;
use mayfly_server::api::Stat;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rkyv::{Archive, Deserialize, Serialize};

use super::dir::Dir;
use super::posix::PosixDir;
use super::s3::{Bucket, Credentials};
use super::threads::blocking;
use crate::instance_paths::InstancePaths;
use crate::location::{Location, Options};
use crate::paths::{as_path, join, split};

/// The folders that are searched for a sentinel, and the names in each.
const SENTINEL_SEARCH_MAX: usize = 16;

/// A directory of a source or destination, in a form that can be sent to a peer.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) enum DirAddress {
    /// A node must find one of the sentinels as it is described, if there are any.
    Posix {
        path: Vec<u8>,
        sentinels: Vec<Sentinel>,
    },
    S3 {
        bucket: String,
        key: String,
        sealed_credentials: Vec<u8>,
    },
}

/// A name in a directory, by which a node knows that it sees the same directory as the node that
/// was asked. The same path can lead to a disk of its own on each.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Sentinel {
    pub name: Vec<u8>,
    pub version: (u64, i64, i64),
}

impl Sentinel {
    /// A file near the top. NFS and Mountpoint for S3 give a folder other times on each node.
    fn first_file(top: &PosixDir) -> Option<Sentinel> {
        let mut open = vec![Vec::new()];
        for _ in 0..SENTINEL_SEARCH_MAX {
            // Depth first, since a dataset's upper folders may hold only folders.
            let path = open.pop()?;
            let Ok(dir) = top.descend(&path) else { continue };
            for name in dir.first_names(SENTINEL_SEARCH_MAX).unwrap_or_default() {
                match dir.stat(&name) {
                    Ok(Some(stat)) if stat.kind() == Kind::Directory => {
                        open.push(join(&path, &name))
                    }
                    Ok(Some(stat)) => {
                        return Some(Sentinel {
                            name: join(&path, &name),
                            version: stat.version(),
                        });
                    }
                    _ => {}
                }
            }
        }
        None
    }

    fn is_in(&self, top: &PosixDir) -> bool {
        let (dir, name) = split(&self.name);
        matches!(top.descend(dir).and_then(|dir| dir.stat(name)), Ok(Some(stat)) if stat.version() == self.version)
    }
}

/// A source that exists.
pub(crate) struct Source {
    /// The source itself, or the directory that holds it.
    pub address: DirAddress,
    pub top: Dir,
    /// The source's name in that directory, unless it is a directory.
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
                let address = DirAddress::of(location, options, secret).await?;
                let top = address.open(secret).await?;
                let stat = top.stat(b"").await?.context("no such object or prefix")?;
                if stat.kind() == Kind::Directory {
                    return Ok(Source { address, top, file: None, stat });
                }
                let (address, name) = address.parent()?;
                Ok(Source { top: address.open(secret).await?, address, file: Some(name), stat })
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
        let top = PosixDir::open(path)?;
        let name = file.clone().unwrap_or(b".".into());
        let stat = top.stat(&name)?.context("it has just been removed")?;
        let mut sentinels = vec![Sentinel { name, version: stat.version() }];
        sentinels.extend(file.is_none().then(|| Sentinel::first_file(&top)).flatten());
        let address = DirAddress::Posix { path: path.as_os_str().as_bytes().into(), sentinels };
        Ok(Source { address, top: Dir::Posix(top), file, stat })
    }
}

impl DirAddress {
    pub(crate) async fn of(
        location: &Location,
        options: &Options,
        secret: &[u8; 32],
    ) -> anyhow::Result<DirAddress> {
        let (bucket, key) = match location {
            Location::Path(path) => {
                return Ok(DirAddress::Posix {
                    path: path.as_bytes().into(),
                    sentinels: Vec::new(),
                });
            }
            Location::S3 { bucket, key } => (bucket, key),
        };
        let options = options.clone();
        let credentials = blocking(move || Credentials::gather(&options)).await?;
        let sealed_credentials = credentials.seal(secret)?;
        Ok(DirAddress::S3 { bucket: bucket.into(), key: key.into(), sealed_credentials })
    }

    /// The directory above, and this one's name in it.
    pub(crate) fn parent(&self) -> anyhow::Result<(DirAddress, Vec<u8>)> {
        let mut parent = self.clone();
        let name = match &mut parent {
            DirAddress::Posix { path, .. } => {
                let name = split(path).1.to_vec();
                path.truncate(path.len() - name.len());
                name
            }
            DirAddress::S3 { key, .. } => {
                let (dir, name) = split(key.as_bytes());
                let name = name.to_vec();
                key.truncate(dir.len());
                name
            }
        };
        ensure!(![&b""[..], b".", b".."].contains(&&name[..]), "a file needs a name there");
        Ok((parent, name))
    }

    /// Whether `path`, from here, is a mount or a private directory of the instance.
    pub(crate) async fn is_own_directory(&self, paths: Arc<InstancePaths>, path: &[u8]) -> bool {
        let DirAddress::Posix { path: top, .. } = self else { return false };
        let path = as_path(&join(top, path)).to_owned();
        let is_candidate = paths.own_directories().any(|own| own.file_name() == path.file_name());
        is_candidate && blocking(move || paths.is_own(&path)).await
    }

    pub(crate) fn set_sentinel(&mut self, new: Option<Sentinel>) {
        if let DirAddress::Posix { sentinels, .. } = self {
            *sentinels = Vec::from_iter(new);
        }
    }

    pub(crate) async fn open(&self, secret: &[u8; 32]) -> io::Result<Dir> {
        let (address, secret) = (self.clone(), *secret);
        blocking(move || match address {
            DirAddress::Posix { path, sentinels } => {
                let top = PosixDir::open(as_path(&path))?;
                if !sentinels.is_empty() && !sentinels.iter().any(|it| it.is_in(&top)) {
                    return Err(io::Error::other("that path leads to something else on this node"));
                }
                Ok(Dir::Posix(top))
            }
            DirAddress::S3 { bucket, key, sealed_credentials } => {
                let bucket = Credentials::unseal(&sealed_credentials, &secret)
                    .and_then(|credentials| Bucket::open(&bucket, &key, &credentials));
                Ok(Dir::S3(Arc::new(bucket.map_err(io::Error::other)?), Vec::new()))
            }
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn another_dir_at_the_same_path_is_not_taken_for_the_source() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("data");
        std::fs::create_dir(&path).unwrap();
        std::fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let address = Source::find_path(&path).unwrap().address;
        assert!(address.open(&[0; 32]).await.is_ok());
        std::fs::rename(&path, top.path().join("moved")).unwrap();
        std::fs::create_dir(&path).unwrap();
        assert!(address.open(&[0; 32]).await.is_err());
    }
}
