//! The catalog: what this daemon has learnt of the names in datasets.
//!
//! An id comes from the hash of the path, so a listing can give ids without looking anything up,
//! and nodes agree on them. Where two paths collide, a daemon gives the later one the next id;
//! that is why daemons name an item to each other by its path.

use std::io;

use mayfly_protocol::limits::BLOCK_BYTES;
use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::Dataset;
use crate::cache::SourceNames;
use crate::error::{Result, ensure};
use crate::home::{Described, Inode, InodeLink, Name};
use crate::node::Node;
use crate::peer::Call;
use crate::placement::{in_dataset, next_dataset_id};
use crate::staging::external::{Dir, Import, PosixDir, Stat, import_symlink};
use crate::staging::paths::{join, split};
use crate::staging::{is_key_segment, printable};
use crate::store::{Batch, OpId, Record, Side, Table};
use crate::user::USER;

const OBJECT_LINK_BYTES_MAX: u64 = 1024;

/// One path of a dataset, as the source described it when it was first asked.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Item {
    pub(super) dataset: Ino,
    pub(super) path: Vec<u8>,
    pub(super) stat: Stat,
    target: Vec<u8>,
    /// Where a file's bytes are, if the source has only a link to them.
    pub(super) origin: Option<Vec<u8>>,
}

impl Record for Item {
    const TABLE: Table = Table::DatasetItem;
}

impl Node {
    /// The path's id here, and its record if there is one.
    fn place_item(&self, dataset: Ino, path: &[u8]) -> Result<(Ino, Option<Item>)> {
        let mut ino = self.placement.dataset_id(dataset, path);
        loop {
            match self.store.get::<Item>(Side::Own, ino.0, 0)? {
                Some(item) if (item.dataset, &*item.path) != (dataset, path) => {
                    ino = next_dataset_id(ino);
                }
                item => return Ok((ino, item)),
            }
        }
    }

    pub(super) fn item(&self, ino: Ino) -> Result<Item> {
        Ok(self.store.get(Side::Own, ino.0, 0)?.ok_or(Errno::ESTALE)?)
    }

    /// Enters an item, unless its path is known already: the first description stands.
    pub(super) fn adopt_item(&self, item: Item) -> Result<(Ino, Item)> {
        match self.place_item(item.dataset, &item.path)? {
            (ino, Some(known)) => Ok((ino, known)),
            (ino, None) => {
                self.store.commit(Batch::default().put(ino.0, 0, &item)).map(|()| (ino, item))
            }
        }
    }

    /// Finds a path whose parent is a directory. `listed` is what a listing has said of it.
    pub(super) async fn find_item(
        &self,
        dataset: Ino,
        path: &[u8],
        listed: Option<Stat>,
    ) -> Result<(Ino, Item)> {
        let ino = match self.place_item(dataset, path)? {
            (ino, Some(item)) => return Ok((ino, item)),
            (ino, None) => ino,
        };
        ensure(!self.datasets.misses.is_missing(dataset, path), Errno::ENOENT)?;
        let call = DescribeItem { dataset, path: path.into(), listed };
        match Box::pin(self.ask_owner(ino.owner(), call)).await? {
            Some(item) => self.adopt_item(item),
            None => {
                // An owner has entered it, if it asked the source.
                if ino.owner() != self.rank() {
                    self.datasets.misses.enter(dataset, path);
                }
                Err(Errno::ENOENT.into())
            }
        }
    }

    fn top_item(&self, dataset: &Dataset) -> Result<(Ino, Item)> {
        let stat = normalized(dataset.spec.stat.clone());
        self.adopt_item(Item {
            dataset: dataset.spec.id,
            path: Vec::new(),
            stat,
            target: Vec::new(),
            origin: None,
        })
    }

    fn describe_as(&self, ino: Ino, item: Item, name: Name) -> Described {
        let (attr, links) =
            (self.attr_of(ino, &item), vec![InodeLink { id: OpId::default(), moves: 0, name }]);
        Described {
            inode: Inode { attr, links, ..Inode::new(attr.mode, attr.uid, attr.gid, item.target) },
            ticket: None,
        }
    }

    pub(super) fn attr_of(&self, ino: Ino, Item { stat, .. }: &Item) -> Attr {
        Attr {
            ino,
            mode: stat.mode,
            // For a directory, this tells `find` that it cannot count on the number of links.
            links: 1,
            uid: USER.uid,
            gid: USER.gid,
            device: 0,
            immutable: true,
            size: stat.size,
            allocated: stat.size.next_multiple_of(BLOCK_BYTES),
            atime_ns: stat.mtime_ns,
            mtime_ns: stat.mtime_ns,
            ctime_ns: stat.ctime_ns,
        }
    }

    /// An item's path in the mount, for people.
    pub(super) fn describe_item(&self, item: &Item) -> String {
        let top = self.dataset(item.dataset).map(|dataset| dataset.spec.path.clone());
        printable(&join(&top.unwrap_or_default(), &item.path))
    }
}

