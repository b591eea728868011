//! Holders: the nodes that have cached or opened an inode, and recalls to them.
//!
//! A holder that has been recalled is *stale*: it needs no further recall for data or attributes
//! until it asks again, but it stays listed, since it may have the file open. None of this is
//! journalled.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::{Background, Counter};
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::Rpc;
use rustc_hash::FxHashMap;

use crate::api::{FindOwnWriters, FindWriters, Outdated, Quiesce, Recall, Rejoin, Use, Writer};
use crate::routes::Routes;

pub(crate) struct Holders {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) background: Background,
    pub(crate) by_inode: RefCell<FxHashMap<Ino, Vec<Holder>>>,
    /// Silent nodes that have been left off the lists, and may still be writing to any file.
    pub(crate) unheard: RefCell<BTreeSet<Rank>>,
    pub(crate) omissions: Counter,
}

#[derive(Clone, Copy)]
pub(crate) struct Holder {
    rank: Rank,
    /// Tells this registration from an earlier one, whose release or recall may arrive late.
    ticket: u64,
    fresh: bool,
    /// The node shows the bytes without asking, in a mapping or in the kernel's page cache.
    exposed: bool,
}

impl Holders {
    pub(crate) fn serve(self, routes: &Routes) -> Rc<Holders> {
        let this = Rc::new(self);
        routes.add(&this, async |this, FindWriters(files), _| Ok(this.find_writers(&files).await));
        this
    }

    /// Returns the holder's ticket. One that is not `fresh` has only said that it uses the inode.
    pub(crate) fn register(&self, ino: Ino, rank: Rank, fresh: bool) -> u64 {
        // The clock has followed the holder's, which is past every ticket of an earlier primary.
        let ticket = self.rpc.clock().tick();
        let holder = Holder { rank, ticket, fresh, exposed: !fresh };
        let mut by_inode = self.by_inode.borrow_mut();
        let holders = by_inode.entry(ino).or_insert_with(|| Vec::with_capacity(1));
        match holders.binary_search_by_key(&rank, |holder| holder.rank) {
            // A commit that has recalled it may yet have to refresh it.
            Ok(index) => {
                holders[index] = Holder { exposed: holders[index].exposed || !fresh, ..holder }
            }
            Err(index) => holders.insert(index, holder),
        }
        ticket
    }

    /// Takes in a node's answer to [`Rejoin`], if any. If it `may_cache` already, it needs recalls.
    pub(crate) fn note_rejoined(&self, rank: Rank, in_use: Option<&[Ino]>, may_cache: bool) {
        let Some(in_use) = in_use else { return self.leave_off(rank) };
        for &ino in in_use.iter().filter(|ino| ino.partition() == self.rpc.partition()) {
            self.register(ino, rank, false);
            if may_cache {
                self.register(ino, rank, true);
            }
        }
    }

    fn leave_off(&self, rank: Rank) {
        self.unheard.borrow_mut().insert(rank);
        self.omissions.add(1);
        self.background.wake();
    }

    /// Whether a node that is not out may hold inodes unknown to the lists.
    pub(crate) fn may_miss_members(&self) -> bool {
        self.unheard.borrow().iter().any(|rank| !self.rpc.roster().is_out(*rank))
    }

    /// Puts the nodes on the lists again that have come back.
    pub(crate) async fn hear_again(&self) {
        let ranks = self.unheard.borrow().clone();
        let ask = async |rank| {
            let before = self.omissions.get();
            if let Ok(in_use) = self.rpc.call(rank, Rejoin(vec![self.rpc.partition()])).await {
                self.note_rejoined(rank, Some(&in_use), true);
                self.unheard
                    .borrow_mut()
                    .retain(|other| *other != rank || self.omissions.get() != before);
            }
        };
        join_all(ranks.into_iter().map(ask)).await;
    }

    pub(super) fn has_any(&self, ino: Ino) -> bool {
        self.by_inode.borrow().contains_key(&ino)
    }

    pub(crate) fn ranks(&self, ino: Ino) -> impl Iterator<Item = Rank> {
        self.of(ino).into_iter().map(|holder| holder.rank)
    }

