//! Rename: an entry moves from one owner to another, atomically, and no data moves.
//!
//! The old name's owner locks it, journals an intent and offers the entry to the new name's owner,
//! where the rename commits. That one keeps the new name locked until every cached copy of either
//! name is recalled. To rule out a deadlock it waits for its lock only if its key is the greater
//! one; otherwise the rename starts over.
//!
//! Moves of a directory to another parent pass through the top directory's owner, one at a time, so
//! no cycle forms.

use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;

use mayfly_base::{Error, KeyedLock, Result, ensure};
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::{Rpc, expelled};
use mayfly_storage::metadata::{Batch, MetadataStore, OpId};

use super::entries::Entries;
use super::namespace::Namespace;
use crate::api::{ChangeLink, Entry, Install, Installed, LinkChange, MoveDirectory, Name, Rename};
use crate::client::{Ops, fetch_inode};
use crate::intents::{Intent, Intents};
use crate::routes::Routes;

const BUSY_PAUSE: Duration = Duration::from_millis(1);
/// The lock for which moves of directories queue; no change has this id.
const MOVES: OpId = OpId(0, 0);

pub(crate) struct Renames {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) metadata: Rc<MetadataStore>,
    pub(crate) entries: Rc<Entries>,
    pub(crate) namespace: Rc<Namespace>,
    pub(crate) intents: Rc<Intents>,
    /// Held while a step of a rename is served.
    pub(crate) attempts: KeyedLock<OpId>,
}

impl Renames {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Renames> {
        let this = Rc::new(self);
        routes.add(&this, async |this, call, from| this.rename(call, from).await);
        routes.add(&this, async |this, call, _| this.install(call).await);
        routes.add(&this, async |this, call, from| this.move_directory(call, from).await);
        this
    }

    /// Carries out a deferred intent of any kind.
    pub(crate) async fn resume(&self, id: OpId) -> Result<()> {
        let carry_out = async |intent| match intent {
            Intent::RemoveDirectory { name, op } => {
                self.namespace.remove_if_dangling(&name, op).await
            }
            Intent::Rename { from, install } => {
                self.rpc.check(install.name.owner(self.rpc.placement()))?;
                let (install, since) = (Install { resumed: true, ..install }, Instant::now());
                loop {
                    let lock = self.entries.lock(&from).await?;
                    if self.intents.get(id)?.is_none()
                        || !matches!(self.offer(&from, install.clone()).await?, Installed::Busy)
                    {
                        return Ok(());
                    }
                    drop(lock);
                    if since.elapsed() > self.rpc.deadline() {
                        return Err(Error::io("the new name is busy"));
                    }
                    tokio::time::sleep(BUSY_PAUSE).await;
                }
            }
            Intent::Move(rename) => {
                let owner = rename.from.owner(self.rpc.placement());
                self.rpc.call(owner, Rename { resume: true, ..rename }).await.map(drop)
            }
            intent => self.intents.follow_up(intent).await,
        };
        Box::pin(self.intents.settle(id, carry_out)).await
    }

