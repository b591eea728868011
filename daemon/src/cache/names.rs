//! Names: looking one up, through the cache.
//!
//! A name is cached as long as its inode is held, because every change of a name also changes its
//! inode's links, which recalls them. A missing name is never cached.

use std::rc::Rc;

use mayfly_protocol::{Attr, Errno, Ino, Kind};

use super::file::{File, State};
use super::recall::Request;
use super::source::SourceNames;
use crate::error::{Result, ensure};
use crate::home::OpGuard;
use crate::home::{Blocks, Create, Describe, Described, Found, Hold, Inode, Lookup, Name};
use crate::node::Node;

/// What a name led to.
pub(crate) struct Sighting {
    pub(crate) attr: Attr,
    /// Always there after [`Hold::Always`] or [`Hold::ForReading`].
    pub(crate) file: Option<Rc<File>>,
}

impl Sighting {
    pub(crate) fn of(file: Rc<File>) -> Sighting {
        Sighting { attr: file.attr(), file: Some(file) }
    }
}

impl Node {
    pub(crate) async fn find(&self, name: &Name, hold: Hold) -> Result<Sighting> {
        if let Some(file) = self.cached_name(name) {
            return Ok(Sighting::of(file));
        }
        if let Some(sighting) = self.find_in_dataset(name, hold).await? {
            return Ok(sighting);
        }
        let _gate;
        if hold == Hold::ForReading {
            _gate = self.cache.lookups.enter(name.key()).await;
            // Whoever had the gate may have been reading ahead.
            if let Some(file) = self.cached_name(name) {
                return Ok(Sighting::of(file));
            }
        }
        // A file whose lease has only run out is likely to have its bytes here.
        let known = hold == Hold::ForReading && self.cached_ino(name).is_some();
        let hold = if known { Hold::Always } else { hold };
        let mut gone = None;
        loop {
            let request = self.begin_request();
            let found = self.call(self.home_of(name), Lookup { name: name.clone(), hold }).await;
            let ancestor = || self.dataset_ancestor(|inode| inode.has_name(name)).map(Found::Here);
            let (found, blocks) =
                found.or_else(|error| ancestor().map(|found| (found, None)).ok_or(error))?;
            match self.follow(found, blocks, request, Some(name), hold).await? {
                Ok(sighting) => return Ok(sighting),
                // The file was replaced in between, unless the name itself outlives its inode.
                Err(ino) => ensure(gone.replace(ino) != Some(ino), Errno::ENOENT)?,
            }
        }
    }

    /// Makes an inode unless `name` exists, and says whether it did.
    pub(crate) async fn find_or_create(
        &self,
        op: OpGuard,
        name: Option<&Name>,
        inode: &Inode,
        hold: Hold,
    ) -> Result<(Sighting, bool)> {
        if let Some(name) = name
            && let Some(sighting) = self.find_in_dataset(name, hold).await?
        {
            return Ok((sighting, false));
        }
        let home = name.map_or(self.rank(), |name| self.home_of(name));
        let mut gone = None;
        loop {
            let request = self.begin_request();
            let (found, created) = self
                .call(home, Create { op: *op, name: name.cloned(), inode: inode.clone(), hold })
                .await?;
            match self.follow(found, None, request, name, hold).await? {
                Ok(sighting) => return Ok((sighting, created)),
                Err(ino) => ensure(gone.replace(ino) != Some(ino), Errno::ENOENT)?,
            }
        }
    }

    async fn find_in_dataset(&self, name: &Name, hold: Hold) -> Result<Option<Sighting>> {
        let described = self.lookup_in_dataset(name).await?;
        Ok(described
            .and_then(|described| self.sight(described, &self.begin_request(), Some(name), hold)))
    }

    /// Drops a name that a dataset has taken over.
    pub(crate) fn forget_name(&self, name: &Name) {
        self.cache.names.borrow_mut().remove(&name.key());
        self.shared_cache().withdraw_name(name.directory, &name.bytes);
    }

    /// What a name led to when it was last seen.
    pub(crate) fn cached_ino(&self, name: &Name) -> Option<Ino> {
        self.cache.names.borrow().get(&name.key()).copied()
    }

    fn cached_name(&self, name: &Name) -> Option<Rc<File>> {
        let file = self.file(self.cached_ino(name)?)?;
        let mut state = file.state_mut();
        let trusted = state.inode.attr.immutable || self.has_lease(file.ino.owner());
        state.used = true;
        let valid =
            state.fresh && trusted && state.inode.mapper.is_none() && state.names.contains(name);
        drop(state);
        if valid {
            // Another name may have taken its row.
            self.shared_cache().publish_name(name.directory, &name.bytes, file.ino);
        }
        valid.then_some(file)
    }

    /// Gets the inode that a name's home has pointed to. The inner error names one that is gone.
    async fn follow(
        &self,
        found: Found,
        mut blocks: Option<Blocks>,
        mut request: Request,
        name: Option<&Name>,
        hold: Hold,
    ) -> Result<Result<Sighting, Ino>> {
        let (ino, mut described) = match found {
            Found::Here(described) => (described.inode.attr.ino, Some(described)),
            Found::Elsewhere(ino) => (ino, None),
        };
        let mut consulted = false;
        loop {
            let described = match described.take() {
                Some(described) => described,
                None => {
                    (request, blocks) = (self.begin_request(), None);
                    match self.call(ino.owner(), Describe { ino, hold, poll: false }).await {
                        Ok(described) if name.is_some() && described.inode.is_orphan() => {
                            // The home keeps the inode until this hold is released.
                            if described.ticket.is_some() {
                                self.adopt(described, &request);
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
                && self.ask_mapper(ino, mapper).await
            {
                continue;
            }
            // With a file that is held already, a write of this node's may have overtaken the bytes.
            let blocks = blocks.take().filter(|_| self.file(ino).is_none());
            if let Some(sighting) = self.sight(described, &request, name, hold) {
                if let Some((file, blocks)) = sighting.file.as_ref().zip(blocks) {
                    self.keep_first_blocks(file, &blocks);
                }
                return Ok(Ok(sighting));
            }
        }
    }

    fn sight(
        &self,
        described: Described,
        request: &Request,
        name: Option<&Name>,
        hold: Hold,
    ) -> Option<Sighting> {
        let inode = &described.inode;
        if described.ticket.is_none()
            && matches!(hold, Hold::Never | Hold::ForPaths)
            && inode.attr.kind() != Kind::Directory
        {
            return Some(Sighting { attr: self.with_own_writes(inode), file: None });
        }
        let file = self.adopt(described, request)?;
        let mut state = file.state_mut();
        if let Some(name) = name
            && state.fresh
            && !state.names.contains(name)
            && state.inode.has_name(name)
        {
            state.names.reserve_exact(1);
            state.names.push(name.clone());
            self.cache.names.borrow_mut().insert(name.key(), file.ino);
            self.shared_cache().publish_name(name.directory, &name.bytes, file.ino);
        }
        drop(state);
        Some(Sighting::of(file))
    }

    pub(super) fn drop_names(&self, state: &mut State) {
        let mut names = self.cache.names.borrow_mut();
        for name in std::mem::take(&mut state.names) {
            let key = name.key();
            self.shared_cache().withdraw_name(name.directory, &name.bytes);
            if names.get(&key) == Some(&state.inode.attr.ino) {
                names.remove(&key);
            }
        }
    }
}
