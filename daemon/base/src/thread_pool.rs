//! Threads that work for the deciding thread: a device's queue, or the workers that sum bytes.

use std::io;
use std::panic::resume_unwind;
use std::rc::Rc;

use tokio::runtime::{Builder, Runtime};

/// Up to this many bytes, handing work to another thread costs more than doing it.
pub const INLINE_BYTES_MAX: usize = 256 << 10;

/// Its threads start when they are needed, and end when they have been idle for a while. The default
/// has none, and does all work at once on the caller's thread, as a simulation needs.
#[derive(Clone, Default)]
pub struct ThreadPool(Option<Rc<Threads>>);

struct Threads(Option<Runtime>);

impl ThreadPool {
    pub fn new(name: &str, threads: usize) -> io::Result<ThreadPool> {
        if threads == 0 {
            return Ok(ThreadPool::default());
        }
        let runtime = Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(threads)
            .build()?;
        Ok(ThreadPool(Some(Rc::new(Threads(Some(runtime))))))
    }

    /// Runs `work` on one of the threads, and to its end even if the caller is dropped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let Some(runtime) = self.0.as_ref().and_then(|threads| threads.0.as_ref()) else {
            return work();
        };
        runtime.spawn_blocking(work).await.unwrap_or_else(|error| resume_unwind(error.into_panic()))
    }

    /// As [`ThreadPool::run`], for work on so many `bytes` in memory, which may be too few to hand over.
    pub async fn run_on<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if bytes <= INLINE_BYTES_MAX { work() } else { self.run(work).await }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[cfg(test)]
mod tests {
    use std::thread::current;

    use super::*;

    #[tokio::test]
    async fn only_much_work_leaves_the_thread() {
        let (pool, name) =
            (ThreadPool::new("worker", 1).unwrap(), || current().name().map(String::from));
        assert_eq!(pool.run_on(INLINE_BYTES_MAX, name).await, name());
        assert_eq!(pool.run_on(INLINE_BYTES_MAX + 1, name).await.as_deref(), Some("worker"));
        assert_eq!(ThreadPool::default().run(name).await, name());
    }
}
