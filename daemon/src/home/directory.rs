//! Directories: which daemons hold a share of one, its times, and listings.
//!
//! A daemon becomes a *member* at the directory's home before it stores its first entry. It tells
//! the home only of its first change since the home last polled it, and the home polls such
//! members when somebody asks for the times. So the mtime always moves, at no cost per create.

use std::cell::RefCell;

use futures::future::join_all;
use mayfly_protocol::{Errno, Ino, Kind, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::time::timeout;

use super::entries::Bucket;
use super::inode::Inode;
use crate::clock::now_ns;
use crate::counters::Counter;
use crate::error::{Result, ensure};
use crate::gate::Gates;
use crate::node::Node;
use crate::peer::{Call, Effect};
use crate::store::{Batch, Record, Side, Table};

/// What is known of shares is forgotten, at the cost of a message each, when there are more than
/// one for so many bytes of `--memory`.
const MEMORY_BYTES_PER_SHARE: u64 = 8 << 10;
const PAGE_ENTRIES_MAX: u32 = 1024;

/// At a directory's home, under the member's rank.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
struct Member {
    subdirectories: u32,
    /// The member has changed its share since it was polled.
    changed: bool,
    /// The time of the last change that it has reported.
    changed_ns: i64,
}

impl Record for Member {
    const TABLE: Table = Table::Member;
}

/// At a member: how many of its entries in a directory are directories.
#[derive(Archive, Serialize, Deserialize, Default)]
struct Subdirectories(u32);

impl Record for Subdirectories {
    const TABLE: Table = Table::Share;
}

#[derive(Default)]
pub(super) struct Shares {
    known: RefCell<FxHashMap<Ino, Share>>,
    stamps: Counter,
    /// Held while this daemon joins a directory.
    joins: Gates<Ino>,
}

/// The stamps tell whether the home has spoken while an [`Enlist`] was in flight.
#[derive(Clone, Copy)]
struct Share {
    enlisted: bool,
    announced: bool,
    dismissed_stamp: u64,
    polled_stamp: u64,
    changed_ns: i64,
}

/// The member's side.
impl Node {
    fn with_share<T>(&self, directory: Ino, change: impl FnOnce(&mut Share) -> T) -> T {
        let shares = &self.home.shares;
        let mut known = shares.known.borrow_mut();
        if known.len() as u64 > self.settings.memory_bytes / MEMORY_BYTES_PER_SHARE
            && !known.contains_key(&directory)
        {
            known.clear();
        }
        change(known.entry(directory).or_insert_with(|| {
            let stamp = shares.stamps.next();
            Share {
                enlisted: false,
                announced: false,
                dismissed_stamp: stamp,
                polled_stamp: stamp,
                changed_ns: 0,
            }
        }))
    }

    /// Returns once this daemon may store an entry of `directory`, which it must do at once.
    pub(super) async fn join_directory(&self, directory: Ino) -> Result<()> {
        let enlisted = || self.with_share(directory, |share| share.enlisted);
        while !enlisted() {
            let _gate = self.home.shares.joins.enter(directory).await;
            if !enlisted() {
                Box::pin(self.enlist(directory)).await?;
            }
        }
        Ok(())
    }

    pub(super) fn note_change(&self, directory: Ino) {
        self.with_share(directory, |share| share.changed_ns = now_ns());
    }

    /// Makes sure that the home knows of a change. If it is down, only the times suffer.
    pub(super) async fn announce_change(&self, directory: Ino) {
        if !self.with_share(directory, |share| share.announced) {
            _ = Box::pin(self.enlist(directory)).await;
        }
    }

    async fn enlist(&self, directory: Ino) -> Result<()> {
        let before = self.with_share(directory, |share| *share);
        if before.enlisted || !self.enlist_through_relay(directory).await {
            self.call(directory.owner(), Enlist { directory, members: vec![self.rank()] }).await?;
        }
        self.with_share(directory, |share| {
            share.enlisted |= share.dismissed_stamp == before.dismissed_stamp;
            share.announced |= share.polled_stamp == before.polled_stamp;
        });
        Ok(())
    }

    pub(super) fn count_subdirectories(
        &self,
        batch: Batch,
        directory: Ino,
        more: i64,
    ) -> Result<Batch> {
        if more == 0 {
            return Ok(batch);
        }
        let count = Subdirectories((i64::from(self.subdirectories(directory)?) + more) as u32);
        Ok(batch.set(Side::Own, directory.0, 0, Some(&count).filter(|count| count.0 > 0)))
    }

    fn subdirectories(&self, directory: Ino) -> Result<u32> {
        Ok(self.store.get::<Subdirectories>(Side::Own, directory.0, 0)?.unwrap_or_default().0)
    }

    fn list_share(
        &self,
        side: Side,
        ListShare { directory, cursor, limit }: ListShare,
    ) -> Result<(Vec<Listed>, bool)> {
        let limit = limit.clamp(1, PAGE_ENTRIES_MAX) as usize;
        let buckets = self.store.scan::<Bucket>(side, directory.0, cursor, limit)?;
        let ended = buckets.len() < limit;
        let entries = buckets.into_iter().flat_map(|(hash, bucket)| {
            bucket.0.into_iter().map(move |entry| Listed {
                name: entry.name,
                ino: entry.ino,
                mode: entry.mode,
                cursor: hash + 1,
            })
        });
        Ok((entries.collect(), ended))
    }
}

/// The home's side.
impl Node {
    fn members(&self, side: Side, directory: Ino) -> Result<Vec<(Rank, Member)>> {
        let members = self.store.scan(side, directory.0, 0, usize::MAX)?;
        Ok(members.into_iter().map(|(rank, member)| (Rank(rank as u16), member)).collect())
    }

    fn living_directory(&self, side: Side, directory: Ino) -> Result<Inode> {
        let inode =
            self.store.get::<Inode>(side, directory.0, 0)?.filter(|inode| !inode.is_orphan());
        let inode = inode.ok_or(Errno::ENOENT)?;
        ensure(inode.attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
        Ok(inode)
    }

    /// Brings a directory's times and link count up to date. A silent member is left for later.
    pub(super) async fn poll_members(&self, directory: Ino) -> Result<()> {
        if !self.members(Side::Own, directory)?.iter().any(|(_, member)| member.changed) {
            return Ok(());
        }
        let _gate = self.home.inodes.enter(directory).await;
        let polls =
            self.members(Side::Own, directory)?.into_iter().map(|(rank, member)| async move {
                let poll =
                    async { self.call(rank, PollShare { directory, dismiss: false }).await.ok() };
                let polled = if member.changed {
                    timeout(self.lease_term() / 4, poll).await.ok().flatten()
                } else {
                    None
                };
                (rank, member, polled)
            });
        let polled = join_all(polls).await;
        let Ok(mut inode) = self.living_directory(Side::Own, directory) else { return Ok(()) };
        let mut batch = Batch::default();
        inode.attr.links = 2;
        for (rank, mut member, polled) in polled {
            if let Some(Polled { subdirectories, changed_ns }) = polled {
                // A change counts once: the times may have been set by hand since.
                if changed_ns != member.changed_ns {
                    inode.attr.mtime_ns = inode.attr.mtime_ns.max(changed_ns);
                    inode.attr.ctime_ns = inode.attr.ctime_ns.max(changed_ns);
                }
                member = Member { subdirectories, changed: false, changed_ns };
                batch = batch.put(directory.0, rank.0.into(), &member);
            }
            inode.attr.links += member.subdirectories;
        }
        self.save(batch.put(directory.0, 0, &inode))
    }

    /// Succeeds if the directory is empty; it stays so while the caller holds its gate.
    pub(super) async fn dismiss_members(&self, directory: Ino) -> Result<()> {
        let ranks = self.members(Side::Own, directory)?.into_iter().map(|(rank, _)| rank);
        self.call_each(ranks, PollShare { directory, dismiss: true }).await.map(drop)
    }
}

/// To the home: these members have changed their shares, or are about to.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Enlist {
    pub(super) directory: Ino,
    pub(super) members: Vec<Rank>,
}

impl Call for Enlist {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    async fn serve(self, node: &Node, _from: Rank) -> Result<()> {
        ensure(self.members.iter().all(|rank| rank.0 < node.settings.nodes), Errno::EINVAL)?;
        let directory = self.directory.0;
        let _gate = node.home.inodes.enter(self.directory).await;
        let mut inode = node.living_directory(Side::Own, self.directory)?;
        if !inode.attr.immutable {
            inode.attr.mtime_ns = now_ns();
            inode.attr.ctime_ns = inode.attr.mtime_ns;
        }
        let mut batch = Batch::default().put(directory, 0, &inode);
        for rank in self.members.into_iter().map(|rank| rank.0.into()) {
            let member: Member = node.store.get(Side::Own, directory, rank)?.unwrap_or_default();
            batch =
                batch.put(directory, rank, &Member { changed: !inode.attr.immutable, ..member });
        }
        node.save(batch)
    }
}

/// From the home to a member. To be dismissed, the member's share has to be empty, and it has to
/// enlist again before it stores an entry.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct PollShare {
    directory: Ino,
    dismiss: bool,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Polled {
    subdirectories: u32,
    changed_ns: i64,
}

impl Call for PollShare {
    type Reply = Polled;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Polled> {
        let PollShare { directory, dismiss } = self;
        if dismiss {
            ensure(
                node.store.scan::<Bucket>(Side::Own, directory.0, 0, 1)?.is_empty(),
                Errno::ENOTEMPTY,
            )?;
        }
        let stamp = node.home.shares.stamps.next();
        let changed_ns = node.with_share(directory, |share| {
            (share.announced, share.polled_stamp) = (false, stamp);
            if dismiss {
                (share.enlisted, share.dismissed_stamp) = (false, stamp);
            }
            share.changed_ns
        });
        Ok(Polled { subdirectories: node.subdirectories(directory)?, changed_ns })
    }
}

/// Asks which daemons, from `first` on, hold a share of a directory.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Members {
    pub(crate) directory: Ino,
    pub(crate) first: Rank,
    pub(crate) limit: u16,
}