    fn of(&self, ino: Ino) -> Vec<Holder> {
        self.by_inode.borrow().get(&ino).cloned().unwrap_or_default()
    }

    /// Returns once no holder but `except` trusts what is outdated.
    ///
    /// The result names the holders that must also be refreshed if the data has changed. That
    /// makes them ask this server, so it is left to a caller that has not locked the inode.
    pub(super) async fn recall(
        &self,
        ino: Ino,
        outdated: Outdated,
        except: Option<Rank>,
    ) -> Vec<Rank> {
        let others = || self.of(ino).into_iter().filter(|holder| Some(holder.rank) != except);
        let recall = async |Holder { rank, ticket, .. }| {
            let answer = self.rpc.call_holder(rank, Recall { ino, ticket, outdated }).await;
            // A silent node must not keep a deleted file's space for ever.
            let is_dropped = outdated == Outdated::Existence
                || outdated == Outdated::Hold && self.rpc.roster().is_out(rank);
            let assumed = if is_dropped { Use::None } else { Use::Cached };
            if answer.is_none() && assumed == Use::None {
                self.leave_off(rank);
            }
            self.update(ino, rank, ticket, answer.unwrap_or(assumed));
        };
        join_all(
            others().filter(|holder| holder.fresh || outdated != Outdated::Attributes).map(recall),
        )
        .await;
        others().filter(|holder| holder.exposed).map(|holder| holder.rank).collect()
    }

    /// Has every holder commit its writes and start no more. The caller has locked the inode, for
    /// which they wait. Returns whether that is sure of every node.
    pub(super) async fn quiesce(&self, ino: Ino) -> bool {
        let quiesce = async |Holder { rank, ticket, .. }| {
            let answer = self.rpc.call_holder(rank, Quiesce { ino, ticket }).await;
            self.update(ino, rank, ticket, answer.unwrap_or(Use::Cached));
            answer.is_some()
        };
        let was_complete = self.unheard.borrow().is_empty();
        let answered = join_all(self.of(ino).into_iter().map(quiesce)).await;
        !answered.contains(&false) && was_complete && self.unheard.borrow().is_empty()
    }

    /// Notes what a node still does with the inode that it held under `ticket`.
    pub(super) fn update(&self, ino: Ino, rank: Rank, ticket: u64, answer: Use) {
        let mut by_inode = self.by_inode.borrow_mut();
        let Some(holders) = by_inode.get_mut(&ino) else { return };
        let Ok(index) = holders.binary_search_by_key(&rank, |holder| holder.rank) else { return };
        let holder = &mut holders[index];
        if holder.ticket > ticket {
            // The node may have mapped the file since it gave that answer.
            holder.exposed |= answer == Use::Exposed;
            return;
        }
        (holder.fresh, holder.exposed) = (false, answer == Use::Exposed);
        if answer == Use::None {
            holders.remove(index);
            if holders.is_empty() {
                by_inode.remove(&ino);
            }
        }
    }

    async fn find_writers(&self, files: &[Ino]) -> Vec<Option<Writer>> {
        let mut by_holder = BTreeMap::<Rank, Vec<usize>>::new();
        for (index, ino) in files.iter().enumerate() {
            self.ranks(*ino).for_each(|holder| by_holder.entry(holder).or_default().push(index));
        }
        let ask = async |(holder, indices): (Rank, Vec<usize>)| {
            let held = indices.iter().map(|index| files[*index]).collect();
            let answer = self.rpc.call(holder, FindOwnWriters(held)).await.ok();
            let lost =
                || self.rpc.roster().is_out(holder).then(|| vec![Writer::None; indices.len()]);
            let answer = answer.or_else(lost);
            (indices, answer)
        };
        let mut writers = vec![Some(Writer::None); files.len()];
        for (indices, answer) in join_all(by_holder.into_iter().map(ask)).await {
            for (place, index) in indices.into_iter().enumerate() {
                let found = answer.as_ref().and_then(|answer| answer.get(place).copied());
                writers[index] = writers[index].zip(found).map(|(known, found)| known.max(found));
            }
        }
        writers
    }
}
