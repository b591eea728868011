//! The mount as staging uses it: whatever the modes say, and as far as it goes with nodes down.

use std::ops::Range;

use futures::future::try_join_all;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Attr, Errno, Ino, Kind, Rank};

use super::link_export::real_path;
use super::outside::{Extent, Listed, components};
use super::walk::Pages;
use crate::blocks;
use crate::error::{Error, Result, ensure};
use crate::fs::{Caller, NewInode};
use crate::home::{Found, Hold, Inode, ListShare, Lookup, Members, Name};
use crate::node::Node;
use crate::placement::in_dataset;

const PAGE_NAMES: u32 = 1024;
/// For a directory whose own mode is unknown.
const DIRECTORY_MODE: u32 = libc::S_IFDIR | 0o755;

/// The user, who may copy a tree in or out even where they have made it read-only or unreadable.
pub(crate) fn caller(node: &Node) -> Caller {
    let owner = node.owner();
    Caller::unchecked(owner.uid, owner.gid)
}

/// What a name leads to. It needs only the name's daemon, not its directory's.
pub(super) async fn lookup(node: &Node, directory: Ino, name: &[u8]) -> Result<Attr> {
    Ok(node.find(&Name::new(directory, name), Hold::Never).await?.attr)
}

pub(super) async fn find(node: &Node, directory: Ino, name: &[u8]) -> Result<Option<Attr>> {
    match lookup(node, directory, name).await {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        found => found.map(Some),
    }
}

/// A directory with its current times. Its names are worth having even if its inode is lost.
pub(super) async fn find_directory(node: &Node, parent: Ino, name: &[u8]) -> Result<Attr> {
    let error = match lookup(node, parent, name).await {
        Ok(attr) if attr.kind() != Kind::Directory => return Err(Errno::ENOTDIR.into()),
        Ok(attr) => return Ok(node.get_attr(attr.ino).await.unwrap_or(attr)),
        Err(error) => error,
    };
    let name = Name::new(parent, name);
    match node.call(node.home_of(&name), Lookup { name, hold: Hold::Never }).await {
        Ok((Found::Elsewhere(ino), _)) if error.errno == Errno::EIO => Ok(lost_directory(ino)),
        _ => Err(error),
    }
}

fn lost_directory(ino: Ino) -> Attr {
    Attr { ino, ..Inode::new(DIRECTORY_MODE, 0, 0, Vec::new()).attr }
}

/// What a path from the top of the mount leads to. A final symbolic link is not followed.
pub(super) async fn resolve(node: &Node, path: &[u8]) -> Result<Attr> {
    match node.resolve(&caller(node), Ino::ROOT, path, false).await {
        Ok(attr) if attr.kind() == Kind::Directory => {
            Ok(node.get_attr(attr.ino).await.unwrap_or(attr))
        }
        Err(error) if error.errno == Errno::EIO => {
            let mut attr = lost_directory(Ino::ROOT);
            for name in components(path) {
                attr = match lookup(node, attr.ino, name).await {
                    Ok(attr) => attr,
                    Err(_) => find_directory(node, attr.ino, name).await?,
                };
            }
            Ok(attr)
        }
        resolved => resolved,
    }
}

/// Where `path` leads, through any symbolic links.
pub(super) async fn follow(node: &Node, path: &[u8]) -> Result<(Vec<u8>, Attr)> {
    let path = real_path(node, path).await?;
    resolve(node, &path).await.map(|attr| (path, attr))
}

pub(super) fn is_within(path: &[u8], top: &[u8]) -> bool {
    top.is_empty() || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest[0] == b'/')
}

/// Makes a directory, unless it exists.
pub(crate) async fn make_directory(node: &Node, parent: Ino, name: &[u8]) -> Result<Ino> {
    let new = NewInode { mode: DIRECTORY_MODE, ..NewInode::default() };
    let attr = match node.make(&caller(node), parent, name, new).await {
        Err(error) if error.errno == Errno::EEXIST => lookup(node, parent, name).await?,
        made => made?,
    };
    ensure(attr.kind() == Kind::Directory, Errno::ENOTDIR)?;
    ensure(!attr.immutable, Errno::EROFS)?;
    Ok(attr.ino)
}

