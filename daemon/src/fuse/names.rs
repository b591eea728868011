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

use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Attr, AttrChange, Errno, Ino, Kind};
use rustc_hash::FxHashMap;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::Front;
use super::requests::{Name, Sender};
use crate::error::{Error, Result};
use crate::fs::{NewInode, OpenFile};

/// How long a thread may take over its second walk.
const RETRY_TIME: Duration = Duration::from_secs(3);
/// A walk needs only its last inode and the links on the way; each is looked up at most twice.
const HELD_PER_THREAD_MAX: usize = 2 * (SYMLINK_DEPTH_MAX + 1);

/// The threads that are walking a path for the second time.
#[derive(Default)]
pub(super) struct Retries(RefCell<FxHashMap<u32, Retry>>);

struct Retry {
    until: Instant,
    held: VecDeque<OpenFile>,
}

impl Front {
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
        if self.retries.0.borrow_mut().insert(pid, retry).is_some() {
            return;
        }
        let front = self.clone();
        spawn_local(async move {
            let until = || front.retries.0.borrow()[&pid].until;
            while until() > Instant::now() {
                sleep_until(until()).await;
            }
            front.retries.0.borrow_mut().remove(&pid);
        });
    }

    /// Counts a lookup of the inode, for a reply that gives the kernel these attributes.
    pub(super) async fn introduce(self: &Rc<Self>, attr: Attr) -> Attr {
        self.catch_up(&attr).await;
        self.inodes.introduce(attr)
    }

    pub(super) async fn lookup(self: &Rc<Self>, sender: Sender, at: Name) -> Result<Attr> {
        if self.is_repeating(sender)
            && let Some(found) = self.look_up_past(&at).await
        {
            return found;
        }
        let caller = self.caller(sender);
        if !self.retries.0.borrow().contains_key(&sender.pid) {
            let attr = self.node.lookup(&caller, at.directory, &at.name).await?;
            return Ok(self.introduce(attr).await);
        }
        let open = self.node.create(&caller, at.directory, &at.name, libc::O_PATH, 0).await?;
        let attr = self.introduce(open.attr).await;
        if let Some(retry) = self.retries.0.borrow_mut().get_mut(&sender.pid)
            && attr.kind() != Kind::Directory
        {
            if retry.held.len() == HELD_PER_THREAD_MAX {
                retry.held.pop_front();
            }
            retry.held.push_back(open);
        }
        Ok(attr)
    }

    pub(super) async fn make(
        self: &Rc<Self>,
        sender: Sender,
        at: Name,
        new: NewInode,
    ) -> Result<Attr> {
        if self.is_repeating(sender) {
            return self.make_again().await;
        }
        let attr = self.node.make(&self.caller(sender), at.directory, &at.name, new).await?;
        Ok(self.introduce(attr).await)
    }

    pub(super) async fn link(self: &Rc<Self>, sender: Sender, ino: Ino, at: Name) -> Result<Attr> {
        let attr = self.node.link(&self.caller(sender), ino, at.directory, &at.name).await?;
        Ok(self.introduce(attr).await)
    }

    pub(super) async fn remove(&self, sender: Sender, at: Name, directory: bool) -> Result<()> {
        if self.is_repeating(sender) {
            return Ok(());
        }
        self.node.remove(&self.caller(sender), at.directory, &at.name, directory).await
    }

    pub(super) async fn rename(
        &self,
        sender: Sender,
        from: Name,
        to: Name,
        flags: u32,
    ) -> Result<()> {
        if self.is_repeating(sender) {
            return Ok(());
        }
        let (from, to) = ((from.directory, &from.name[..]), (to.directory, &to.name[..]));
        self.node.rename(&self.caller(sender), from, to, flags).await
    }

    pub(super) async fn get_attr(self: &Rc<Self>, ino: Ino) -> Result<Attr> {
        match self.node.get_attr(ino).await {
            // The kernel does not report that it holds a FIFO, a working directory or an `O_PATH`.
            Err(gone) if gone.errno == Errno::ESTALE => {
                self.inodes.with(ino, |known| Attr { links: 0, ..known.attr }).ok_or(gone)
            }
            Err(error) => Err(error),
            Ok(attr) => {
                self.catch_up(&attr).await;
                Ok(self.inodes.describe(attr))
            }
        }
    }

    pub(super) async fn set_attr(
        self: &Rc<Self>,
        sender: Sender,
        ino: Ino,
        change: AttrChange,
    ) -> Result<Attr> {
        if self.is_repeating(sender) {
            return self.get_attr(ino).await;
        }
        let attr = self.node.set_attr(&self.caller(sender), ino, change).await?;
        // The kernel drops its pages itself if this reply has another size.
        Ok(self.inodes.describe(attr))
    }
}
