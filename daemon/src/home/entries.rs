//! Directory entries: looking up, creating, linking and removing one name.
//!
//! The entry is the truth about a name. It changes under the name's gate, which stays shut until
//! the inode has followed and cached copies are recalled.

use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::chunks::{Blocks, Run};
use super::history::History;
use super::inode::{ChangeLink, Described, Hold, Inode, InodeLink, LINKABLE, LinkChange, Orphan};
use super::intents::Intent;
use crate::clock::Stamp;
use crate::error::{Result, ensure};
use crate::gate::Gate;
use crate::node::Node;
use crate::peer::{Bulk, Call, Effect};
use crate::placement::name_hash;
use crate::store::{Batch, Op, OpId, Record, Side, Table};

/// A name in a directory.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub(crate) directory: Ino,
    pub(crate) bytes: Vec<u8>,
}

impl Name {
    pub(crate) fn new(directory: Ino, bytes: &[u8]) -> Name {
        Name { directory, bytes: bytes.to_vec() }
    }

    pub(crate) fn key(&self) -> (Ino, u64) {
        (self.directory, name_hash(self.directory, &self.bytes))
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Entry {
    pub(super) name: Vec<u8>,
    pub(super) ino: Ino,
    /// The type bits of the inode's mode.
    pub(super) mode: u32,
    /// See [`InodeLink`].
    pub(super) link: OpId,
    pub(super) moves: u32,
    /// When the entry was saved under this name.
    pub(super) stamp: Stamp,
}

impl Entry {
    pub(super) fn is_directory(&self) -> bool {
        Kind::of(self.mode) == Kind::Directory
    }

    pub(super) fn as_link(&self, directory: Ino) -> InodeLink {
        InodeLink { id: self.link, moves: self.moves, name: Name::new(directory, &self.name) }
    }
}

/// The entries of one directory that have the same hash: nearly always one.
#[derive(Archive, Serialize, Deserialize, Default)]
pub(super) struct Bucket(pub(super) Vec<Entry>);

impl Record for Bucket {
    const TABLE: Table = Table::Entry;
}

impl Node {
    pub(crate) fn home_of(&self, name: &Name) -> Rank {
        self.placement.name(name.directory, &name.bytes)
    }

    pub(super) fn entry(&self, side: Side, name: &Name) -> Result<Option<Entry>> {
        let (directory, hash) = name.key();
        let bucket: Bucket = self.store.get(side, directory.0, hash)?.unwrap_or_default();
        Ok(bucket.0.into_iter().find(|entry| entry.name == name.bytes))
    }

    /// Shuts a name's gate in order to change it.
    pub(super) async fn lock_name(&self, name: &Name) -> Result<Gate<(Ino, u64)>> {
        let gate = self.home.names.enter(name.key()).await;
        self.check_not_stuck(name)?;
        Ok(gate)
    }

    /// Saves `batch` together with a new entry for `name`, or with none.
    pub(super) fn save_entry(&self, batch: Batch, name: &Name, entry: Option<Entry>) -> Result<()> {
        let (batch, saved) = self.stage_entry(batch, name, entry)?;
        self.save(batch)?;
        saved();
        Ok(())
    }

    /// Adds that change to `batch`. The caller saves it before it waits, and then calls the closure.
    fn stage_entry(
        &self,
        batch: Batch,
        name: &Name,
        entry: Option<Entry>,
    ) -> Result<(Batch, impl FnOnce())> {
        let (directory, hash) = name.key();
        let mut bucket: Bucket = self.store.get(Side::Own, directory.0, hash)?.unwrap_or_default();
        let old = bucket.0.extract_if(.., |old| old.name == name.bytes).next();
        let count =
            |entry: &Option<Entry>| i64::from(entry.as_ref().is_some_and(Entry::is_directory));
        let batch = self.count_subdirectories(batch, directory, count(&entry) - count(&old))?;
        let entry = entry.map(|entry| Entry { stamp: self.clock.tick(), ..entry });
        let added = entry.as_ref().map(Entry::binding);
        bucket.0.extend(entry);
        let bucket = Some(&bucket).filter(|bucket| !bucket.0.is_empty());
        let saved = move || {
            if let Some(ino) = added.map(|added| added.ino).filter(|ino| ino.owner() == self.rank())
            {
                self.store.leads.note((directory, hash), ino);
            }
            self.room.entries.add(added.is_some().into());
            self.room.entries.subtract(old.is_some().into());
            self.note_change(directory);
            self.log_name(name, added);
        };
        Ok((batch.set(Side::Own, directory.0, hash, bucket), saved))
    }

    /// Drops the link of an empty directory. Its entry stays, for the caller to change.
    ///
    /// If the answer is lost, an intent removes the entry in case the directory is gone, and
    /// leaves the receipt for `removal`.
    pub(super) async fn retire(
        &self,
        name: &Name,
        entry: &Entry,
        removal: Option<Op>,
    ) -> Result<Batch> {
        self.peers.check(entry.ino.owner())?;
        let op = self.new_op();
        let sweep = Intent::Sweep { name: name.clone(), op: removal };
        self.store.commit(Batch::default().put(op.0, op.1, &sweep))?;
        let call = ChangeLink { ino: entry.ino, change: LinkChange::Retire(entry.link) };
        let answer = self.call(entry.ino.owner(), call).await.inspect_err(|_| self.defer(op))?;
        let settled = Batch::default().delete::<Intent>(op.0, op.1);
        match answer {
            Ok(()) => Ok(settled),
            Err(refusal) => self.store.commit(settled).and(Err(refusal)),
        }
    }

    /// Removes an entry whose inode is gone.
    pub(super) async fn sweep(&self, name: &Name, op: Option<Op>) -> Result<()> {
        let _gate = self.lock_name(name).await?;
        let Some(entry) = self.entry(Side::Own, name)? else { return Ok(()) };
        if self.moves_of(&entry).await?.is_none() {
            let batch = op.map(|op| Batch::default().receipt(op, 0)).unwrap_or_default();
            self.save_entry(batch, name, None)?;
        }
        Ok(())
    }

    /// Gives `inode` an id and, if there is one, a name. The caller holds the name's gate.
    async fn give_birth(&self, op: Op, name: Option<&Name>, mut inode: Inode) -> Result<Inode> {
        if let Some(name) = name {
            self.join_directory(name.directory).await?;
        }
        self.store.check_room()?;
        let ino = self.new_ino()?;
        self.images.note_birth(ino);
        inode.attr.ino = ino;
        inode.history = History::begin(self.clock.tick());
        let batch = Batch::default().receipt(op, ino.0);
        let Some(name) = name else {
            inode.attr.links = 0;
            self.save(
                batch.put(ino.0, 0, &inode).put(ino.0, 0, &Orphan).put(ino.0, LINKABLE, &Orphan),
            )?;
            self.watch_orphans();
            return Ok(inode);
        };
        let entry = Entry {
            name: name.bytes.clone(),
            ino,
            mode: inode.attr.mode & libc::S_IFMT,
            link: op.id(),
            moves: 0,
            stamp: 0,
        };
        inode.links.push(entry.as_link(name.directory));
        self.save_entry(batch.put(ino.0, 0, &inode), name, Some(entry))?;
        Ok(inode)
    }

    /// The inode that `name` leads to, if it lives here and is known without reading the entry.
    fn follow_lead(&self, name: &Name) -> Result<Option<Inode>> {
        let Some(ino) = self.store.leads.get(name.key()) else { return Ok(None) };
        // The lead may be that of another name with the same hash.
        Ok(self.store.get::<Inode>(Side::Own, ino.0, 0)?.filter(|inode| inode.has_name(name)))
    }

    async fn found(&self, ino: Ino, hold: Hold, from: Rank) -> Result<Found> {
        if ino.owner() != self.rank() {
            return Ok(Found::Elsewhere(ino));
        }
        let Some(inode) = self.store.get::<Inode>(Side::Own, ino.0, 0)? else {
            return Ok(Found::Elsewhere(ino));
        };
        self.found_here(inode, hold, from).await
    }

    async fn found_here(&self, inode: Inode, hold: Hold, from: Rank) -> Result<Found> {
        let ino = inode.attr.ino;
        match self.describe_here(inode, hold, from).await {
            Err(error) if error.errno == Errno::ESTALE => Ok(Found::Elsewhere(ino)),
            described => Ok(Found::Here(described?)),
        }
    }
}

/// Where a name leads.
#[derive(Archive, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly every reply is the large one")]
pub(crate) enum Found {
    Here(Described),
    /// The inode has to be asked for at its own home.
    Elsewhere(Ino),
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Lookup {
    pub(crate) name: Name,
    pub(crate) hold: Hold,
}

impl Call for Lookup {
    /// With [`Hold::ForReading`], perhaps the blocks of [`Run::of_small_file`].
    type Reply = (Found, Option<Blocks>);
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, from: Rank) -> Result<Self::Reply> {
        let gate = node.home.names.enter(self.name.key()).await;
        let found = if let Some(inode) = node.follow_lead(&self.name)? {
            drop(gate);
            node.found_here(inode, self.hold, from).await?
        } else {
            let entry = node.entry(Side::Own, &self.name)?.ok_or(Errno::ENOENT)?;
            drop(gate);
            node.found(entry.ino, self.hold, from).await?
        };
        let blocks = match &found {
            Found::Here(Described { inode, .. })
                if self.hold == Hold::ForReading
                    && from != node.rank()
                    && inode.mapper.is_none() =>
            {
                let run = Run::of_small_file(&inode.attr);
                let run = run.filter(|run| node.refer(run, from).is_none());
                // The read itself reports a failure.
                run.and_then(|run| node.offer_blocks(&run, inode.attr.size).ok())
            }
            _ => None,
        };
        Ok((found, blocks))
    }

    fn serve_mirror(self, node: &Node) -> Result<Self::Reply> {
        let entry = node.entry(Side::Mirror, &self.name)?.ok_or(Errno::ENOENT)?;
        let found = match node.store.get::<Inode>(Side::Mirror, entry.ino.0, 0)? {
            Some(inode) => Found::Here(Described { inode: inode.abridged(), ticket: None }),
            None => Found::Elsewhere(entry.ino),
        };
        Ok((found, None))
    }

    fn reply_bulk((_, blocks): &mut Self::Reply) -> Option<&mut Bulk> {
        blocks.as_mut().map(|blocks| &mut blocks.bytes)
    }
}

/// Makes an inode, unless the name exists. The reply says whether it did.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Create {
    pub(crate) op: Op,
    pub(crate) name: Option<Name>,
    pub(crate) inode: Inode,
    pub(crate) hold: Hold,
}

impl Call for Create {
    type Reply = (Found, bool);
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, from: Rank) -> Result<(Found, bool)> {
        let (gate, entry) = match &self.name {
            Some(name) => (Some(node.lock_name(name).await?), node.entry(Side::Own, name)?),
            None => (None, None),
        };
        let done = node.store.receipt(self.op)?.map(Ino);
        if let Some(ino) = done.or(entry.map(|entry| entry.ino)) {
            drop(gate);
            return Ok((node.found(ino, self.hold, from).await?, done.is_some()));
        }
        let inode = node.give_birth(self.op, self.name.as_ref(), self.inode).await?;
        let described = node.describe_here(inode, self.hold, from).await?;
        if let Some(name) = &self.name {
            node.announce_change(name.directory).await;
        }
        Ok((Found::Here(described), true))
    }
}

