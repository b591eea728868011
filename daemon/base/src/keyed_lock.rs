//! An asynchronous lock for each key, which costs nothing while nobody holds it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

type Queues<K> = RefCell<FxHashMap<K, Queue<K>>>;

/// Tasks get a lock in the order in which they have asked for it.
pub struct KeyedLock<K: Copy + Eq + Hash>(Rc<Queues<K>>);

struct Queue<K: Copy + Eq + Hash> {
    holders: usize,
    is_shared: bool,
    /// Each with whether it would share the lock.
    waiters: VecDeque<(bool, oneshot::Sender<KeyGuard<K>>)>,
}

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
        self.try_take(key, false)
    }

    pub async fn lock(&self, key: K) -> KeyGuard<K> {
        self.take(key, false).await
    }

    /// Takes the lock together with others that only share it.
    pub async fn share(&self, key: K) -> KeyGuard<K> {
        self.take(key, true).await
    }

    /// Whether a task holds the lock, and does not share it.
    pub fn is_locked(&self, key: K) -> bool {
        self.0.borrow().get(&key).is_some_and(|queue| !queue.is_shared)
    }

    fn try_take(&self, key: K, is_shared: bool) -> Option<KeyGuard<K>> {
        let mut queues = self.0.borrow_mut();
        let free = || Queue { holders: 0, is_shared, waiters: VecDeque::new() };
        let queue = queues.entry(key).or_insert_with(free);
        (queue.waiters.is_empty() && queue.admit(is_shared))
            .then(|| KeyGuard { queues: Some(self.0.clone()), key })
    }

    async fn take(&self, key: K, is_shared: bool) -> KeyGuard<K> {
        if let Some(guard) = self.try_take(key, is_shared) {
            return guard;
        }
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().entry(key).and_modify(|it| it.waiters.push_back((is_shared, sender)));
        receiver.await.expect("a lock is always handed on")
    }
}

impl<K: Copy + Eq + Hash> Queue<K> {
    /// Adds a holder, if the present ones allow that.
    fn admit(&mut self, is_shared: bool) -> bool {
        let fits = self.holders == 0 || (self.is_shared && is_shared);
        if fits {
            (self.holders, self.is_shared) = (self.holders + 1, is_shared);
        }
        fits
    }
}

impl<K: Copy + Eq + Hash> KeyGuard<K> {
    pub fn key(&self) -> K {
        self.key
    }
}

impl<K: Copy + Eq + Hash> Drop for KeyGuard<K> {
    fn drop(&mut self) {
        let Some(queues) = self.queues.take() else { return };
        let mut borrowed = queues.borrow_mut();
        let Entry::Occupied(mut entry) = borrowed.entry(self.key) else { return };
        let queue = entry.get_mut();
        queue.holders -= 1;
        while let Some(&(is_shared, _)) = queue.waiters.front()
            && queue.admit(is_shared)
            && let Some((_, next)) = queue.waiters.pop_front()
        {
            let guard = KeyGuard { queues: Some(queues.clone()), key: self.key };
            if let Err(mut unwanted) = next.send(guard) {
                (unwanted.queues, queue.holders) = (None, queue.holders - 1);
            }
        }
        if queue.holders == 0 {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sharers_hold_a_lock_together_and_overtake_nobody() {
        let locks = KeyedLock::default();
        let first = [locks.share(1), locks.share(1)].map(|it| it.now_or_never().unwrap());
        let (mut alone, mut later) = (Box::pin(locks.lock(1)), Box::pin(locks.share(1)));
        assert!((&mut alone).now_or_never().is_none() && (&mut later).now_or_never().is_none());
        assert!(!locks.is_locked(1));
        drop(first);
        let alone = alone.now_or_never().unwrap();
        assert!(locks.is_locked(1) && (&mut later).now_or_never().is_none());
        drop(alone);
        assert!(later.now_or_never().is_some() && locks.0.borrow().is_empty());
    }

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
