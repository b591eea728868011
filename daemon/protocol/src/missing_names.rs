//! Names that a dataset lacks, so that a search along a path list needs no message.
//!
//! Paths are relative to the mount, with single slashes and no `.` or `..`.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_128;

use crate::seqlock::Seqlock;

const SETS: usize = 1 << 14;
const WAYS: usize = 4;

/// A lossy table. A row is the hash of a path, and the time until which it is missing.
#[repr(C)]
pub struct MissingNames {
    /// Not zero once there is a row. Even a look at the table takes memory for its pages.
    has_rows: AtomicU32,
    sets: [[Seqlock<3>; WAYS]; SETS],
}

impl MissingNames {
    /// Whether `path`, or a directory on the way to it, is known to be missing.
    ///
    /// `now_ms` is `CLOCK_MONOTONIC_COARSE`.
    pub fn has(&self, path: &[u8], now_ms: impl Fn() -> u64) -> bool {
        let is_missing = |end: usize| {
            let (key, set) = self.set(&path[..end]);
            let row = set.iter().find(|row| row.key() == key[0]).and_then(Seqlock::read);
            row.is_some_and(|[low, high, until_ms]| [low, high] == key && now_ms() < until_ms)
        };
        self.has_rows.load(Relaxed) != 0
            && (1..=path.len())
                .filter(|end| path.get(*end).is_none_or(|it| *it == b'/'))
                .any(is_missing)
    }

    /// For the daemon.
    pub fn publish(&self, path: &[u8], until_ms: u64) {
        self.has_rows.store(1, Relaxed);
        let ([low, high], set) = self.set(path);
        let free = set.iter().find(|row| row.key() == low || row.key() == 0);
        free.unwrap_or(&set[(low >> 1) as usize % WAYS]).write([low, high, until_ms]);
    }

    fn set(&self, path: &[u8]) -> ([u64; 2], &[Seqlock<3>; WAYS]) {
        let hash = xxh3_128(path);
        // Zero marks an empty row.
        let key = [hash as u64 | 1, (hash >> 64) as u64];
        (key, &self.sets[key[1] as usize % SETS])
    }
}
