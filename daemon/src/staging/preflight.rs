//! Checks of a source or destination that need no daemon. They block, and leave nothing behind.

use std::path::Path;

use anyhow::{Context, bail};
use nix::unistd::{AccessFlags, access};

use super::credentials::Credentials;
use super::outside::{Bucket, block_on};
use super::{Location, Options};

/// Refuses a source that is missing or cannot be read.
pub fn check_source(source: &Location, options: &Options) -> anyhow::Result<()> {
    let checked = match source {
        Location::Path(path) => check_readable(Path::new(path)),
        Location::S3 { bucket, key } => open(bucket, key, options).and_then(|bucket| {
            block_on(bucket.stat(b""))?.map(drop).context("no such object or prefix")
        }),
    };
    checked.with_context(|| format!("cannot read the source {source}"))
}

/// Refuses a destination, or a manifest, that could not be written. Missing folders are fine.
pub fn check_destination(destination: &Location, options: &Options) -> anyhow::Result<()> {
    let checked = match destination {
        Location::Path(path) => check_writable(Path::new(path)),
        Location::S3 { bucket, key } => {
            open(bucket, key, options).and_then(|bucket| Ok(block_on(bucket.check_writable())?))
        }
    };
    checked.with_context(|| format!("cannot write to the destination {destination}"))?;
    let Some(manifest) = options.manifest.as_ref().map(Path::new) else { return Ok(()) };
    if manifest.is_dir() {
        bail!("cannot write the manifest {}: it is a folder", manifest.display());
    }
    check_writable(manifest)
        .with_context(|| format!("cannot write the manifest {}", manifest.display()))
}

fn open(bucket: &str, key: &str, options: &Options) -> anyhow::Result<Bucket> {
    Bucket::open(bucket, key, &Credentials::gather(options)?)
}

fn check_readable(path: &Path) -> anyhow::Result<()> {
    let kind = path.metadata()?.file_type();
    let needed = match (kind.is_dir(), kind.is_file()) {
        (true, _) => AccessFlags::R_OK | AccessFlags::X_OK,
        (_, true) => AccessFlags::R_OK,
        _ => bail!("it is neither a file nor a folder"),
    };
    Ok(access(path, needed).map_err(std::io::Error::from)?)
}

fn check_writable(path: &Path) -> anyhow::Result<()> {
    for folder in path.ancestors() {
        match folder.metadata() {
            Ok(found) if found.is_dir() => {
                return access(folder, AccessFlags::W_OK | AccessFlags::X_OK)
                    .map_err(std::io::Error::from)
                    .with_context(|| folder.display().to_string());
            }
            // A file is replaced through its folder.
            Ok(found) if found.is_file() => {}
            Ok(_) => bail!("it is neither a file nor a folder"),
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) if folder.is_symlink() => bail!("{} is a dangling link", folder.display()),
            Err(_) => {}
        }
    }
    bail!("it is not an absolute path")
}
