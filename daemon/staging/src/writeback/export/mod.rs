//! Each daemon's share of a write-back: it copies the files that it owns, and ranges of large ones.

mod content;
mod file;
mod ranges;

use std::rc::Rc;

use mayfly_base::Result;
use mayfly_protocol::Errno;
use mayfly_rpc::Router;
use mayfly_server::api::Facts;
use tokio::sync::Semaphore;

pub(crate) use self::file::ExportFile;
use self::ranges::WriteRange;
use super::task::{CopyResult, FileState};
use crate::job::{IO_PERMITS, Jobs};
use crate::mount::{Mount, stale};

pub(crate) struct Exporter {
    mount: Rc<Mount>,
    jobs: Rc<Jobs>,
    /// Files that are being copied from here. Each takes I/O permits in turn.
    files: Semaphore,
}

impl Exporter {
    pub(crate) fn serve(router: &Router, mount: &Rc<Mount>, jobs: &Rc<Jobs>) {
        let files = Semaphore::new(IO_PERMITS as usize);
        let this = Rc::new(Exporter { mount: mount.clone(), jobs: jobs.clone(), files });
        router.add(&this, async |this, call, _| this.export_file(call).await);
        router.add(&this, async |this, call, _| this.write_range(call).await);
    }

    async fn export_file(&self, call: ExportFile) -> Result<Result<CopyResult>> {
        let job = self.jobs.join(call.spec.clone());
        let top = job.top().await?;
        let _permit = self.files.acquire().await;
        Ok(match Box::pin(call.run(&self.mount, &job, &top)).await {
            Err(error)
                if error.errno == Errno::ESTALE
                    && self.has_lost_its_bytes(&call.task.facts).await =>
            {
                Ok(CopyResult::Refused(format!("its bytes are no longer at the source: {error}")))
            }
            Err(error) if error.errno == Errno::ENOENT => Err(stale()),
            // What is left of it must hold nothing back.
            Err(error)
                if error.errno == Errno::EIO
                    && matches!(call.task.state, FileState::Damaged(_)) =>
            {
                Ok(CopyResult::Refused(format!("a write to it failed: {error}")))
            }
            result => result,
        })
    }

    /// Whether a file that could not be read is a stub that even an open does not mend.
    async fn has_lost_its_bytes(&self, facts: &Facts) -> bool {
        let (vfs, ino) = (&self.mount.vfs, facts.attr.ino);
        facts.stub.is_some()
            && vfs.files.open(&self.mount.caller(), ino, libc::O_RDONLY).await.is_ok()
            && vfs
                .attributes
                .inode(ino)
                .await
                .is_ok_and(|now| now.stub == facts.stub && !now.is_orphan())
    }

    async fn write_range(&self, call: WriteRange) -> Result<Result<Option<String>>> {
        call.run(&self.mount, &self.jobs.join(call.spec.clone())).await
    }
}
