//! How changes made on the shim reach the inotify watches that programs have set through FUSE.

use std::rc::Rc;

use futures::future::LocalBoxFuture;
use mayfly_protocol::{Attr, Ino};

use crate::home::Name;
use crate::node::Node;

/// A change that has been made. Attributes are from before it, unless it made the inode.
pub(crate) enum Change {
    Made(Name, Attr),
    Removed(Name, Attr),
    Renamed { from: Name, to: Name, moved: Attr, replaced: Option<Attr> },
    Attributes(Ino),
}

pub(crate) trait Watchers {
    /// Counts an inode as watched for as long as `lasts` says so.
    fn add(&self, ino: Ino, lasts: Box<dyn Fn() -> bool>);
    fn is_empty(&self) -> bool;
    /// Raises the events of a change, if it concerns a watched inode.
    fn raise(&self, change: Change) -> LocalBoxFuture<'static, ()>;
    /// A file has been opened for writing, or `modified`. Its events follow soon.
    fn note_writer(&self, ino: Ino, modified: bool);
}

impl Node {
    pub(crate) fn set_watchers(&self, watchers: Rc<dyn Watchers>) {
        _ = self.cache.watchers.set(watchers);
    }

    pub(crate) fn add_watch(&self, ino: Ino, lasts: impl Fn() -> bool + 'static) {
        self.cache.watchers.get().inspect(|watchers| watchers.add(ino, Box::new(lasts)));
    }

    /// `None` while nothing is watched.
    pub(crate) fn watchers(&self) -> Option<&Rc<dyn Watchers>> {
        self.cache.watchers.get().filter(|watchers| !watchers.is_empty())
    }

    pub(crate) async fn raise(&self, change: impl FnOnce() -> Change) {
        if let Some(watchers) = self.watchers() {
            watchers.raise(change()).await;
        }
    }
}
