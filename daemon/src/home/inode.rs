//! Inodes: their record, and their links.
//!
//! An inode stays on the daemon where it was born. It lists its links rather than counting them,
//! so adding or dropping one twice is harmless. One that has lost its last link is an *orphan*,
//! and lives on while any node has it open.

use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};

use super::entries::Name;
use super::history::History;
use super::holders::Outdated;
use super::intents::Intent;
use crate::clock::now_ns;
use crate::error::{Error, Result, ensure};
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::{Batch, Key, OpId, Record, Side, Table};

const LINKS_MAX: usize = 4096;
/// A description carries no more links than this. A node caches only the names among them.
const LINKS_DESCRIBED: usize = 4;

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Inode {
    pub(crate) attr: Attr,
    pub(crate) links: Vec<InodeLink>,
    /// What a symbolic link points to.
    pub(crate) target: Vec<u8>,
    /// Moves with every change of the data.
    pub(crate) version: u64,
    /// Moves with every truncation. Writes from an older epoch are refused.
    pub(crate) epoch: u32,
    /// No chunk owner has bytes past this offset, which may lie past the size.
    pub(crate) reach: u64,
    /// A truncation has not reached every chunk owner yet, so the file must not grow.
    pub(crate) uncut: bool,
    /// The one node that may have a writable mapping. Other nodes write through it.
    pub(crate) mapper: Option<Rank>,
    /// Why a write that had returned was lost. Truncating the file clears it.
    pub(crate) failed: Option<Errno>,
    pub(crate) history: History,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub(crate) struct InodeLink {
    /// Shared with the directory entry, and kept over renames.
    pub(crate) id: OpId,
    /// How often the entry has been renamed.
    pub(crate) moves: u32,
    pub(crate) name: Name,
}

impl Record for Inode {
    const TABLE: Table = Table::Inode;
}

/// Marks an orphan, so that a restarted daemon finds it.
#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Orphan;

impl Record for Orphan {
    const TABLE: Table = Table::Orphan;
}

impl Inode {
    /// An inode with no link yet, whose id its home fills in.
    pub(crate) fn new(mode: u32, uid: u32, gid: u32, target: Vec<u8>) -> Inode {
        let now = now_ns();
        let attr = Attr {
            ino: Ino(0),
            mode,
            links: if Kind::of(mode) == Kind::Directory { 2 } else { 1 },
            uid,
            gid,
            device: 0,
            immutable: false,
            size: target.len() as u64,
            allocated: 0,
            atime_ns: now,
            mtime_ns: now,
            ctime_ns: now,
        };
        Inode {
            attr,
            links: Vec::new(),
            target,
            version: 0,
            epoch: 0,
            reach: 0,
            uncut: false,
            mapper: None,
            failed: None,
            history: History::default(),
        }
    }

    pub(crate) fn is_orphan(&self) -> bool {
        self.attr.links == 0
    }

    pub(crate) fn has_name(&self, name: &Name) -> bool {
        self.links.iter().any(|link| link.name == *name)
    }

    /// The inode as other nodes get it.
    pub(super) fn abridged(mut self) -> Inode {
        self.links.truncate(LINKS_DESCRIBED);
        self
    }
}

/// Whether the caller wants to become a holder of the inode that it asks for.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    Never,
    /// Only of a directory or symbolic link, through which paths lead.
    ForPaths,
    Always,
    /// Always, and a small file's bytes are welcome too.
    ForReading,
}

/// An inode as it was at one moment.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Described {
    pub(crate) inode: Inode,
    /// Present if the caller is now a holder, and may cache the inode until it is recalled.
    pub(crate) ticket: Option<u64>,
}

impl Node {
    /// The record of an inode that lives here; `ESTALE` if it is gone.
    pub(crate) fn inode(&self, side: Side, ino: Ino) -> Result<Inode> {
        Ok(self.store.get(side, ino.0, 0)?.ok_or(Errno::ESTALE)?)
    }

    pub(super) fn save_inode(&self, inode: &Inode) -> Result<()> {
        self.save(Batch::default().put(inode.attr.ino.0, 0, inode))
    }

    /// Describes an inode, and registers the caller as a holder if it wants that.
    pub(super) async fn describe_here(
        &self,
        mut inode: Inode,
        hold: Hold,
        from: Rank,
    ) -> Result<Described> {
        let ino = inode.attr.ino;
        let holder = match (hold, inode.attr.kind()) {
            (Hold::Always | Hold::ForReading, _)
            | (Hold::ForPaths, Kind::Directory | Kind::Symlink) => Some(from),
            _ => None,
        };
        let gated = holder.is_some() && inode.attr.kind() == Kind::File;
        if gated && (inode.uncut || self.home.inodes.try_enter(ino).is_none()) {
            let _gate = self.home.inodes.enter(ino).await;
            _ = self.finish_cut(ino).await;
            inode = self.inode(Side::Own, ino)?;
        }
        let ticket = holder.map(|holder| self.add_holder(&inode, holder));
        Ok(Described { inode: inode.abridged(), ticket })
    }

