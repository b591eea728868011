//! Names and attributes, and the race between looking a name up and using its inode.
//!
//! The kernel asks for the two apart, and in between another node may replace the file. The second
//! request then gets `ESTALE`, upon which the kernel walks the path again, but only once. So a
//! thread that has been told `ESTALE` holds what it looks up next, and cannot lose twice. Other
//! lookups hold nothing, which keeps a `stat` from costing a recall later.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::{Error, Result};
use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind};
use mayfly_server::api::Name;
use mayfly_vfs::{NewInode, OpenFile, Vfs};
use rustc_hash::FxHashMap;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::events::Events;
use super::inodes::Inodes;
use super::pages::Pages;
use super::sender::Sender;

/// How long a thread may take over its second walk.
const RETRY_TIME: Duration = Duration::from_secs(3);
/// A walk needs only its last inode and the links on the way; each is looked up at most twice.
const HELD_PER_THREAD_MAX: usize = 2 * (SYMLINK_DEPTH_MAX + 1);

pub(super) struct Names {
    pub(super) vfs: Rc<Vfs>,
    pub(super) inodes: Rc<Inodes>,
    pub(super) pages: Rc<Pages>,
    pub(super) events: Rc<Events>,
    /// The threads that are walking a path for the second time.
    pub(super) retries: RefCell<FxHashMap<u32, Retry>>,
}

pub(super) struct Retry {
    until: Instant,
    held: VecDeque<OpenFile>,
}

impl Names {
    /// The errno for the kernel. A cause goes to the log.
    pub(super) fn report(self: &Rc<Self>, sender: Sender, error: Error) -> fuser::Errno {
        if error.errno == Errno::ESTALE {
            self.expect_retry(sender.pid);
        } else if error.cause.is_some() {
            tracing::warn!("a FUSE request of process {} failed: {error}", sender.pid);
        }
        fuser::Errno::from_i32(error.errno.0)
    }

    fn expect_retry(self: &Rc<Self>, pid: u32) {
        let until = Instant::now() + RETRY_TIME;
        let retry = Retry { until, held: VecDeque::new() };
        if self.retries.borrow_mut().insert(pid, retry).is_some() {
            return;
        }
        let this = self.clone();
        spawn_local(async move {
            let until = || this.retries.borrow()[&pid].until;
            while until() > Instant::now() {
                sleep_until(until()).await;
            }
            this.retries.borrow_mut().remove(&pid);
        });
    }

    pub(super) async fn lookup(&self, sender: Sender, at: Name) -> Result<Attr> {
        if self.events.is_repeating(sender)
            && let Some(found) = self.events.look_up_past(&at).await
        {
            return found;
        }
        let caller = sender.caller();
        if !self.retries.borrow().contains_key(&sender.pid) {
            let attr = self.vfs.names.lookup(&caller, at.directory, &at.bytes).await?;
            return Ok(self.pages.introduce(attr).await);
        }
        let open = self.vfs.files.create(&caller, at.directory, &at.bytes, libc::O_PATH, 0).await?;
        let attr = self.pages.introduce(open.attr).await;
        if let Some(retry) = self.retries.borrow_mut().get_mut(&sender.pid)
            && attr.kind() != Kind::Directory
        {
            if retry.held.len() == HELD_PER_THREAD_MAX {
                retry.held.pop_front();
            }
            retry.held.push_back(open);
        }
        Ok(attr)
    }

    pub(super) async fn make(&self, sender: Sender, at: Name, new: NewInode) -> Result<Attr> {
        if self.events.is_repeating(sender) {
            return self.events.make_again().await;
        }
        let attr = self.vfs.names.make(&sender.caller(), at.directory, &at.bytes, new).await?;
        Ok(self.pages.introduce(attr).await)
    }

    pub(super) async fn link(&self, sender: Sender, ino: Ino, at: Name) -> Result<Attr> {
        let attr = self.vfs.names.link(&sender.caller(), ino, at.directory, &at.bytes).await?;
        Ok(self.pages.introduce(attr).await)
    }

    pub(super) async fn remove(&self, sender: Sender, at: Name, directory: bool) -> Result<()> {
        if self.events.is_repeating(sender) {
            return Ok(());
        }
        self.vfs.names.remove(&sender.caller(), at.directory, &at.bytes, directory).await
    }

    pub(super) async fn rename(
        &self,
        sender: Sender,
        from: Name,
        to: Name,
        flags: u32,
    ) -> Result<()> {
        if self.events.is_repeating(sender) {
            return Ok(());
        }
        let (from, to) = ((from.directory, &from.bytes[..]), (to.directory, &to.bytes[..]));
        self.vfs.names.rename(&sender.caller(), from, to, flags).await
    }

    pub(super) async fn get_attr(&self, ino: Ino) -> Result<Attr> {
        match self.vfs.attributes.get(ino).await {
            // The kernel does not report that it holds a FIFO, a working directory or an `O_PATH`.
            Err(gone) if gone.errno == Errno::ESTALE => {
                self.inodes.with(ino, |known| Attr { links: 0, ..known.attr }).ok_or(gone)
            }
            Err(error) => Err(error),
            Ok(attr) => {
                self.pages.catch_up(&attr).await;
                Ok(self.inodes.describe(attr))
            }
        }
    }

    pub(super) async fn set_attr(
        &self,
        sender: Sender,
        ino: Ino,
        change: AttrChange,
    ) -> Result<Attr> {
        if self.events.is_repeating(sender) {
            return self.get_attr(ino).await;
        }
        let attr = self.vfs.attributes.set(&sender.caller(), ino, change).await?;
        // The kernel drops its pages itself if this reply has another size.
        Ok(self.inodes.describe(attr))
    }
}
