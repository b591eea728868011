//! A destination that is ready to be written, with the job that writes it.
//!
//! The coordinator leaves an empty, hidden file there for as long as the job lasts. A daemon that
//! does not see that file has another disk at the same path, and leaves the work to the coordinator.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use futures::FutureExt;
use mayfly_protocol::Kind;

use super::job::{Coordinator, Direction, Plan};
use super::outside::{Directory, Folder, Place, Witness, blocking, detach, hidden_name, split};
use crate::node::Node;

pub(super) struct Destination {
    pub coordinator: Coordinator,
    /// The destination itself, or for a file the folder that holds it.
    pub top: Folder,
    witness: Cell<Option<Vec<u8>>>,
}

impl Destination {
    /// Prepares `place` to become the copy of `path`, which is of this kind.
    pub(super) async fn open(
        node: &Node,
        path: &[u8],
        kind: Kind,
        place: Place,
        adjust: impl FnOnce(&mut Plan),
    ) -> anyhow::Result<Destination> {
        let (top_path, mut place, file) = match kind {
            Kind::Directory => (path, place, None),
            _ => place.parent().map(|(place, name)| (split(path).0, place, Some(name)))?,
        };
        if let Place::Posix { path, .. } = place.clone() {
            blocking(move || make_durably(Path::new(OsStr::from_bytes(&path)))).await?;
        }
        let top = place.open(&node.settings.secret).await?;
        let mut witness = None;
        if let (Folder::Posix(top), 2..) = (&top, node.settings.nodes) {
            // Where not even this can be written, the coordinator tries each file and says why.
            let name = hidden_name()?.into_bytes();
            let version = top.with(&name, leave_witness).await;
            witness = version.is_ok().then(|| name.clone());
            place.set_witness(Some(Witness { name, version: version.unwrap_or_default() }));
        }
        let mut plan = Plan::new(node, Direction::Out, top_path, place, file)?;
        adjust(&mut plan);
        Ok(Destination {
            coordinator: Coordinator::new(node, plan, top.clone()),
            top,
            witness: witness.into(),
        })
    }

    pub(super) fn remove_witness(&self) -> impl Future<Output = io::Result<()>> + Send + use<> {
        let (top, witness) = (self.top.clone(), self.witness.take());
        async move {
            match (top, witness) {
                (Folder::Posix(top), Some(name)) => {
                    top.with(&name, |top, name| top.remove(name, false)).await
                }
                _ => Ok(()),
            }
        }
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        detach(self.remove_witness().map(drop));
    }
}

fn leave_witness(top: &Directory, name: &[u8]) -> io::Result<(u64, i64, i64)> {
    top.create(name)?;
    Ok(top.stat(name)?.ok_or(io::ErrorKind::NotFound)?.version())
}

/// Makes a directory and those above it, and syncs each new name.
fn make_durably(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    std::fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
        _ => error,
    })?;
    path.ancestors().skip(1).take(missing).try_for_each(|folder| Directory::open(folder)?.sync())
}
