//! What has gone past the file system on this node, which the job would otherwise never learn.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use mayfly_protocol::layout::UNSERVED_DIR;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::node::Node;
use crate::staging::external::{PosixDir, blocking};
use crate::staging::printable;

const NAMES_MAX: usize = 64;
/// A mount point on a shared file system that hangs must not make the node look down.
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);

/// Part of a node's status. The field names are a promise to users.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bypass {
    /// Programs that could not load the shim while there was no FUSE.
    pub unserved_programs: Vec<String>,
    /// Names that have appeared in the real directory at the mount's path.
    pub beneath_mount: Vec<String>,
}

/// Opens the real directory at `mount`, which FUSE may be about to cover.
pub(crate) fn watch_mount_point(node: &Node, mount: &Path) {
    let watched = PosixDir::open(mount).and_then(|directory| {
        node.control.mount_point.get_or_init(|| directory);
        fs::create_dir_all(node.settings.node_folder.join(UNSERVED_DIR))
    });
    if let Err(error) = watched {
        tracing::warn!("cannot watch for writes beneath {}: {error}", mount.display());
    }
}

pub(super) async fn find(node: &Node) -> Bypass {
    let Some(mount_point) = node.control.mount_point.get().cloned() else {
        return Bypass::default();
    };
    let unserved = node.settings.node_folder.join(UNSERVED_DIR);
    let look = blocking(move || Bypass {
        unserved_programs: link_targets(&unserved).unwrap_or_default(),
        beneath_mount: names(&mount_point).unwrap_or_default(),
    });
    timeout(LISTING_TIMEOUT, look).await.unwrap_or_default()
}

fn link_targets(directory: &Path) -> io::Result<Vec<String>> {
    let links = fs::read_dir(directory)?.take(NAMES_MAX);
    links.map(|link| Ok(printable(link?.path().read_link()?.as_os_str().as_bytes()))).collect()
}

fn names(directory: &PosixDir) -> io::Result<Vec<String>> {
    let page = directory.names()?.next_page(NAMES_MAX)?;
    Ok(page.iter().map(|listed| printable(&listed.name)).collect())
}