    async fn rename(&self, call: Rename, sender: Rank) -> Result<Option<Ino>> {
        let Rename { op, ref from, ref to, replace, .. } = call;
        let caller = call.caller.unwrap_or_else(|| self.rpc.map().tenure(sender));
        loop {
            // After a restart, the caller comes back to an intent of its own, or to another's.
            for unsettled in self.intents.deferred(|intent| intent.is_rename_of(from)) {
                self.resume(unsettled).await?;
            }
            let lock = self.namespace.lock(from).await?;
            if call.resume || self.metadata.saved_reply(op)?.is_some() {
                return Ok(None);
            }
            call.expiry.check()?;
            let entry = self.entries.get(from)?.ok_or(Errno::ENOENT)?;
            if from.key() == to.key() {
                ensure(from == to, Errno::EXDEV)?;
                return ensure(replace, Errno::EEXIST).map(|()| None);
            }
            if entry.is_directory()
                && from.directory != to.directory
                && call.cleared != Some(entry.ino)
            {
                return Ok(Some(entry.ino));
            }
            self.rpc.check(to.owner(self.rpc.placement()))?;
            self.rpc.check(entry.ino.partition())?;
            let attempt = self.ops.begin();
            let install = Install {
                op,
                caller,
                attempt: *attempt,
                name: to.clone(),
                entry: Entry { name: to.bytes.clone(), moves: entry.moves + 1, ..entry },
                replace,
                wait: from.key() < to.key(),
                resumed: false,
                is_from_inodes_partition: entry.ino.partition() == self.rpc.partition(),
                expiry: call.expiry.clone(),
            };
            self.intents.begin(
                attempt.id(),
                &Intent::Rename { from: from.clone(), install: install.clone() },
            )?;
            match self.offer(from, install).await.inspect_err(|error| match error.is_expired() {
                true => self.intents.defer_untried(attempt.id()),
                false => self.intents.defer(attempt.id()),
            })? {
                Installed::Done | Installed::SameInode => return Ok(None),
                Installed::Refused(refusal) => return Err(refusal),
                Installed::Busy => drop(lock),
            }
            tokio::time::sleep(BUSY_PAUSE).await;
        }
    }

    /// Offers an entry to its new owner, and settles the intent. The caller has locked `from`.
    async fn offer(&self, from: &Name, install: Install) -> Result<Installed> {
        let (op, is_resumed, settled) =
            (install.op, install.resumed, Intent::settled(install.attempt.id()));
        let (ino, link) = (install.entry.ino, install.entry.as_link(install.name.directory));
        let redoes_move = install.resumed && ino.partition() == self.rpc.partition();
        let installed = self.rpc.call(install.name.owner(self.rpc.placement()), install).await?;
        if let Installed::Done = installed {
            if redoes_move {
                let inodes = &self.namespace.inodes;
                let _resident = inodes.page_in_links(ino).await?;
                inodes.change_link(ino, LinkChange::Move(link), Batch::default()).await?;
            }
            self.entries.save(settled.save_reply(op, 0), from, None)?;
            self.entries.shards.announce_change(from.directory).await;
        } else if !(is_resumed && matches!(installed, Installed::Busy)) {
            // A busy name does not tell whether an earlier attempt has committed.
            self.metadata.commit(settled)?;
        }
        Ok(installed)
    }

    async fn install(&self, call: Install) -> Result<Installed> {
        // The id of this server's own intent. The same daemon may hold the other one.
        let follow_up = OpId(call.attempt.slot, !call.attempt.serial);
        let is_done = || {
            let reply = self.metadata.saved_reply(call.attempt);
            let reply = if call.resumed { reply.ok().flatten() } else { reply? };
            Ok::<_, Error>(reply.is_some() || self.intents.get(follow_up)?.is_some())
        };
        // An earlier copy of this call may still be at work, and must not be taken for a rival.
        let _copies = self.attempts.lock(call.attempt.id()).await;
        let is_in_doubt = || !call.resumed && self.intents.has_untried(|name| *name == call.name);
        let lock = match call.wait && !is_in_doubt() {
            true => Some(self.entries.locks.lock(call.name.key()).await),
            false => self.entries.locks.try_lock(call.name.key()),
        };
        // The intent on this name may need the caller's name, so the caller has to let go of it.
        let _lock = match lock.filter(|_| !is_in_doubt()) {
            Some(lock) => self.entries.page_in(&call.name, lock).await?,
            None if is_done()? => {
                return self.intents.complete(follow_up).await.map(|()| Installed::Done);
            }
            None => return Ok(Installed::Busy),
        };
        let has_followed = async || {
            Ok::<_, Error>(
                self.moves_of(&call.entry).await?.is_none_or(|moves| moves >= call.entry.moves),
            )
        };
        if !(is_done()? || (call.resumed && has_followed().await?)) {
            match self.commit(&call, follow_up).await {
                Ok(true) => {}
                Ok(false) => return Ok(Installed::SameInode),
                Err(refusal) => return Ok(Installed::Refused(refusal)),
            }
        }
        self.intents.complete(follow_up).await?;
        self.entries.shards.announce_change(call.name.directory).await;
        Ok(Installed::Done)
    }

