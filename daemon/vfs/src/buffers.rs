//! Buffers: trees whose old names and bytes come from a source as they are used, and whose saved
//! files give way when space is short.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use mayfly_base::Result;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::{Name, Stat, Stub};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};

/// Write-back may take this long to learn of a file that has just been closed.
const SPACE_GRACE_TIME: Duration = Duration::from_secs(2);
const SPACE_POLL: Duration = Duration::from_millis(100);

pub trait BufferSource {
    /// Imports a name in the directory that is this stub, if the source has it.
    fn import_name(
        self: Rc<Self>,
        name: Name,
        directory: Stub,
    ) -> LocalBoxFuture<'static, Result<()>>;

    /// Imports the top of a buffer whose source was missing, if somebody else has made that since.
    fn import_top(self: Rc<Self>, name: Name) -> LocalBoxFuture<'static, Result<()>>;

    /// Imports all names of a directory.
    fn import_listing(
        self: Rc<Self>,
        directory: Ino,
        stub: Stub,
    ) -> LocalBoxFuture<'static, Result<()>>;

    /// What the source has now, if somebody else has changed the stub's file.
    fn find_rewrite(self: Rc<Self>, stub: Stub) -> LocalBoxFuture<'static, Option<Stat>>;

    /// Has saved files evicted, or waits a moment for write-back. Returns false if neither can help.
    fn make_space(self: Rc<Self>) -> LocalBoxFuture<'static, bool>;
}

#[derive(Default)]
pub(crate) struct Buffers {
    /// Set once the instance has a buffer.
    pub(crate) source: OnceCell<Weak<dyn BufferSource>>,
    pub(crate) missing_tops: RefCell<Vec<Name>>,
    /// Held by the one caller on this node that is asking for space.
    asking: Mutex<()>,
    /// When the latest answer came, and whether it gave hope.
    answer: Cell<Option<(Instant, bool)>>,
    /// Notified again and again while a caller waits for space.
    pub(crate) shortage: Notify,
}

impl Buffers {
    pub(crate) fn source(&self) -> Option<Rc<dyn BufferSource>> {
        self.source.get()?.upgrade()
    }

    /// Repeats `work` while it fails for a lack of space that write-back and eviction may end.
    pub(crate) async fn with_space<T>(&self, work: impl AsyncFn() -> Result<T>) -> Result<T> {
        let mut hoped = None;
        loop {
            let began = self.source.get().map(|_| Instant::now());
            match (work().await, began) {
                (Err(error), Some(began)) if error.errno == Errno::ENOSPC => {
                    let since = *hoped.get_or_insert_with(Instant::now);
                    if Box::pin(self.ask_for_space(began)).await {
                        hoped = None;
                    } else if since.elapsed() >= SPACE_GRACE_TIME {
                        return Err(error);
                    } else {
                        sleep(SPACE_POLL).await;
                    }
                }
                (result, _) => return result,
            }
        }
    }

    /// An answer that has come since the failed work `began` serves its caller too.
    async fn ask_for_space(&self, began: Instant) -> bool {
        self.shortage.notify_waiters();
        let _turn = self.asking.lock().await;
        if let Some((_, helps)) = self.answer.get().filter(|(at, _)| *at > began) {
            return helps;
        }
        let Some(source) = self.source() else { return false };
        let helps = source.make_space().await;
        self.answer.set(Some((Instant::now(), helps)));
        helps
    }
}
