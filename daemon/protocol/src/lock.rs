//! The terms of a file lock.

use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlocked,
}

/// The bytes `first..=last` of a file. `flock` locks are [`LockRange::WHOLE`].
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockRange {
    pub first: u64,
    pub last: u64,
}

impl LockRange {
    pub const WHOLE: LockRange = LockRange { first: 0, last: i64::MAX as u64 };

    pub fn overlaps(self, other: LockRange) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}
