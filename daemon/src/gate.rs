//! Gates: asynchronous locks by key, which cost nothing while nobody holds them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

type Queues<K> = RefCell<FxHashMap<K, VecDeque<oneshot::Sender<Gate<K>>>>>;

pub(crate) struct Gates<K: Copy + Eq + Hash>(Rc<Queues<K>>);

/// A held gate. Dropping it hands it to the task that has waited longest.
pub(crate) struct Gate<K: Copy + Eq + Hash> {
    queues: Option<Rc<Queues<K>>>,
    key: K,
}

impl<K: Copy + Eq + Hash> Default for Gates<K> {
    fn default() -> Self {
        Gates(Rc::default())
    }
}

impl<K: Copy + Eq + Hash> Gates<K> {
    pub(crate) fn try_enter(&self, key: K) -> Option<Gate<K>> {
        match self.0.borrow_mut().entry(key) {
            Entry::Occupied(_) => None,
            Entry::Vacant(place) => {
                place.insert(VecDeque::new());
                Some(Gate { queues: Some(self.0.clone()), key })
            }
        }
    }

    pub(crate) async fn enter(&self, key: K) -> Gate<K> {
        if let Some(gate) = self.try_enter(key) {
            return gate;
        }
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().entry(key).or_default().push_back(sender);
        receiver.await.expect("a gate is always handed on")
    }
}

impl<K: Copy + Eq + Hash> Drop for Gate<K> {
    fn drop(&mut self) {
        let Some(queues) = self.queues.take() else { return };
        loop {
            let next = queues.borrow_mut().get_mut(&self.key).and_then(VecDeque::pop_front);
            let Some(next) = next else {
                queues.borrow_mut().remove(&self.key);
                return;
            };
            match next.send(Gate { queues: Some(queues.clone()), key: self.key }) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.queues = None,
            }
        }
    }
}
