//! Operations on one name in one directory.

use mayfly_protocol::limits::{NAME_BYTES_MAX, PATH_BYTES_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Kind};

use super::caller::{Caller, SEARCH, WRITE};
use crate::cache::Sighting;
use crate::cache::SourceNames;
use crate::error::{Error, Result, ensure};
use crate::home::{Hold, Inode, Link, Name, Unlink, trace_path};
use crate::node::Node;

/// A directory, file, symbolic link or special inode to be made, by the type in `mode`.
#[derive(Clone, Debug, Default)]
pub(crate) struct NewInode {
    pub(crate) mode: u32,
    pub(crate) device: u32,
    pub(crate) target: Vec<u8>,
}

impl NewInode {
    pub(super) fn build(self, caller: &Caller, parent: &Attr) -> Result<Inode> {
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

impl Node {
    /// The attributes of a directory that the caller may search.
    pub(super) async fn searchable(&self, caller: &Caller, directory: Ino) -> Result<Attr> {
        let attr = self.current(directory).await.map_err(gone)?.attr();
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
        Ok((Name::new(directory, name), parent))
    }

    /// What a name leads to; `.` and `..` too. A directory's times may lag: see `get_attr`.
    pub(crate) async fn lookup(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
    ) -> Result<Attr> {
        Ok(self.sight_name(caller, directory, name, Hold::ForPaths).await?.attr)
    }

    pub(super) async fn sight_name(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        hold: Hold,
    ) -> Result<Sighting> {
        if name != b"." && name != b".." {
            return self.find(&self.name(caller, directory, name).await?.0, hold).await;
        }
        self.searchable(caller, directory).await?;
        let ino = if name == b"." { directory } else { self.parent_of(directory).await? };
        Ok(Sighting::of(self.current(ino).await.map_err(gone)?))
    }

    /// The parent of a directory. The top one is its own.
    pub(crate) async fn parent_of(&self, directory: Ino) -> Result<Ino> {
        if directory == Ino::ROOT {
            Ok(directory)
        } else {
            Ok(self.first_name(directory).await?.directory)
        }
    }

    async fn first_name(&self, ino: Ino) -> Result<Name> {
        let name = self
            .current(ino)
            .await
            .map_err(gone)?
            .inode(|inode| inode.links.first().map(|link| link.name.clone()));
        Ok(name.ok_or(Errno::ENOENT)?)
    }

    /// One of an inode's paths from the top of the mount, with no leading slash.
    pub(crate) async fn path_of(&self, ino: Ino) -> Result<Vec<u8>> {
        trace_path(ino, async |ino| self.first_name(ino).await).await
    }

    pub(crate) async fn read_link(&self, ino: Ino) -> Result<Vec<u8>> {
        let file = self.current(ino).await?;
        ensure(file.attr().kind() == Kind::Symlink, Errno::EINVAL)?;
        Ok(file.inode(|inode| inode.target.clone()))
    }

    /// Checks that a name may be added. That it exists is the more telling error.
    async fn check_addable(&self, caller: &Caller, name: &Name, parent: &Attr) -> Result<()> {
        match caller.check(parent, WRITE) {
            Err(_) if self.find(name, Hold::Never).await.is_ok() => Err(Errno::EEXIST.into()),
            checked => checked,
        }
    }

    /// Checks that a name may be removed or replaced.
    async fn check_removable(&self, caller: &Caller, name: &Name, parent: &Attr) -> Result<()> {
        ensure(!self.leads_to_dataset(name), Errno::EBUSY)?;
        let allowed = caller.check(parent, WRITE);
        if allowed.is_ok() && (parent.mode & libc::S_ISVTX == 0 || caller.owns(parent)) {
            return Ok(());
        }
        let victim = self.find(name, Hold::Never).await?.attr;
        allowed?;
        ensure(caller.owns(&victim), Errno::EPERM)
    }

    pub(crate) async fn make(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        new: NewInode,
    ) -> Result<Attr> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_addable(caller, &name, &parent).await?;
        let inode = new.build(caller, &parent)?;
        let (sighting, created) =
            self.find_or_create(self.op_of(caller), Some(&name), &inode, Hold::ForPaths).await?;
        ensure(created, Errno::EEXIST)?;
        Ok(sighting.attr)
    }

    pub(crate) async fn link(
        &self,
        caller: &Caller,
        ino: Ino,
        directory: Ino,
        name: &[u8],
    ) -> Result<Attr> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_addable(caller, &name, &parent).await?;
        let attr = self.current(ino).await.map_err(gone)?.attr();
        ensure(!attr.immutable, Errno::EXDEV)?;
        let op = self.op_of(caller);
        self.call(self.home_of(&name), Link { op: *op, name, ino, mode: attr.mode }).await?;
        // Another node may have removed both names already.
        Ok(self.get_attr(ino).await.unwrap_or(attr))
    }

    pub(crate) async fn remove(
        &self,
        caller: &Caller,
        directory: Ino,
        name: &[u8],
        is_directory: bool,
    ) -> Result<()> {
        let (name, parent) = self.name(caller, directory, name).await?;
        self.check_removable(caller, &name, &parent).await?;
        let op = self.op_of(caller);
        self.call(self.home_of(&name), Unlink { op: *op, name, directory: is_directory }).await
    }

    pub(crate) async fn rename(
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
        // A file that is renamed into place while it is open should arrive with what was written.
        if let Some(ino) = self.cached_ino(&from) {
            self.commit(ino).await?;
        }
        match self.rename_entry(self.op_of(caller), from, to.clone(), flags == 0).await {
            // That the new name exists is the more telling error.
            Err(Error { errno: Errno::EINVAL, .. })
                if flags != 0 && self.find(&to, Hold::Never).await.is_ok() =>
            {
                Err(Errno::EEXIST.into())
            }
            renamed => renamed,
        }
    }
}
