//! The files on which this process may hold `fcntl` locks, which any `close` of them releases.
//!
//! The set may name too many files, which costs a message, but never too few.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64};

use mayfly_protocol::Ino;

const FILES_MAX: usize = 64;

pub(crate) struct LockedFiles {
    files: [AtomicU64; FILES_MAX],
    ever_used: AtomicBool,
    /// The files are too many to list, or were locked before an exec.
    unlisted: AtomicBool,
}

impl LockedFiles {
    pub(crate) fn may_hold_any(&self) -> bool {
        self.ever_used.load(SeqCst) && (self.unlisted.load(SeqCst) || self.listed().count() > 0)
    }

    pub(crate) fn listed(&self) -> impl Iterator<Item = Ino> {
        self.files.iter().map(|file| Ino(file.load(SeqCst))).filter(|ino| ino.0 != 0)
    }

    pub(crate) fn insert(&self, ino: Ino) {
        self.ever_used.store(true, SeqCst);
        let claim = |file: &AtomicU64| file.compare_exchange(0, ino.0, SeqCst, SeqCst).is_ok();
        if !self.listed().any(|listed| listed == ino) && !self.files.iter().any(claim) {
            self.insert_every_file();
        }
    }

    pub(crate) fn insert_every_file(&self) {
        self.ever_used.store(true, SeqCst);
        self.unlisted.store(true, SeqCst);
    }

    /// Returns whether the file may have been locked.
    pub(crate) fn remove(&self, ino: Ino) -> bool {
        let clear = |file: &AtomicU64| {
            file.load(SeqCst) == ino.0 && file.compare_exchange(ino.0, 0, SeqCst, SeqCst).is_ok()
        };
        self.ever_used.load(SeqCst) && (self.files.iter().any(clear) || self.unlisted.load(SeqCst))
    }
}
