//! Operations on one name in one directory.

use std::rc::Rc;

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::limits::{NAME_BYTES_MAX, PATH_BYTES_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Kind};
use mayfly_rpc::Rpc;
use mayfly_server::api::{Hold, Inode, Link, Name, Unlink};
use mayfly_server::client::{self, Ops, trace_path};

use super::attributes::Attributes;
use super::caller::{Caller, SEARCH, WRITE};
use super::local_paths::LocalPaths;
use super::stubs::Stubs;
use crate::cache::{Cache, Holds, Lookups, Resolved};
use crate::datasets::Datasets;
use crate::io::Writer;

/// A directory, file, symbolic link or special inode to be made, by the type in `mode`.
#[derive(Clone, Debug, Default)]
pub struct NewInode {
    pub mode: u32,
    pub device: u32,
    pub target: Vec<u8>,
}

impl NewInode {
    fn build(self, caller: &Caller, parent: &Attr) -> Result<Inode> {
        let NewInode { mut mode, device, target } = self;
        match mode & libc::S_IFMT {
            libc::S_IFLNK => {
                ensure(!target.is_empty(), Errno::ENOENT)?;
                ensure(target.len() <= PATH_BYTES_MAX, Errno::ENAMETOOLONG)?;
            }
            libc::S_IFCHR | libc::S_IFBLK => ensure(caller.is_privileged(), Errno::EPERM)?,
            libc::S_IFREG | libc::S_IFDIR | libc::S_IFIFO | libc::S_IFSOCK => {}
            _ => return Err(Errno::EINVAL.into()),
        }
        let inherits = parent.mode & libc::S_ISGID != 0;
        let gid = if inherits { parent.gid } else { caller.gid };
        if Kind::of(mode) == Kind::Directory {
            mode |= parent.mode & libc::S_ISGID;
        } else if !caller.is_in_group(gid) {
            mode &= !libc::S_ISGID;
        }
        let mut inode = Inode::new(mode & (libc::S_IFMT | 0o7777), caller.uid, gid, target);
        inode.attr.device = device;
        Ok(inode)
    }
}

/// For a directory that is gone, programs expect `ENOENT`.
fn gone(error: Error) -> Error {
    if error.errno == Errno::ESTALE { Errno::ENOENT.into() } else { error }
}

pub struct Names {
    pub local_paths: Rc<LocalPaths>,
    pub(crate) rpc: Rc<Rpc>,
    pub(crate) ops: Rc<Ops>,
    pub(crate) cache: Rc<Cache>,
    pub(crate) holds: Rc<Holds>,
    pub(crate) lookups: Rc<Lookups>,
    pub(crate) datasets: Rc<Datasets>,
    pub(crate) stubs: Rc<Stubs>,
    pub(crate) attributes: Rc<Attributes>,
    pub(crate) writer: Rc<Writer>,
}

