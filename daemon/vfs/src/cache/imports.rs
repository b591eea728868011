//! Has a buffer's old names imported before anything relies on their absence.

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_cluster::is_imported;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::{Name, Stub};

use super::holds::Holds;
use crate::buffers::{BufferSource, Buffers};

pub(crate) struct Imports {
    pub(crate) holds: Rc<Holds>,
    pub(crate) buffers: Rc<Buffers>,
}

impl Imports {
    /// `None` unless a source may have more names for the directory.
    pub(crate) async fn stub_of(
        &self,
        directory: Ino,
    ) -> Result<Option<(Rc<dyn BufferSource>, Stub)>> {
        let Some(source) = self.buffers.source().filter(|_| is_imported(directory)) else {
            return Ok(None);
        };
        match Box::pin(self.holds.current(directory)).await {
            // The caller's own call says so.
            Err(error) if error.errno == Errno::ESTALE => Ok(None),
            file => Ok(file?.state().inode.stub.clone().map(|stub| (source, *stub))),
        }
    }

    /// Returns whether the name may have come to exist.
    pub(crate) async fn name(&self, name: &Name) -> Result<bool> {
        let is_missing_top = self.buffers.missing_tops.borrow().contains(name);
        if is_missing_top && let Some(source) = self.buffers.source() {
            return source.import_top(name.clone()).await.map(|()| true);
        }
        match self.stub_of(name.directory).await? {
            Some((source, stub)) => source.import_name(name.clone(), stub).await.map(|()| true),
            // The directory may have been completed since the caller missed the name.
            None => Ok(is_imported(name.directory)),
        }
    }

    pub(crate) async fn listing(&self, directory: Ino) -> Result<()> {
        let Some((source, stub)) = self.stub_of(directory).await? else { return Ok(()) };
        source.import_listing(directory, stub).await
    }
}
