//! Rename: an entry moves from one home to another, atomically, and no data moves.
//!
//! The old name's home shuts its gate, journals an intent and offers the entry to the new name's
//! home, where the rename commits. That home shuts its own gate, and opens it again only after
//! every cached copy of either name is recalled. To rule out a deadlock it waits for its gate
//! only if its key is the greater one; otherwise the rename starts over.
//!
//! Moves of a directory to another parent pass through rank 0, one at a time, so no cycle forms.

use std::time::Duration;

use mayfly_protocol::{Errno, Ino, Rank};
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::entries::{Entry, Name};
use super::inode::{ChangeLink, Inode, LinkChange};
use super::intents::Intent;
use super::slots::OpGuard;
use crate::error::{Error, Result, ensure};
use crate::node::Node;
use crate::peer::{Call, Effect, Expiry};
use crate::store::{Batch, Op, OpId, Side};

const BUSY_PAUSE: Duration = Duration::from_millis(1);
/// The gate at which moves of directories queue; no change has this id.
const MOVES: OpId = OpId(0, 0);

/// To the home of `from`. A reply names a directory that has to go through [`MoveDirectory`].
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Rename {
    op: Op,
    from: Name,
    to: Name,
    replace: bool,
    /// The directory that rank 0 has cleared for this move.
    cleared: Option<Ino>,
    /// Only settles an earlier attempt.
    resume: bool,
    #[rkyv(with = Skip)]
    expiry: Expiry,
}

impl Call for Rename {
    type Reply = Option<Ino>;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<Ino>> {
        loop {
            // After a restart, the caller comes back to an intent of its own, or to another's.
            for op in node.deferred(
                |intent| matches!(intent, Intent::Rename { from, .. } if *from == self.from),
            ) {
                node.complete(op).await?;
            }
            let gate = node.lock_name(&self.from).await?;
            if self.resume || node.store.receipt(self.op)?.is_some() {
                return Ok(None);
            }
            self.expiry.check()?;
            let entry = node.entry(Side::Own, &self.from)?.ok_or(Errno::ENOENT)?;
            if self.from.key() == self.to.key() {
                ensure(self.from == self.to, Errno::EXDEV)?;
                return ensure(self.replace, Errno::EEXIST).map(|()| None);
            }
            if entry.is_directory()
                && self.from.directory != self.to.directory
                && self.cleared != Some(entry.ino)
            {
                return Ok(Some(entry.ino));
            }
            node.peers.check(node.home_of(&self.to))?;
            node.peers.check(entry.ino.owner())?;
            let slot = node.begin_op();
            let install = Install {
                op: self.op,
                attempt: *slot,
                name: self.to.clone(),
                entry: Entry { name: self.to.bytes.clone(), moves: entry.moves + 1, ..entry },
                replace: self.replace,
                wait: self.from.key() < self.to.key(),
                resumed: false,
                expiry: self.expiry.clone(),
            };
            let attempt = slot.id();
            let intent = Intent::Rename { from: self.from.clone(), install: install.clone() };
            node.save_intent(Batch::default(), attempt, &intent)?;
            match node.offer(&self.from, install).await.inspect_err(|_| node.defer(attempt))? {
                Installed::Done | Installed::SameInode => return Ok(None),
                Installed::Refused(refusal) => return Err(refusal),
                Installed::Busy => drop(gate),
            }
            tokio::time::sleep(BUSY_PAUSE).await;
        }
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// From the old name's home to the new one's. An error leaves the outcome open.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct Install {
    op: Op,
    /// Names the intent at the old name's home, and the receipt at the new one's.
    attempt: Op,
    name: Name,
    entry: Entry,
    replace: bool,
    wait: bool,
    /// The program may have been told that the rename failed, and have gone on. The receipt may be
    /// gone, and whatever has the new name now may be newer, so it is not replaced.
    resumed: bool,
    #[rkyv(with = Skip)]
    expiry: Expiry,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum Installed {
    Done,
    /// Both names are links of one inode, and both stay.
    SameInode,
    Busy,
    Refused(Error),
}

impl Call for Install {
    type Reply = Installed;
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Installed> {
        // The id of this home's own intent. The same daemon may hold the other one.
        let follow_up = OpId(self.attempt.slot, !self.attempt.serial);
        let done = || {
            let receipt = node.store.receipt(self.attempt);
            let receipt = if self.resumed { receipt.ok().flatten() } else { receipt? };
            Ok::<_, Error>(receipt.is_some() || node.intent(follow_up)?.is_some())
        };
        // An earlier copy of this call may still be at work, and must not be taken for a rival.
        let _copies = node.home.attempts.enter(self.attempt.id()).await;
        let key = self.name.key();
        let _gate = match node.home.names.try_enter(key) {
            Some(gate) => gate,
            None if self.wait => node.home.names.enter(key).await,
            None if done()? => return node.complete(follow_up).await.map(|()| Installed::Done),
            None if self.resumed => return Err(Error::io("the new name is busy")),
            None => return Ok(Installed::Busy),
        };
        if !(done()? || (self.resumed && node.has_followed(&self.entry).await?)) {
            match node.install_entry(&self, follow_up).await {
                Ok(true) => {}
                Ok(false) => return Ok(Installed::SameInode),
                Err(refusal) => return Ok(Installed::Refused(refusal)),
            }
        }
        node.complete(follow_up).await?;
        node.announce_change(self.name.directory).await;
        Ok(Installed::Done)
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        Some(&mut self.expiry)
    }
}

/// Asks an inode how often one of its links has moved; `None` if the link is gone.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct CountMoves {
    pub(super) ino: Ino,
    pub(super) link: OpId,
}

impl Call for CountMoves {
    type Reply = Option<u32>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<u32>> {
        // A directory's removal may be at work, although its caller has given up.
        let _gate = node.home.inodes.enter(self.ino).await;
        let inode = node.store.get::<Inode>(Side::Own, self.ino.0, 0)?;
        Ok(inode
            .and_then(|inode| Some(inode.links.iter().find(|link| link.id == self.link)?.moves)))
    }
}

/// To rank 0: renames `ino`, a directory, unless it would come to lie inside itself.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct MoveDirectory {
    rename: Rename,
    ino: Ino,
}

