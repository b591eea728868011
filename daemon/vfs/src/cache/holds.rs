//! Holds: how this node gets an inode from its owner, and gives it back on a recall.
//!
//! A recall can overtake the reply that granted the hold. It carries that reply's ticket, so the
//! reply is then known to be stale when it comes.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Counter, Result, clock, task};
use mayfly_cluster::{ClusterMap, in_dataset};
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Attr, Ino, Kind, Partition};
use mayfly_rpc::{LeaseObserver, Router, Rpc, expelled};
use mayfly_server::api::{Commit, Describe, Described, Hold, Outdated, Recall, RecallAll, Use};
use mayfly_storage::chunks::Place;

use super::eviction::Evictor;
use super::failures::SavedFailure;
use super::inode::CachedInode;
use super::lockers::Lockers;
use super::pins::SavedPins;
use super::table::Cache;
use super::writes::ANYWHERE;
use crate::datasets::Datasets;

pub(crate) struct Holds {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) evictor: Rc<Evictor>,
    pub(crate) datasets: Rc<Datasets>,
    /// The requests that begin now.
    pub(crate) cohort: RefCell<Rc<Cohort>>,
    /// How often an owner may have forgotten this node's holds.
    pub(crate) revocations: Counter,
}

/// Lives while any request that began before its successor does.
#[derive(Default)]
pub(crate) struct Cohort(RefCell<Option<Rc<Cohort>>>);

impl Drop for Cohort {
    /// A long chain must not be dropped by recursion.
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some(cohort) = next.and_then(Rc::into_inner) {
            next = cohort.0.take();
        }
    }
}

/// A request in flight that may make this node a holder.
pub(super) struct Request {
    _cohort: Rc<Cohort>,
    revocations: u64,
}

impl Holds {
    pub(crate) fn serve(self, router: &Router) -> Rc<Holds> {
        let this = Rc::new(self);
        this.rpc.observe_leases(Rc::<Holds>::downgrade(&this));
        this.rpc.roster().observe(&this, |this, old, new| this.follow(old, new));
        router.add(&this, async |this, call, _| Ok(this.recall(call).await));
        router.add(&this, async |this, RecallAll(partition), _| {
            this.revoke(partition);
            let in_use = this
                .cache
                .of_partition(partition)
                .into_iter()
                .filter(|file| !this.cache.withdraw_if_idle_now(file));
            Ok(in_use.map(|file| file.ino).collect())
        });
        this
    }

    /// After a kill: finds what was not yet committed, the pins, and the files that programs have open.
    pub(crate) fn recover(&self) -> Result<()> {
        let (cache, chunks) = (&self.cache, &self.cache.chunks);
        cache.shared.withdraw_all();
        for (_, flushed) in cache.metadata.all::<Commit>()? {
            self.entry(Ino(flushed.ino)).state_mut().writes.flushed = Some(flushed);
        }
        for (key, failure) in cache.metadata.all::<SavedFailure>()? {
            failure.resume(&mut self.entry(Ino(key.major)).state_mut().writes);
        }
        for (key, pins) in cache.metadata.all::<SavedPins>()? {
            let file = self.entry(Ino(key.major));
            file.state_mut().pins = Some(Box::new(pins.resume()));
            // Its drive has failed, with whatever a mapping has stored.
            if let Err(error) = chunks.files.find_now(Place::Backing, file.ino) {
                file.state_mut().writes.error = Some(error);
                file.state_mut().writes.note_lost([ANYWHERE]);
            }
        }
        for ino in chunks.mapped.twinned() {
            self.entry(ino).state_mut().pins.get_or_insert_default();
        }
        for (_, ino) in chunks.files.list()?.filter(|(it, _)| *it == Placeholder::BackingFile) {
            if chunks.files.is_open_at_start(ino) {
                self.entry(ino);
            } else if cache.get(ino).is_none()
                && let Err(error) = chunks.cached.release_unknown(ino)
            {
                tracing::warn!("cannot free cached blocks of inode {ino}: {error}");
            }
        }
        for file in cache.inodes.borrow().values() {
            file.state_mut().hold.forgotten = true;
            file.state_mut().hold.lockers = Lockers::unknown();
            cache.mark_busy(file.ino);
            if !self.rpc.roster().is_member() {
                self.end_tenure(file);
            }
        }
        Ok(())
    }