impl Names {
    /// The attributes of a directory that the caller may search.
    pub(super) async fn searchable(&self, caller: &Caller, directory: Ino) -> Result<Attr> {
        let attr = self.holds.current(directory).await.map_err(gone)?.attr();
        ensure(attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
        caller.check(&attr, SEARCH)?;
        Ok(attr)
    }

    /// Checks a name and its directory, whose attributes it returns too.
    pub(super) async fn name(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
    ) -> Result<(Name, Attr)> {
        let parent = self.searchable(caller, directory).await?;
        ensure(name.len() <= NAME_BYTES_MAX, Errno::ENAMETOOLONG)?;
        ensure(
            !matches!(name, b"" | b"." | b"..")
                && !name.iter().any(|byte| matches!(byte, b'/' | 0)),
            Errno::EINVAL,
        )?;
        let name = Name::new(directory, name);
        match self.datasets.graft(&name).await {
            Some(name) => {
                Ok((name.clone(), Box::pin(self.searchable(caller, name.directory)).await?))
            }
            None => Ok((name, parent)),
        }
    }

    /// An inode for a name in `parent`. `name` is empty for a file that gets none.
    pub(super) async fn build(
        &self,
        caller: &Caller,
        parent: &Attr,
        name: &[u8],
        new: NewInode,
    ) -> Result<Inode> {
        let mut inode = new.build(caller, parent)?;
        if inode.attr.kind() == Kind::File {
            inode.layout = self.local_paths.layout_for(caller, parent.ino, name).await;
        }
        Ok(inode)
    }

    /// What a name leads to, with no check of permissions and no hold.
    pub async fn find(&self, name: &Name) -> Result<Attr> {
        Ok(self.lookups.find(name, Hold::Never).await?.attr)
    }

    /// What a name leads to; `.` and `..` too. A directory's times may lag: see `Attributes::get`.
    pub async fn lookup(&self, caller: &Caller, directory: Ino, name: &[u8]) -> Result<Attr> {
        Ok(self.resolve(caller, directory, name, Hold::ForPaths).await?.attr)
    }

    pub(super) async fn resolve(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        hold: Hold,
    ) -> Result<Resolved> {
        if name != b"." && name != b".." {
            return self.lookups.find(&self.name(caller, directory, name).await?.0, hold).await;
        }
        self.searchable(caller, directory).await?;
        let ino = if name == b"." { directory } else { self.parent_of(directory).await? };
        Ok(Resolved::of(self.holds.current(ino).await.map_err(gone)?))
    }

    /// The parent of a directory. The top one is its own.
    pub async fn parent_of(&self, directory: Ino) -> Result<Ino> {
        if directory == Ino::ROOT {
            Ok(directory)
        } else {
            Ok(self.first_name(directory).await?.directory)
        }
    }

    async fn first_name(&self, ino: Ino) -> Result<Name> {
        let file = self.holds.current(ino).await.map_err(gone)?;
        Ok(file.state().inode.links.first().ok_or(Errno::ENOENT)?.name.clone())
    }

    /// One of an inode's paths from the top of the mount, with no leading slash.
    pub async fn path_of(&self, ino: Ino) -> Result<Vec<u8>> {
        trace_path(ino, async |ino| self.first_name(ino).await).await
    }

    pub async fn read_link(&self, ino: Ino) -> Result<Vec<u8>> {
        let file = self.holds.current(ino).await?;
        ensure(file.attr().kind() == Kind::Symlink, Errno::EINVAL)?;
        Ok(file.state().inode.target.clone())
    }

    /// Checks that a name may be added. That it exists is the more telling error.
    async fn check_addable(&self, caller: &Caller, name: &Name, parent: &Attr) -> Result<()> {
        match caller.check(parent, WRITE) {
            Err(_) if self.lookups.find(name, Hold::Never).await.is_ok() => {
                Err(Errno::EEXIST.into())
            }
            checked => checked,
        }
    }

    /// Checks that a name may be removed or replaced.
    async fn check_removable(&self, caller: &Caller, name: &Name, parent: &Attr) -> Result<()> {
        ensure(!self.datasets.lead_through(name), Errno::EBUSY)?;
        let allowed = caller.check(parent, WRITE);
        if allowed.is_ok() && (parent.mode & libc::S_ISVTX == 0 || caller.owns(parent)) {
            return Ok(());
        }
        let victim = self.lookups.find(name, Hold::Never).await?.attr;
        allowed?;
        ensure(caller.owns(&victim), Errno::EPERM)
    }

    pub async fn make(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        new: NewInode,
    ) -> Result<Attr> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_addable(caller, &name, &parent).await?;
        let inode = self.build(caller, &parent, &name.bytes, new).await?;
        let (resolved, created) = self
            .lookups
            .find_or_create(*caller.op(&self.ops), Some(&name), &inode, Hold::ForPaths)
            .await?;
        ensure(created, Errno::EEXIST)?;
        Ok(resolved.attr)
    }

    pub async fn link(
        &self,
        caller: &Caller,
        ino: Ino,
        directory: Ino,
        name: &[u8],
    ) -> Result<Attr> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_addable(caller, &name, &parent).await?;
        let attr = self.holds.current(ino).await.map_err(gone)?.attr();
        ensure(!attr.immutable, Errno::EXDEV)?;
        self.lookups.imports.name(&name).await?;
        let op = caller.op(&self.ops);
        self.rpc
            .call(name.owner(self.rpc.placement()), Link { op: *op, name, ino, mode: attr.mode })
            .await?;
        // Another node may have removed both names already.
        Ok(self.attributes.get(ino).await.unwrap_or(attr))
    }

    pub async fn remove(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        is_directory: bool,
    ) -> Result<()> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_removable(caller, &name, &parent).await?;
        self.stubs.prepare_removal(&name, is_directory).await?;
        let op = caller.op(&self.ops);
        self.rpc
            .call(
                name.owner(self.rpc.placement()),
                Unlink { op: *op, name, directory: is_directory },
            )
            .await
    }

    pub async fn rename(
        &self,
        caller: &Caller,
        from: (Ino, &[u8]),
        to: (Ino, &[u8]),
        flags: u32,
    ) -> Result<()> {
        ensure(flags & !libc::RENAME_NOREPLACE == 0, Errno::EINVAL)?;
        let (from, from_parent) = self.name(caller, from.0, from.1).await?;
        let (to, to_parent) = self.name(caller, to.0, to.1).await?;
        self.check_removable(caller, &from, &from_parent).await?;
        match self.check_removable(caller, &to, &to_parent).await {
            Err(error) if error.errno == Errno::ENOENT => caller.check(&to_parent, WRITE)?,
            checked => checked?,
        }
        self.stubs.prepare_rename(&from, &to).await?;
        // A file that is renamed into place while it is open should arrive with what was written.
        if let Some(ino) = self.cache.named(&from) {
            self.writer.commit(ino).await?;
        }
        match client::rename(&self.rpc, *caller.op(&self.ops), from, to.clone(), flags == 0).await {
            // That the new name exists is the more telling error.
            Err(invalid @ Error { errno: Errno::EINVAL, .. }) if flags != 0 => {
                Err(match self.lookups.find(&to, Hold::Never).await {
                    Ok(_) => Errno::EEXIST.into(),
                    Err(Error { errno: Errno::ENOENT, .. }) => invalid,
                    Err(error) => error,
                })
            }
            renamed => renamed,
        }
    }
}
