//! Walking a path, for callers that have no kernel to do it for them.

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::limits::{PATH_BYTES_MAX, SYMLINK_DEPTH_MAX};
use mayfly_protocol::{Attr, Errno, Ino, Kind};

use super::caller::Caller;
use super::files::{Files, OpenFile};

pub enum WalkError {
    Failed(Error),
    /// The path leaves the mount. What remains is absolute, or starts with `..` from the top.
    Escaped(Vec<u8>),
}

impl<E: Into<Error>> From<E> for WalkError {
    fn from(error: E) -> WalkError {
        WalkError::Failed(error.into())
    }
}

/// A path on its way to being resolved.
pub struct Walk<'a> {
    files: &'a Files,
    caller: &'a Caller,
    directory: Ino,
    path: Vec<u8>,
    /// Where the next name starts and ends in `path`.
    name: std::ops::Range<usize>,
    links_followed: usize,
}

impl<'a> Walk<'a> {
    pub(crate) fn new(files: &'a Files, caller: &'a Caller, start: Ino, path: Vec<u8>) -> Walk<'a> {
        Walk { files, caller, directory: start, path, name: 0..0, links_followed: 0 }
    }

    /// The directory and name that the walk has stopped at. The name may be `.`, `..` or empty.
    pub fn last(&self) -> (Ino, &[u8]) {
        (self.directory, &self.path[self.name.clone()])
    }

    /// Whether the last name is one that can be made or removed.
    pub fn ends_in_name(&self) -> bool {
        !matches!(self.last().1, b"" | b"." | b"..")
    }

    pub fn ends_in_slash(&self) -> bool {
        self.name.end < self.path.len()
    }

    /// Walks up to the last name, which may be the `..` of the top.
    pub async fn reach_last(&mut self) -> Result<(), WalkError> {
        ensure(self.path.len() <= 2 * PATH_BYTES_MAX, Errno::ENAMETOOLONG)?;
        loop {
            let is_slash = |byte: &&u8| **byte == b'/';
            let start =
                self.name.end + self.path[self.name.end..].iter().take_while(is_slash).count();
            self.name =
                start..start + self.path[start..].iter().take_while(|byte| !is_slash(byte)).count();
            if self.path[self.name.end..].iter().all(|byte| *byte == b'/') {
                return Ok(());
            }
            self.stay_inside().await?;
            let (directory, name) = self.last();
            let attr = self.files.names.lookup(self.caller, directory, name).await?;
            match attr.kind() {
                Kind::Directory => self.directory = attr.ino,
                Kind::Symlink => self.follow(attr.ino).await?,
                _ => return Err(Errno::ENOTDIR.into()),
            }
        }
    }

    /// Comes before each lookup of the current name.
    async fn stay_inside(&self) -> Result<(), WalkError> {
        let (directory, b"..") = self.last() else { return Ok(()) };
        let names = &self.files.names;
        if directory == Ino::ROOT {
            return Err(WalkError::Escaped(self.path[self.name.start..].to_vec()));
        } else if names.datasets.has_exits()
            && let Some(outside) = names.datasets.exit(Box::pin(names.parent_of(directory)).await?)
        {
            Box::pin(names.searchable(self.caller, directory)).await?;
            return Err(WalkError::Escaped(
                [&outside, &b"/."[..], &self.path[self.name.end..]].concat(),
            ));
        }
        Ok(())
    }

    /// Puts a symbolic link's target in place of the current name.
    async fn follow(&mut self, link: Ino) -> Result<(), WalkError> {
        self.links_followed += 1;
        ensure(self.links_followed <= SYMLINK_DEPTH_MAX, Errno::ELOOP)?;
        let target = match self.files.names.read_link(link).await {
            // Replaced meanwhile: look the name up again.
            Err(error) if error.errno == Errno::ESTALE => self.last().1.to_vec(),
            target => target?,
        };
        self.path.splice(..self.name.end, target);
        self.name = 0..0;
        if self.path.starts_with(b"/") {
            Err(WalkError::Escaped(std::mem::take(&mut self.path)))
        } else {
            Ok(())
        }
    }

    /// What the path leads to. A directory's times may lag: see `Attributes::get`.
    pub async fn resolve(&mut self, follow: bool) -> Result<Attr, WalkError> {
        loop {
            self.reach_last().await?;
            self.stay_inside().await?;
            let attr = match self.last() {
                (start, b"") => self.files.attributes.cached(start).await?,
                (directory, name) => self.files.names.lookup(self.caller, directory, name).await?,
            };
            if attr.kind() == Kind::Symlink
                && !self.name.is_empty()
                && (follow || self.ends_in_slash())
            {
                self.follow(attr.ino).await?;
            } else {
                ensure(!self.ends_in_slash() || attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
                return Ok(attr);
            }
        }
    }

    /// As `open`.
    pub async fn open(&mut self, flags: i32, mode: u32) -> Result<OpenFile, WalkError> {
        let (files, caller) = (self.files, self.caller);
        if flags & libc::O_TMPFILE == libc::O_TMPFILE && flags & libc::O_PATH == 0 {
            ensure(flags & libc::O_ACCMODE != libc::O_RDONLY, Errno::EINVAL)?;
            return Ok(files.create_unnamed(caller, self.resolve(true).await?.ino, mode).await?);
        }
        let creates = flags & libc::O_CREAT != 0 && flags & libc::O_PATH == 0;
        ensure(!creates || flags & libc::O_DIRECTORY == 0, Errno::EINVAL)?;
        loop {
            self.reach_last().await?;
            self.stay_inside().await?;
            ensure(!creates || !self.ends_in_slash(), Errno::EISDIR)?;
            let flags = if self.ends_in_slash() { flags | libc::O_DIRECTORY } else { flags };
            let open = match self.last() {
                (_, b"") if creates && flags & libc::O_EXCL != 0 => {
                    return Err(Errno::EEXIST.into());
                }
                (start, b"") => return Ok(files.open(caller, start, flags).await?),
                (directory, name) => files.create(caller, directory, name, flags, mode).await?,
            };
            if open.attr.kind() != Kind::Symlink {
                return Ok(open);
            } else if flags & libc::O_NOFOLLOW != 0 && !self.ends_in_slash() {
                return Ok(files.open(caller, open.attr.ino, flags).await?);
            }
            self.follow(open.attr.ino).await?;
        }
    }
}
