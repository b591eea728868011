//! Looking up or creating one name, through the cache.

use std::rc::Rc;

use mayfly_base::{KeyedLock, Result, ensure};
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use mayfly_rpc::{Call, Rpc};
use mayfly_server::api::{Blocks, Create, Describe, Described, Found, Hold, Inode, Lookup, Name};
use mayfly_storage::metadata::Op;
use rkyv::{Archive, Deserialize, Serialize};

use super::blocks::BlockCache;
use super::holds::{Holds, Request};
use super::imports::Imports;
use super::inode::CachedInode;
use super::table::Cache;
use crate::datasets::Datasets;

/// Asks a file's mapper to commit its length, and to end the mapping if no writer is left. The
/// reply says whether the mapping goes on.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct CheckMapping(pub(crate) Ino);

impl Call for CheckMapping {
    type Reply = bool;
}

/// What a name led to.
pub(crate) struct Resolved {
    pub(crate) attr: Attr,
    /// Always there after [`Hold::Always`] or [`Hold::ForReading`].
    pub(crate) file: Option<Rc<CachedInode>>,
}

impl Resolved {
    pub(crate) fn of(file: Rc<CachedInode>) -> Resolved {
        Resolved { attr: file.attr(), file: Some(file) }
    }
}

pub(crate) struct Lookups {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) blocks: Rc<BlockCache>,
    pub(crate) datasets: Rc<Datasets>,
    pub(crate) imports: Rc<Imports>,
    /// Held while a name is looked up for reading, which may bring its bytes.
    pub(crate) reading: KeyedLock<(Ino, u64)>,
}

impl Lookups {
    pub(crate) async fn find(&self, name: &Name, hold: Hold) -> Result<Resolved> {
        if let Some(resolved) = self.cached(name) {
            return Ok(resolved);
        }
        if let Some(resolved) = self.find_in_dataset(name, hold).await? {
            return Ok(resolved);
        }
        let _lock;
        if hold == Hold::ForReading {
            _lock = self.reading.lock(name.key()).await;
            // Whoever had the lock may have been reading ahead.
            if let Some(resolved) = self.cached(name) {
                return Ok(resolved);
            }
        }
        // A file whose lease has only run out is likely to have its bytes here.
        let hold = if hold == Hold::ForReading && self.cache.named(name).is_some() {
            Hold::Always
        } else {
            hold
        };
        let (mut gone, mut has_imported) = (None, false);
        loop {
            let request = self.holds.begin_request();
            let found = self
                .rpc
                .call(name.owner(self.rpc.placement()), Lookup { name: name.clone(), hold })
                .await;
            if found.as_ref().is_err_and(|error| error.errno == Errno::ENOENT)
                && !std::mem::replace(&mut has_imported, true)
                && self.imports.name(name).await?
            {
                continue;
            }
            let ancestor = || self.datasets.ancestor(|inode| inode.has_name(name)).map(Found::Here);
            let (found, blocks) =
                found.or_else(|error| ancestor().map(|found| (found, None)).ok_or(error))?;
            match self.follow(found, blocks, request, Some(name), hold).await? {
                Ok(resolved) => return Ok(resolved),
                // The file was replaced in between, unless the name itself outlives its inode.
                Err(ino) => ensure(gone.replace(ino) != Some(ino), Errno::ENOENT)?,
            }
        }
    }

    /// Makes an inode unless `name` exists, and says whether it did.
    pub(crate) async fn find_or_create(
        &self,
        op: Op,
        name: Option<&Name>,
        inode: &Inode,
        hold: Hold,
    ) -> Result<(Resolved, bool)> {
        if let Some(name) = name
            && let Some(resolved) = self.find_in_dataset(name, hold).await?
        {
            return Ok((resolved, false));
        }
        if let Some(name) = name {
            self.imports.name(name).await?;
        }
        let owner = name.map_or(self.rpc.partition(), |name| name.owner(self.rpc.placement()));
        let mut gone = None;
        loop {
            let request = self.holds.begin_request();
            let (found, created) = self
                .rpc
                .call(owner, Create { op, name: name.cloned(), inode: inode.clone(), hold })
                .await?;
            match self.follow(found, None, request, name, hold).await? {
                Ok(resolved) => return Ok((resolved, created)),
                Err(ino) => ensure(gone.replace(ino) != Some(ino), Errno::ENOENT)?,
            }
        }
    }