    /// The inode's place in the cache, which knows nothing of it if it is new.
    pub(crate) fn entry(&self, ino: Ino) -> Rc<CachedInode> {
        self.cache.get(ino).unwrap_or_else(|| self.evictor.admit(ino))
    }

    /// The inode, held, and current as of some moment during this call.
    pub(crate) async fn current(&self, ino: Ino) -> Result<Rc<CachedInode>> {
        if let Some(file) = self.cache.get(ino).filter(|file| file.state().hold.fresh) {
            let immutable = file.state().inode.attr.immutable;
            if (immutable || self.rpc.keep_lease(ino.partition()).await.is_ok())
                && file.state().hold.fresh
            {
                file.state_mut().hold.used = true;
                if !self.cache.shared.is_published(ino) {
                    self.cache.publish(&file);
                }
                return Ok(file);
            }
        }
        self.revalidate(ino).await
    }

    /// Asks the owner for the inode, and holds it.
    pub(crate) async fn revalidate(&self, ino: Ino) -> Result<Rc<CachedInode>> {
        loop {
            let request = self.begin_request();
            let described =
                self.describe(Describe { ino, hold: Hold::Always, poll: false }).await?;
            if let Some(file) = self.adopt(described, &request) {
                return Ok(file);
            }
        }
    }

    pub(crate) async fn describe(&self, call: Describe) -> Result<Described> {
        let ino = call.ino;
        if in_dataset(ino) {
            return self.datasets.source()?.describe(ino).await;
        }
        let described = self.rpc.call(ino.partition(), call).await;
        described
            .or_else(|error| self.datasets.ancestor(|inode| inode.attr.ino == ino).ok_or(error))
    }

    pub(super) fn begin_request(&self) -> Request {
        Request { _cohort: self.cohort.borrow().clone(), revocations: self.revocations.get() }
    }

    /// Takes in an owner's reply. `None` means that it may have forgotten this node meanwhile, or
    /// that a truncation has overtaken the reply, whose size would then cover holes.
    pub(super) fn adopt(
        &self,
        Described { inode, ticket }: Described,
        request: &Request,
    ) -> Option<Rc<CachedInode>> {
        let Attr { ino, immutable, .. } = inode.attr;
        let is_revoked = self.revocations.get() != request.revocations;
        if ticket.is_some_and(|ticket| {
            is_revoked || !immutable && self.evictor.may_have_ended(ino, ticket)
        }) {
            return None;
        }
        let is_new = self.cache.get(ino).is_none_or(|file| !file.state().hold.fresh);
        let file = self.entry(ino);
        if is_new && in_dataset(ino) && inode.attr.kind() == Kind::File {
            let datasets = self.cache.chunks.datasets.clone();
            task::start(async move { _ = datasets.notice_all(ino).await });
        }
        let mut guard = file.state_mut();
        let state = &mut *guard;
        let hold = &mut state.hold;
        if ticket.is_some() && ticket <= hold.truncated_ticket {
            return None;
        }
        // With no ticket the reply is from the second copy, and good for this one use.
        let newest = ticket.is_none_or(|ticket| ticket >= hold.ticket);
        (hold.ticket, hold.used) = (hold.ticket.max(ticket.unwrap_or(0)), true);
        if newest && inode.version >= state.inode.version {
            hold.fresh =
                inode.attr.immutable || ticket.is_some_and(|ticket| ticket > hold.recalled_ticket);
            hold.may_write = ticket.is_some_and(|ticket| ticket > state.writes.quiesced_ticket);
            hold.unlinked |= inode.is_orphan();
            let unregistered = !hold.fresh && inode.attr.kind() == Kind::File;
            hold.forgotten = ticket.is_none() && (hold.forgotten || unregistered);
            if self.cache.replace_inode(state, inode) != state.inode.version {
                self.cache.invalidate_blocks(state);
            }
        }
        if state.hold.unlinked || state.hold.forgotten {
            self.cache.mark_busy(file.ino);
        }
        drop(guard);
        self.cache.publish(&file);
        Some(file)
    }

