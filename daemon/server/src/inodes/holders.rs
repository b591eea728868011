//! Holders: the nodes that have cached or opened an inode, and recalls to them.
//!
//! A holder that has been recalled is *stale*: it needs no further recall for data or attributes
//! until it asks again, but it stays listed, since it may have the file open. None of this is
//! journalled.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::Counter;
use mayfly_protocol::{Ino, Rank};
use mayfly_rpc::Rpc;
use rustc_hash::FxHashMap;

use crate::api::{FindOwnWriters, FindWriters, Outdated, Quiesce, Recall, Use, Writer};
use crate::routes::Routes;

pub(crate) struct Holders {
    rpc: Rc<Rpc>,
    by_inode: RefCell<FxHashMap<Ino, Vec<Holder>>>,
    tickets: Counter,
    /// A silent node has been left off the lists, and may still be writing to any file.
    pub(crate) is_incomplete: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Holder {
    rank: Rank,
    /// Tells this registration from an earlier one, whose release or recall may arrive late.
    ticket: u64,
    fresh: bool,
    /// The node shows the bytes without asking, in a mapping or in the kernel's page cache.
    exposed: bool,
}

impl Holders {
    pub(crate) fn new(routes: &Routes, rpc: &Rc<Rpc>) -> Rc<Holders> {
        let (by_inode, tickets, is_incomplete) = Default::default();
        let this = Rc::new(Holders { rpc: rpc.clone(), by_inode, tickets, is_incomplete });
        routes.add(&this, async |this, FindWriters(files), _| Ok(this.find_writers(&files).await));
        this
    }

    /// Returns the holder's ticket. One that is not `fresh` has only said that it uses the inode.
    pub(crate) fn register(&self, ino: Ino, rank: Rank, fresh: bool) -> u64 {
        let ticket = u64::from(self.rpc.incarnation()) << 48 | self.tickets.next();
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
            let assumed = if outdated == Outdated::Existence { Use::None } else { Use::Cached };
            if answer.is_none() && assumed == Use::None {
                self.is_incomplete.set(true);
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
        let answered = join_all(self.of(ino).into_iter().map(quiesce)).await;
        !answered.contains(&false) && !self.is_incomplete.get()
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
            (indices, self.rpc.call(holder, FindOwnWriters(held)).await.ok())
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
