//! Something that one task waits for. Every call passes one, and a `Notify` takes a lock.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(crate) struct Condition(Cell<Option<Waker>>);

impl Condition {
    pub(crate) fn signal(&self) {
        if let Some(waiter) = self.0.take() {
            waiter.wake();
        }
    }

    /// Says that the waiter is about to be polled, and need not be woken.
    pub(crate) fn expect_poll(&self) {
        self.0.take();
    }

    pub(crate) fn wait_for(&self, holds: impl Fn() -> bool) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            if holds() {
                return Poll::Ready(());
            }
            let known = self.0.take().filter(|known| known.will_wake(context.waker()));
            self.0.set(Some(known.unwrap_or_else(|| context.waker().clone())));
            Poll::Pending
        })
    }
}