pub(super) async fn make_directories(node: &Node, path: &[u8]) -> Result<Ino> {
    let mut directory = Ino::ROOT;
    for name in components(path) {
        directory = make_directory(node, directory, name).await?;
    }
    Ok(directory)
}

/// Writes, and leaves the commit to the caller.
pub(super) async fn queue(node: &Node, ino: Ino, extents: Vec<Extent>) -> Result<()> {
    for (offset, bytes) in extents {
        node.write(ino, offset, bytes).await?;
    }
    Ok(())
}

/// Every byte of `range`, checked against its checksum, a chunk to an extent. For a symbolic link,
/// its target.
pub(super) async fn read(node: &Node, attr: &Attr, range: Range<u64>) -> Result<Vec<Extent>> {
    if attr.kind() == Kind::Symlink {
        return Ok(vec![(0, node.read_link(attr.ino).await?.into())]);
    }
    let read = async |part: Range<u64>| {
        let bytes = node.read_verified(attr.ino, part.start, part.end - part.start).await?;
        if bytes.len() as u64 == part.end - part.start {
            Ok((part.start, bytes))
        } else {
            Err(stale())
        }
    };
    try_join_all(blocks::split(range, CHUNK_BYTES).map(read)).await
}

pub(super) fn stale() -> Error {
    Error::new(Errno::ESTALE, "it kept changing while it was being copied")
}

pub(super) async fn has_data(node: &Node, ino: Ino, range: &Range<u64>) -> Result<bool> {
    match node.seek(ino, range.start, false).await {
        Err(error) if error.errno == Errno::ENXIO => Ok(false),
        found => Ok(found? < range.end),
    }
}

/// A directory's names, daemon by daemon, so that one that is down costs only its own share.
pub(super) struct Shares<'a> {
    node: &'a Node,
    directory: Ino,
    /// Those still to be read, the current one last.
    ranks: Option<Vec<Rank>>,
    cursor: u64,
}

impl Shares<'_> {
    pub(super) fn new(node: &Node, directory: Attr) -> Shares<'_> {
        let ranks = in_dataset(directory.ino).then(|| vec![node.rank()]);
        Shares { node, directory: directory.ino, ranks, cursor: 0 }
    }

    async fn members(&self) -> Result<Vec<Rank>> {
        let Shares { node, directory, .. } = *self;
        match node
            .call(directory.owner(), Members { directory, first: Rank(0), limit: u16::MAX })
            .await
        {
            Err(Error { errno: Errno::EIO, .. }) => Ok(node.placement.ranks().collect()),
            members => members,
        }
    }
}

impl Pages for Shares<'_> {
    async fn next_page(&mut self) -> Option<Result<Vec<Listed>>> {
        let Shares { node, directory, cursor, .. } = *self;
        if self.ranks.is_none() {
            self.ranks = Some(Vec::new());
            match self.members().await {
                Ok(members) => self.ranks = Some(members),
                Err(error) => return Some(Err(error)),
            }
        }
        let ranks = self.ranks.as_mut()?;
        let rank = *ranks.last()?;
        let page = if in_dataset(directory) {
            node.list(directory, cursor).await.map(|page| (page.entries, page.next.is_none()))
        } else {
            node.call(rank, ListShare { directory, cursor, limit: PAGE_NAMES }).await
        };
        let next =
            page.as_ref().ok().filter(|(_, ended)| !ended).and_then(|(entries, _)| entries.last());
        self.cursor = next.map_or(0, |last| last.cursor);
        ranks.pop_if(|_| next.is_none());
        Some(page.map(|(entries, _)| {
            entries.into_iter().map(|entry| Listed::new(entry.name, entry.mode)).collect()
        }))
    }
}