/// Gives an inode another name.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) op: Op,
    pub(crate) name: Name,
    pub(crate) ino: Ino,
    pub(crate) mode: u32,
}

impl Call for Link {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let Link { op, name, ino, mode } = self;
        let _gate = node.lock_name(&name).await?;
        if node.store.receipt(op)?.is_some() {
            return Ok(());
        }
        ensure(node.entry(Side::Own, &name)?.is_none(), Errno::EEXIST)?;
        node.peers.check(ino.owner())?;
        // An attempt that a kill has interrupted may have left a link that would count twice.
        let is_undo =
            |it: &Intent| matches!(it, Intent::Links(all) if all.iter().any(|it| it.ino == ino));
        for unsettled in node.deferred(is_undo) {
            node.complete(unsettled).await?;
        }
        // The inode gets its link first, so that it cannot vanish; an intent stands by to undo that.
        let link = node.new_op();
        let entry = Entry {
            name: name.bytes.clone(),
            ino,
            mode: mode & libc::S_IFMT,
            link,
            moves: 0,
            stamp: 0,
        };
        let undo = Intent::Links(vec![ChangeLink { ino, change: LinkChange::Drop(link) }]);
        node.save_intent(Batch::default(), link, &undo)?;
        let linked = async {
            node.call(
                ino.owner(),
                ChangeLink { ino, change: LinkChange::Add(entry.as_link(name.directory)) },
            )
            .await??;
            node.join_directory(name.directory).await?;
            node.save_entry(
                Batch::default().receipt(op, 0).delete::<Intent>(link.0, link.1),
                &name,
                Some(entry),
            )
        };
        if let Err(error) = linked.await {
            return node.complete(link).await.and(Err(error));
        }
        node.announce_change(name.directory).await;
        Ok(())
    }
}

