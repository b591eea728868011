//! Datasets: read-only views of a source, loaded as they are used.
//!
//! A dataset covers an empty directory or file, as a mount does. Below that, nothing is a record
//! of a home: whatever a daemon holds of a dataset is a cache, which needs no recall since the
//! dataset never changes. Each name, listing and chunk has an *owner*, by the hash of its path.
//! Only the owner asks the source, so the job asks once. If the owner is down, any daemon does.

mod catalog;
mod chunks;
mod listing;
mod loading;
mod misses;
mod preload;
mod source;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

pub(crate) use self::catalog::{DescribeItem, Item};
pub(crate) use self::chunks::AuditKept;
pub(crate) use self::listing::ListSource;
pub(crate) use self::loading::{FetchFromSource, PassOnFromSource};
pub(crate) use self::preload::{PreloadDir, PreloadFiles};
pub(crate) use self::source::CompareSeen;
use crate::error::{Error, Result};
use crate::fs::NewInode;
use crate::gate::Gates;
use crate::home::{Inode, Name};
use crate::node::Node;
use crate::peer::{Call, Numbered};
use crate::staging::external::{Dir, DirAddress, Source, Stat};
use crate::staging::paths::{components, join, split};
use crate::staging::{Location, Options, printable, saved};

const SAVED_AS: &str = "datasets";
/// Directories of a source that a daemon keeps open.
const OPEN_FOLDERS_MAX: usize = 256;

/// Makes a dataset known to a daemon. It is also what is saved of one.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct AttachDataset {
    /// The inode that the dataset covers, which also names the dataset.
    id: Ino,
    name: Name,
    /// The directories that lead to it, as they were. Their names cannot change any more.
    ancestors: Vec<Inode>,
    /// From the top of the mount.
    path: Vec<u8>,
    place: DirAddress,
    /// The name in `place`, if the dataset is one file.
    file: Option<Vec<u8>>,
    stat: Stat,
}

struct Dataset {
    spec: AttachDataset,
    top: RefCell<Option<Dir>>,
    folders: RefCell<HashMap<Vec<u8>, Dir>>,
}

/// What one daemon knows of all datasets, beside its records.
#[derive(Default)]
pub(crate) struct Datasets {
    attached: RefCell<Vec<Rc<Dataset>>>,
    /// Held while a name is being asked for.
    names: Gates<Ino>,
    misses: misses::Misses,
    listings: listing::Readers,
    chunks: chunks::Chunks,
    loads: loading::Loads,
    comparisons: source::Comparisons,
    preloads: preload::Turns,
}

/// Shows `source` at `path`, at once and on every node.
pub(crate) async fn attach_dataset(
    node: &Node,
    source: &Location,
    path: &[u8],
    options: &Options,
) -> anyhow::Result<()> {
    let attached = async {
        ensure!(!path.is_empty(), "a dataset needs a name in the mount");
        let Source { address: place, file, stat, .. } =
            Source::find(source, options, &node.settings.secret).await?;
        ensure!(
            matches!(stat.kind(), Kind::Directory | Kind::File),
            "it is neither a file nor a folder"
        );
        let (id, name, ancestors) = make_cover(node, path, stat.kind()).await?;
        let spec = AttachDataset { id, name, ancestors, path: path.into(), place, file, stat };
        node.call_each(node.placement.ranks(), spec).await?;
        preload::start(node, node.dataset(id)?);
        Ok(())
    };
    attached.await.with_context(|| format!("cannot show {source} at {}", printable(path)))
}

/// Makes what the dataset will cover, so that its name shows in its parent's listing.
async fn make_cover(
    node: &Node,
    path: &[u8],
    kind: Kind,
) -> anyhow::Result<(Ino, Name, Vec<Inode>)> {
    let (mount, (above, name)) = (crate::staging::of(node).mount.clone(), split(path));
    let mut directory = Ino::ROOT;
    let mut ancestors = vec![node.current(directory).await?.inode(Inode::clone)];
    for name in components(above) {
        directory = mount.make_directory(directory, name).await?;
        ancestors.push(node.current(directory).await?.inode(Inode::clone));
    }
    let mode = if kind == Kind::Directory { libc::S_IFDIR } else { libc::S_IFREG };
    match node
        .make(&mount.caller(), directory, name, NewInode { mode, ..NewInode::default() })
        .await
    {
        Err(error) if error.errno == Errno::EEXIST => {
            bail!("that path is in use; give the dataset one of its own")
        }
        made => Ok((made?.ino, Name::new(directory, name), ancestors)),
    }
}

impl Call for AttachDataset {
    type Reply = ();

