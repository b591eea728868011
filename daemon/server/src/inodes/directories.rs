//! A directory at its inode's owner: which partitions hold a shard of it, and its times.
//!
//! A partition becomes a *member* before it stores its first entry. It tells the owner only of its
//! first change since the owner last polled it, and the owner polls such members when somebody asks
//! for the times. So the mtime always moves, at no cost per create.

use std::ops::Range;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::clock::now_ns;
use mayfly_base::{Result, ensure};
use mayfly_protocol::{Errno, Ino, Kind, Partition};
use mayfly_rpc::Rpc;
use mayfly_storage::metadata::{Batch, Key, Record, Table};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::time::timeout;

use super::table::InodeTable;
use crate::api::{Inode, Join, ListMembers, PollShard, Polled};
use crate::routes::Routes;

/// Under the directory's id and the member's partition.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
struct Member {
    subdirectories: u32,
    /// The member has changed its shard since it was polled.
    changed: bool,
    /// The time of the last change that it has reported.
    changed_ns: i64,
}

impl Record for Member {
    const TABLE: Table = Table::Member;
}

pub(crate) struct Directories {
    rpc: Rc<Rpc>,
    table: Rc<InodeTable>,
}

impl Directories {
    pub(crate) fn new(routes: &Routes, rpc: &Rc<Rpc>, table: &Rc<InodeTable>) -> Rc<Directories> {
        let this = Rc::new(Directories { rpc: rpc.clone(), table: table.clone() });
        routes.add(&this, async |this, call, _| this.join(call).await);
        routes.add_read(&this, async |this, call, _| this.list_members(call).await);
        this
    }

    /// The members' records, which must be resident for a poll or a dismissal.
    pub(super) fn keys_of(directory: Ino) -> Range<Key> {
        Table::Member.under(directory.0, 0)
    }

    fn members(&self, directory: Ino) -> Result<impl Iterator<Item = (Partition, Member)>> {
        let members = self.table.metadata.range(Directories::keys_of(directory))?;
        Ok(members.into_iter().map(|(key, member)| (Partition(key.minor as u16), member)))
    }

    fn living(&self, directory: Ino) -> Result<Inode> {
        let inode =
            self.table.find(directory)?.filter(|inode| !inode.is_orphan()).ok_or(Errno::ENOENT)?;
        ensure(inode.attr.kind() == Kind::Directory, Errno::ENOTDIR).map(|()| inode)
    }

    async fn list_members(
        &self,
        ListMembers { directory, first, limit }: ListMembers,
    ) -> Result<Vec<Partition>> {
        let _resident =
            self.table.page_in_with(directory, [Directories::keys_of(directory)]).await?;
        self.living(directory)?;
        let members =
            self.table.metadata.scan::<Member>(directory.0, first.0.into(), limit.into()).await?;
        Ok(members.into_iter().map(|(partition, _)| Partition(partition as u16)).collect())
    }

    async fn join(&self, Join { directory, members, is_import }: Join) -> Result<()> {
        ensure(
            members.iter().all(|member| self.rpc.placement().has_names(*member)),
            Errno::EINVAL,
        )?;
        let _resident =
            self.table.page_in_with(directory, [Directories::keys_of(directory)]).await?;
        let _lock = self.table.locks.lock(directory).await;
        let mut inode = self.living(directory)?;
        let changed = !inode.attr.immutable;
        if changed && !is_import {
            inode.attr.mtime_ns = now_ns();
            inode.attr.ctime_ns = inode.attr.mtime_ns;
        }
        let mut batch = Batch::default();
        for partition in members.into_iter().map(|member| member.0.into()) {
            let member: Member =
                self.table.metadata.get(directory.0, partition)?.unwrap_or_default();
            batch = batch.put(directory.0, partition, &Member { changed, ..member });
        }
        self.table.save_with(batch, &inode)
    }

    /// Brings a directory's times and link count up to date. A silent member is left for later.
    pub(super) async fn poll(&self, directory: Ino) -> Result<()> {
        if !self.members(directory)?.any(|(_, member)| member.changed) {
            return Ok(());
        }
        let _lock = self.table.locks.lock(directory).await;
        let poll = async |(partition, member): (Partition, Member)| {
            let call = self.rpc.call(partition, PollShard { directory, dismiss: false });
            let polled = match member.changed {
                true => timeout(self.rpc.lease_term() / 4, call).await.ok().and_then(Result::ok),
                false => None,
            };
            (partition, member, polled)
        };
        let polled = join_all(self.members(directory)?.map(poll)).await;
        let Ok(mut inode) = self.living(directory) else { return Ok(()) };
        let mut batch = Batch::default();
        inode.attr.links = 2;
        for (partition, mut member, polled) in polled {
            if let Some(Polled { subdirectories, changed_ns }) = polled {
                // A change counts once: the times may have been set by hand since.
                if changed_ns != member.changed_ns {
                    inode.attr.mtime_ns = inode.attr.mtime_ns.max(changed_ns);
                    inode.attr.ctime_ns = inode.attr.ctime_ns.max(changed_ns);
                }
                member = Member { subdirectories, changed: false, changed_ns };
                batch = batch.put(directory.0, partition.0.into(), &member);
            }
            inode.attr.links += member.subdirectories;
        }
        self.table.save_with(batch, &inode)
    }

    /// Succeeds if the directory is empty; it stays so while the caller keeps its inode locked.
    pub(super) async fn dismiss_members(&self, directory: Ino) -> Result<()> {
        let members = self.members(directory)?.map(|(partition, _)| partition);
        self.rpc.call_each(members, PollShard { directory, dismiss: true }).await.map(drop)
    }
}