impl Call for MoveDirectory {
    type Reply = Option<Ino>;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Option<Ino>> {
        let op = node.new_op();
        let _gate = node.home.attempts.enter(MOVES).await;
        for unsettled in node.deferred(|intent| matches!(intent, Intent::Move(_))) {
            node.complete(unsettled).await?;
        }
        let mut ancestor = self.rename.to.directory;
        while ancestor != Ino::ROOT {
            ensure(ancestor != self.ino, Errno::EINVAL)?;
            let inode = node.fetch_inode(ancestor).await?.ok_or(Errno::ENOENT)?;
            ancestor = inode.links.first().ok_or(Errno::ENOENT)?.name.directory;
        }
        let rename = Rename { cleared: Some(self.ino), ..self.rename };
        let home = node.home_of(&rename.from);
        node.peers.check(home)?;
        node.save_intent(Batch::default(), op, &Intent::Move(rename.clone()))?;
        let result = node.call(home, rename).await;
        match &result {
            Err(error) if error.errno == Errno::EIO || error.is_expired() => node.defer(op),
            _ => node.store.commit(Batch::default().delete::<Intent>(op.0, op.1))?,
        }
        result
    }

    fn expiry(&mut self) -> Option<&mut Expiry> {
        self.rename.expiry()
    }
}

impl Node {
    /// Renames an entry, from any node.
    pub(crate) async fn rename_entry(
        &self,
        op: OpGuard,
        from: Name,
        to: Name,
        replace: bool,
    ) -> Result<()> {
        let home = self.home_of(&from);
        let rename = Rename {
            op: *op,
            from,
            to,
            replace,
            cleared: None,
            resume: false,
            expiry: Expiry::default(),
        };
        let mut directory = self.call(home, rename.clone()).await?;
        while let Some(ino) = directory {
            directory = self.call(Rank(0), MoveDirectory { rename: rename.clone(), ino }).await?;
        }
        Ok(())
    }

    /// Offers an entry to its new home, and settles the intent. The caller holds `from`'s gate.
    async fn offer(&self, from: &Name, install: Install) -> Result<Installed> {
        let (op, attempt) = (install.op, install.attempt.id());
        let installed = self.call(self.home_of(&install.name), install).await?;
        let settled = Batch::default().delete::<Intent>(attempt.0, attempt.1);
        if let Installed::Done = installed {
            self.save_entry(settled.receipt(op, 0), from, None)?;
            self.announce_change(from.directory).await;
        } else {
            self.store.commit(settled)?;
        }
        Ok(installed)
    }

    pub(super) async fn resume_rename(&self, from: &Name, install: Install) -> Result<()> {
        self.peers.check(self.home_of(&install.name))?;
        let _gate = self.home.names.enter(from.key()).await;
        if self.intent(install.attempt.id())?.is_some() {
            self.offer(from, Install { resumed: true, ..install }).await?;
        }
        Ok(())
    }

    pub(super) async fn resume_move(&self, rename: Rename) -> Result<()> {
        self.call(self.home_of(&rename.from), Rename { resume: true, ..rename }).await.map(drop)
    }

    /// See [`CountMoves`].
    pub(super) async fn moves_of(&self, entry: &Entry) -> Result<Option<u32>> {
        self.call(entry.ino.owner(), CountMoves { ino: entry.ino, link: entry.link }).await
    }

    /// Whether the inode already knows of this move of its link.
    async fn has_followed(&self, entry: &Entry) -> Result<bool> {
        Ok(self.moves_of(entry).await?.is_none_or(|moves| moves >= entry.moves))
    }

    /// Commits the rename, unless both names lead to one inode. The caller holds the gate.
    async fn install_entry(&self, install: &Install, follow_up: OpId) -> Result<bool> {
        let Install { name, entry, .. } = install;
        self.check_not_stuck(name)?;
        let mut batch = Batch::default();
        let mut changes = vec![ChangeLink {
            ino: entry.ino,
            change: LinkChange::Move(entry.as_link(name.directory)),
        }];
        if let Some(old) = self.entry(Side::Own, name)? {
            ensure(install.replace, Errno::EEXIST)?;
            if old.ino == entry.ino {
                return Ok(false);
            }
            // A directory that an earlier attempt has removed still has to make way.
            ensure(!install.resumed || self.moves_of(&old).await?.is_none(), Errno::EEXIST)?;
            match (entry.is_directory(), old.is_directory()) {
                (true, false) => return Err(Errno::ENOTDIR.into()),
                (false, true) => return Err(Errno::EISDIR.into()),
                (true, true) => batch = self.retire(name, &old, None).await?,
                (false, false) => {
                    self.peers.check(old.ino.owner())?;
                    // First, so that nobody finds the old file after the old name has gone.
                    changes
                        .insert(0, ChangeLink { ino: old.ino, change: LinkChange::Drop(old.link) });
                }
            }
        } else {
            self.join_directory(name.directory).await?;
        }
        let batch = batch.receipt(install.attempt, 0).put(
            follow_up.0,
            follow_up.1,
            &Intent::Links(changes),
        );
        self.save_entry(batch, name, Some(entry.clone()))?;
        Ok(true)
    }
}
