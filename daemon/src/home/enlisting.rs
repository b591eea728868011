//! Enlisting: how a folder that all nodes fill at once comes not to load its home.
//!
//! A new member asks the relay of its group, which names all that are waiting in one call to the
//! home. The relay keeps nothing, so a member that gets no good answer just asks the home itself.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::time::Duration;

use mayfly_protocol::{Ino, Rank};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::directory::Enlist;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::peer::Call;

/// A relay lets members gather for this long between two calls to one home.
const GATHERING: Duration = Duration::from_millis(1);
/// A daemon that joins folders more often than this is part of a growing tree, whose many homes
/// share the load. The extra hop would only slow that.
const JOIN_GAP_MIN: Duration = Duration::from_secs(1);

type Waiter = (Rank, oneshot::Sender<bool>);

#[derive(Default)]
pub(super) struct Enlisting {
    /// As a member.
    last_join: Cell<Option<Instant>>,
    /// As a relay. A folder is here for as long as a task passes its members on.
    waiting: RefCell<FxHashMap<Ino, Vec<Waiter>>>,
}

impl Node {
    /// Tries to become a member by way of a relay, and says whether that is done.
    pub(super) async fn enlist_through_relay(&self, directory: Ino) -> bool {
        let last_join = self.home.enlisting.last_join.replace(Some(Instant::now()));
        let home = directory.owner();
        self.relay_for(home) != home
            && last_join.is_none_or(|last| last.elapsed() >= JOIN_GAP_MIN)
            && self.ask_relay(home, EnlistThrough { directory }).await.is_some()
    }

    async fn pass_members_on(self, directory: Ino) {
        let waiting = &self.home.enlisting.waiting;
        loop {
            let waiters = waiting.borrow_mut().get_mut(&directory).map(std::mem::take);
            let Some(waiters) = waiters.filter(|waiters| !waiters.is_empty()) else { break };
            let members = waiters.iter().map(|(member, _)| *member).collect();
            let enlisted =
                self.call(directory.owner(), Enlist { directory, members }).await.is_ok();
            waiters.into_iter().for_each(|(_, waiter)| _ = waiter.send(enlisted));
            sleep(GATHERING).await;
        }
        waiting.borrow_mut().remove(&directory);
    }
}

/// From a new member to its relay.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct EnlistThrough {
    directory: Ino,
}

impl Call for EnlistThrough {
    type Reply = ();

    async fn serve(self, node: &Node, from: Rank) -> Result<()> {
        let (waiter, enlisted) = oneshot::channel();
        match node.home.enlisting.waiting.borrow_mut().entry(self.directory) {
            Entry::Occupied(waiters) => waiters.into_mut().push((from, waiter)),
            Entry::Vacant(place) => {
                place.insert(vec![(from, waiter)]);
                tokio::task::spawn_local(node.clone().pass_members_on(self.directory));
            }
        }
        match enlisted.await {
            Ok(true) => Ok(()),
            _ => Err(Error::io("a relay could not enlist its members")),
        }
    }
}
