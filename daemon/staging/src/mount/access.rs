//! Paths and bytes in the mount.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::try_join_all;
use mayfly_base::{Error, Result, assemble, ensure};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Found, Hold, Inode, Lookup, Name};
use mayfly_storage::blocks;
use mayfly_storage::chunks::ChunkStore;
use mayfly_vfs::{Caller, NewInode, OpenFile, Vfs};

use crate::external::Extent;
use crate::instance_paths::InstancePaths;
use crate::paths::components;

/// For a directory whose own mode is unknown.
const DIRECTORY_MODE: u32 = libc::S_IFDIR | 0o755;

pub(crate) struct Mount {
    pub vfs: Rc<Vfs>,
    pub rpc: Rc<Rpc>,
    chunks: Rc<ChunkStore>,
    paths: RefCell<Arc<InstancePaths>>,
    /// The names that datasets cover.
    pub(super) covered: RefCell<Vec<Name>>,
}

impl Mount {
    pub(crate) fn new(vfs: &Rc<Vfs>, rpc: &Rc<Rpc>, chunks: &Rc<ChunkStore>) -> Mount {
        assemble!(Mount { vfs, rpc, chunks; paths, covered })
    }

    /// Leaves `name`, to which `ancestors` lead, to a dataset.
    pub(crate) fn cover(&self, name: &Name, ancestors: &[Inode]) {
        self.covered.borrow_mut().push(name.clone());
        self.vfs.attach_dataset(name.clone(), ancestors.to_vec());
    }

    /// Whether this node's share of the pool is more than half full.
    pub(crate) fn is_short_of_space(&self) -> bool {
        self.chunks.space.pool_free_bytes() < self.chunks.space.pool_bytes() / 2
    }

    /// About how large the whole pool is.
    pub(crate) fn pool_bytes(&self) -> u64 {
        self.chunks.space.pool_bytes().saturating_mul(self.rpc.map().nodes().into())
    }

    /// Where the instance lies in this machine's own tree.
    pub(crate) fn paths(&self) -> Arc<InstancePaths> {
        self.paths.borrow().clone()
    }

    pub(crate) fn set_paths(&self, paths: InstancePaths) {
        self.paths.replace(Arc::new(paths));
    }

    /// The user, who may copy a tree in or out even where they have made it read-only or
    /// unreadable.
    pub(crate) fn caller(&self) -> Caller {
        Caller::staging()
    }

    /// What a name leads to. It needs only the name's daemon, not its directory's.
    pub(crate) async fn lookup(&self, directory: Ino, name: &[u8]) -> Result<Attr> {
        self.vfs.names.find(&Name::new(directory, name)).await
    }

    pub(crate) async fn find(&self, directory: Ino, name: &[u8]) -> Result<Option<Attr>> {
        match self.lookup(directory, name).await {
            Err(error) if error.errno == Errno::ENOENT => Ok(None),
            found => found.map(Some),
        }
    }

    /// A directory with its current times. Its names are worth having even if its inode is lost.
    async fn find_directory(&self, parent: Ino, name: &[u8]) -> Result<Attr> {
        let error = match self.lookup(parent, name).await {
            Ok(attr) if attr.kind() != Kind::Directory => return Err(Errno::ENOTDIR.into()),
            Ok(attr) => return Ok(self.vfs.attributes.get(attr.ino).await.unwrap_or(attr)),
            Err(error) => error,
        };
        let name = Name::new(parent, name);
        match self
            .rpc
            .call(name.owner(self.rpc.placement()), Lookup { name, hold: Hold::Never })
            .await
        {
            Ok((Found::Elsewhere(ino), _)) if error.errno == Errno::EIO => Ok(lost_directory(ino)),
            _ => Err(error),
        }
    }

