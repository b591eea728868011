//! Finds the files that a killed client was writing. See `Session::unclosed`.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;

use mayfly_protocol::Ino;
use rustc_hash::FxHashSet;

use super::Clients;
use super::session::{Call, Client};
use crate::clock::Stamp;
use crate::home::Tenant;
use crate::node::Node;

#[derive(Default)]
pub(super) struct Activity {
    /// When the client last opened a file for writing, or wrote. Unknown after a restart.
    latest: Cell<Option<Stamp>>,
    /// Files made or truncated by an open whose reply the client may not have read yet.
    opening: RefCell<Vec<(Ino, Lasts)>>,
}

type Lasts = Box<dyn Fn() -> bool>;

impl Client {
    pub(super) fn note_activity(&self, node: &Node) {
        self.activity.latest.set(Some(node.clock.tick()));
    }

    fn unclosed(&self) -> Vec<Ino> {
        let opening = self.activity.opening.borrow();
        // These first: a client marks a file before it frees the slot of the open.
        let opening = opening.iter().filter(|(_, lasts)| lasts()).map(|(ino, _)| *ino);
        let marked = self.memory.unclosed.iter().map(|ino| Ino(ino.load(SeqCst)));
        opening.chain(marked.filter(|ino| ino.0 != 0)).collect()
    }

    /// Reports what a process that has ended has left open. One that exits leaves nothing.
    pub(super) fn report_kill(&self, node: &Node) {
        let at = self.activity.latest.get().unwrap_or_else(|| node.clock.tick());
        let mut mapped = self.written.take();
        let killed = self.memory.exited.load(SeqCst) == 0;
        mapped.retain(|ino| killed && node.is_mapped_for_writing(*ino));
        for ino in self.unclosed().into_iter().chain(mapped) {
            if ino.owner().0 < node.settings.nodes {
                node.abandon(ino, at);
            }
        }
    }
}

impl Call {
    /// Notes that this call has made or truncated a file.
    pub(super) fn note_begun(&self, node: &Node, ino: Ino) {
        self.client.note_activity(node);
        let mut opening = self.client.activity.opening.borrow_mut();
        opening.retain(|(_, lasts)| lasts());
        opening.push((ino, Box::new(self.lasts())));
    }
}

impl Clients {
    /// The kernel frees a dying process's descriptors and its session one after the other, so a
    /// file counts as open until its session has been cleared away.
    pub(super) fn unclosed_files(&self) -> FxHashSet<Ino> {
        self.remove_ended_sessions();
        self.sessions.borrow().iter().flatten().flat_map(|client| client.unclosed()).collect()
    }
}
