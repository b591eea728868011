//! Activity: what this node's programs and transfers have done, for `status`, `top` and reports.
//!
//! The fronts call the hooks here, which only add to counters. All that is kept has a fixed size,
//! and an idle daemon is never woken for it. Reads that the shim serves alone are on the board.
//! What cannot be counted goes into the [`log`].

mod latency;
pub mod log;
mod timeline;
mod transfers;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mayfly_protocol::{Attr, Ino, Kind};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use self::latency::Histogram;
pub use self::latency::{Latency, Operation};
pub use self::timeline::Sample;
use self::transfers::Watch;
pub use self::transfers::{TransferKind, TransferState, TransferStatus};
use crate::counters::Counter;
use crate::node::Node;
use crate::staging::{Location, Totals};

/// Reading the clock costs more than all else here. So of each kind of the shim's calls, this many
/// are all timed, and after that one in `2^SAMPLING_BITS` stands for the others.
const TIMED_IN_FULL: u64 = 4096;
const SAMPLING_BITS: u32 = 3;

/// Sums since the start, of one node or of several. The field names are a promise to users.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// By programs. A file counts each time that it is opened for the purpose.
    pub read: Totals,
    pub written: Totals,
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
            fetched_bytes: join(self.fetched_bytes, other.fetched_bytes),
            waited_seconds: (self.waited_seconds + sign * other.waited_seconds).max(0.0),
            staged_in: totals(self.staged_in, other.staged_in),
            staged_out: totals(self.staged_out, other.staged_out),
            operations,
        }
    }
}

/// The part of a node that keeps its activity.
#[derive(Default)]
pub(crate) struct Recorder {
    read_files: Counter,
    read_bytes: Counter,
    written_files: Counter,
    written_bytes: Counter,
    fuse_waited_ns: Counter,
    operations: [(Counter, Histogram); Operation::ALL.len()],
    timeline: timeline::Timeline,
    transfers: transfers::Transfers,
}

/// An operation that has begun.
#[must_use]
pub(crate) struct Timer {
    operation: Operation,
    /// When it began and how many it stands for, if it is being timed.
    timed: Option<(Instant, u64)>,
}

impl Recorder {
    /// Follows a copy from its start.
    pub(crate) fn watch(&self, kind: TransferKind, path: &[u8], location: &Location) -> Watch<'_> {
        self.transfers.watch(&self.timeline, kind, path, location)
    }

    pub(crate) fn transfers(&self) -> Vec<TransferStatus> {
        self.transfers.latest()
    }

    /// Says that something is happening, which the timeline should follow.
    pub(crate) fn stir(&self) {
        self.timeline.stir();
    }

    /// Counts an operation, and returns how many of its kind there have been.
    pub(crate) fn count(&self, operation: Operation) -> u64 {
        self.stir();
        self.operations[operation as usize].0.next()
    }

    /// Counts a call of the shim's, and perhaps starts to time it.
    pub(crate) fn begin(&self, operation: Operation) -> Timer {
        let weight = weight_of(self.count(operation));
        Timer { operation, timed: (weight > 0).then(|| (Instant::now(), weight)) }
    }

    pub(crate) fn end(&self, timer: Timer) {
        if let Some((began, weight)) = timer.timed {
            self.operations[timer.operation as usize].1.add(began.elapsed(), weight);
        }
    }

    /// Counts a request of FUSE's. These are all timed, as only the daemon knows of the wait.
    pub(crate) fn count_fuse(&self, operation: Operation, took: Duration) {
        self.count(operation);
        self.operations[operation as usize].1.add(took, 1);
        self.fuse_waited_ns.add(took.as_nanos() as u64);
    }

    pub(crate) fn count_open(&self, attr: &Attr, flags: i32) {
        if attr.kind() == Kind::File && flags & libc::O_PATH == 0 {
            let reads = flags & libc::O_ACCMODE == libc::O_RDONLY;
            if reads { &self.read_files } else { &self.written_files }.add(1);
        }
    }
}

/// How many calls the `count`th stands for. The choice follows no period that a program may have.
fn weight_of(count: u64) -> u64 {
    match count.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SAMPLING_BITS) {
        _ if count <= TIMED_IN_FULL => 1,
        0 => 1 << SAMPLING_BITS,
        _ => 0,
    }
}

impl Node {
    /// Counts bytes that the daemon has handed to a program.
    pub(crate) fn count_read(&self, ino: Ino, bytes: u64) {
        self.recorder.read_bytes.add(bytes);
        self.shared_cache().busy_files.add_read(ino, bytes);
    }

    /// Counts bytes that a program has written.
    pub(crate) fn count_written(&self, ino: Ino, bytes: u64) {
        self.recorder.written_bytes.add(bytes);
        self.shared_cache().busy_files.add_written(ino, bytes);
    }

    pub(crate) fn activity(&self) -> Activity {
        let (recorder, native) = (&self.recorder, &self.shared_cache().totals);
        let native_opens = native.native_opens.load(Relaxed);
        let operations = Operation::ALL.into_iter().zip(&recorder.operations).map(
            |(operation, (count, histogram))| {
                let unseen = if operation == Operation::Open { native_opens } else { 0 };
                (operation, histogram.latency(count.get().saturating_add(unseen)))
            },
        );
        let mut read =
            Totals { files: recorder.read_files.get(), bytes: recorder.read_bytes.get() };
        read.files = read.files.saturating_add(native_opens);
        read.bytes = read.bytes.saturating_add(native.native_read_bytes.load(Relaxed));
        let waited_ns =
            native.waited_ns.load(Relaxed).saturating_add(recorder.fuse_waited_ns.get());
        Activity {
            read,
            written: Totals {
                files: recorder.written_files.get(),
                bytes: recorder.written_bytes.get(),
            },
            fetched_bytes: self.counters.fetched_bytes.get(),
            waited_seconds: Duration::from_nanos(waited_ns).as_secs_f64(),
            staged_in: recorder.transfers.staged_in.get(),
            staged_out: recorder.transfers.staged_out.get(),
            operations: operations.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timed_calls_stand_for_all_of_them_at_any_stride() {
        for stride in [1, 2, 3, 8, 16] {
            let total: u64 = (1..=100_000).map(|call| weight_of(call * stride)).sum();
            assert!(total.abs_diff(100_000) < 500, "{total} at stride {stride}");
        }
    }

    #[test]
    fn read_ahead_cannot_make_the_local_share_negative() {
        let share = |bytes, fetched_bytes| {
            let read = Totals { files: 1, bytes };
            Activity { read, fetched_bytes, ..Activity::default() }.local_share()
        };
        assert_eq!([share(0, 5), share(4, 1), share(4, 9)], [None, Some(0.75), Some(0.0)]);
    }
}
