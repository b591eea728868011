//! A source or destination in the form that is sent to every daemon, and how each opens it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rkyv::{Archive, Deserialize, Serialize};

use super::{Bucket, Directory, Folder, Stat, blocking, split};
use crate::staging::credentials::Credentials;
use crate::staging::{Location, Options};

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
