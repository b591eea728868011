//! A rescue comes late. Meanwhile a requeued or later job may have written to the same destination.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use mayfly_daemon::control::Request;

use crate::host::dirs;
use crate::instance::{Instance, Transfers};

/// The stamps on a scratch's files come from a coarser clock than those in the mount.
const CLOCK_SLACK: Duration = Duration::from_millis(100);

/// Fails if a copy would replace a file that was written after the job's `last_change`.
pub(super) fn refuse(
    instance: &Instance,
    transfers: &Transfers,
    last_change: SystemTime,
) -> Result<()> {
    for (_, transfer) in transfers.at_end() {
        if let Some(outside) = transfer.location.path() {
            // A link that the user has named is followed.
            let outside = outside.canonicalize().unwrap_or_else(|_| outside.to_owned());
            compare(instance, &transfer.path, &outside, last_change + CLOCK_SLACK)?;
        }
    }
    Ok(())
}

fn compare(instance: &Instance, path: &[u8], outside: &Path, limit: SystemTime) -> Result<()> {
    let Ok(metadata) = outside.symlink_metadata() else { return Ok(()) };
    let is_newer = metadata.modified().is_ok_and(|modified| modified > limit);
    if !(metadata.is_dir() || is_newer) || instance.ask(&Request::IsAbsent { path: path.into() })? {
        return Ok(());
    }
    ensure!(
        metadata.is_dir(),
        "{} is newer than these results; give --to DEST to put them elsewhere, or --overwrite",
        outside.display()
    );
    for entry in dirs::entries(outside) {
        let separator = if path.is_empty() { b"".as_slice() } else { b"/" };
        let below = [path, separator, entry.file_name().as_bytes()].concat();
        compare(instance, &below, &entry.path(), limit)?;
    }
    Ok(())
}
