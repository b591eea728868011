//! What must be had from a buffer's source before its names or files are changed.

use std::rc::Rc;

use futures::{StreamExt, TryStreamExt};
use mayfly_base::Result;
use mayfly_cluster::is_imported;
use mayfly_protocol::{Errno, Ino, Kind};
use mayfly_rpc::Rpc;
use mayfly_server::api::{ChangeStub, Hold, Load, Name, StubChange};

use super::listing::Listings;
use crate::buffers::Buffers;
use crate::cache::{CachedInode, Holds, Lookups};

const DIRECTORIES_AT_ONCE: usize = 4;

pub(crate) struct Stubs {
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) lookups: Rc<Lookups>,
    pub(crate) listings: Rc<Listings>,
    pub(crate) buffers: Rc<Buffers>,
}

impl Stubs {
    /// The imported directory that a name leads to, if any. The name itself is imported too.
    async fn imported_directory(&self, name: &Name) -> Result<Option<Ino>> {
        if self.buffers.source().is_none() {
            return Ok(None);
        }
        match Box::pin(self.lookups.find(name, Hold::Never)).await {
            // The change itself says so, unless it was made before this daemon restarted.
            Err(error) if error.errno == Errno::ENOENT => Ok(None),
            found => {
                let attr = found?.attr;
                Ok((attr.kind() == Kind::Directory && is_imported(attr.ino)).then_some(attr.ino))
            }
        }
    }

    /// A directory is empty only if it is so at the source too.
    pub(super) async fn prepare_removal(&self, name: &Name, is_directory: bool) -> Result<()> {
        if !is_directory {
            return self.lookups.imports.name(name).await.map(drop);
        }
        let Some(directory) = self.imported_directory(name).await? else { return Ok(()) };
        self.lookups.imports.listing(directory).await
    }

    /// Write-back moves only what it knows of, so a directory gets all of its names first.
    pub(super) async fn prepare_rename(&self, from: &Name, to: &Name) -> Result<()> {
        let moved = self.imported_directory(from).await?;
        self.prepare_removal(to, true).await?;
        let Some(directory) = moved else { return Ok(()) };
        Box::pin(self.complete(directory)).await
    }

    async fn complete(&self, ino: Ino) -> Result<()> {
        let Some((_, old)) = self.lookups.imports.stub_of(ino).await? else { return Ok(()) };
        let mut next = Some(0);
        while let Some(cursor) = next {
            let page = self.listings.list(ino, cursor).await?;
            let directories = page.entries.iter().filter(|it| Kind::of(it.mode) == Kind::Directory);
            let completions =
                futures::stream::iter(directories).map(|it| Box::pin(self.complete(it.ino)));
            completions.buffer_unordered(DIRECTORIES_AT_ONCE).try_collect::<()>().await?;
            next = page.next;
        }
        self.rpc
            .call(ino.partition(), ChangeStub { ino, old, change: StubChange::Complete })
            .await?;
        Ok(())
    }

    /// Makes a file that is a stub fit to be opened with these flags.
    pub(super) async fn prepare_open(
        &self,
        mut file: Rc<CachedInode>,
        flags: i32,
    ) -> Result<Rc<CachedInode>> {
        let (ino, stub) = (file.ino, file.state().inode.stub.clone());
        if let Some((old, source)) = stub.zip(self.buffers.source())
            && let Some(stat) = source.find_rewrite(*old.clone()).await
        {
            // The owner makes the change only if nobody has the file in use.
            drop(file);
            let call = ChangeStub { ino, old: *old, change: StubChange::Rewritten(stat) };
            self.rpc.call(ino.partition(), call).await?;
            file = self.holds.current(ino).await?;
        }
        if flags & libc::O_ACCMODE != libc::O_RDONLY && flags & libc::O_TRUNC == 0 {
            self.buffers
                .with_space(async || self.rpc.call(ino.partition(), Load(ino)).await)
                .await?;
            self.holds.revalidate(ino).await?;
        }
        Ok(file)
    }
}