    /// How often the inode knows the entry to have moved; `None` if it has lost that link.
    async fn moves_of(&self, entry: &Entry) -> Result<Option<u32>> {
        self.rpc.call(entry.ino.partition(), entry.count_moves()).await
    }

    /// Commits the rename, unless both names lead to one inode. The caller has locked the new one.
    async fn commit(&self, install: &Install, follow_up: OpId) -> Result<bool> {
        let Install { name, entry, .. } = install;
        self.namespace.finish_last_change(name).await?;
        if !install.resumed && self.rpc.roster().has_ended(install.caller) {
            return Err(expelled());
        }
        let mut batch = Batch::default();
        let moved =
            if install.is_from_inodes_partition { LinkChange::MoveAway } else { LinkChange::Move };
        let mut changes =
            vec![ChangeLink { ino: entry.ino, change: moved(entry.as_link(name.directory)) }];
        if let Some(old) = self.entries.get(name)? {
            ensure(install.replace, Errno::EEXIST)?;
            if old.ino == entry.ino {
                // With the same link, this very rename has been committed.
                return Ok(old.link == entry.link);
            }
            // A directory that an earlier attempt has removed still has to make way.
            ensure(!install.resumed || self.moves_of(&old).await?.is_none(), Errno::EEXIST)?;
            match (entry.is_directory(), old.is_directory()) {
                (true, false) => return Err(Errno::ENOTDIR.into()),
                (false, true) => return Err(Errno::EISDIR.into()),
                (true, true) => batch = self.namespace.remove_directory(name, &old, None).await?,
                (false, false) => {
                    self.rpc.check(old.ino.partition())?;
                    // First, so that nobody finds the old file after the old name has gone.
                    changes
                        .insert(0, ChangeLink { ino: old.ino, change: LinkChange::Drop(old.link) });
                }
            }
        } else {
            self.entries.shards.join(name.directory).await?;
        }
        let intent = Intent::Links { name: name.clone(), changes };
        let batch = intent.add_to(batch.save_reply(install.attempt, 0), follow_up);
        self.entries.save(batch, name, Some(entry.clone())).map(|()| true)
    }

    async fn move_directory(
        &self,
        MoveDirectory { rename, ino }: MoveDirectory,
        sender: Rank,
    ) -> Result<Option<Ino>> {
        let caller = Some(self.rpc.map().tenure(sender));
        let _turn = self.attempts.lock(MOVES).await;
        for unsettled in self.intents.deferred(|intent| matches!(intent, Intent::Move(_))) {
            self.resume(unsettled).await?;
        }
        let mut ancestor = rename.to.directory;
        while ancestor != Ino::ROOT {
            ensure(ancestor != ino, Errno::EINVAL)?;
            let inode = fetch_inode(&self.rpc, ancestor).await?.ok_or(Errno::ENOENT)?;
            ancestor = inode.links.first().ok_or(Errno::ENOENT)?.name.directory;
        }
        let (id, rename) = (self.ops.new_id(), Rename { caller, cleared: Some(ino), ..rename });
        let owner = rename.from.owner(self.rpc.placement());
        self.rpc.check(owner)?;
        self.intents.begin(id, &Intent::Move(rename.clone()))?;
        let result = self.rpc.call(owner, rename).await;
        match &result {
            Err(error) if error.errno == Errno::EIO || error.is_expired() => self.intents.defer(id),
            _ => self.metadata.commit(Batch { is_redone: true, ..Intent::settled(id) })?,
        }
        result
    }
}
