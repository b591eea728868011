//! The catalog: what this daemon has learnt of the names in datasets.
//!
//! An id comes from the hash of the path, so a listing can give ids without looking anything up,
//! and nodes agree on them. Where two paths collide, a daemon gives the later one the next id;
//! that is why daemons name an item to each other by its path.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{KeyedLock, Result, assemble, clock, ensure};
use mayfly_cluster::{Layout, in_dataset, next_dataset_id};
use mayfly_protocol::{Errno, Ino, Kind, Partition};
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_server::api::{Described, Name};
use mayfly_storage::metadata::{Batch, MetadataStore};
use rkyv::{Archive, Deserialize, Serialize};

use super::item::{Item, describe_at_source, described};
use super::misses::Misses;
use super::source::{Dataset, DatasetSpec, Gone};
use crate::external::Stat;
use crate::paths::{join, split};

/// An item, or for how long its name counts as missing.
type Answer = Result<Item, Duration>;

/// Asks a path's owner what is there.
#[derive(Archive, Serialize, Deserialize, Clone)]
struct DescribeItem {
    dataset: Ino,
    path: Vec<u8>,
    listed: Option<Stat>,
}

impl Call for DescribeItem {
    type Reply = Result<Answer>;
}

pub(super) struct Catalog {
    pub rpc: Rc<Rpc>,
    pub metadata: Rc<MetadataStore>,
    pub attached: RefCell<Vec<Rc<Dataset>>>,
    /// Held while a name is being asked for.
    locks: KeyedLock<Ino>,
    misses: Misses,
}

impl Catalog {
    pub(crate) fn serve(
        router: &Router,
        rpc: &Rc<Rpc>,
        metadata: &Rc<MetadataStore>,
    ) -> Rc<Catalog> {
        let this = Rc::new(assemble!(Catalog { rpc, metadata; attached, locks, misses }));
        router.add(&this, async |this, call, _| this.serve_describe(call).await);
        this
    }

    pub(crate) fn dataset(&self, id: Ino) -> Result<Rc<Dataset>> {
        let attached = self.attached.borrow();
        Ok(attached.iter().find(|dataset| dataset.spec.id == id).ok_or(Errno::ESTALE)?.clone())
    }

    /// The id that a path gets unless another has taken it. It names the path's owner.
    pub(crate) fn id(&self, dataset: Ino, path: &[u8]) -> Ino {
        self.rpc.placement().dataset_id(dataset, path)
    }

    pub(super) fn chunk_owner(&self, item: &Item, chunk: u64) -> Partition {
        self.rpc.placement().chunks(self.id(item.dataset, &item.path), Layout::Hashed).owner(chunk)
    }

    /// Asks an owner, or does its work here if it is down. The inner error is the source's.
    pub(super) async fn ask_owner<T, C: Call<Reply = Result<T>> + Clone>(
        &self,
        owner: Partition,
        call: C,
    ) -> Result<T> {
        if !self.rpc.is_local(owner)
            && let Ok(reply) = self.rpc.call(owner, call.clone()).await
        {
            return reply;
        }
        self.rpc.call(self.rpc.rank(), call).await?
    }

    /// The path's id here, and its record if there is one.
    async fn id_and_record(&self, dataset: Ino, path: &[u8]) -> Result<(Ino, Option<Item>)> {
        self.id_of_version(dataset, path, None).await
    }

    async fn id_of_version(
        &self,
        dataset: Ino,
        path: &[u8],
        version: Option<u64>,
    ) -> Result<(Ino, Option<Item>)> {
        let mut ino = self.id(Ino(dataset.0 ^ version.unwrap_or(0)), path);
        loop {
            match self.metadata.fetch::<Item>(ino.0, 0).await? {
                Some(item)
                    if (item.dataset, &*item.path, item.version) != (dataset, path, version) =>
                {
                    ino = next_dataset_id(ino);
                }
                item => return Ok((ino, item)),
            }
        }
    }

    pub(super) async fn item(&self, ino: Ino) -> Result<Item> {
        Ok(self.metadata.fetch(ino.0, 0).await?.ok_or(Errno::ESTALE)?)
    }

