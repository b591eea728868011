//! The files that a node's programs have read and written most, in a table of fixed size.
//!
//! A newcomer takes the place of the quietest file of its set, so busy files stay and every figure
//! is a lower bound. Writers do not lock: when two meet, one addition may be lost or misplaced.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Ino;
use crate::spread::spread;

const SETS: usize = 128;
const WAYS: usize = 5;

/// What has been moved of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub ino: Ino,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.read_bytes.saturating_add(self.written_bytes)
    }
}

#[repr(C)]
#[derive(Default)]
struct Entry {
    ino: AtomicU64,
    read_bytes: AtomicU64,
    written_bytes: AtomicU64,
}

impl Entry {
    fn get(&self) -> Traffic {
        Traffic {
            ino: Ino(self.ino.load(Relaxed)),
            read_bytes: self.read_bytes.load(Relaxed),
            written_bytes: self.written_bytes.load(Relaxed),
        }
    }
}

#[repr(C, align(128))]
#[derive(Default)]
struct Set([Entry; WAYS]);

/// All zeros is an empty table.
#[repr(C)]
pub struct BusyFiles([Set; SETS]);

impl BusyFiles {
    pub fn add_read(&self, ino: Ino, bytes: u64) {
        self.entry(ino).read_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn add_written(&self, ino: Ino, bytes: u64) {
        self.entry(ino).written_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn iter(&self) -> impl Iterator<Item = Traffic> {
        self.0.iter().flat_map(|set| &set.0).map(Entry::get).filter(|file| file.bytes() > 0)
    }

    fn entry(&self, ino: Ino) -> &Entry {
        let set = &self.0[spread(ino.0, SETS)].0;
        set.iter().find(|entry| entry.ino.load(Relaxed) == ino.0).unwrap_or_else(|| {
            let quietest = set.iter().min_by_key(|entry| entry.get().bytes()).unwrap_or(&set[0]);
            quietest.read_bytes.store(0, Relaxed);
            quietest.written_bytes.store(0, Relaxed);
            quietest.ino.store(ino.0, Relaxed);
            quietest
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_files_outlast_a_flood_of_small_ones() {
        let table = BusyFiles(core::array::from_fn(|_| Set::default()));
        for round in 0..100 {
            (1..=20).for_each(|busy| table.add_written(Ino(busy), 1 << 20));
            (0..1000).for_each(|small| table.add_read(Ino(1000 * round + small + 100), 4096));
        }
        let busy = table.iter().filter(|file| file.written_bytes == 100 << 20 && file.ino.0 <= 20);
        assert_eq!(busy.count(), 20);
    }
}
