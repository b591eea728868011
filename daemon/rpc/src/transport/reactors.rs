//! The threads that own sockets, and do their TLS.

use std::cell::RefCell;
use std::io;

use mayfly_base::Counter;
use tokio::runtime::{Builder, Handle};

/// They start when they get their first task, and last as long as the process.
pub(super) struct Reactors {
    count_max: usize,
    started: RefCell<Vec<Handle>>,
    tasks: Counter,
}

impl Reactors {
    pub(super) fn new(count_max: usize) -> Reactors {
        Reactors { count_max, started: RefCell::default(), tasks: Counter::default() }
    }

    /// Gives tasks to the threads in turn.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
        let mut started = self.started.borrow_mut();
        let mut index = self.tasks.next() as usize % self.count_max;
        if index >= started.len() {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let run = move || runtime.block_on(std::future::pending::<()>());
            std::thread::Builder::new().name("mayfly-net".into()).spawn(run)?;
            index = started.len();
            started.push(handle);
        }
        started[index].spawn(task);
        Ok(())
    }
}