    /// Enters an item, unless its path is known already: the first description stands.
    pub(super) async fn adopt_item(&self, item: Item) -> Result<(Ino, Item)> {
        match self.id_of_version(item.dataset, &item.path, item.version).await? {
            (ino, Some(known)) => Ok((ino, known)),
            (ino, None) => {
                self.metadata.commit(Batch::default().put(ino.0, 0, &item)).map(|()| (ino, item))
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
        let ino = match self.id_and_record(dataset, path).await? {
            (ino, Some(item)) => return Ok((ino, item)),
            (ino, None) => ino,
        };
        let belief = match self.misses.belief(dataset, path) {
            Some(belief) => belief,
            None => {
                let call = DescribeItem { dataset, path: path.into(), listed };
                match Box::pin(self.ask_owner(ino.partition(), call)).await? {
                    Ok(item) => return self.adopt_item(item).await,
                    Err(belief) => belief,
                }
            }
        };
        self.misses.believe(dataset, path, belief);
        let Dataset { spec, mount, .. } = &*self.dataset(dataset)?;
        let until_ms = clock::coarse_ms() + belief.as_millis() as u64;
        mount.vfs.shared_cache().missing_names.publish(&join(&spec.path, path), until_ms);
        Err(Errno::ENOENT.into())
    }

    async fn top_item(&self, dataset: &Dataset) -> Result<(Ino, Item)> {
        self.adopt_item(Item::new(dataset.spec.id, b"", dataset.spec.stat.clone())).await
    }

    /// An item's path from the top of the mount.
    pub(super) fn mount_path(&self, item: &Item) -> Vec<u8> {
        let top = self.dataset(item.dataset).map(|dataset| dataset.spec.path.clone());
        join(&top.unwrap_or_default(), &item.path)
    }

    /// The buffer at this path from the top of the mount.
    pub(super) fn buffer_at(&self, path: &[u8]) -> Option<Rc<Dataset>> {
        self.find_buffer(|it| it.path == path)
    }

    pub(super) fn find_buffer(&self, is_it: impl Fn(&DatasetSpec) -> bool) -> Option<Rc<Dataset>> {
        self.attached.borrow().iter().find(|it| it.spec.is_buffer && is_it(&it.spec)).cloned()
    }

    /// The real name of the buffer that lies at this name of a dataset.
    pub(super) async fn graft(&self, name: &Name) -> Option<Name> {
        self.find_buffer(|it| it.name.bytes == name.bytes)?;
        let parent = self.item(name.directory).await.ok()?;
        Some(self.buffer_at(&join(&self.mount_path(&parent), &name.bytes))?.spec.name.clone())
    }

    /// What a name leads to that is in a dataset, or is the top of one.
    pub(crate) async fn lookup(&self, name: Name) -> Result<Described> {
        let (ino, item) = if in_dataset(name.directory) {
            let parent = self.item(name.directory).await?;
            ensure(parent.stat.kind() == Kind::Directory, Errno::ENOTDIR)?;
            self.find_item(parent.dataset, &join(&parent.path, &name.bytes), None).await?
        } else {
            let is_it = |it: &&Rc<Dataset>| it.spec.name == name && !it.spec.is_buffer;
            let dataset = self.attached.borrow().iter().find(is_it).cloned();
            self.top_item(&*dataset.ok_or(Errno::ESTALE)?).await?
        };
        Ok(described(ino, item, name))
    }

    pub(crate) async fn describe(&self, ino: Ino) -> Result<Described> {
        let item = self.item(ino).await?;
        let name = match split(&item.path) {
            (_, b"") => self.dataset(item.dataset)?.spec.name.clone(),
            (parent, name) => Name::new(self.id_and_record(item.dataset, parent).await?.0, name),
        };
        Ok(described(ino, item, name))
    }

    async fn serve_describe(&self, call: DescribeItem) -> Result<Result<Answer>> {
        let DescribeItem { dataset: id, path, listed } = call;
        let dataset = self.dataset(id)?;
        if path.is_empty() {
            return Ok(Ok(Ok(self.top_item(&dataset).await?.1)));
        }
        let _lock = self.locks.lock(self.id(id, &path)).await;
        if let (_, Some(item)) = self.id_and_record(id, &path).await? {
            return Ok(Ok(Ok(item)));
        }
        if let Some(belief) = self.misses.belief(id, &path) {
            return Ok(Ok(Err(belief)));
        }
        if dataset.is_own(&path).await {
            return Ok(Ok(Err(self.misses.enter(id, &path, None))));
        }
        let mut described = describe_at_source(&dataset, &path, listed).await;
        let mut unchanged = None;
        if !matches!(described, Ok(Some(_))) {
            match dataset.unchanged_for(split(&path).0).await {
                Ok(time) => unchanged = time,
                Err(Gone) => {
                    described = describe_at_source(&dataset, &path, None).await;
                    unchanged = Some(Duration::ZERO);
                }
            }
        }
        Ok(match described {
            Ok(Some(item)) => Ok(Ok(self.adopt_item(item).await?.1)),
            Ok(None) => Ok(Err(self.misses.enter(id, &path, unchanged))),
            Err(error) => Err(dataset.failure(&path, error)),
        })
    }
}
