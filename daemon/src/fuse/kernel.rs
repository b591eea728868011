//! What the daemon asks of the kernel about its own mount. Each call may need a request to be
//! served, so it runs on another thread.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::rc::Rc;

use fuser::Notifier;
use mayfly_base::{Error, Result};
use mayfly_protocol::Ino;
use mayfly_vfs::Vfs;
use nix::NixPath;
use tokio::task::spawn_blocking;

/// A request for this needs no other daemon, and is answered only after those before it have started.
pub(super) const BARRIER_XATTR: &CStr = c"system.mayfly.barrier";

pub(super) struct Kernel {
    pub(super) vfs: Rc<Vfs>,
    pub(super) path: PathBuf,
    pub(super) notifier: Notifier,
}

impl Kernel {
    pub(super) async fn path_on_mount(&self, ino: Ino) -> Result<PathBuf> {
        Ok(self.path.join(OsStr::from_bytes(&self.vfs.names.path_of(ino).await?)))
    }

    pub(super) async fn notify(
        &self,
        send: impl FnOnce(&Notifier) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let notifier = self.notifier.clone();
        Ok(spawn_blocking(move || send(&notifier)).await.map_err(Error::io)??)
    }

    /// Returns once the requests that the kernel has queued have started: one more goes behind them.
    pub(super) async fn take_queued_requests(&self) {
        let top = self.path.clone();
        // SAFETY: the kernel reads both strings, and stores nothing in a buffer of no length.
        let ask = |top: &CStr| unsafe {
            libc::getxattr(top.as_ptr(), BARRIER_XATTR.as_ptr(), null_mut(), 0)
        };
        _ = spawn_blocking(move || top.with_nix_path(ask)).await;
    }

    /// Has the kernel write back every page that a mapping has changed.
    pub(super) async fn write_back_all(&self) {
        let top = self.path.clone();
        _ = spawn_blocking(move || File::open(top).map(nix::unistd::syncfs)).await;
    }
}
