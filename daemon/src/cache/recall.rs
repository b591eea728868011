//! Recalls: how a node gives up what it holds.
//!
//! A recall can overtake the reply that granted the hold. It carries that reply's ticket, so the
//! reply is then known to be stale when it comes. A [`Recall`] never waits on a peer or a program.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::{Ino, Rank};

use super::file::File;
use crate::error::Result;
use crate::home::{LockOwner, Outdated, ProbeLock, Quiesce, Recall, Use};
use crate::node::Node;
use crate::peer::Leaseholder;
use crate::peer::{Call, Effect};

/// Keeps track of the requests in flight that may make this node a holder.
#[derive(Default)]
pub(super) struct Requests {
    cohort: RefCell<Rc<Cohort>>,
    distrusts: Cell<u64>,
}

/// Lives while any request that began before its successor does.
#[derive(Default)]
struct Cohort(RefCell<Option<Rc<Cohort>>>);

impl Drop for Cohort {
    /// A long chain must not be dropped by recursion.
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some(cohort) = next.and_then(Rc::into_inner) {
            next = cohort.0.take();
        }
    }
}

pub(super) struct Request {
    _cohort: Rc<Cohort>,
    distrusts: u64,
}

impl Leaseholder for Node {
    fn distrust(&self, home: Rank) {
        self.cache.requests.distrusts.update(|count| count + 1);
        for file in self.files_of(home) {
            let mut state = file.state_mut();
            if !state.inode.attr.immutable {
                (state.fresh, state.may_write) = (false, false);
                self.drop_names(&mut state);
                self.shared_cache().withdraw(file.ino);
                self.abandon_page_cache(file.ino);
                state.forgotten = true;
                state.blocks.cuts += 1;
                self.mark_busy(file.ino);
            }
        }
    }
}

impl Node {
    pub(super) fn begin_request(&self) -> Request {
        let requests = &self.cache.requests;
        Request { _cohort: requests.cohort.borrow().clone(), distrusts: requests.distrusts.get() }
    }

    pub(super) fn has_distrusted_since(&self, request: &Request) -> bool {
        self.cache.requests.distrusts.get() != request.distrusts
    }

    pub(super) fn files_of(&self, home: Rank) -> Vec<Rc<File>> {
        self.cache
            .files
            .borrow()
            .values()
            .filter(|file| file.ino.owner() == home)
            .cloned()
            .collect()
    }

    /// Marks a registration as recalled, also if its reply has yet to arrive.
    fn take_back(&self, ino: Ino, ticket: u64) -> Rc<File> {
        let file = self.file(ino).unwrap_or_else(|| {
            // Unless that reply comes, this node's release has crossed the recall.
            let file = self.file_or_new(ino);
            file.state_mut().forgotten = true;
            self.mark_busy(ino);
            file
        });
        if file.state().ticket < ticket {
            // Whoever gets that reply may be about to open the file.
            let next = Rc::<Cohort>::default();
            let cohort = self.cache.requests.cohort.replace(next.clone());
            *cohort.0.borrow_mut() = Some(next);
            let cohort = Rc::downgrade(&cohort);
            file.claim(false, move || cohort.strong_count() > 0);
        }
        let mut state = file.state_mut();
        state.recalled_ticket = state.recalled_ticket.max(ticket);
        state.fresh = false;
        self.shared_cache().withdraw(ino);
        drop(state);
        file
    }

    pub(super) fn use_of(&self, file: &File) -> Use {
        let paged = self.cache.page_cache.get().is_some_and(|cache| cache.holds(file.ino));
        if paged || file.state().pins.is_some() { Use::Exposed } else { Use::Cached }
    }
}

impl Call for Recall {
    type Reply = Use;
    const EFFECT: Effect = Effect::Urgent;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Use> {
        let file = node.take_back(self.ino, self.ticket);
        if self.outdated != Outdated::Attributes {
            node.drop_names(&mut file.state_mut());
        }
        if self.outdated == Outdated::Existence {
            file.state_mut().unlinked = true;
            if node.withdraw_if_idle(&file) {
                node.forget(&file);
                return Ok(Use::None);
            }
            node.mark_busy(self.ino);
        }
        Ok(node.use_of(&file))
    }
}

impl Call for Quiesce {
    type Reply = Use;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Use> {
        node.ship_before_cut(self.ino).await;
        let file = node.take_back(self.ino, self.ticket);
        {
            let mut state = file.state_mut();
            state.writes.quiesced_ticket = state.writes.quiesced_ticket.max(self.ticket);
            state.may_write = false;
        }
        let _traffic = file.traffic.write().await;
        node.commit_shipped(&file).await?;
        Ok(node.use_of(&file))
    }
}

impl Call for ProbeLock {
    type Reply = bool;

    async fn serve(self, node: &Node, _from: Rank) -> Result<bool> {
        let alive = match self.lock.owner {
            LockOwner::Process { pid, started } => {
                crate::process_table::start_time(pid) == Some(started)
            }
            LockOwner::Description { token, .. } => {
                [Placeholder::BackingFile, Placeholder::WholeFile, Placeholder::Directory]
                    .into_iter()
                    .any(|stand_in| node.images.is_locked(stand_in, self.ino, token))
            }
            LockOwner::Front { .. } => {
                // A lock that a close has freed is then gone from the home, which looks again.
                if let Some(locks) = node.kernel_locks() {
                    locks.finish_closes(self.ino).await;
                }
                self.lock.incarnation == node.identity.incarnation
            }
        };
        if !alive {
            node.take_posted_writes();
            // A database's journal must show no later than the file whose lock guards both.
            _ = match self.lock.owner {
                LockOwner::Process { .. } => node.commit_all().await,
                _ => node.commit(self.ino).await,
            };
        }
        Ok(alive)
    }
}
