//! An asynchronous lock for each key, which costs nothing while nobody holds it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

type Queues<K> = RefCell<FxHashMap<K, VecDeque<oneshot::Sender<KeyGuard<K>>>>>;

pub struct KeyedLock<K: Copy + Eq + Hash>(Rc<Queues<K>>);

/// A held lock. Dropping it hands it to the task that has waited longest.
pub struct KeyGuard<K: Copy + Eq + Hash> {
    queues: Option<Rc<Queues<K>>>,
    key: K,
}

impl<K: Copy + Eq + Hash> Default for KeyedLock<K> {
    fn default() -> Self {
        KeyedLock(Rc::default())
    }
}

impl<K: Copy + Eq + Hash> KeyedLock<K> {
    pub fn try_lock(&self, key: K) -> Option<KeyGuard<K>> {
        match self.0.borrow_mut().entry(key) {
            Entry::Occupied(_) => None,
            Entry::Vacant(place) => {
                place.insert(VecDeque::new());
                Some(KeyGuard { queues: Some(self.0.clone()), key })
            }
        }
    }

    pub async fn lock(&self, key: K) -> KeyGuard<K> {
        if let Some(guard) = self.try_lock(key) {
            return guard;
        }
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().entry(key).or_default().push_back(sender);
        receiver.await.expect("a lock is always handed on")
    }
}

impl<K: Copy + Eq + Hash> Drop for KeyGuard<K> {
    fn drop(&mut self) {
        let Some(queues) = self.queues.take() else { return };
        loop {
            let next = queues.borrow_mut().get_mut(&self.key).and_then(VecDeque::pop_front);
            let Some(next) = next else {
                queues.borrow_mut().remove(&self.key);
                return;
            };
            match next.send(KeyGuard { queues: Some(queues.clone()), key: self.key }) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.queues = None,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(300))]

        /// A waiter may give up at any time, also when the lock has just been handed to it.
        #[test]
        fn a_lock_passes_to_the_longest_waiter(steps in proptest::collection::vec((0..4, 0..4usize), 1..40)) {
            let locks = KeyedLock::default();
            let (mut held, mut waiters) = (None, VecDeque::new());
            for (step, pick) in steps {
                match step {
                    0 => held = None,
                    1 => _ = waiters.remove(pick),
                    _ => {
                        let mut waiter = Box::pin(locks.lock(1));
                        match (&mut waiter).now_or_never() {
                            Some(guard) => prop_assert!(held.replace(guard).is_none() && waiters.is_empty()),
                            None => waiters.push_back(waiter),
                        }
                    }
                }
                prop_assert!(waiters.iter_mut().skip(held.is_none().into()).all(|waiter| waiter.now_or_never().is_none()));
                if held.is_none() && pick % 2 == 0 && let Some(first) = waiters.pop_front() {
                    held = first.now_or_never();
                    prop_assert!(held.is_some());
                }
                prop_assert_eq!(locks.try_lock(1).is_some(), held.is_none() && waiters.is_empty());
                prop_assert!(locks.try_lock(2).is_some());
            }
            drop((held, waiters));
            prop_assert!(locks.0.borrow().is_empty());
        }
    }
}
