//! One dataset, and the open directories of its source.

use mayfly_base::{Error, clock};
use mayfly_protocol::{Errno, Ino};
use mayfly_rpc::Call;
use mayfly_server::api::{Inode, Name};
use rkyv::{Archive, Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use crate::external::{Dir, DirAddress, Stat};
use crate::mount::Mount;
use crate::paths::{join, split};
use crate::report::shown;

/// Directories of a source that a daemon keeps open.
const OPEN_DIRS_MAX: usize = 256;

/// What is saved of a dataset. As a call, it makes the dataset known to a daemon.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct DatasetSpec {
    /// Names the dataset: the inode that it covers, or for a buffer a hash of its path.
    pub id: Ino,
    pub name: Name,
    /// The directories that lead to it, as they were. Their names cannot change any more.
    pub ancestors: Vec<Inode>,
    /// From the top of the mount.
    pub path: Vec<u8>,
    pub address: DirAddress,
    /// The name in `address`, if the dataset is one file.
    pub file: Option<Vec<u8>>,
    pub stat: Stat,
    /// It covers nothing, and only serves the bytes of a buffer's stubs.
    pub is_buffer: bool,
}

impl Call for DatasetSpec {
    type Reply = ();
}

/// A directory of the source has been replaced, or the source has been mounted again.
pub(super) struct Gone;

pub(crate) struct Dataset {
    pub spec: DatasetSpec,
    pub mount: Rc<Mount>,
    secret: [u8; 32],
    top: RefCell<Option<Dir>>,
    dirs: RefCell<HashMap<Vec<u8>, Dir>>,
}

impl DatasetSpec {
    /// Whether it is a buffer whose source was missing at the start.
    pub(super) fn is_missing_buffer(&self) -> bool {
        self.is_buffer && self.stat == Stat::default()
    }
}

impl Dataset {
    /// Without `top`, the source is opened when it is first needed.
    pub(crate) fn new(
        spec: DatasetSpec,
        top: Option<Dir>,
        mount: &Rc<Mount>,
        secret: [u8; 32],
    ) -> Dataset {
        Dataset { spec, mount: mount.clone(), secret, top: top.into(), dirs: RefCell::default() }
    }

    /// The source's directory that holds `path`, and its name there.
    pub(crate) async fn locate<'a>(&'a self, path: &'a [u8]) -> std::io::Result<(Dir, &'a [u8])> {
        let (dir, name) = split(path);
        Ok((self.dir(dir).await?, self.spec.file.as_deref().unwrap_or(name)))
    }

    pub(crate) async fn dir(&self, path: &[u8]) -> std::io::Result<Dir> {
        if let Some(dir) = self.dirs.borrow().get(path) {
            return Ok(dir.clone());
        }
        let top = self.top.borrow().clone();
        let top = match top {
            Some(top) => top,
            None => {
                let top = self.spec.address.open(&self.secret).await?;
                self.top.borrow_mut().get_or_insert(top).clone()
            }
        };
        let dir = top.descend(path).await?;
        if self.spec.is_buffer {
            // Write-back swaps directories.
            return Ok(dir);
        }
        let mut dirs = self.dirs.borrow_mut();
        if dirs.len() >= OPEN_DIRS_MAX {
            dirs.clear();
        }
        dirs.insert(path.into(), dir.clone());
        Ok(dir)
    }

    /// Closes the open directories if the one at `path` is gone.
    pub(super) async fn close_if_gone(&self, path: &[u8]) {
        _ = self.unchanged_for(path).await;
    }

    /// The time since a name last came or went in the directory at `path`; `None` in S3. If the
    /// directory is gone, the open ones are closed.
    pub(super) async fn unchanged_for(&self, path: &[u8]) -> Result<Option<Duration>, Gone> {
        let Ok(stat) = self.stat_open_dir(path).await else {
            if self.stat_open_dir(b"").await.is_err() {
                self.top.take();
            }
            self.dirs.borrow_mut().clear();
            return Err(Gone);
        };
        Ok(stat.map(|stat| match path.is_empty() && stat.ctime_ns != self.spec.stat.ctime_ns {
            // It may be the bare mount point.
            true => Duration::ZERO,
            false => Duration::from_nanos((clock::now_ns() - stat.ctime_ns).max(0) as u64),
        }))
    }

    async fn stat_open_dir(&self, path: &[u8]) -> Result<Option<Stat>, Gone> {
        match self.dir(path).await.or(Err(Gone))? {
            Dir::S3(..) => Ok(None),
            dir @ Dir::Posix(_) => match dir.stat(b"").await {
                Ok(stat @ Some(Stat { links: 1.., .. })) => Ok(stat),
                _ => Err(Gone),
            },
        }
    }

    /// Whether `path` is the mount or scratch, which a source may hold but a dataset leaves out.
    pub(crate) async fn is_own(&self, path: &[u8]) -> bool {
        self.spec.file.is_none()
            && self.spec.address.is_own_directory(self.mount.paths(), path).await
    }

    /// What a program and the log are told of a failure at the source.
    pub(crate) fn failure(&self, path: &[u8], error: std::io::Error) -> Error {
        let errno = match error.kind() {
            std::io::ErrorKind::PermissionDenied => Errno::EACCES,
            // Only what has been seen to exist is ever read or listed.
            std::io::ErrorKind::StaleNetworkFileHandle | std::io::ErrorKind::NotFound => {
                Errno::ESTALE
            }
            _ => Errno::EIO,
        };
        let path = shown(&join(&self.spec.path, path));
        let error = Error::new(errno, format!("cannot load {path} from its source: {error}"));
        tracing::warn!("{error}");
        error
    }
}
