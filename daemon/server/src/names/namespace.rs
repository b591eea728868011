//! Looking up, creating, linking and removing one name.

use std::rc::Rc;

use mayfly_base::{Error, KeyGuard, Result, ensure};
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::Rpc;
use mayfly_storage::chunks::StoredChunks;
use mayfly_storage::metadata::{Batch, MetadataStore, Op, Resident, Table};

use super::entries::{Entries, NameLock};
use crate::api::{
    Blocks, ChangeLink, Create, Entry, Found, Hold, Inode, Link, LinkChange, Lookup, Name, Unlink,
};
use crate::chunks::ChunkServer;
use crate::client::Ops;
use crate::inodes::Inodes;
use crate::intents::{Intent, Intents};
use crate::routes::Routes;

pub(crate) struct Namespace {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) entries: Rc<Entries>,
    pub(crate) inodes: Rc<Inodes>,
    pub(crate) chunks: Rc<ChunkServer>,
    pub(crate) intents: Rc<Intents>,
}

impl Namespace {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Namespace> {
        let this = Rc::new(self);
        let is_primary = routes.is_primary;
        routes.add_read(&this, async move |this, Lookup { name, hold }, from| {
            this.lookup(Lookup { name, hold: if is_primary { hold } else { Hold::Never } }, from)
                .await
        });
        routes.add(&this, async |this, call, from| this.create(call, from).await);
        routes.add(&this, async |this, call, _| this.link(call).await);
        routes.add(&this, async |this, call, _| this.unlink(call).await);
        this
    }

    /// Locks a name in order to change it.
    pub(super) async fn lock(&self, name: &Name) -> Result<NameLock> {
        let lock = self.entries.page_in(name, self.lock_to_read(name).await?).await?;
        self.finish_last_change(name).await.map(|()| lock)
    }

    /// Comes before a change of a locked name. Until the inodes have followed the last one, nodes
    /// may have the file from before that cached, and this change would not recall it.
    pub(super) async fn finish_last_change(&self, name: &Name) -> Result<()> {
        let is_of_name = |it: &Intent| matches!(it, Intent::Links { name: of, .. } if of == name);
        for unsettled in self.intents.deferred(is_of_name) {
            Box::pin(self.intents.complete(unsettled)).await?;
        }
        self.check_settled(name)
    }

    async fn lock_to_read(&self, name: &Name) -> Result<KeyGuard<(Ino, u64)>> {
        loop {
            self.intents.outwait(|other| other == name).await?;
            let lock = self.entries.locks.lock(name.key()).await;
            if !self.intents.has_untried(|other| other == name) {
                return Ok(lock);
            }
        }
    }

    /// A name whose rename is unsettled can be read, but not changed.
    fn check_settled(&self, name: &Name) -> Result<()> {
        match self.intents.deferred(|intent| intent.is_rename_of(name)).is_empty() {
            true => Ok(()),
            false => {
                Err(Error::io("an earlier rename of this name is waiting for a node that is down"))
            }
        }
    }

    /// The inode if it is here, and then its first chunk's record too for a reader.
    async fn own_inode(&self, ino: Ino, hold: Hold) -> Result<Option<(Inode, Resident)>> {
        if ino.partition() != self.rpc.partition() {
            return Ok(None);
        }
        let chunks = (hold == Hold::ForReading).then(|| StoredChunks::pair_keys(ino, 0));
        let resident = self.inodes.table.page_in_with(ino, chunks).await?;
        Ok(self.inodes.table.find(ino)?.map(|inode| (inode, resident)))
    }

    async fn found(&self, ino: Ino, inode: Option<Inode>, hold: Hold, from: Rank) -> Result<Found> {
        let Some(inode) = inode else { return Ok(Found::Elsewhere(ino)) };
        match self.inodes.describe(inode, hold, from).await {
            Err(error) if error.errno == Errno::ESTALE => Ok(Found::Elsewhere(ino)),
            described => Ok(Found::Here(described?)),
        }
    }

    async fn lookup(
        &self,
        Lookup { name, hold }: Lookup,
        from: Rank,
    ) -> Result<(Found, Option<Blocks>)> {
        let lock = self.lock_to_read(&name).await?;
        let (directory, hash) = name.key();
        let cached = match self.metadata.dentries().get(name.key()) {
            Some(ino) => self.own_inode(ino, hold).await?,
            None => None,
        };
        // The dentry may be that of another name with the same hash.
        let (ino, own) = match cached.filter(|(inode, _)| inode.has_name(&name)) {
            Some(own) => (own.0.attr.ino, Some(own)),
            None => {
                let _entry = self.metadata.page_in([Table::Entry.at(directory.0, hash)]).await?;
                let ino = self.entries.get(&name)?.ok_or(Errno::ENOENT)?.ino;
                (ino, self.own_inode(ino, hold).await?)
            }
        };
        drop(lock);
        let (inode, _resident) = own.unzip();
        let found = self.found(ino, inode, hold, from).await?;
        let blocks = match &found {
            Found::Here(described) if hold == Hold::ForReading => {
                self.chunks.small_file(&described.inode, from)
            }
            _ => None,
        };
        Ok((found, blocks))
    }

