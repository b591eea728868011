//! Holders: the nodes that have cached or opened an inode, and recalls to them.
//!
//! A holder that has been recalled is *stale*: it needs no further recall for data or attributes
//! until it asks again, but it stays listed, since it may have the file open.

use std::cell::{Cell, RefCell};

use futures::future::join_all;
use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;

use super::inode::Inode;
use crate::counters::Counter;
use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outdated {
    /// The attributes, and the data if the version turns out to have moved.
    Attributes,
    /// Those, and the names.
    Names,
    /// The last name is gone: the holder lets go unless it has the file open.
    Existence,
}

/// What a node still does with an inode after a recall.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    None,
    Cached,
    /// Its bytes show in a mapping or the kernel's page cache, which need a refresh.
    Exposed,
}

/// To a holder, whose cache serves it.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Recall {
    pub(crate) ino: Ino,
    pub(crate) ticket: u64,
    pub(crate) outdated: Outdated,
}

/// As a recall, and the node also commits what it has shipped and ships no more until it has
/// asked the home again. Writes that are still queued count as later than the home's change.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Quiesce {
    pub(crate) ino: Ino,
    pub(crate) ticket: u64,
}

#[derive(Default)]
pub(super) struct Holders {
    by_inode: RefCell<FxHashMap<Ino, Vec<Holder>>>,
    tickets: Counter,
    /// A silent node has been left off the lists, and may still be writing to any file.
    incomplete: Cell<bool>,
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

impl Node {
    /// Registers a holder and returns its ticket. An immutable inode is never recalled.
    pub(super) fn add_holder(&self, inode: &Inode, rank: Rank) -> u64 {
        if inode.attr.immutable { 0 } else { self.register(inode.attr.ino, rank, true) }
    }

    pub(super) fn register(&self, ino: Ino, rank: Rank, fresh: bool) -> u64 {
        let ticket = u64::from(self.identity.incarnation) << 48 | self.home.holders.tickets.next();
        let holder = Holder { rank, ticket, fresh, exposed: !fresh };
        let mut by_inode = self.home.holders.by_inode.borrow_mut();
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

    pub(super) fn knows_all_holders(&self) -> bool {
        !self.home.holders.incomplete.get()
    }

    pub(super) fn note_unknown_holders(&self) {
        self.home.holders.incomplete.set(true);
    }

    pub(super) fn has_holders(&self, ino: Ino) -> bool {
        self.home.holders.by_inode.borrow().contains_key(&ino)
    }

    pub(crate) fn holder_ranks(&self, ino: Ino) -> Vec<Rank> {
        self.holders(ino).iter().map(|holder| holder.rank).collect()
    }

    /// Returns once no holder but `except` trusts what is outdated.
    ///
    /// The result names the holders that must also be refreshed if the data has changed. That
    /// makes them ask this home, so it is left to a caller that holds no gate.
    pub(super) async fn recall(
        &self,
        ino: Ino,
        outdated: Outdated,
        except: Option<Rank>,
    ) -> Vec<Rank> {
        let mut holders = self.holders(ino);
        holders.retain(|holder| {
            Some(holder.rank) != except && (holder.fresh || outdated != Outdated::Attributes)
        });
        let recalls = holders.into_iter().map(|holder| async move {
            let answer = self
                .call_holder(holder.rank, Recall { ino, ticket: holder.ticket, outdated })
                .await;
            // A silent node must not keep a deleted file's space for ever.
            let assumed = if outdated == Outdated::Existence { Use::None } else { Use::Cached };
            if answer.is_none() && assumed == Use::None {
                self.note_unknown_holders();
            }
            self.update_holder(ino, holder.rank, holder.ticket, answer.unwrap_or(assumed));
        });
        join_all(recalls).await;
        let exposed = self
            .holders(ino)
            .into_iter()
            .filter(|holder| holder.exposed && Some(holder.rank) != except);
        exposed.map(|holder| holder.rank).collect()
    }

    /// Has every holder commit its writes and start no more. The caller holds the inode's gate,
    /// at which they wait. Returns whether all of them answered.
    pub(super) async fn quiesce(&self, ino: Ino) -> bool {
        let calls = self.holders(ino).into_iter().map(|holder| async move {
            let answer =
                self.call_holder(holder.rank, Quiesce { ino, ticket: holder.ticket }).await;
            self.update_holder(ino, holder.rank, holder.ticket, answer.unwrap_or(Use::Cached));
            answer.is_some()
        });
        join_all(calls).await.into_iter().all(|answered| answered)
    }

    fn holders(&self, ino: Ino) -> Vec<Holder> {
        self.home.holders.by_inode.borrow().get(&ino).cloned().unwrap_or_default()
    }

    fn update_holder(&self, ino: Ino, rank: Rank, ticket: u64, answer: Use) {
        let mut by_inode = self.home.holders.by_inode.borrow_mut();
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
}

/// The caller no longer holds these inodes, which it held under these tickets.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Release(pub(crate) Vec<(Ino, u64)>);

impl Call for Release {
    type Reply = ();

    async fn serve(self, node: &Node, from: Rank) -> Result<()> {
        for (ino, ticket) in self.0 {
            node.update_holder(ino, from, ticket, Use::None);
            node.collect_orphan(ino).await?;
        }
        Ok(())
    }
}
