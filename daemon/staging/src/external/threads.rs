//! The threads on which all calls to sources and destinations wait, so the daemon never does.
//!
//! They start on first use, and the blocking ones end again when idle.

use mayfly_base::ThreadPool;
use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use futures::future::RemoteHandle;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

/// Calls that can wait on a source or destination at once. This is what hides its latency.
const THREADS_MAX: usize = 96;
const THREAD_STACK_BYTES: usize = 512 << 10;
const THREAD_IDLE_TIME: Duration = Duration::from_secs(5);

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(THREADS_MAX)
        .thread_keep_alive(THREAD_IDLE_TIME)
        .thread_name("mayfly-outside")
        .thread_stack_size(THREAD_STACK_BYTES)
        .build()
        .expect("the process has descriptors left for a runtime");
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("mayfly-s3".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("the process can start a thread");
    handle
});

thread_local! {
    static RUNS_INLINE: Cell<bool> = const { Cell::new(false) };
    static OWN_THREAD: ThreadPool =
        ThreadPool::new("mayfly-ledger", 1).expect("the process can make a runtime");
}

/// For a thread with a simulated clock, which would run on while another thread works.
pub fn run_blocking_calls_inline() {
    RUNS_INLINE.set(true);
}

/// Runs blocking calls. Dropping the future does not stop them.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if RUNS_INLINE.get() {
        return work();
    }
    join(RUNTIME.spawn_blocking(work)).await
}

/// As [`blocking`], for work that allocates much. The allocator keeps that memory for each thread.
pub(crate) async fn on_one_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if RUNS_INLINE.get() {
        return work();
    }
    OWN_THREAD.with(ThreadPool::clone).run(work).await
}

/// Runs requests on the thread that does HTTP and TLS. Dropping the future stops them.
pub(super) async fn networked<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    begin(work).await
}

/// Starts requests at once, whose result is fetched later. Dropping the handle stops them.
pub(crate) fn begin<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> RemoteHandle<T> {
    let (work, result) = work.remote_handle();
    RUNTIME.spawn(work);
    result
}

/// Starts a clean-up that nobody waits for.
pub(crate) fn detach(work: impl Future<Output = ()> + Send + 'static) {
    RUNTIME.spawn(work);
}

/// Waits for requests on a thread that may or may not belong to another runtime.
pub(crate) fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(work)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn join<T>(task: JoinHandle<T>) -> T {
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
