//! What a source's symbolic link becomes in the mount, so that it leads to the same bytes there.
//!
//! Absolute links, and relative ones that stay in the source, are kept. A relative link that leaves
//! it becomes the file that it leads to, since those bytes are what the job came for. If it leads
//! to anything else it becomes an absolute link, as it does if a third user has made it: nobody
//! gets a file into a job's results by pointing at it.

use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use mayfly_protocol::Kind;
use mayfly_protocol::limits::{PATH_BYTES_MAX, SYMLINK_DEPTH_MAX};
use mayfly_server::api::Stat;
use nix::unistd::geteuid;

use super::address::DirAddress;
use super::dir::Dir;
use super::file::{Fetched, flatten};
use super::posix::PosixDir;
use super::s3::Bucket;
use super::threads::blocking;
use crate::instance_paths::{InstancePaths, Resolved};
use crate::paths::{as_path, below, components, join, relative, split};

pub(crate) enum Import {
    /// A link with this target.
    Link(Vec<u8>),
    /// The file at `origin`, under the link's name. [`open_origin`] finds it.
    File { origin: Vec<u8>, stat: Stat },
}

/// Decides for the link at `path` in the source at `address`, of which `dir` is any open part.
pub(crate) async fn import_symlink(
    paths: Arc<InstancePaths>,
    (address, dir): (&DirAddress, &Dir),
    path: &[u8],
    target: Vec<u8>,
) -> io::Result<Import> {
    if target.starts_with(b"/") || stays_by_its_form(split(path).0, &target) {
        return Ok(Import::Link(target));
    }
    match (address, dir) {
        (DirAddress::S3 { key, .. }, Dir::S3(bucket, _)) => {
            import_object(&bucket.whole(), key.as_bytes(), path, target).await
        }
        (DirAddress::Posix { path: top, .. }, _) => {
            let (top, path) = (top.clone(), path.to_vec());
            blocking(move || import_file(&paths, as_path(&top), &path, target)).await
        }
        (DirAddress::S3 { .. }, Dir::Posix(_)) => unreachable!("an address opens as its own kind"),
    }
}

/// The directory and the name of an [`Import::File`]. `dir` is any open part of its source.
pub(crate) async fn open_origin<'a>(dir: &Dir, origin: &'a [u8]) -> io::Result<(Dir, &'a [u8])> {
    let (parent, name) = split(origin);
    let parent = match dir {
        Dir::Posix(_) => {
            let parent = [parent, b"/"].concat();
            Dir::Posix(blocking(move || PosixDir::open(as_path(&parent))).await?)
        }
        Dir::S3(bucket, _) => Dir::S3(Arc::new(bucket.whole()), parent.into()),
    };
    Ok((parent, name))
}

/// The directory and the name that hold the bytes for `name` in `dir`.
pub(crate) async fn locate<'a>(
    dir: &Dir,
    name: &'a [u8],
    origin: Option<&'a [u8]>,
) -> io::Result<(Dir, &'a [u8])> {
    match origin {
        Some(origin) => open_origin(dir, origin).await,
        None => Ok((dir.clone(), name)),
    }
}

/// Whether `..` comes only at the start of `target`, and no more often than `directory` is deep.
pub(crate) fn stays_by_its_form(directory: &[u8], target: &[u8]) -> bool {
    let ups = components(target).take_while(|name| *name == b"..").count();
    ups <= components(directory).count() && components(target).skip(ups).all(|name| name != b"..")
}

fn import_file(
    paths: &InstancePaths,
    top: &Path,
    path: &[u8],
    target: Vec<u8>,
) -> io::Result<Import> {
    let directory = split(path).0;
    let start = top.join(as_path(directory));
    let mut stays = true;
    let end = paths.walk(&start, &target, false, |place| stays &= place.starts_with(top));
    let end = match end {
        _ if stays => return Ok(Import::Link(target)),
        Ok(Resolved::Outside(end)) => end,
        // A loop, or a way into this instance.
        _ => return Ok(Import::Link(start.join(as_path(&target)).into_os_string().into_vec())),
    };
    if let Ok(within) = end.strip_prefix(top) {
        return Ok(Import::Link(relative(directory, within.as_os_str().as_bytes())));
    }
    if let Ok(Resolved::Outside(real)) = paths.walk(&start, &target, true, |_| ())
        && let Ok(file) = real.symlink_metadata()
        && file.is_file()
        && [geteuid().as_raw(), file.uid()]
            .contains(&top.join(as_path(path)).symlink_metadata()?.uid())
    {
        let origin = real.into_os_string().into_vec();
        let (parent, name) = split(&origin);
        let stat = PosixDir::open(as_path(&[parent, b"/"].concat()))?.stat(name)?;
        let stat = Stat { links: 1, ..stat.ok_or(io::ErrorKind::NotFound)? };
        return Ok(Import::File { origin, stat });
    }
    Ok(Import::Link(end.into_os_string().into_vec()))
}

/// No path leads to an object, so a link that leaves the prefix for anything but one is kept.
async fn import_object(
    bucket: &Bucket,
    prefix: &[u8],
    path: &[u8],
    target: Vec<u8>,
) -> io::Result<Import> {
    let (mut origin, mut next) = (join(prefix, path), target.clone());
    for hop in 0..SYMLINK_DEPTH_MAX {
        let Some(key) = lexically(split(&origin).0, &next) else { break };
        if hop == 0 && as_path(&key).starts_with(as_path(prefix)) {
            return Ok(Import::Link(relative(split(path).0, below(&key, prefix))));
        }
        origin = key;
        let stat = match bucket.head(&origin).await {
            Ok(Some(stat)) if stat.kind() == Kind::File => {
                return Ok(Import::File { origin, stat });
            }
            Ok(Some(stat)) => stat,
            Ok(None) => break,
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => break,
            Err(error) => return Err(error),
        };
        match bucket.fetch(&origin, Some(&stat), PATH_BYTES_MAX as u64).await? {
            Fetched { stat, content: Some(content) } => {
                next = flatten(content, &(0..stat.size)).into()
            }
            Fetched { content: None, .. } => break,
        }
    }
    Ok(Import::Link(target))
}

/// Where the relative `target` leads from `directory`, unless that is the top or above it.
fn lexically(directory: &[u8], target: &[u8]) -> Option<Vec<u8>> {
    let mut names: Vec<_> = components(directory).collect();
    for name in components(target) {
        match name {
            b"." => {}
            b".." => drop(names.pop()?),
            _ => names.push(name),
        }
    }
    (!target.starts_with(b"/") && !names.is_empty()).then(|| names.join(&b'/'))
}