    async fn find_in_dataset(&self, name: &Name, hold: Hold) -> Result<Option<Resolved>> {
        // A restarted daemon must still know the id that a program gets.
        let (described, _) = self.cache.metadata.journal().cover(self.datasets.lookup(name)).await;
        Ok(described?.and_then(|described| {
            self.resolve(described, &self.holds.begin_request(), Some(name), hold)
        }))
    }

    fn cached(&self, name: &Name) -> Option<Resolved> {
        let file = self.cache.get(self.cache.named(name)?)?;
        let mut state = file.state_mut();
        let trusted = state.inode.attr.immutable || self.rpc.has_lease(file.ino.partition());
        state.hold.used = true;
        let valid = state.hold.fresh
            && trusted
            && state.inode.mapper.is_none()
            && state.hold.names.contains(name);
        drop(state);
        valid.then(|| {
            // Another name may have taken its row.
            self.cache.shared.publish_name(name.directory, &name.bytes, file.ino);
            Resolved::of(file)
        })
    }

    /// Gets the inode that a name's owner has pointed to. The inner error names one that is gone.
    async fn follow(
        &self,
        found: Found,
        mut blocks: Option<Blocks>,
        mut request: Request,
        name: Option<&Name>,
        hold: Hold,
    ) -> Result<Result<Resolved, Ino>> {
        let (ino, mut described) = match found {
            Found::Here(described) => (described.inode.attr.ino, Some(described)),
            Found::Elsewhere(ino) => (ino, None),
        };
        let mut consulted = false;
        loop {
            let described = match described.take() {
                Some(described) => described,
                None => {
                    (request, blocks) = (self.holds.begin_request(), None);
                    match self.rpc.call(ino.partition(), Describe { ino, hold, poll: false }).await
                    {
                        Ok(described) if name.is_some() && described.inode.is_orphan() => {
                            // The owner keeps the inode until this hold is released.
                            if described.ticket.is_some() {
                                self.holds.adopt(described, &request);
                            }
                            return Ok(Err(ino));
                        }
                        Err(error) if error.errno == Errno::ESTALE => return Ok(Err(ino)),
                        described => described?,
                    }
                }
            };
            if let Some(mapper) = described.inode.mapper
                && !std::mem::replace(&mut consulted, true)
                && self.rpc.call(mapper, CheckMapping(ino)).await.is_ok()
            {
                continue;
            }
            // With a file that is held already, a write of this node's may have overtaken the bytes.
            let blocks = blocks.take().filter(|_| self.cache.get(ino).is_none());
            if let Some(resolved) = self.resolve(described, &request, name, hold) {
                if let Some((file, blocks)) = resolved.file.as_ref().zip(blocks) {
                    self.blocks.keep_small_file(file, blocks);
                }
                return Ok(Ok(resolved));
            }
        }
    }

    /// As [`Holds::adopt`], and caches the name.
    fn resolve(
        &self,
        described: Described,
        request: &Request,
        name: Option<&Name>,
        hold: Hold,
    ) -> Option<Resolved> {
        let inode = &described.inode;
        if described.ticket.is_none()
            && matches!(hold, Hold::Never | Hold::ForPaths)
            && inode.attr.kind() != Kind::Directory
        {
            return Some(Resolved { attr: self.cache.with_own_writes(inode), file: None });
        }
        let file = self.holds.adopt(described, request)?;
        let mut state = file.state_mut();
        if let Some(name) = name
            && state.hold.fresh
            && !state.hold.names.contains(name)
            && state.inode.has_name(name)
        {
            self.cache.add_name(&mut state, name);
        }
        drop(state);
        Some(Resolved::of(file))
    }
}