/// As `unlink` or `rmdir`.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Unlink {
    pub(crate) op: Op,
    pub(crate) name: Name,
    pub(crate) directory: bool,
}

impl Call for Unlink {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        let Unlink { op, name, directory } = self;
        let _gate = node.lock_name(&name).await?;
        if node.store.receipt(op)?.is_some() {
            return node.complete(op.id()).await;
        }
        let entry = node.entry(Side::Own, &name)?.ok_or(Errno::ENOENT)?;
        ensure(
            entry.is_directory() == directory,
            if directory { Errno::ENOTDIR } else { Errno::EISDIR },
        )?;
        if directory {
            let batch = node.retire(&name, &entry, Some(op)).await?;
            node.save_entry(batch.receipt(op, 0), &name, None)?;
        } else if entry.ino.owner() == node.rank() && !node.has_mirror() {
            // The usual case needs no intent: the entry and the inode change in one batch.
            let (batch, saved) = node.stage_entry(Batch::default().receipt(op, 0), &name, None)?;
            let dropped = node.change_link(entry.ino, LinkChange::Drop(entry.link), batch).await;
            if dropped.is_ok() || node.entry(Side::Own, &name)?.is_none() {
                saved();
            }
            dropped?;
        } else {
            node.peers.check(entry.ino.owner())?;
            let drop_link = ChangeLink { ino: entry.ino, change: LinkChange::Drop(entry.link) };
            let intent = Intent::Links(vec![drop_link]);
            let id = op.id();
            node.save_entry(Batch::default().receipt(op, 0).put(id.0, id.1, &intent), &name, None)?;
            node.complete(id).await?;
        }
        node.announce_change(name.directory).await;
        Ok(())
    }
}
