//! The paths below which new files stay on their writer's node.

use std::cell::RefCell;
use std::rc::Rc;

use mayfly_base::Result;
use mayfly_cluster::Layout;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::Name;
use mayfly_server::client::trace_path;

use super::caller::Caller;
use crate::cache::{Cache, Holds};

pub struct LocalPaths {
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    /// From the top of the mount, with single slashes. They need not exist.
    pub(crate) paths: RefCell<Vec<Vec<u8>>>,
}

impl LocalPaths {
    pub fn add(&self, path: Vec<u8>) {
        if !self.paths.borrow().contains(&path) {
            self.paths.borrow_mut().push(path);
        }
    }

    pub fn all(&self) -> Vec<Vec<u8>> {
        self.paths.borrow().clone()
    }

    /// The layout for a new file. `name` is empty if it has none.
    pub(super) async fn layout_for(&self, caller: &Caller, directory: Ino, name: &[u8]) -> Layout {
        if self.paths.borrow().is_empty() || caller.is_staging || self.cache.rpc.map().nodes() == 1
        {
            return Layout::Hashed;
        }
        let traced = Box::pin(trace_path(directory, async |ino| self.name_of(ino).await)).await;
        let Ok(mut path) = traced else { return Layout::Hashed };
        path.extend((!path.is_empty()).then_some(&b'/').into_iter().chain(name));
        let lies_in = |top: &Vec<u8>| {
            let rest = path.strip_prefix(&top[..]);
            top.is_empty() || matches!(rest, Some([] | [b'/', ..]))
        };
        if self.paths.borrow().iter().any(lies_in) { Layout::UNCLAIMED } else { Layout::Hashed }
    }

    /// Either layout is correct for any file, so a name whose lease has run out is good enough.
    async fn name_of(&self, directory: Ino) -> Result<Name> {
        let file = match self.cache.get(directory).filter(|file| file.state().hold.fresh) {
            Some(file) => file,
            None => self.holds.current(directory).await?,
        };
        Ok(file.state().inode.links.first().ok_or(Errno::ENOENT)?.name.clone())
    }
}