impl Members {
    fn answer(self, node: &Node, side: Side) -> Result<Vec<Rank>> {
        node.living_directory(side, self.directory)?;
        let members = node.store.scan::<Member>(
            side,
            self.directory.0,
            self.first.0.into(),
            self.limit.into(),
        )?;
        Ok(members.into_iter().map(|(rank, _)| Rank(rank as u16)).collect())
    }
}

impl Call for Members {
    type Reply = Vec<Rank>;
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Vec<Rank>> {
        self.answer(node, Side::Own)
    }

    fn serve_mirror(self, node: &Node) -> Result<Vec<Rank>> {
        self.answer(node, Side::Mirror)
    }
}

/// One name in a listing.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(crate) struct Listed {
    pub(crate) name: Vec<u8>,
    pub(crate) ino: Ino,
    /// The type bits of the mode.
    pub(crate) mode: u32,
    /// Where the listing goes on after this name.
    pub(crate) cursor: u64,
}

/// Asks for a page of a member's share. The reply says whether the share ends there.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct ListShare {
    pub(crate) directory: Ino,
    pub(crate) cursor: u64,
    pub(crate) limit: u32,
}

impl Call for ListShare {
    type Reply = (Vec<Listed>, bool);
    const EFFECT: Effect = Effect::Reads;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Self::Reply> {
        node.list_share(Side::Own, self)
    }

    fn serve_mirror(self, node: &Node) -> Result<Self::Reply> {
        node.list_share(Side::Mirror, self)
    }
}