    async fn serve(mut self, node: &Node, _from: Rank) -> Result<()> {
        let top = self.place.open(&node.settings.secret).await.map_err(|error| {
            Error::io(format!(
                "node {} cannot open it: {error}; use --stage-in for what only one node sees",
                node.rank()
            ))
        })?;
        self.place.set_sentinel(None);
        node.forget_name(&self.name);
        let mut attached = node.datasets.attached.borrow_mut();
        if attached.iter().all(|dataset| dataset.spec.id != self.id) {
            attached.push(Rc::new(Dataset {
                spec: self,
                top: Some(top).into(),
                folders: RefCell::default(),
            }));
        }
        saved::store(
            &node.settings.scratch,
            SAVED_AS,
            &Vec::from_iter(attached.iter().map(|dataset| dataset.spec.clone())),
        )
    }
}

impl Node {
    /// Attaches again what was attached before this daemon was restarted.
    pub(crate) fn load_datasets(&self) -> Result<()> {
        let open =
            |spec| Rc::new(Dataset { spec, top: RefCell::default(), folders: RefCell::default() });
        *self.datasets.attached.borrow_mut() =
            saved::load(&self.settings.scratch, SAVED_AS)?.into_iter().map(open).collect();
        self.count_kept_chunks()
    }

    fn dataset(&self, id: Ino) -> Result<Rc<Dataset>> {
        let attached = self.datasets.attached.borrow();
        Ok(attached.iter().find(|dataset| dataset.spec.id == id).ok_or(Errno::ESTALE)?.clone())
    }

    /// Asks an owner, or does its work here if it is down. The inner error is the source's.
    async fn ask_owner<T, C: Numbered<Reply = Result<T>> + Clone>(
        &self,
        owner: Rank,
        call: C,
    ) -> Result<T> {
        if owner != self.rank()
            && let Ok(reply) = self.call(owner, call.clone()).await
        {
            return reply;
        }
        self.call(self.rank(), call).await?
    }
}

impl Dataset {
    /// The source's folder that holds `path`, and its name there.
    async fn locate<'a>(&'a self, node: &Node, path: &'a [u8]) -> std::io::Result<(Dir, &'a [u8])> {
        let (folder, name) = split(path);
        Ok((self.folder(node, folder).await?, self.spec.file.as_deref().unwrap_or(name)))
    }

    async fn folder(&self, node: &Node, path: &[u8]) -> std::io::Result<Dir> {
        if let Some(folder) = self.folders.borrow().get(path) {
            return Ok(folder.clone());
        }
        let top = self.top.borrow().clone();
        let top = match top {
            Some(top) => top,
            None => {
                let top = self.spec.place.open(&node.settings.secret).await?;
                self.top.borrow_mut().get_or_insert(top).clone()
            }
        };
        let folder = top.descend(path).await?;
        let mut folders = self.folders.borrow_mut();
        if folders.len() >= OPEN_FOLDERS_MAX {
            folders.clear();
        }
        folders.insert(path.into(), folder.clone());
        Ok(folder)
    }

    /// Closes the open directories if the one at `path` is gone, as when it has been replaced or
    /// the source mounted again, and says whether it was.
    async fn close_if_gone(&self, node: &Node, path: &[u8]) -> bool {
        let is_gone = async |path| match self.folder(node, path).await {
            Ok(folder @ Dir::Posix(_)) => {
                !matches!(folder.stat(b"").await, Ok(Some(Stat { links: 1.., .. })))
            }
            Ok(Dir::S3(..)) => false,
            Err(_) => true,
        };
        if !is_gone(path).await {
            return false;
        }
        if is_gone(b"").await {
            self.top.take();
        }
        self.folders.borrow_mut().clear();
        true
    }

    /// Whether `path` is the mount or scratch, which a source may hold but a dataset leaves out.
    async fn is_own(&self, node: &Node, path: &[u8]) -> bool {
        self.spec.file.is_none()
            && self.spec.place.is_own_directory(crate::staging::of(node).mount.paths(), path).await
    }

    /// What a program and the log are told of a failure at the source.
    fn failure(&self, path: &[u8], error: std::io::Error) -> Error {
        let errno = match error.kind() {
            std::io::ErrorKind::PermissionDenied => Errno::EACCES,
            // Only what has been seen to exist is ever read or listed.
            std::io::ErrorKind::StaleNetworkFileHandle | std::io::ErrorKind::NotFound => {
                Errno::ESTALE
            }
            _ => Errno::EIO,
        };
        let path = printable(&join(&self.spec.path, path));
        let error = Error::new(errno, format!("cannot load {path} from its source: {error}"));
        tracing::warn!("{error}");
        error
    }
}