    async fn create(
        &self,
        Create { op, name, mut inode, hold }: Create,
        from: Rank,
    ) -> Result<(Found, bool)> {
        let (lock, entry) = match &name {
            Some(name) => (Some(self.lock(name).await?), self.entries.get(name)?),
            None => (None, None),
        };
        let done = self.metadata.saved_reply(op)?.map(Ino);
        if let Some(ino) = done.or(entry.map(|entry| entry.ino)) {
            let (inode, _resident) = self.own_inode(ino, Hold::Never).await?.unzip();
            drop(lock);
            return Ok((self.found(ino, inode, hold, from).await?, done.is_some()));
        }
        if let Some(name) = &name {
            self.entries.shards.join(name.directory).await?;
        }
        let ino = self.inodes.begin(&mut inode)?;
        let batch = Batch::default().save_reply(op, ino.0);
        match &name {
            Some(name) => {
                let entry = Entry::new(name, ino, inode.attr.mode, op.id());
                inode.links.push(entry.as_link(name.directory));
                self.entries.save(batch.put(ino.0, 0, &inode), name, Some(entry))?;
            }
            None => self.inodes.save_unnamed(batch, &mut inode)?,
        }
        let described = self.inodes.describe(inode, hold, from).await?;
        if let Some(name) = &name {
            self.entries.shards.announce_change(name.directory).await;
        }
        Ok((Found::Here(described), true))
    }

    async fn link(&self, Link { op, name, ino, mode }: Link) -> Result<()> {
        let _lock = self.lock(&name).await?;
        if self.metadata.saved_reply(op)?.is_some() {
            return Ok(());
        }
        ensure(self.entries.get(&name)?.is_none(), Errno::EEXIST)?;
        self.rpc.check(ino.partition())?;
        // An attempt that a kill has interrupted may have left a link that would count twice.
        let is_undo = |it: &Intent| match it {
            Intent::Links { changes, .. } => changes.iter().any(|it| it.ino == ino),
            _ => false,
        };
        for unsettled in self.intents.deferred(is_undo) {
            self.intents.complete(unsettled).await?;
        }
        // The inode gets its link first, so that it cannot vanish; an intent stands by to undo that.
        let link = self.ops.new_id();
        let entry = Entry::new(&name, ino, mode, link);
        let changes = vec![ChangeLink { ino, change: LinkChange::Drop(link) }];
        self.intents.begin(link, &Intent::Links { name: name.clone(), changes })?;
        let linked = async {
            let change = LinkChange::Add(entry.as_link(name.directory));
            self.rpc.call(ino.partition(), ChangeLink { ino, change }).await??;
            self.entries.shards.join(name.directory).await?;
            self.entries.save(Intent::settled(link).save_reply(op, 0), &name, Some(entry))
        };
        if let Err(error) = linked.await {
            return self.intents.complete(link).await.and(Err(error));
        }
        self.entries.shards.announce_change(name.directory).await;
        Ok(())
    }

    async fn unlink(&self, Unlink { op, name, directory }: Unlink) -> Result<()> {
        let _lock = self.lock(&name).await?;
        if self.metadata.saved_reply(op)?.is_some() {
            return self.intents.complete(op.id()).await;
        }
        let entry = self.entries.get(&name)?.ok_or(Errno::ENOENT)?;
        ensure(
            entry.is_directory() == directory,
            if directory { Errno::ENOTDIR } else { Errno::EISDIR },
        )?;
        let (ino, change) = (entry.ino, LinkChange::Drop(entry.link));
        if directory {
            let batch = self.remove_directory(&name, &entry, Some(op)).await?;
            self.entries.save(batch.save_reply(op, 0), &name, None)?;
        } else if ino.partition() == self.rpc.partition() {
            // The usual case needs no intent: the entry and the inode change in one batch.
            let _resident = self.inodes.page_in_links(ino).await?;
            let (batch, saved) =
                self.entries.stage(Batch::default().save_reply(op, 0), &name, None)?;
            let dropped = self.inodes.change_link(ino, change, batch).await;
            if dropped.is_ok() || self.entries.get(&name)?.is_none() {
                saved();
            }
            dropped?;
        } else {
            self.rpc.check(ino.partition())?;
            let changes = vec![ChangeLink { ino, change }];
            let intent = Intent::Links { name: name.clone(), changes };
            let batch = intent.add_to(Batch::default(), op.id());
            self.entries.save(batch.save_reply(op, 0), &name, None)?;
            self.intents.complete(op.id()).await?;
        }
        self.entries.shards.announce_change(name.directory).await;
        Ok(())
    }

    /// Drops the link of an empty directory. Its entry stays, for the caller to change with the
    /// batch that this returns.
    ///
    /// If the answer is lost, an intent removes the entry in case the directory is gone, and saves
    /// the reply to `op`.
    pub(super) async fn remove_directory(
        &self,
        name: &Name,
        entry: &Entry,
        op: Option<Op>,
    ) -> Result<Batch> {
        let owner = entry.ino.partition();
        self.rpc.check(owner)?;
        let id = self.ops.new_id();
        self.intents.begin(id, &Intent::RemoveDirectory { name: name.clone(), op })?;
        let call = ChangeLink { ino: entry.ino, change: LinkChange::DropIfEmpty(entry.link) };
        match self.rpc.call(owner, call).await.inspect_err(|_| self.intents.defer(id))? {
            Ok(()) => Ok(Intent::settled(id)),
            Err(refusal) => self.metadata.commit(Intent::settled(id)).and(Err(refusal)),
        }
    }

    /// Removes an entry whose inode is gone.
    pub(super) async fn remove_if_dangling(&self, name: &Name, op: Option<Op>) -> Result<()> {
        let _lock = self.entries.lock(name).await?;
        self.check_settled(name)?;
        let Some(entry) = self.entries.get(name)? else { return Ok(()) };
        if self.rpc.call(entry.ino.partition(), entry.count_moves()).await?.is_none() {
            let batch = op.map(|op| Batch::default().save_reply(op, 0)).unwrap_or_default();
            self.entries.save(batch, name, None)?;
        }
        Ok(())
    }
}