impl SourceNames for Node {
    async fn lookup_in_dataset(&self, name: &Name) -> Result<Option<Described>> {
        let directory = name.directory;
        let (ino, item) = if in_dataset(directory) {
            let parent = self.item(directory)?;
            ensure(parent.stat.kind() == Kind::Directory, Errno::ENOTDIR)?;
            Box::pin(self.find_item(parent.dataset, &join(&parent.path, &name.bytes), None)).await?
        } else {
            let attached = self.datasets.attached.borrow();
            match attached.iter().find(|dataset| dataset.spec.name == *name) {
                Some(dataset) => self.top_item(dataset)?,
                None => return Ok(None),
            }
        };
        Ok(Some(self.describe_as(ino, item, name.clone())))
    }

    fn describe_in_dataset(&self, ino: Ino) -> Result<Described> {
        let item = self.item(ino)?;
        let name = match split(&item.path) {
            (_, b"") => self.dataset(item.dataset)?.spec.name.clone(),
            (parent, name) => Name::new(self.place_item(item.dataset, parent)?.0, name),
        };
        Ok(self.describe_as(ino, item, name))
    }

    fn leads_to_dataset(&self, name: &Name) -> bool {
        self.datasets.attached.borrow().iter().any(|dataset| dataset.spec.name == *name)
            || self.dataset_ancestor(|inode| inode.has_name(name)).is_some()
    }

    fn dataset_ancestor(&self, wanted: impl Fn(&Inode) -> bool) -> Option<Described> {
        let attached = self.datasets.attached.borrow();
        let inode = attached
            .iter()
            .flat_map(|dataset| &dataset.spec.ancestors)
            .find(|inode| wanted(inode))?;
        Some(Described { inode: inode.clone(), ticket: None })
    }
}

/// Only a request for each object would tell its mode and time, so those of its listing stand.
fn normalized(stat: Stat) -> Stat {
    match stat.tag {
        Some(_) if may_be_link(&stat) && stat.kind() == Kind::Symlink => stat,
        Some(_) => Stat { mode: libc::S_IFREG | 0o644, mtime_ns: stat.ctime_ns, ..stat },
        None => stat,
    }
}

/// Whether an object is of a size at which it is worth a request to see if it is a link.
fn may_be_link(stat: &Stat) -> bool {
    stat.tag.is_some() && (1..=OBJECT_LINK_BYTES_MAX).contains(&stat.size)
}

/// Asks a path's owner what is there.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct DescribeItem {
    dataset: Ino,
    path: Vec<u8>,
    listed: Option<Stat>,
}

impl Call for DescribeItem {
    type Reply = Result<Option<Item>>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        let DescribeItem { dataset: id, path, listed } = self;
        let dataset = node.dataset(id)?;
        if path.is_empty() {
            return Ok(Ok(Some(node.top_item(&dataset)?.1)));
        }
        let _gate = node.datasets.names.enter(node.placement.dataset_id(id, &path)).await;
        if let (_, Some(item)) = node.place_item(id, &path)? {
            return Ok(Ok(Some(item)));
        }
        if node.datasets.misses.is_missing(id, &path) || dataset.is_own(node, &path).await {
            return Ok(Ok(None));
        }
        let mut described = describe(node, &dataset, &path, listed).await;
        if !matches!(described, Ok(Some(_))) && dataset.close_if_gone(node, split(&path).0).await {
            described = describe(node, &dataset, &path, None).await;
        }
        Ok(match described {
            Ok(Some(item)) => Ok(Some(node.adopt_item(item)?.1)),
            Ok(None) => {
                node.datasets.misses.enter(id, &path);
                Ok(None)
            }
            Err(error) => Err(dataset.failure(&path, error)),
        })
    }
}

/// What the source has at `path`. `listed` is what a listing has said of it.
pub(super) async fn describe(
    node: &Node,
    dataset: &Dataset,
    path: &[u8],
    listed: Option<Stat>,
) -> io::Result<Option<Item>> {
    let (folder, name) = dataset.locate(node, path).await?;
    let stat = match (&folder, listed) {
        (Dir::S3(bucket, above), Some(listed)) if may_be_link(&listed) => {
            bucket.head(&join(above, name)).await?
        }
        (_, Some(listed)) => Some(listed),
        (Dir::S3(..), _) if !str::from_utf8(name).is_ok_and(is_key_segment) => None,
        _ => folder.stat(name).await?,
    };
    let Some(stat) = stat.map(normalized) else { return Ok(None) };
    let mut item = Item {
        dataset: dataset.spec.id,
        path: path.into(),
        stat,
        target: Vec::new(),
        origin: None,
    };
    if item.stat.kind() == Kind::Symlink {
        let target = match &folder {
            Dir::Posix(folder) => folder.with(name, PosixDir::read_link).await?,
            Dir::S3(bucket, above) => {
                bucket.read(&join(above, name), &item.stat, 0..item.stat.size).await?.into()
            }
        };
        match import_symlink(
            crate::staging::of(node).mount.paths(),
            (&dataset.spec.place, &folder),
            path,
            target,
        )
        .await?
        {
            Import::Link(target) => (item.stat.size, item.target) = (target.len() as u64, target),
            Import::File { origin, stat } => {
                (item.stat, item.origin) = (normalized(stat), Some(origin))
            }
        }
    }
    Ok(Some(item))
}
