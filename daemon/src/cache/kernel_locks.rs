//! What the kernel knows of locks through FUSE, and the homes do not.

use std::rc::Rc;

use futures::future::LocalBoxFuture;
use mayfly_protocol::{Ino, LockMode};

use crate::error::Result;
use crate::node::Node;

pub(crate) trait KernelLocks {
    /// Returns once the locks of every description of the file that has been closed are released.
    fn finish_closes(&self, ino: Ino) -> LocalBoxFuture<'static, ()>;
    /// Sets the kernel's `flock` on a directory for a description on the shim; `EAGAIN` if another
    /// is in the way, which leaves it with none.
    fn lock_directory(
        &self,
        ino: Ino,
        token: i64,
        mode: LockMode,
    ) -> LocalBoxFuture<'static, Result<()>>;
    /// Gives up those locks for the descriptions that have gone.
    fn release_closed(&self);
}

impl Node {
    pub(crate) fn set_kernel_locks(&self, locks: Rc<dyn KernelLocks>) {
        _ = self.cache.kernel_locks.set(locks);
    }

    /// `None` without FUSE.
    pub(crate) fn kernel_locks(&self) -> Option<&Rc<dyn KernelLocks>> {
        self.cache.kernel_locks.get()
    }
}