    async fn recall(&self, Recall { ino, ticket, outdated }: Recall) -> Use {
        let file = self.take_back(ino, ticket);
        if outdated != Outdated::Attributes {
            self.cache.drop_names(&mut file.state_mut());
        }
        if matches!(outdated, Outdated::Existence | Outdated::Hold) {
            file.state_mut().hold.unlinked |= outdated == Outdated::Existence;
            if self.cache.withdraw_if_idle(&file).await {
                self.evictor.forget(&file);
                if outdated == Outdated::Hold {
                    self.cache.fronts.abandon_pages(ino);
                }
                return Use::None;
            }
            self.cache.mark_busy(ino);
        }
        self.cache.use_of(&file)
    }

    /// Marks a registration as recalled, also if its reply has yet to arrive.
    pub(crate) fn take_back(&self, ino: Ino, ticket: u64) -> Rc<CachedInode> {
        let file = self.cache.get(ino).unwrap_or_else(|| {
            // Unless that reply comes, this node's release has crossed the recall.
            let file = self.entry(ino);
            file.state_mut().hold.forgotten = true;
            self.cache.mark_busy(ino);
            file
        });
        if file.state().hold.ticket < ticket {
            // Whoever gets that reply may be about to open the file.
            let next = Rc::<Cohort>::default();
            let cohort = self.cohort.replace(next.clone());
            *cohort.0.borrow_mut() = Some(next);
            let cohort = Rc::downgrade(&cohort);
            file.claim(false, move || cohort.strong_count() > 0);
        }
        let mut state = file.state_mut();
        (state.hold.recalled_ticket, state.hold.fresh) =
            (state.hold.recalled_ticket.max(ticket), false);
        drop(state);
        self.cache.shared.withdraw(ino);
        file
    }

    /// Stops trusting all that is held of a partition.
    fn revoke(&self, partition: Partition) {
        self.revocations.add(1);
        self.cache.of_partition(partition).iter().for_each(|file| self.distrust(file));
    }

    fn distrust(&self, file: &CachedInode) {
        let mut state = file.state_mut();
        if !state.inode.attr.immutable {
            (state.hold.fresh, state.hold.may_write, state.hold.forgotten) = (false, false, true);
            state.blocks.truncations += 1;
            self.cache.drop_names(&mut state);
            self.cache.shared.withdraw(file.ino);
            self.cache.fronts.abandon_pages(file.ino);
            self.cache.mark_busy(file.ino);
        }
    }

    /// Stops trusting what a node has vouched for that is out, or has been.
    fn follow(&self, old: &ClusterMap, new: &ClusterMap) {
        let has_changed = |rank| old.tenure(rank) != new.tenure(rank);
        let moved = Vec::from_iter(new.names_moved_since(old));
        if moved.is_empty() && !new.ranks().any(has_changed) {
            return;
        }
        self.revocations.add(1);
        let is_own = has_changed(self.rpc.rank());
        let files = Vec::from_iter(self.cache.inodes.borrow().values().cloned());
        for file in files.iter().filter(|file| !in_dataset(file.ino)) {
            if is_own {
                self.end_tenure(file);
            } else if moved.contains(&file.ino.partition()) {
                self.start_over(file);
            } else if file.state().inode.mapper.is_some_and(has_changed) {
                self.distrust(file);
            }
        }
    }

    /// A new primary may give a version that is known here to other bytes.
    fn start_over(&self, file: &CachedInode) {
        self.distrust(file);
        file.state_mut().inode.version = 0;
        self.cache.invalidate_blocks(&mut file.state_mut());
        self.cache.publish(file);
    }

    /// This node's locks and mappings have ended, so whoever relied on them must not go on.
    fn end_tenure(&self, file: &CachedInode) {
        let lockers = std::mem::take(&mut file.state_mut().hold.lockers);
        if self.cache.is_mapped_for_writing(file)
            || file.state().writes.is_relaying()
            || lockers.may_have_any() && self.cache.may_be_open(file)
        {
            let writes = &mut file.state_mut().writes;
            writes.error = Some(expelled());
            writes.note_lost([ANYWHERE]);
            _ = self.cache.save_failure(file.ino, writes, 0);
        }
        self.start_over(file);
        self.cache.shared.advance_stamp(file.ino);
    }
}

impl LeaseObserver for Holds {
    fn renewed(&self, partition: Partition, left: Duration) {
        let left_ms = u64::try_from(left.as_millis()).unwrap_or(u64::MAX);
        self.cache.shared.set_lease(partition, clock::coarse_ms().saturating_add(left_ms));
    }

    fn revoked(&self, partition: Partition) {
        self.revoke(partition);
    }
}