    /// What a path from the top of the mount leads to. A final symbolic link is not followed.
    pub(crate) async fn resolve(&self, path: &[u8]) -> Result<Attr> {
        match self.vfs.resolve(&self.caller(), Ino::ROOT, path, false).await {
            Ok(attr) if attr.kind() == Kind::Directory => {
                Ok(self.vfs.attributes.get(attr.ino).await.unwrap_or(attr))
            }
            Err(error) if error.errno == Errno::EIO => {
                let mut attr = lost_directory(Ino::ROOT);
                for name in components(path) {
                    attr = match self.lookup(attr.ino, name).await {
                        Ok(attr) => attr,
                        Err(_) => self.find_directory(attr.ino, name).await?,
                    };
                }
                Ok(attr)
            }
            resolved => resolved,
        }
    }

    /// Makes a directory, unless it exists.
    pub(crate) async fn make_directory(&self, parent: Ino, name: &[u8]) -> Result<Ino> {
        let new = NewInode { mode: DIRECTORY_MODE, ..NewInode::default() };
        let attr = match self.vfs.names.make(&self.caller(), parent, name, new).await {
            Err(error) if error.errno == Errno::EEXIST => self.lookup(parent, name).await?,
            made => made?,
        };
        ensure(attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
        ensure(!attr.immutable, Errno::EROFS)?;
        Ok(attr.ino)
    }

    /// As [`Mount::make_directories`], and also returns each directory from the top on.
    pub(crate) async fn make_ancestors(&self, path: &[u8]) -> Result<(Ino, Vec<Inode>)> {
        let mut directory = Ino::ROOT;
        let mut ancestors = vec![self.vfs.attributes.inode(directory).await?];
        for name in components(path) {
            directory = self.make_directory(directory, name).await?;
            ancestors.push(self.vfs.attributes.inode(directory).await?);
        }
        Ok((directory, ancestors))
    }

    pub(crate) async fn make_directories(&self, path: &[u8]) -> Result<Ino> {
        let mut directory = Ino::ROOT;
        for name in components(path) {
            directory = self.make_directory(directory, name).await?;
        }
        Ok(directory)
    }

    /// Writes, and leaves the commit to the caller.
    pub(crate) async fn queue(&self, ino: Ino, extents: Vec<Extent>) -> Result<()> {
        for (offset, bytes) in extents {
            self.vfs.writer.write(ino, offset, bytes).await?;
        }
        Ok(())
    }

    /// Every byte of `range`, checked against its checksum, a chunk to an extent. For a symbolic
    /// link, its target.
    pub(crate) async fn read(&self, attr: &Attr, range: Range<u64>) -> Result<Vec<Extent>> {
        if attr.kind() == Kind::Symlink {
            return Ok(vec![(0, self.vfs.names.read_link(attr.ino).await?.into())]);
        }
        let read = async |part: Range<u64>| {
            let bytes =
                self.vfs.reader.read_verified(attr.ino, part.start, part.end - part.start).await?;
            if bytes.len() as u64 == part.end - part.start {
                Ok((part.start, bytes))
            } else {
                Err(stale())
            }
        };
        try_join_all(blocks::split(range, CHUNK_BYTES).map(read)).await
    }

    pub(crate) async fn has_data(&self, ino: Ino, range: &Range<u64>) -> Result<bool> {
        match self.vfs.files.seek(ino, range.start, false).await {
            Err(error) if error.errno == Errno::ENXIO => Ok(false),
            found => Ok(found? < range.end),
        }
    }

    /// Keeps a file from being freed while the result lives.
    pub(crate) async fn pin(&self, ino: Ino) -> Result<OpenFile> {
        self.vfs.files.open(&self.caller(), ino, libc::O_PATH).await
    }
}

fn lost_directory(ino: Ino) -> Attr {
    Attr { ino, ..Inode::new(DIRECTORY_MODE, 0, 0, Vec::new()).attr }
}

pub(crate) fn stale() -> Error {
    Error::new(Errno::ESTALE, "it kept changing while it was being copied")
}
