//! The requests that change names, and the inotify events that they raise.

use mayfly_base::{Result, ensure};
use mayfly_protocol::message::{At, Reply};
use mayfly_protocol::{Attr, Errno, Kind};
use mayfly_vfs::{Change, NewInode, Walk};

use super::serving::{Serving, Stop, last_name, stop};

impl Serving<'_> {
    /// Walks up to a path's last name.
    async fn reach(&self, at: At, second: bool) -> Result<Walk<'_>, Stop> {
        let mut walk = self.walk(at)?;
        walk.reach_last().await.map_err(stop(second))?;
        Ok(walk)
    }

    /// As [`Serving::reach`], for a name that is to be made.
    async fn reach_new(&self, at: At, directory: bool, second: bool) -> Result<Walk<'_>, Stop> {
        let walk = self.reach(at, second).await?;
        ensure(walk.ends_in_name(), Errno::EEXIST)?;
        if walk.ends_in_slash() && !directory {
            self.vfs.names.lookup(&self.caller, walk.last().0, walk.last().1).await?;
            return Err(Errno::EEXIST.into());
        }
        Ok(walk)
    }

    /// A trailing slash demands that the last name is a directory.
    async fn check_directory(&self, walk: &Walk<'_>) -> Result<()> {
        match self.vfs.names.lookup(&self.caller, walk.last().0, walk.last().1).await {
            // The change itself says so, unless it was made before this daemon restarted.
            Err(error) if error.errno == Errno::ENOENT => Ok(()),
            attr => ensure(attr?.kind() == Kind::Directory, Errno::ENOTDIR),
        }
    }

    /// What a name that is about to change stands for, if anybody may want to hear of that.
    async fn before_change(&self, walk: &Walk<'_>) -> Option<Attr> {
        self.vfs.fronts.watchers()?;
        self.vfs.names.lookup(&self.caller, walk.last().0, walk.last().1).await.ok()
    }

    pub(super) async fn link(&self, from: At, follow: bool, to: At) -> Result<(), Stop> {
        let ino = self.resolve(from, follow).await?.ino;
        let walk = self.reach_new(to, false, true).await?;
        let attr = self.vfs.names.link(&self.caller, ino, walk.last().0, walk.last().1).await?;
        self.vfs.fronts.raise(|| Change::Made(last_name(&walk), attr)).await;
        Ok(())
    }

    pub(super) async fn make(&self, at: At, new: NewInode) -> Result<Attr, Stop> {
        let walk = self.reach_new(at, Kind::of(new.mode) == Kind::Directory, false).await?;
        let attr = self.vfs.names.make(&self.caller, walk.last().0, walk.last().1, new).await?;
        self.vfs.fronts.raise(|| Change::Made(last_name(&walk), attr)).await;
        Ok(attr)
    }

    pub(super) async fn remove(&self, at: At, directory: bool) -> Result<Reply, Stop> {
        let walk = self.reach(at, false).await?;
        let errno = match walk.last().1 {
            _ if !directory => Errno::EISDIR,
            b"." => Errno::EINVAL,
            b".." => Errno::ENOTEMPTY,
            _ => Errno::EBUSY,
        };
        ensure(walk.ends_in_name(), errno)?;
        if walk.ends_in_slash() && !directory {
            self.check_directory(&walk).await?;
        }
        let removed = self.before_change(&walk).await;
        self.vfs.names.remove(&self.caller, walk.last().0, walk.last().1, directory).await?;
        if let Some(attr) = removed {
            self.vfs.fronts.raise(|| Change::Removed(last_name(&walk), attr)).await;
        }
        Ok(Reply::Done)
    }

    pub(super) async fn rename(&self, from: At, to: At, flags: u32) -> Result<(), Stop> {
        let (from, to) = (self.reach(from, false).await?, self.reach(to, true).await?);
        ensure(from.ends_in_name(), Errno::EBUSY)?;
        let keeps_old = flags & libc::RENAME_NOREPLACE != 0;
        ensure(to.ends_in_name(), if keeps_old { Errno::EEXIST } else { Errno::EBUSY })?;
        if from.ends_in_slash() || to.ends_in_slash() {
            self.check_directory(&from).await?;
        }
        let (moved, replaced) = (self.before_change(&from).await, self.before_change(&to).await);
        self.vfs.names.rename(&self.caller, from.last(), to.last(), flags).await?;
        if let Some(moved) = moved {
            let change =
                || Change::Renamed { from: last_name(&from), to: last_name(&to), moved, replaced };
            self.vfs.fronts.raise(change).await;
        }
        Ok(())
    }
}
