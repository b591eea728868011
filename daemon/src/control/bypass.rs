//! What has gone past the file system on this node, which the job would otherwise never learn.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mayfly_protocol::layout::UNSERVED_DIR;
use mayfly_staging::{PosixDir, blocking, printable};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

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

pub(crate) struct BypassWatch {
    mount_point: PosixDir,
    unserved: PathBuf,
}

impl BypassWatch {
    /// Opens the real directory at `mount`, which FUSE may be about to cover.
    pub(crate) fn begin(mount: &Path, node_dir: &Path) -> Option<BypassWatch> {
        let unserved = node_dir.join(UNSERVED_DIR);
        let opened =
            PosixDir::open(mount).and_then(|dir| fs::create_dir_all(&unserved).map(|()| dir));
        let opened = opened.inspect_err(|error| {
            tracing::warn!("cannot watch for writes beneath {}: {error}", mount.display())
        });
        Some(BypassWatch { mount_point: opened.ok()?, unserved })
    }

    pub(super) async fn find(&self) -> Bypass {
        let (mount_point, unserved) = (self.mount_point.clone(), self.unserved.clone());
        let look = blocking(move || Bypass {
            unserved_programs: link_targets(&unserved).unwrap_or_default(),
            beneath_mount: names(&mount_point).unwrap_or_default(),
        });
        timeout(LISTING_TIMEOUT, look).await.unwrap_or_default()
    }
}

fn link_targets(directory: &Path) -> io::Result<Vec<String>> {
    let links = fs::read_dir(directory)?.take(NAMES_MAX);
    links.map(|link| Ok(printable(link?.path().read_link()?.as_os_str().as_bytes()))).collect()
}

fn names(directory: &PosixDir) -> io::Result<Vec<String>> {
    Ok(directory.first_names(NAMES_MAX)?.iter().map(|name| printable(name)).collect())
}
