//! Kept results give way, oldest first, when a running job has filled their disk.
//!
//! A daemon asks over a Unix socket. Its keeper answers for the user's own results, and under the
//! hooks root does for everyone's.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::devices;
use super::search::Search;
use super::share::Share;
use crate::host::storage;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_BYTES_MAX: u64 = 32;

/// Reads on which of its `scratches` a daemon wants how many bytes free.
pub(crate) fn read_request<'a>(
    stream: &UnixStream,
    scratches: &'a [PathBuf],
) -> Option<(&'a Path, u64)> {
    stream.set_read_timeout(Some(REQUEST_TIMEOUT)).ok()?;
    let line = BufReader::new(stream.take(REQUEST_BYTES_MAX)).lines().next()?.ok()?;
    let (device, bytes) = line.split_once(' ')?;
    Some((scratches.get(device.parse::<usize>().ok()?)?, bytes.parse().ok()?))
}

/// Removes the first of `kept` until `scratch` has `wanted_bytes` free, and replies with the bytes
/// of the rest. Nothing goes for a request that all of them could not meet.
pub(crate) fn grant<Item>(
    mut stream: &UnixStream,
    (scratch, wanted_bytes): (&Path, u64),
    kept: Vec<(Item, u64)>,
    remove: impl Fn(&Item) -> Result<()>,
) {
    let free_bytes = || storage::free_bytes(scratch).unwrap_or(u64::MAX);
    let mut left = kept.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add);
    for (item, bytes) in kept {
        let free = free_bytes();
        if free >= wanted_bytes || free.saturating_add(left) < wanted_bytes {
            break;
        }
        // One that is being rescued stays, and the next goes in its place.
        let _ = remove(&item);
        left = left.saturating_sub(bytes);
    }
    let _ = writeln!(stream, "{left}");
}

/// This user's kept results on the disk of `scratch`, oldest first, with their bytes.
pub(crate) fn own_results(scratch: &Path) -> Vec<(Share, u64)> {
    let mut shares = Search::new(Some(scratch)).shares([]);
    shares.retain(|it| !it.in_use && it.expiry().is_some());
    // The shares of one instance are of no use apart, so they go one after the other.
    shares.sort_by_key(|share| (share.end().time, share.id.clone()));
    let part_here = |share: Share| {
        let dirs = devices::all_of(&share.dir);
        let here =
            dirs.iter().filter(|dir| storage::device(dir) == storage::device(scratch)).count();
        let bytes = share.end().bytes / dirs.len() as u64 * here as u64;
        (here > 0).then_some((share, bytes))
    };
    shares.into_iter().filter_map(part_here).collect()
}
