//! Checks of a source or destination that need no daemon. They block, and leave nothing behind.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::{fmt, io};

use anyhow::{Context, bail, ensure};
use mayfly_protocol::limits::NAME_BYTES_MAX;
use nix::unistd::{AccessFlags, access, geteuid};

use crate::external::{Bucket, Credentials, block_on, hidden_name, is_transient};
use crate::location::{Location, Options};

/// Marks the error of a check that found S3 down or busy, so that nothing could be told.
#[derive(Debug)]
pub struct Unreachable;

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("S3 is not available")
    }
}

/// Refuses a source that is missing or cannot be read.
pub fn check_source(source: &Location, options: &Options) -> anyhow::Result<()> {
    let checked = match source {
        Location::Path(path) => check_readable(Path::new(path)),
        Location::S3 { bucket, key } => open(bucket, key, options).and_then(|bucket| {
            ask(bucket.stat(b""))?.map(drop).context("no such object or prefix")
        }),
    };
    checked.with_context(|| format!("cannot read the source {source}"))
}

/// Refuses a destination, or a manifest, that could not be written. Missing directories are fine.
pub fn check_destination(destination: &Location, options: &Options) -> anyhow::Result<()> {
    if let Some(manifest) = options.manifest.as_ref().map(Path::new) {
        let shown = manifest.display();
        ensure!(!manifest.is_dir(), "cannot write the manifest {shown}: it is a folder");
        ensure!(
            !Location::resembles_s3(manifest.as_os_str()),
            "the manifest is a file on this machine, and cannot be in S3"
        );
        check_writable(manifest).with_context(|| format!("cannot write the manifest {shown}"))?;
    }
    let checked = match destination {
        Location::Path(path) => check_writable(Path::new(path)),
        Location::S3 { bucket, key } => {
            open(bucket, key, options).and_then(|bucket| ask(bucket.check_writable()))
        }
    };
    checked.with_context(|| format!("cannot write to the destination {destination}"))
}

fn open(bucket: &str, key: &str, options: &Options) -> anyhow::Result<Bucket> {
    Ok(Bucket::open(bucket, key, &Credentials::gather(options)?)?.briefly())
}

fn ask<T: Send>(request: impl Future<Output = io::Result<T>> + Send) -> anyhow::Result<T> {
    block_on(request).map_err(|error| match is_transient(&error) {
        true => anyhow::Error::from(error).context(Unreachable),
        false => error.into(),
    })
}

fn check_readable(path: &Path) -> anyhow::Result<()> {
    let kind = path.metadata()?.file_type();
    let needed = match (kind.is_dir(), kind.is_file()) {
        (true, _) => AccessFlags::R_OK | AccessFlags::X_OK,
        (_, true) => AccessFlags::R_OK,
        _ => bail!("it is neither a file nor a folder"),
    };
    Ok(access(path, needed).map_err(io::Error::from)?)
}

fn check_writable(path: &Path) -> anyhow::Result<()> {
    ensure!(
        path.iter().all(|name| name.len() <= NAME_BYTES_MAX),
        "a name in it is longer than {NAME_BYTES_MAX} bytes"
    );
    let mut replaced_owner = None;
    for dir in path.ancestors() {
        match dir.metadata() {
            Ok(found) if found.is_dir() => {
                let user = geteuid().as_raw();
                let is_protected = |owner| ![0, owner, found.uid()].contains(&user);
                ensure!(
                    found.mode() & libc::S_ISVTX == 0 || !replaced_owner.is_some_and(is_protected),
                    "it is another user's file in a sticky folder, and cannot be replaced"
                );
                return try_writing(dir).with_context(|| dir.display().to_string());
            }
            // A file is replaced through its directory.
            Ok(found) if found.is_file() => replaced_owner = Some(found.uid()),
            Ok(_) => bail!("it is neither a file nor a folder"),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) if dir.is_symlink() => bail!("{} is a dangling link", dir.display()),
            Err(_) => {}
        }
    }
    bail!("it is not an absolute path")
}

/// Makes a file, since modes do not tell what root may do, or what a file server allows.
fn try_writing(dir: &Path) -> io::Result<()> {
    if File::options().write(true).custom_flags(libc::O_TMPFILE).open(dir).is_ok() {
        return Ok(());
    }
    let probe = dir.join(hidden_name()?);
    match File::create_new(&probe).map(drop) {
        // A directory may allow adding and not removing.
        Ok(()) => _ = fs::remove_file(probe),
        // There may be space by the time that the job has results.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
