//! Datasets: read-only trees whose names and bytes come from a source, and not from a server.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use mayfly_base::Result;
use mayfly_cluster::in_dataset;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::{Described, Inode, Listed, Name};
use mayfly_storage::chunks::BlockRange;

/// A part of a directory's listing.
pub struct Page {
    /// Without `.` and `..`. Empty only at the end.
    pub entries: Vec<Listed>,
    /// `None` at the end.
    pub next: Option<u64>,
}

pub trait DatasetSource {
    /// What a name leads to that is in a dataset, or is the top of one.
    fn lookup(self: Rc<Self>, name: Name) -> LocalBoxFuture<'static, Result<Described>>;

    /// The name that stands in for one in a dataset, if that is the top of a buffer.
    fn graft<'a>(&'a self, name: &'a Name) -> LocalBoxFuture<'a, Option<Name>>;

    /// An inode that has been looked up on this node.
    fn describe(&self, ino: Ino) -> LocalBoxFuture<'_, Result<Described>>;

    fn list(self: Rc<Self>, directory: Ino, cursor: u64) -> LocalBoxFuture<'static, Result<Page>>;

    /// A range's bytes, verified. The chunk store may keep the chunk afterwards.
    fn fetch(self: Rc<Self>, range: BlockRange) -> LocalBoxFuture<'static, Result<Bytes>>;
}

/// The names that datasets cover, as a mount does.
#[derive(Default)]
pub(crate) struct Datasets {
    pub(crate) source: OnceCell<Weak<dyn DatasetSource>>,
    /// Each with the directories that lead to it, as they were. Their names cannot change any more. A buffer covers no name.
    covered: RefCell<Vec<(Option<Name>, Vec<Inode>)>>,
    /// The directories that hold what is served in place, each with the path that it stands for.
    exits: RefCell<Vec<(Ino, Vec<u8>)>>,
}

impl Datasets {
    pub(crate) fn add_exit(&self, directory: Ino, path: Vec<u8>) {
        self.exits.borrow_mut().push((directory, path));
    }

    pub(crate) fn has_exits(&self) -> bool {
        !self.exits.borrow().is_empty()
    }

    pub(crate) fn exit(&self, directory: Ino) -> Option<Vec<u8>> {
        self.exits
            .borrow()
            .iter()
            .find(|(exit, _)| *exit == directory)
            .map(|(_, path)| path.clone())
    }

    pub(crate) async fn graft(&self, name: &Name) -> Option<Name> {
        in_dataset(name.directory).then(|| self.source().ok())??.graft(name).await
    }

    pub(crate) fn cover(&self, name: Option<Name>, ancestors: Vec<Inode>) {
        self.covered.borrow_mut().push((name, ancestors));
    }

    pub(crate) fn source(&self) -> Result<Rc<dyn DatasetSource>> {
        Ok(self.source.get().and_then(Weak::upgrade).ok_or(Errno::ESTALE)?)
    }

    fn is_covered(&self, name: &Name) -> bool {
        self.covered.borrow().iter().any(|(covered, _)| covered.as_ref() == Some(name))
    }

    /// What a name leads to, if a dataset decides that.
    pub(crate) async fn lookup(&self, name: &Name) -> Result<Option<Described>> {
        if !in_dataset(name.directory) && !self.is_covered(name) {
            return Ok(None);
        }
        self.source()?.lookup(name.clone()).await.map(Some)
    }

    /// Whether a name is a dataset's, or leads to one. Clients open its files by their paths.
    pub(crate) fn lead_through(&self, name: &Name) -> bool {
        self.is_covered(name) || self.ancestor(|inode| inode.has_name(name)).is_some()
    }

    /// A directory above a dataset, for a path to pass through while the directory's owner is down.
    pub(crate) fn ancestor(&self, wanted: impl Fn(&Inode) -> bool) -> Option<Described> {
        let covered = self.covered.borrow();
        let inode =
            covered.iter().flat_map(|(_, ancestors)| ancestors).find(|inode| wanted(inode))?;
        Some(Described { inode: inode.clone(), ticket: None })
    }
}