    /// Changes an inode's links in `batch`, and recalls the names that nodes have cached for it.
    pub(super) async fn change_link(
        &self,
        ino: Ino,
        change: LinkChange,
        batch: Batch,
    ) -> Result<()> {
        let Some(mut inode) = self.store.get::<Inode>(Side::Own, ino.0, 0)? else {
            ensure(!matches!(change, LinkChange::Add(_)), Errno::ENOENT)?;
            return self.save(batch);
        };
        // The top has no name, so undoing a refused link would otherwise take it for an orphan.
        if ino == Ino::ROOT && !matches!(change, LinkChange::Add(_)) {
            return self.save(batch);
        }
        let outdated = match change {
            LinkChange::Add(link) => {
                ensure(inode.attr.kind() != Kind::Directory, Errno::EPERM)?;
                // Only a file that was born without a name can get its first one.
                ensure(!inode.is_orphan() || self.is_linkable(ino), Errno::ENOENT)?;
                ensure(inode.links.len() < LINKS_MAX, Errno::EMLINK)?;
                inode.links.retain(|known| known.id != link.id);
                inode.links.push(link);
                Outdated::Attributes
            }
            LinkChange::Move(link) => {
                if let Some(known) = inode
                    .links
                    .iter_mut()
                    .find(|known| known.id == link.id && known.moves < link.moves)
                {
                    *known = link;
                }
                Outdated::Names
            }
            LinkChange::Drop(id) | LinkChange::Retire(id) => {
                inode.links.retain(|known| known.id != id);
                if inode.links.is_empty() { Outdated::Existence } else { Outdated::Names }
            }
        };
        let was_orphan = inode.is_orphan();
        if inode.links.is_empty() || inode.attr.kind() != Kind::Directory {
            inode.attr.links = inode.links.len() as u32;
        }
        inode.attr.ctime_ns = now_ns();
        if inode.is_orphan() && !self.has_holders(ino) {
            return self.destroy(&inode, batch).await;
        }
        let batch = batch.put(ino.0, 0, &inode);
        self.save(match (was_orphan, inode.is_orphan()) {
            (_, true) => batch.put(ino.0, 0, &Orphan),
            (true, false) => batch.delete::<Orphan>(ino.0, 0).delete::<Orphan>(ino.0, LINKABLE),
            (false, false) => batch,
        })?;
        self.recall(ino, outdated, None).await;
        if inode.is_orphan() {
            self.collect_orphan(ino).await?;
            if self.has_holders(ino) {
                self.watch_orphans();
            }
        }
        Ok(())
    }

    fn is_linkable(&self, ino: Ino) -> bool {
        matches!(self.store.get::<Orphan>(Side::Own, ino.0, LINKABLE), Ok(Some(_)))
    }

    /// Destroys an inode if it is an orphan that no node has open.
    pub(super) async fn collect_orphan(&self, ino: Ino) -> Result<()> {
        if self.store.get::<Orphan>(Side::Own, ino.0, 0)?.is_none() {
            return Ok(());
        }
        match self.store.get::<Inode>(Side::Own, ino.0, 0)? {
            Some(inode) if inode.is_orphan() && !self.has_holders(ino) => {
                self.destroy(&inode, Batch::default()).await
            }
            _ => Ok(()),
        }
    }

    async fn destroy(&self, inode: &Inode, batch: Batch) -> Result<()> {
        let ino = inode.attr.ino;
        let mut batch = batch.delete::<Inode>(ino.0, 0);
        let extras =
            [(Table::Orphan, 0), (Table::Orphan, LINKABLE), (Table::Xattrs, 0), (Table::Locks, 0)];
        for key in extras.map(|(table, minor)| Key::new(table, Side::Own, ino.0, minor)) {
            batch.0.extend(self.store.read(key, |_| (key, None))?);
        }
        if inode.attr.kind() == Kind::Directory {
            batch = self.store.delete_under(batch, Table::Member, ino.0)?;
        }
        let owners = self.owners_past(inode, 0);
        if owners.iter().all(|owner| *owner == self.rank()) {
            return if owners.is_empty() {
                self.save(batch)
            } else {
                self.discard_here(ino, batch).await
            };
        }
        let op = self.new_op();
        self.save_intent(batch, op, &Intent::Discard { ino, owners })?;
        self.complete_soon(op).await;
        Ok(())
    }
}

/// The minor number of a second [`Orphan`] record, for a file that was born without a name.
pub(super) const LINKABLE: u64 = 1;

/// Asks for an inode.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Describe {
    pub(crate) ino: Ino,
    pub(crate) hold: Hold,
    /// Brings a directory's times and link count up to date first.
    pub(crate) poll: bool,
}

impl Call for Describe {
    type Reply = Described;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, from: Rank) -> Result<Described> {
        if self.poll {
            node.poll_members(self.ino).await?;
        }
        node.describe_here(node.inode(Side::Own, self.ino)?, self.hold, from).await
    }

    fn serve_mirror(self, node: &Node) -> Result<Described> {
        Ok(Described { inode: node.inode(Side::Mirror, self.ino)?.abridged(), ticket: None })
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) enum LinkChange {
    Add(InodeLink),
    Move(InodeLink),
    Drop(OpId),
    /// Drops a directory's link, if the directory is empty.
    Retire(OpId),
}

/// From a name's home to the inode's. The inner error is a refusal: nothing was changed.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct ChangeLink {
    pub(super) ino: Ino,
    pub(super) change: LinkChange,
}

impl Call for ChangeLink {
    type Reply = Result<(), Error>;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Result<()>> {
        let _gate = match self.change {
            LinkChange::Retire(_) => Some(node.home.inodes.enter(self.ino).await),
            _ => None,
        };
        if _gate.is_some()
            && let Err(refusal) = node.dismiss_members(self.ino).await
        {
            return Ok(Err(refusal));
        }
        node.change_link(self.ino, self.change, Batch::default()).await.map(Ok)
    }
}
