//! What programs and transfers have done, as users are shown it.

use std::collections::BTreeMap;

use mayfly_staging::Totals;
use serde::{Deserialize, Serialize};

use super::latency::{Latency, Operation};

/// Sums since the start, of one node or of several. The field names are a promise to users.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// By programs. A file counts each time that it is opened for the purpose.
    pub read: Totals,
    pub written: Totals,
    /// The part of `read` that falls on datasets, and on what buffers have had from their sources.
    pub read_of_sources: Totals,
    /// What was brought from other nodes for those reads.
    pub fetched_bytes: u64,
    /// Summed over all threads.
    pub waited_seconds: f64,
    pub staged_in: Totals,
    pub staged_out: Totals,
    pub operations: BTreeMap<Operation, Latency>,
}

impl Activity {
    /// The share of the bytes read that no other node had to send, unless none were read.
    pub fn local_share(&self) -> Option<f64> {
        let local_bytes = self.read.bytes.saturating_sub(self.fetched_bytes);
        (self.read.bytes > 0).then(|| local_bytes as f64 / self.read.bytes as f64)
    }

    /// Every kind of operation, taken together.
    pub fn latency(&self) -> Latency {
        self.operations.values().fold(Latency::default(), |sum, one| sum.plus(one))
    }

    pub fn plus(&self, other: &Activity) -> Activity {
        self.combine(other, u64::saturating_add, 1.0)
    }

    /// What has been added since `earlier`.
    pub fn since(&self, earlier: &Activity) -> Activity {
        self.combine(earlier, u64::saturating_sub, -1.0)
    }

    fn combine(&self, other: &Activity, join: fn(u64, u64) -> u64, sign: f64) -> Activity {
        let totals = |left: Totals, right: Totals| Totals {
            files: join(left.files, right.files),
            bytes: join(left.bytes, right.bytes),
        };
        let mut operations = self.operations.clone();
        for (operation, theirs) in &other.operations {
            let ours = operations.entry(*operation).or_default();
            *ours = ours.combine(theirs, join, sign);
        }
        Activity {
            read: totals(self.read, other.read),
            written: totals(self.written, other.written),
            read_of_sources: totals(self.read_of_sources, other.read_of_sources),
            fetched_bytes: join(self.fetched_bytes, other.fetched_bytes),
            waited_seconds: (self.waited_seconds + sign * other.waited_seconds).max(0.0),
            staged_in: totals(self.staged_in, other.staged_in),
            staged_out: totals(self.staged_out, other.staged_out),
            operations,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_ahead_cannot_make_the_local_share_negative() {
        let share = |bytes, fetched_bytes| {
            let read = Totals { files: 1, bytes };
            Activity { read, fetched_bytes, ..Activity::default() }.local_share()
        };
        assert_eq!([share(0, 5), share(4, 1), share(4, 9)], [None, Some(0.75), Some(0.0)]);
    }
}
