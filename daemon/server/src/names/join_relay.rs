//! How a directory that all nodes fill at once comes not to load its owner.
//!
//! A new member asks the relay of its group, which names all that are waiting in one call to the
//! owner. The relay keeps nothing, so a member that gets no good answer just asks the owner itself.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, Result};
use mayfly_protocol::{Ino, Partition};
use mayfly_rpc::{Call, Router, Rpc};
use rkyv::{Archive, Deserialize, Serialize};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::api::Join;
use crate::client::{ask_relay, relay_for};

/// A relay lets members gather for this long between two calls to one owner.
const GATHERING: Duration = Duration::from_millis(1);
/// A daemon that joins directories more often than this is part of a growing tree, whose many
/// owners share the load. The extra hop would only slow that.
const JOIN_GAP_MIN: Duration = Duration::from_secs(1);

/// From a new member to its relay.
#[derive(Archive, Serialize, Deserialize)]
struct JoinThrough {
    directory: Ino,
    member: Partition,
}

impl Call for JoinThrough {
    type Reply = ();
}

type Waiter = (Partition, oneshot::Sender<bool>);

pub(crate) struct JoinRelay {
    rpc: Rc<Rpc>,
    /// As a member.
    last_join: Cell<Option<Instant>>,
    /// As a relay. A directory is here for as long as a task passes its members on.
    waiting: RefCell<FxHashMap<Ino, Vec<Waiter>>>,
}

impl JoinRelay {
    pub(crate) fn new(router: &Router, rpc: &Rc<Rpc>) -> Rc<JoinRelay> {
        let this = Rc::new(JoinRelay {
            rpc: rpc.clone(),
            last_join: Cell::new(None),
            waiting: RefCell::default(),
        });
        router.add(&this, async |this, call, _| this.gather(call).await);
        this
    }

    /// Tries to become a member by way of a relay, and says whether that is done.
    pub(super) async fn try_join(&self, directory: Ino, member: Partition) -> bool {
        let last_join = self.last_join.replace(Some(Instant::now()));
        let (rpc, owner) = (&self.rpc, directory.partition());
        relay_for(rpc, owner) != rpc.map().primary(owner)
            && last_join.is_none_or(|last| last.elapsed() >= JOIN_GAP_MIN)
            && ask_relay(rpc, owner, JoinThrough { directory, member }).await.is_some()
    }

    async fn gather(self: &Rc<Self>, JoinThrough { directory, member }: JoinThrough) -> Result<()> {
        let (waiter, joined) = oneshot::channel();
        match self.waiting.borrow_mut().entry(directory) {
            Entry::Occupied(waiters) => waiters.into_mut().push((member, waiter)),
            Entry::Vacant(place) => {
                place.insert(vec![(member, waiter)]);
                tokio::task::spawn_local(self.clone().pass_on(directory));
            }
        }
        match joined.await {
            Ok(true) => Ok(()),
            _ => Err(Error::io("a relay could not reach the directory's owner")),
        }
    }

    async fn pass_on(self: Rc<Self>, directory: Ino) {
        loop {
            let waiters = self.waiting.borrow_mut().get_mut(&directory).map(std::mem::take);
            let Some(waiters) = waiters.filter(|waiters| !waiters.is_empty()) else { break };
            let members = waiters.iter().map(|(member, _)| *member).collect();
            let joined = self
                .rpc
                .call(directory.partition(), Join { directory, members, is_import: false })
                .await
                .is_ok();
            waiters.into_iter().for_each(|(_, waiter)| _ = waiter.send(joined));
            sleep(GATHERING).await;
        }
        self.waiting.borrow_mut().remove(&directory);
    }
}
