//! Ways to run a future on the daemon's one thread.
//!
//! Most calls finish without waiting, so both functions try that first and spawn only if need be.

use std::future::Future;
use std::task::{Context, Poll, Waker};

use tokio::task::spawn_local;

/// Runs `work` now, as far as it goes, and the rest in a task of its own.
pub fn start(work: impl Future<Output = ()> + 'static) {
    let mut work = Box::pin(work);
    if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        spawn_local(work);
    }
}

/// Runs `work` to its end even if the caller is dropped: for changes that take several steps.
pub async fn finish<T: 'static>(mut work: std::pin::Pin<Box<dyn Future<Output = T>>>) -> T {
    if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return result;
    }
    match spawn_local(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}

/// Lets the tasks that are ready run first. Unlike `yield_now`, it makes no system call.
pub async fn requeue() {
    let mut requeued = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut requeued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
