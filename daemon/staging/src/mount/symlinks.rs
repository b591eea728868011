//! What a symbolic link becomes at a destination, so that it leads to the same bytes there.
//!
//! | The link leads | Its copy is |
//! |---|---|
//! | Anywhere, from a buffer that is served in place | The same link |
//! | Within the staged tree | A relative link |
//! | Out of the mount | An absolute link |
//! | Into another staged tree or a dataset | An absolute link to that tree's counterpart |
//! | To any other file in the mount | A copy of that file |

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use mayfly_base::{Error, Result, ensure};
use mayfly_protocol::layout::in_place;
use mayfly_protocol::limits::SYMLINK_DEPTH_MAX;
use mayfly_protocol::{Attr, Errno, Kind};

use super::access::Mount;
use crate::external::blocking;
use crate::instance_paths::Resolved;
use crate::paths::{below, components, is_within, join, relative, split};
use crate::report::printable;

pub(crate) enum Export {
    /// A link with this target.
    Link(Vec<u8>),
    /// This file, under the link's name.
    File(Attr),
}

/// Decides for the link at `path`, which lies in the staged tree `top`. Both are from the mount's
/// top.
pub(crate) async fn export_symlink(
    mount: &Mount,
    top: &[u8],
    path: &[u8],
    link: Attr,
) -> Result<Export> {
    let target = mount.vfs.names.read_link(link.ino).await?;
    if in_place(top).is_some()
        || !target.starts_with(b"/") && components(&target).all(|name| name != b"..")
    {
        return Ok(Export::Link(target));
    }
    let directory = split(path).0;
    let mut resolver = Resolver { mount, top, stayed_in_top: true, links_followed: 0 };
    let mut end = resolver.follow(directory, &target).await;
    loop {
        let (place, attr) = match end {
            Ok(End::Inside(place, attr)) => (place, attr),
            Ok(End::Outside(_)) if target.starts_with(b"/") && resolver.links_followed == 0 => {
                break;
            }
            Ok(End::Outside(place)) => return Ok(Export::Link(place.into_os_string().into_vec())),
            Err(error) if error.errno == Errno::ELOOP => break,
            Err(error) => return Err(error),
        };
        if resolver.stayed_in_top {
            break;
        }
        if is_within(&place, top) {
            return Ok(Export::Link(relative(directory, &place)));
        }
        if let Some(counterpart) = counterpart(mount, &place) {
            return Ok(Export::Link(counterpart));
        }
        match attr {
            Some(attr) if attr.kind() == Kind::File => return Ok(Export::File(attr)),
            Some(attr) if attr.kind() == Kind::Symlink => {
                end = resolver.through(&place, attr).await
            }
            _ => {
                let (path, place) = (printable(path), printable(&place));
                tracing::warn!("the link {path} leads to {place}, which is not staged out");
                break;
            }
        }
    }
    Ok(Export::Link(target))
}

/// Where `path` leads, through any symbolic links.
pub(crate) async fn follow_symlinks(mount: &Mount, path: &[u8]) -> Result<(Vec<u8>, Attr)> {
    let path = real_path(mount, path).await?;
    mount.resolve(&path).await.map(|attr| (path, attr))
}

/// The path of what `path` leads to, by absolute links into the mount too.
pub(crate) async fn real_path(mount: &Mount, path: &[u8]) -> Result<Vec<u8>> {
    let mut resolver = Resolver { mount, top: b"", stayed_in_top: true, links_followed: 0 };
    let mut end = resolver.follow(b"", path).await?;
    loop {
        end = match end {
            End::Inside(place, Some(attr)) if attr.kind() == Kind::Symlink => {
                resolver.through(&place, attr).await?
            }
            End::Inside(place, _) => return Ok(place),
            End::Outside(_) => return Err(Error::new(Errno::EXDEV, "the path leaves the mount")),
        }
    }
}

/// The path outside that has, or will have, the bytes of `place`.
fn counterpart(mount: &Mount, place: &[u8]) -> Option<Vec<u8>> {
    let paths = mount.paths();
    let trees =
        paths.exports.iter().chain(&paths.datasets).filter(|(top, _)| is_within(place, top));
    let trees = trees.filter_map(|(top, location)| Some((top, location.path()?)));
    let (top, outside) = trees.max_by_key(|(top, _)| top.len())?;
    Some(join(outside.as_os_str().as_bytes(), below(place, top)))
}

enum End {
    /// A path in the mount with no links before its last name, and what is there.
    Inside(Vec<u8>, Option<Attr>),
    Outside(PathBuf),
}

/// Follows paths as the kernel would, out of the mount and back. Names need not exist.
struct Resolver<'a> {
    mount: &'a Mount,
    top: &'a [u8],
    stayed_in_top: bool,
    links_followed: usize,
}

impl Resolver<'_> {
    async fn through(&mut self, place: &[u8], link: Attr) -> Result<End> {
        let target = self.read(link).await?;
        self.follow(split(place).0, &target).await
    }

    async fn read(&mut self, link: Attr) -> Result<Vec<u8>> {
        self.links_followed += 1;
        ensure(self.links_followed <= SYMLINK_DEPTH_MAX, Errno::ELOOP)?;
        self.mount.vfs.names.read_link(link.ino).await
    }

    /// Follows `path` from `directory`, but not a link at its end.
    async fn follow(&mut self, directory: &[u8], path: &[u8]) -> Result<End> {
        let (mut here, mut ahead) = (directory.to_vec(), path.to_vec());
        let mut crossings = 0;
        loop {
            let name = components(&ahead).next().map(<[u8]>::to_vec);
            if ahead.starts_with(b"/") || (here.is_empty() && name.as_deref() == Some(b"..")) {
                self.stayed_in_top = false;
                crossings += 1;
                ensure(crossings <= SYMLINK_DEPTH_MAX, Errno::ELOOP)?;
                match self.cross(ahead).await? {
                    Resolved::Mount(rest) => (here, ahead) = (Vec::new(), rest),
                    Resolved::Private(place) | Resolved::Outside(place) => {
                        return Ok(End::Outside(place));
                    }
                }
                continue;
            }
            let Some(name) = name else {
                return Ok(End::Inside(here.clone(), self.find(&here).await?));
            };
            ahead = components(&ahead).skip(1).collect::<Vec<_>>().join(&b'/');
            match &name[..] {
                b"." => {}
                b".." => here.truncate(split(&here).0.len()),
                _ if ahead.is_empty() => here = join(&here, &name),
                _ => match self.find(&join(&here, &name)).await? {
                    Some(attr) if attr.kind() == Kind::Symlink => {
                        ahead = join(&self.read(attr).await?, &ahead);
                    }
                    _ => here = join(&here, &name),
                },
            }
            self.stayed_in_top &= is_within(&here, self.top);
        }
    }

    /// Follows a path that is absolute, or leaves the mount's top by `..`.
    async fn cross(&self, path: Vec<u8>) -> Result<Resolved> {
        let paths = self.mount.paths();
        let walk = move || {
            let mount = paths.mounts.first().map_or(Path::new("/"), PathBuf::as_path);
            paths.walk(mount, &path, true, |_| ())
        };
        blocking(walk).await.map_err(|_| Errno::ELOOP.into())
    }

    async fn find(&self, path: &[u8]) -> Result<Option<Attr>> {
        match self.mount.resolve(path).await {
            Err(Error { errno: Errno::ENOENT | Errno::ENOTDIR | Errno::ENAMETOOLONG, .. }) => {
                Ok(None)
            }
            found => found.map(Some),
        }
    }
}
